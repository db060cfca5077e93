//! Finds the config file that `mcp import`, `mcp rm` and `mcp data` work on, and the daemon that uses it.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use sandboxd_proto::v1;

use crate::cli::client::{Client, is_daemon_remote};
use crate::cli::errors::describe_error;
use crate::cli::interrupts::Interrupts;
use sandboxd_config::DEFAULT_FILE;

/// A config file, and the daemon that uses it.
pub struct ConfigDaemon {
    pub path: PathBuf,
    daemon: Daemon,
}

enum Daemon {
    Running {
        client: Client,
        state_dir: PathBuf,
    },
    /// No daemon is running, so a private one is started.
    Private,
    /// No daemon can be given this config. The text says why.
    Unavailable(String),
}

impl ConfigDaemon {
    /// Uses the file `config` if it is given, and otherwise that of the running daemon, or the default file.
    pub async fn find(config: Option<PathBuf>) -> Result<Self> {
        let running = running_daemon().await;
        let daemons_file = match &running {
            Ok(Some((_, host))) if !host.config_file.is_empty() => PathBuf::from(&host.config_file),
            _ => DEFAULT_FILE.into(),
        };
        let path = real_path(config.unwrap_or(daemons_file.clone()))?;
        let daemon = match running {
            Ok(Some(_)) if real_path(daemons_file.clone())? != path => {
                Daemon::Unavailable(format!("the running daemon's config is {}", daemons_file.display()))
            }
            Ok(Some((client, host))) => Daemon::Running { client, state_dir: host.state_dir.into() },
            Ok(None) if rustix::process::geteuid().is_root() => Daemon::Private,
            Ok(None) => Daemon::Unavailable("no daemon is running, and a private one needs root".into()),
            Err(error) => Daemon::Unavailable(describe_error(&error)),
        };
        Ok(Self { path, daemon })
    }

    pub fn is_running(&self) -> bool {
        matches!(self.daemon, Daemon::Running { .. })
    }

    pub fn why_unavailable(&self) -> Option<&str> {
        if let Daemon::Unavailable(why) = &self.daemon { Some(why) } else { None }
    }

    /// Returns the running daemon's state directory, which a flag may have made differ from the config's.
    pub fn state_dir(&self) -> Option<PathBuf> {
        let Daemon::Running { state_dir, .. } = &self.daemon else { return None };
        Some(state_dir.clone()).filter(|dir| dir.is_absolute())
    }

    /// Calls `work` with a client of a daemon that has the file's current settings, and returns the exit
    /// status that `work` returns. A signal drops `work`.
    pub async fn run(&self, work: impl AsyncFnOnce(&Client) -> Result<i32>) -> Result<i32> {
        let mut interrupts = Interrupts::catch()?;
        let work = async |client: &Client| {
            tokio::select! {
                outcome = work(client) => outcome,
                signal = interrupts.next() => Ok(128 + signal),
            }
        };
        match &self.daemon {
            Daemon::Running { client, .. } => {
                let reloaded = client.host().reload_config(v1::ReloadConfigRequest {}).await;
                reloaded.with_context(|| format!("{} is saved, but not in force", self.path.display()))?;
                work(client).await
            }
            Daemon::Private => {
                Client::with_running_or_private_daemon(Some(&*self.path).filter(|file| file.exists()), work)
                    .await
            }
            Daemon::Unavailable(why) => bail!("{why}"),
        }
    }
}

async fn running_daemon() -> Result<Option<(Client, v1::GetHostResponse)>> {
    if is_daemon_remote() {
        bail!("SANDBOXD_ADDRESS names a daemon on the network, which has a config of its own");
    }
    let Some(client) = Client::connect_if_running().await? else { return Ok(None) };
    let host = client.host().get_host(v1::GetHostRequest {}).await?.into_inner();
    if !host.caller_is_admin {
        bail!("only an admin can reload the daemon; use sudo");
    }
    Ok(Some((client, host)))
}

fn real_path(path: PathBuf) -> Result<PathBuf> {
    Ok(path.canonicalize().or_else(|_| std::path::absolute(&path))?)
}
