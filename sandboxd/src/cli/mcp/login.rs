//! `sandboxd mcp login` and `sandboxd mcp logout`. The daemon does the OAuth flow and keeps the tokens. This
//! module shows a person the page to visit, and passes on the address to which that page sends the browser.
//!
//! The doc comments on the clap fields are the `--help` text.

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use sandboxd_proto::v1;
use sandboxd_proto::v1::login_mcp_server_request::Part;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use url::{Host, Url};

use crate::cli::client::Client;
use crate::cli::private_daemon::PrivateDaemonFlags;
use crate::cli::{print_line, print_notice};
use sandboxd_model::Escaped;

const DONE_PAGE: &str = "sandboxd has received the answer. Close this page, and return to the terminal.\n";

#[derive(Args)]
pub struct LoginArgs {
    #[command(flatten)]
    login: LoginName,
    /// Also request this scope; repeatable. The scopes that you have and those that the server has asked for
    /// are always requested
    #[arg(long, value_name = "SCOPE")]
    scope: Vec<String>,
    /// Receive the browser's answer at this loopback URL, for a client that is registered with a fixed one.
    /// Port 0 means any free port
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:0/callback")]
    redirect_uri: String,
    /// Accept this authorization server, although your earlier login was to another one
    #[arg(long, value_name = "URL")]
    accept_issuer: Option<String>,
}

// The arguments that say which login is meant.
#[derive(Args)]
pub struct LoginName {
    /// The server's name in the operator's config
    name: String,
    /// The user for whom you act, if you serve several. Each subject has its own login
    #[arg(long)]
    subject: Option<String>,
    #[command(flatten)]
    daemon: PrivateDaemonFlags,
}

pub async fn login(args: LoginArgs) -> Result<i32> {
    args.login.daemon.run_until_interrupted(async |client| log_in(client, &args).await).await
}

pub async fn logout(LoginName { name, subject, daemon }: LoginName) -> Result<i32> {
    let request = v1::LogoutMcpServerRequest { server: name.clone(), subject: subject.unwrap_or_default() };
    let log_out = async |client: &Client| {
        Ok(print_line(match client.mcp().logout_mcp_server(request).await?.into_inner().was_logged_in {
            true => format!("Logged out of {name}."),
            false => format!("You were not logged in to {name}."),
        })?)
    };
    daemon.run_until_interrupted(log_out).await
}

