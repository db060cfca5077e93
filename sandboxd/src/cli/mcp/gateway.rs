//! `sandboxd mcp gateway` and `sandboxd mcp token`. The gateway itself is `sandboxd_mcp_gateway`, and this
//! file starts its servers through the daemon's API. The doc comments on the clap fields are the help text.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use async_trait::async_trait;
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use clap::{Args, ValueEnum};
use futures_util::StreamExt;
use sandboxd_mcp_gateway::{
    Address, Channels, ConnectError, Issuer, Listener, OwnKey, Resource, Servers, SessionLimits, Settings,
    TlsFiles, Url, parse_origin,
};
use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MCP_SESSIONS};
use sandboxd_model::units::{KIB, parse_duration, parse_size};
use sandboxd_proto::v1;
use tokio::sync::Semaphore;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::relay::{Relay, RelayEvent};
use super::serve::{self, parse_page_size};
use super::{build_launch, list_servers};
use crate::cli::client::Client;
use crate::cli::e2b::{raise_file_limit, state_folder};
use crate::cli::errors::{describe_error, error_reason};
use crate::cli::{print_line, print_notice};

#[derive(Args)]
pub struct GatewayArgs {
    /// The address to listen on. Any address other than loopback needs TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3990")]
    listen: SocketAddr,
    /// The URL at which clients reach the gateway, with no path [default: the address that it listens on]
    #[arg(long, value_parser = parse_origin)]
    url: Option<Url>,
    /// The gateway's certificate chain in PEM format
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key in PEM format
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
    /// Accept the tokens of this authorization server, instead of those of `sandboxd mcp token`
    #[arg(long, value_name = "URL")]
    issuer: Option<String>,
    /// A JWK set with the issuer's public keys [default: the set that the issuer's metadata names]
    #[arg(long, value_name = "FILE", requires = "issuer")]
    jwks: Option<PathBuf>,
    /// What a client is told to request at its first login
    #[arg(long, value_name = "SCOPE", default_value = "connect")]
    initial_scope: InitialScope,
    /// Let web pages from this origin use the gateway; repeatable
    #[arg(long, value_name = "URL", value_parser = parse_origin)]
    allow_origin: Vec<Url>,
    /// The profile of the Runs in which the sandbox tools work [default: default]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    profile: Option<String>,
    /// The most output or file content that one result of a sandbox tool contains, from 1K to 1M
    #[arg(long, value_name = "SIZE", value_parser = parse_page_size, default_value = "16K")]
    page_size: usize,
    /// The largest request body, from 1K to 32M
    #[arg(long, value_name = "SIZE", value_parser = parse_body_size, default_value = "4M")]
    max_body: usize,
    /// The most sessions of all users together
    #[arg(long, value_name = "N", value_parser = session_count(), default_value = "256")]
    max_sessions: usize,
    /// The most sessions of one user
    #[arg(long, value_name = "N", value_parser = session_count(), default_value = "32")]
    max_sessions_per_user: usize,
    /// End a session that has had no open request or stream for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_seconds, default_value = "30m")]
    idle_timeout: Duration,
}

#[derive(Clone, PartialEq, ValueEnum)]
enum InitialScope {
    /// Only to connect and list. Each tool then needs another login
    Connect,
    /// Everything at the URL
    All,
}

#[derive(Args)]
pub struct TokenArgs {
    /// One of the URLs that the gateway prints
    url: String,
    /// Allow only this scope, such as mcp:time:tools:get_current_time; repeatable [default: everything at the
    /// URL]
    #[arg(long)]
    scope: Vec<String>,
    /// The user whom the token names. Different users share no servers and no data
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new(), default_value = "me")]
    subject: String,
    /// How long the token is valid
    #[arg(long, value_name = "DURATION", value_parser = parse_seconds, default_value = "30d")]
    ttl: Duration,
}

fn parse_body_size(text: &str) -> Result<usize, String> {
    let size = Some(parse_size(text)?).filter(|size| (KIB..=MCP_MESSAGE_BYTES as u64).contains(size));
    size.map(|size| size as usize).ok_or("give 1K to 32M".into())
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|time| time.as_secs() > 0).ok_or("give at least 1s".into())
}

/// The daemon sees the gateway as one caller.
fn session_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MCP_SESSIONS as u64)
}

