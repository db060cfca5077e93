//! `sandboxd mcp`: the commands for MCP (Model Context Protocol) servers.
//!
//! `relay` is `mcp run`, which connects an MCP client to a configured server that runs in a Run. `serve` is
//! sandboxd's own MCP server, whose tools execute commands in a Run. `import` converts a client's config
//! file, `check` is `mcp test` and `remove` is `mcp rm`. They edit the config through `config_file` and
//! `config_daemon`. `install_and_pin` has `mcp install`, `mcp pin` and `mcp unpin`.
//! `login` has `mcp login` and `mcp logout`. `mcp ls` and `mcp logs` are in this file.
//!
//! The doc comments on the clap variants and fields are the `--help` text.

mod check;
mod config_daemon;
mod config_file;
mod data;
mod gateway;
mod import;
mod install_and_pin;
mod login;
mod relay;
mod remove;
mod serve;

use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, Subcommand};
use sandboxd_proto::v1;
use sandboxd_proto::v1::read_mcp_log_request::Source;

use self::import::ImportArgs;
use self::remove::RemoveArgs;
use self::serve::ServeArgs;
use super::client::Client;
use super::flags::parse_variable;
use super::output_filter::OutputFilter;
use super::private_daemon::PrivateDaemonFlags;
use super::requests::all_pages;
use super::{json, print_line, print_notice, stdio, table};
use sandboxd_model::Escaped;

#[derive(Subcommand)]
pub enum McpCommand {
    /// Start a configured MCP server in its own Run, and connect it to stdio
    ///
    /// Put this command in your MCP client's config in place of the server's own command. The server's log
    /// goes to stderr. Exits with 125 if the launch is refused, or if the server fails before its first
    /// response.
    Run {
        /// The server's name in the operator's config
        #[arg(required_unless_present = "command")]
        name: Option<String>,
        #[command(flatten)]
        flags: LaunchFlags,
        /// Check every tool call, but send the server only the calls to `read_only` tools
        #[arg(long)]
        dry_run: bool,
        /// Start the server on the fleet node that stores its idempotency keys. In a fleet, a tool call can
        /// have a key only if you pass this flag
        #[arg(long, requires = "name")]
        own_keys: bool,
        /// The server's command line, which can be given instead of its name. It must exactly match the
        /// command of a configured server
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Act as a stdio MCP server whose tools run commands and access files in a Run
    ///
    /// Put this command in your MCP client's config. The Run lasts as long as the client is connected. Only
    /// the flags given here decide what the Run may do, and the model cannot change that. Exits with 125 if
    /// the Run is refused.
    Serve(Box<ServeArgs>),
    /// Serve the configured servers and the tools of `mcp serve` over HTTP, and print their URLs
    ///
    /// Every request needs an OAuth access token for its URL, from --issuer or else from
    /// `sandboxd mcp token`. The gateway is a client of the daemon, and does not run as root.
    Gateway(Box<gateway::GatewayArgs>),
    /// Print a token for one URL of a gateway that has no --issuer
    ///
    /// Run this as the gateway's user. The two share the key in ~/.local/state/sandboxd/mcp-gateway-key.
    Token(gateway::TokenArgs),
    /// Add the servers in an MCP client's config file to sandboxd's config
    ///
    /// Installs the servers, checks that each answers, and prints the entries to paste back into the client's
    /// config file. Exits with 1 if a server is left unsandboxed, or does not work.
    Import(Box<ImportArgs>),
    /// Start a server, and list its tools
    Test {
        /// The server's name in the operator's config
        name: String,
        #[command(flatten)]
        flags: LaunchFlags,
    },
    /// Remove a server's entry, with its imported secrets, its installation, its pin and its logins
    ///
    /// Its callers' data folders are kept, but a later server with the same name does not get them.
    Rm(RemoveArgs),
    /// Download or update an npx or uvx server, so that it can start offline
    Install {
        /// The server's name in the operator's config
        name: String,
        #[command(flatten)]
        daemon: PrivateDaemonFlags,
    },
    /// Record a server's current tools, prompts and instructions
    ///
    /// Any tool, prompt or instructions that the server later adds or changes are withheld from clients until
    /// you pin the server again.
    Pin {
        /// The server's name in the operator's config
        name: String,
        /// Accept the changes since the previous pin without asking
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        flags: LaunchFlags,
    },
    /// List, fill or back up the folders in which a server keeps its data
    Data(data::DataArgs),
    /// Remove a server's pin, so that clients see everything that it offers
    Unpin {
        /// The server's name in the operator's config
        name: String,
        #[command(flatten)]
        daemon: PrivateDaemonFlags,
    },
    /// Log in to a remote server with OAuth
    ///
    /// Prints a page to open in a browser. The daemon keeps the tokens, and your sessions use them at once.
    /// Run it again when a server asks for more scopes.
    Login(login::LoginArgs),
    /// Delete your tokens for a remote server
    Logout(login::LoginName),
    /// List the servers that you may start
    Ls {
        /// Print one JSON object per line
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: PrivateDaemonFlags,
    },
    /// Print the log of your latest session with a server
    Logs {
        /// The server's name in the operator's config
        name: String,
    },
}

// The flags shared by the commands that start a server.
#[derive(Args)]
pub struct LaunchFlags {
    /// Set one of the environment variables that the server's `pass_env` lists; repeatable [default: their
    /// values in your environment]
    #[arg(short, long, value_name = "K[=V]", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    daemon: PrivateDaemonFlags,
}

pub async fn dispatch(command: McpCommand) -> Result<i32> {
    match command {
        McpCommand::Import(args) => import::import(*args).await,
        McpCommand::Rm(args) => remove::remove(args).await,
        McpCommand::Test { name, flags } => {
            let test = async |client: &Client| {
                check::test(client, build_launch(client, Some(name), vec![], flags.env).await?).await
            };
            flags.daemon.run_until_interrupted(test).await
        }
        McpCommand::Unpin { name, daemon } => {
            daemon.run_until_interrupted(async |client| install_and_pin::unpin(client, name).await).await
        }
        McpCommand::Data(args) => data::run(args).await,
        McpCommand::Gateway(args) => gateway::serve(*args).await,
        McpCommand::Token(args) => gateway::print_token(args),
        McpCommand::Serve(args) => serve::serve(*args).await,
        McpCommand::Run { name, flags, dry_run, own_keys, command } => {
            let run = async |client: &Client| {
                relay::stdio::run(
                    client,
                    v1::McpLaunch { dry_run, ..build_launch(client, name, command, flags.env).await? },
                    own_keys,
                )
                .await
            };
            flags.daemon.run_until_interrupted(run).await
        }
        McpCommand::Install { name, daemon } => {
            daemon.run_until_interrupted(async |client| install_and_pin::install(client, name).await).await
        }
        McpCommand::Pin { name, yes, flags } => {
            let pin = async |client: &Client| {
                install_and_pin::pin(client, build_launch(client, Some(name), vec![], flags.env).await?, yes)
                    .await
            };
            flags.daemon.run_until_interrupted(pin).await
        }
        McpCommand::Login(args) => login::login(args).await,
        McpCommand::Logout(args) => login::logout(args).await,
        McpCommand::Ls { json, daemon } => {
            daemon.run_until_interrupted(async |client| list(client, json).await).await
        }
        McpCommand::Logs { name } => {
            let request = v1::ReadMcpLogRequest { source: Some(Source::Server(name)) };
            let log = Client::connect().await?.mcp().read_mcp_log(request).await?.into_inner();
            stdio::write_stdout(&OutputFilter::for_stream(&io::stdout()).filter(log.text.as_bytes()))?;
            Ok(0)
        }
    }
}

async fn list_servers(client: &Client) -> Result<Vec<v1::McpServer>> {
    all_pages(async |page_token| {
        let page = client
            .mcp()
            .list_mcp_servers(v1::ListMcpServersRequest { page_size: 0, page_token })
            .await?
            .into_inner();
        Ok((page.servers, page.next_page_token))
    })
    .await
}

/// Builds the request to start the server with this `name` or `command`.
///
/// The request has the variables in `given`, and those variables of this process's environment that the
/// server's `pass_env` lists. The rest of the environment is never sent.
async fn build_launch(
    client: &Client,
    name: Option<String>,
    command: Vec<String>,
    given: Vec<(String, String)>,
) -> Result<v1::McpLaunch> {
    let is_requested =
        |server: &v1::McpServer| name.as_ref().map_or(server.command == command, |name| server.name == *name);
    let pass_env = list_servers(client).await?.into_iter().find(is_requested).unwrap_or_default().pass_env;
    let inherited = pass_env.into_iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?)));
    Ok(v1::McpLaunch {
        server: name.unwrap_or_default(),
        command,
        env: inherited.chain(given).collect(),
        ..v1::McpLaunch::default()
    })
}

