//! The private daemon: a daemon that runs inside a CLI process when the host has no daemon running.
//!
//! Commands such as `sandboxd run` start one and talk to it through the ordinary API. Its Runs die with the
//! CLI process. Each private daemon has a temporary state directory, `STATE_DIR/private/ID`, which it keeps
//! locked. If the process is killed, the next daemon of either kind to start removes that directory.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::net::UnixListener;

use super::backends;
use super::build_gate;
use sandboxd_api as api;
use sandboxd_config::LiveConfig;
use sandboxd_gate::Gate;
use sandboxd_host::proc_fd_path;
use sandboxd_host::state_dir::{StateDir, make_private_dir};
use sandboxd_model::{is_random_id, random_id};

/// The subfolder of the configured state directory that holds the private daemons' state directories.
const PRIVATE_DAEMONS_DIR: &str = "private";

/// A running private daemon. Call [`PrivateDaemon::stop`] to destroy its Runs and remove its state.
pub struct PrivateDaemon {
    /// This daemon's state directory, which is kept open for [`PrivateDaemon::socket`].
    dir: File,
    /// The path of `dir`.
    path: PathBuf,
    gate: Arc<Gate>,
}

impl PrivateDaemon {
    pub async fn start(config: LiveConfig) -> Result<Self> {
        let state_dir = config.get().state_dir.clone();
        let parent = state_dir.join(PRIVATE_DAEMONS_DIR);
        make_private_dir(&parent)?;
        sweep_abandoned(&state_dir, &config).await;
        let state = {
            // Without this lock, a concurrent sweep could find the new folder before it is locked, and remove
            // it as abandoned.
            let _parent_lock = lock_parent_dir(&parent)?;
            StateDir::lock(&parent.join(random_id()))?
        };
        let (dir, path) = (File::open(state.path())?, state.path().to_owned());
        let gate = build_gate(config, state, true).await.inspect_err(|_| drop(fs::remove_dir_all(&path)))?;
        let daemon = Self { dir, path, gate: gate.clone() };
        tokio::spawn(api::serve(gate.clone(), UnixListener::bind(daemon.socket())?, None));
        tokio::spawn(async move { gate.runs.enforce_cpu_budgets().await });
        Ok(daemon)
    }

    /// Returns the path of the daemon's socket. The path goes through an open file descriptor, so that it
    /// fits the length limit of Unix socket addresses however long the state directory's path is.
    pub fn socket(&self) -> PathBuf {
        proc_fd_path(&self.dir).join("socket")
    }

    pub async fn stop(self) -> Result<()> {
        self.gate.servers.suspend_or_stop_all().await;
        self.gate.runs.destroy_all().await?;
        self.gate.runs.close().await;
        // If a Run is left, keep the state directory, because a later sweep needs it to find that Run.
        anyhow::ensure!(fs::read_dir(self.path.join("runs"))?.next().is_none(), "a Run could not be removed");
        let _parent_lock = lock_parent_dir(self.path.parent().unwrap_or(&self.path))?;
        Ok(fs::remove_dir_all(&self.path)?)
    }
}

/// Locks the folder that holds all private daemons' state directories until the returned file is dropped.
/// The lock serializes creating, removing and sweeping those directories.
fn lock_parent_dir(parent: &Path) -> std::io::Result<File> {
    let dir = File::open(parent)?;
    dir.lock()?;
    Ok(dir)
}

/// Removes the sandboxes and state directories that killed private daemons left under `state_dir`.
pub async fn sweep_abandoned(state_dir: &Path, config: &LiveConfig) {
    let parent = state_dir.join(PRIVATE_DAEMONS_DIR);
    let Ok(_parent_lock) = lock_parent_dir(&parent) else { return };
    for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
        // A directory that cannot be locked belongs to a private daemon that is still running.
        if is_random_id(&entry.file_name().to_string_lossy())
            && let Ok(state) = StateDir::lock(&entry.path())
            && let Err(error) = sweep(Arc::new(state), config).await
        {
            tracing::warn!("cannot sweep {}: {error:#}", entry.path().display());
        }
    }
}

/// Destroys every sandbox in an abandoned state directory, and then removes the directory.
async fn sweep(state: Arc<StateDir>, config: &LiveConfig) -> Result<()> {
    let backends = backends::open(state.clone(), config, true)?;
    backends.recover(HashMap::new()).await?;
    backends.close().await;
    anyhow::ensure!(state.run_ids()?.is_empty(), "a Run is still there");
    Ok(fs::remove_dir_all(state.path())?)
}
