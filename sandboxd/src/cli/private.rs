//! For the commands that start a private daemon if none is running.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::client::Client;
use super::interrupts::Interrupts;

#[derive(Args)]
pub struct PrivateConfig {
    /// The config file of a private daemon, which is started if none is running
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

impl PrivateConfig {
    /// A signal abandons the work, which the daemon then undoes.
    pub async fn until_interrupted(&self, work: impl AsyncFnOnce(&Client) -> Result<()>) -> Result<i32> {
        let mut interrupts = Interrupts::catch()?;
        let work = async |client: &Client| {
            tokio::select! {
                outcome = work(client) => outcome.map(|()| 0),
                signal = interrupts.next() => Ok(128 + signal),
            }
        };
        Client::with_any_daemon(self.config.as_deref(), work).await
    }
}