async fn list(client: &Client, as_json: bool) -> Result<()> {
    let servers = list_servers(client).await?;
    if as_json {
        return Ok(servers.iter().map(json::mcp_server).try_for_each(print_line)?);
    } else if servers.is_empty() {
        print_notice(
            "no server is listed for you; `sandboxd mcp import` adds those of your client's config, and an \
             entry's `callers` says who may use it",
        );
    }
    let row = |server: v1::McpServer| {
        let state = match server.login_state() {
            _ if server.needs_install => "not installed",
            v1::McpLoginState::Required => "needs login",
            v1::McpLoginState::NeedsScopes => "needs scopes",
            v1::McpLoginState::LoggedIn => "logged in",
            v1::McpLoginState::Unspecified => "ready",
        };
        let source = if server.url.is_empty() { server.command.join(" ") } else { server.url };
        let pinned = if server.pinned { "yes" } else { "no" };
        [server.name, state.into(), pinned.into(), source]
    };
    // The heading is padded to the longest state, so that the columns stay put when a server is installed.
    Ok(table::print(["NAME", "STATE        ", "PINNED", "COMMAND"], servers.into_iter().map(row))?)
}

/// Prints a question to stderr, and reads the answer from stdin. The answer is empty if stdin has ended.
fn ask(question: &str) -> io::Result<String> {
    write!(io::stderr(), "{} ", Escaped(question))?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if !io::IsTerminal::is_terminal(&io::stdin()) {
        writeln!(io::stderr())?;
    }
    Ok(answer.trim().into())
}