async fn log_in(client: &Client, args: &LoginArgs) -> Result<()> {
    let (name, (listener, redirect_uri)) = (&args.login.name, listen(&args.redirect_uri).await?);
    let (requests, unsent) = mpsc::unbounded_channel();
    let send = |part| _ = requests.send(v1::LoginMcpServerRequest { part: Some(part) });
    send(Part::Start(v1::McpLoginStart {
        server: name.clone(),
        subject: args.login.subject.clone().unwrap_or_default(),
        redirect_uri: redirect_uri.clone(),
        scopes: args.scope.iter().flat_map(|scopes| scopes.split_whitespace()).map(Into::into).collect(),
        accept_issuer: args.accept_issuer.clone().unwrap_or_default(),
    }));
    let mut responses =
        client.mcp().login_mcp_server(UnboundedReceiverStream::new(unsent)).await?.into_inner();
    let asked = responses.message().await?.context("the daemon ended the login")?;
    let page =
        Url::parse(&asked.authorization_url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let page = page.context("the login's page is not an http or https URL")?;
    if crate::cli::environment::sudo_uid().is_some() {
        print_notice("this login is root's; run it without sudo if your MCP client runs without sudo");
    }
    print_line(format_args!(
        "Server:                {name}\nAuthorization server:  {}",
        Escaped(&asked.issuer)
    ))?;
    print_line(format_args!("Scopes:                {}", list(&asked.scopes)))?;
    if asked.new_scopes != asked.scopes {
        print_line(format_args!("New scopes:            {}", list(&asked.new_scopes)))?;
    }
    print_line(format_args!(
        "\nTo approve this, open this page in a browser:\n\n  {page}\n\nIf the browser is on another \
         machine, it ends on a page that does not load. Paste that page's address here."
    ))?;

    let callback = Callback { base: Url::parse(&redirect_uri)?, state: state_of(&page) };
    let redirect = tokio::select! {
        url = callback.serve(listener) => url?,
        Some(url) = callback.read_pasted() => url,
        response = responses.message() => {
            response?;
            bail!("the daemon ended the login");
        }
    };
    send(Part::RedirectUrl(redirect.into()));
    let granted = responses.message().await?.context("the daemon ended the login")?;
    Ok(print_line(format_args!("\nLogged in to {name}. Scopes: {}", list(&granted.scopes)))?)
}

fn list(scopes: &[String]) -> String {
    if scopes.is_empty() { "(none)".into() } else { Escaped(&scopes.join(" ")).to_string() }
}

/// Listens at a loopback URL. Returns the URL as it was written, except that it has the port in place of a 0.
async fn listen(text: &str) -> Result<(TcpListener, String)> {
    let advice = "--redirect-uri: give a URL such as http://127.0.0.1:8976/callback";
    let mut url = Url::parse(text).context(advice)?;
    let listener = match (url.scheme(), url.host(), url.port_or_known_default()) {
        ("http", Some(Host::Domain("localhost") | Host::Ipv4(Ipv4Addr::LOCALHOST)), Some(port)) => {
            TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await
        }
        ("http", Some(Host::Ipv6(Ipv6Addr::LOCALHOST)), Some(port)) => {
            TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await
        }
        _ => bail!(advice),
    };
    let listener = listener.with_context(|| format!("listen at {url}"))?;
    if url.port() != Some(0) {
        return Ok((listener, text.into()));
    }
    let _ = url.set_port(Some(listener.local_addr()?.port()));
    Ok((listener, url.into()))
}

fn state_of(url: &Url) -> Option<String> {
    url.query_pairs().find(|(name, _)| name == "state").map(|(_, value)| value.into())
}

/// Recognizes the browser's answer. Any web page and any local user can send the listener a request, so one
/// without the login's `state` is ignored.
struct Callback {
    base: Url,
    state: Option<String>,
}

impl Callback {
    fn accept(&self, text: &str) -> Option<Url> {
        self.base.join(text.trim()).ok().filter(|url| state_of(url) == self.state)
    }

    async fn serve(&self, listener: TcpListener) -> io::Result<Url> {
        // A browser may open connections that it never uses.
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => connections.push(self.serve_connection(accepted?.0)),
                Some(answer) = connections.next() => if let Some(url) = answer {
                    return Ok(url);
                },
            }
        }
    }

    async fn serve_connection(&self, stream: TcpStream) -> Option<Url> {
        let answer = OnceLock::new();
        let service = service_fn(|request: hyper::Request<_>| {
            let (status, text) = match self.accept(&request.uri().to_string()).map(|url| answer.set(url)) {
                Some(_) => (StatusCode::OK, DONE_PAGE),
                None => (StatusCode::NOT_FOUND, "This address does not belong to the login.\n"),
            };
            let mut response = Response::new(text.to_owned());
            *response.status_mut() = status;
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
            ready(Ok::<_, Infallible>(response))
        });
        let _ = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service).await;
        answer.into_inner()
    }

    /// Returns the first line of stdin that is the browser's answer, or `None` if stdin ends first.
    async fn read_pasted(&self) -> Option<Url> {
        // A plain thread reads, because the runtime would wait for its own thread before the program exits.
        let (sender, mut lines) = mpsc::channel(1);
        std::thread::spawn(move || {
            io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.blocking_send(line))
        });
        loop {
            let line = lines.recv().await?;
            match self.accept(&line) {
                Some(url) => return Some(url),
                None if line.trim().is_empty() => {}
                None => print_notice("that address does not belong to this login; paste the whole address"),
            }
        }
    }
}
