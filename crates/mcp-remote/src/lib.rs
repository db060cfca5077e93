//! The helper process that talks to a remote MCP server and to its authorization server. It does the TLS and
//! parses all that they send, so it runs without root, without files and without a network of its own.
//!
//! A helper does one job. `relay` turns a session's JSON-RPC lines into Streamable HTTP, `login` does an
//! OAuth login, and `refresh` renews an access token. The daemon's side is `remote` in the `mcp` crate.
//!
//! | Purpose | Modules |
//! |---|---|
//! | Relay one session | `relay`, `exchange`, `event_streams`, `tools`, `headers` |
//! | Get tokens | `login`, `refresh` |
//! | Send HTTP requests | `endpoint`, `client` |
//! | Get connections and credentials from the daemon | `daemon`, `protocol` |

mod client;
mod daemon;
mod endpoint;
mod event_streams;
mod exchange;
pub mod headers;
mod login;
pub mod protocol;
mod refresh;
mod relay;
mod tools;

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Context;
use tokio::runtime::Runtime;

use self::client::Client;
use self::daemon::Daemon;
use self::protocol::{Job, Question, to_line};
use sandboxd_proto::fd_passing;

/// The name of the hidden subcommand that calls [`serve`].
pub const COMMAND: &str = "remote-mcp";

const MAX_OPEN_FILES: u64 = 16 << 10;

/// The main function of a helper. `memory` is its limit in bytes. It must be called before the process opens
/// a file or starts a thread.
pub fn serve(memory: &str) -> anyhow::Result<()> {
    sandboxd_worker::close_inherited_descriptors()?;
    // A panic in one task would leave its request waiting, and the message may quote a token.
    std::panic::set_hook(Box::new(|_| std::process::exit(1)));
    let descriptors = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let ([control, data], _) = fd_passing::receive(&descriptors)?;
    let mut control = UnixStream::from(control);
    let confined = confine(&descriptors, memory);
    let readiness = confined.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    control.write_all(to_line(&readiness).as_bytes())?;
    confined?.block_on(work(control.into(), data, descriptors))
}

fn confine(descriptors: &UnixStream, memory: &str) -> anyhow::Result<Runtime> {
    // The runtime is built first, because that creates descriptors. It starts no thread.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::fs::write("/proc/self/oom_score_adj", "1000").context("set the OOM score")?;
    sandboxd_worker::confine_to_sockets(descriptors, memory.parse()?, MAX_OPEN_FILES)?;
    Ok(runtime)
}

async fn work(control: OwnedFd, data: OwnedFd, descriptors: UnixStream) -> anyhow::Result<()> {
    let (daemon, job) = Daemon::connect(daemon::to_async(control)?, descriptors).await?;
    let client = Client::new(&daemon);
    let result = match job {
        Job::Relay { endpoint, session } => {
            relay::run(client, endpoint, session, daemon::to_async(data)?).await;
            return Ok(());
        }
        Job::Login(job) => Question::LoggedIn(login::run(client, job).await),
        Job::Refresh(job) => Question::Refreshed(refresh::run(client, job).await),
    };
    Ok(daemon.ask(result).await?)
}
