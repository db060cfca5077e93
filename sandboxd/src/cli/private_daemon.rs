//! The `--config` flag of the commands that start a private daemon if no daemon is running: `run`, `image`
//! and most of `mcp`. This file also has the signal handling for those of them that create no Run themselves.
//! The private daemon itself is in `crate::daemon`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::client::Client;
use super::interrupts::Interrupts;

#[derive(Args)]
pub struct PrivateDaemonFlags {
    /// The config file for the private daemon that is started if no daemon is running
    #[arg(long, value_name = "FILE", global = true)]
    pub config: Option<PathBuf>,
}

impl PrivateDaemonFlags {
    /// Calls `work` with a client of the running daemon or of a private one, and returns the exit status. A
    /// signal drops `work`, which cancels its request, and the daemon then undoes the unfinished work.
    pub async fn run_until_interrupted(&self, work: impl AsyncFnOnce(&Client) -> Result<()>) -> Result<i32> {
        let mut interrupts = Interrupts::catch()?;
        let work = async |client: &Client| {
            tokio::select! {
                outcome = work(client) => outcome.map(|()| 0),
                signal = interrupts.next() => Ok(128 + signal),
            }
        };
        Client::with_running_or_private_daemon(self.config.as_deref(), work).await
    }
}