pub async fn serve(args: GatewayArgs) -> Result<i32> {
    ensure!(
        !rustix::process::geteuid().is_root(),
        "the gateway does not run as root; run it as a user in the daemon's socket_group"
    );
    raise_file_limit()?;
    let tls = args.tls_certificate.zip(args.tls_key).map(|(certificate, key)| TlsFiles { certificate, key });
    let listener = Listener::bind(args.listen, tls)?;
    let address = Address::new(listener.address()?, listener.has_tls(), args.url, &args.allow_origin)?;
    let (issuer, token_source) = match args.issuer {
        Some(url) => (Issuer::external(url.clone(), args.jwks).await?, url),
        None => (Issuer::own(&own_key()?)?, "`sandboxd mcp token URL`".into()),
    };
    let client = Client::connect().await?;

    let entries = list_servers(&client).await?.into_iter().map(|server| Resource::Entry(server.name));
    print_notice(&format!("serving MCP at these URLs; a client needs a token from {token_source}"));
    entries.chain([Resource::Sandbox]).try_for_each(|resource| print_line(address.url_of(&resource)))?;
    let settings = Settings {
        address,
        issuer,
        requests_full_scope: args.initial_scope == InitialScope::All,
        max_body_bytes: args.max_body,
        sessions: SessionLimits {
            max: args.max_sessions,
            max_per_subject: args.max_sessions_per_user,
            idle_timeout: args.idle_timeout,
        },
    };
    let servers =
        DaemonServers { client, profile: args.profile.unwrap_or_default(), page_size: args.page_size };
    sandboxd_mcp_gateway::serve(listener, settings, Arc::new(servers)).await?;
    Ok(0)
}

pub fn print_token(TokenArgs { url, scope, subject, ttl }: TokenArgs) -> Result<i32> {
    ensure!(!rustix::process::geteuid().is_root(), "run this as the gateway's user, and not as root");
    print_line(own_key()?.issue(&url, &subject, &scope, ttl)?)?;
    Ok(0)
}

fn own_key() -> Result<OwnKey> {
    let folder = state_folder().context("there is no folder for the gateway's key; set HOME")?;
    OwnKey::load(&folder.join("mcp-gateway-key"))
}

struct DaemonServers {
    client: Client,
    profile: String,
    page_size: usize,
}

#[async_trait]
impl Servers for DaemonServers {
    async fn connect(
        &self,
        resource: &Resource,
        subject: &str,
        large_lines: Arc<Semaphore>,
    ) -> Result<Channels, ConnectError> {
        let channels = match resource {
            Resource::Entry(name) => {
                // The daemon's own error for an unknown name could list other entries.
                let servers = list_servers(&self.client).await.map_err(|error| classify(&error))?;
                let server = servers.into_iter().find(|server| server.name == *name);
                self.relay(server.ok_or(ConnectError::NotFound)?, subject.into(), large_lines).await
            }
            Resource::Sandbox => {
                let labels = [("mcp.subject".into(), subject.into())].into();
                let request =
                    v1::CreateRunRequest { profile: self.profile.clone(), labels, ..Default::default() };
                serve::in_memory::start(self.client.clone(), request, self.page_size).await
            }
        };
        channels.map_err(|error| classify(&error))
    }
}

impl DaemonServers {
    async fn relay(
        &self,
        server: v1::McpServer,
        subject: String,
        large_lines: Arc<Semaphore>,
    ) -> Result<Channels> {
        let launch =
            v1::McpLaunch { subject, ..build_launch(&self.client, Some(server.name), vec![], vec![]).await? };
        let (input, events) = Relay::start(&self.client, launch, false, Some(large_lines)).await?;
        // The log is for the operator, who reads it with `mcp logs`.
        let output = ReceiverStream::new(events).filter_map(async |event| match event {
            Ok(RelayEvent::Line(line)) => Some(Ok(line)),
            Ok(RelayEvent::Log(_)) => None,
            Err(error) => Some(Err(describe_error(&error))),
        });
        Ok(Channels { input, output: output.boxed() })
    }
}

fn classify(error: &Error) -> ConnectError {
    let Some(status) = error.downcast_ref::<Status>() else {
        return ConnectError::Failed(describe_error(error));
    };
    match (error_reason(status), status.code()) {
        (None, _) => ConnectError::Unavailable("the gateway cannot reach the sandboxd daemon".into()),
        (Some(reason), _) if needs_room(&reason, status) => ConnectError::Full(describe_error(error)),
        (_, Code::ResourceExhausted | Code::Unavailable) => ConnectError::Unavailable(describe_error(error)),
        _ => ConnectError::Failed(describe_error(error)),
    }
}

/// Returns whether the daemon has refused a Run that could start once another has ended.
fn needs_room(reason: &str, status: &Status) -> bool {
    let limit = status.get_details_error_info().and_then(|mut info| info.metadata.remove("limit"));
    matches!((reason, limit.as_deref()), ("HOST_FULL", _) | ("QUOTA_EXCEEDED", Some("runs" | "memory")))
        && status.get_details_retry_info().is_some()
}
