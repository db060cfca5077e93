//! A daemon inside a CLI process, for a host on which none is running. Its Runs die with that process.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::net::UnixListener;

use super::assemble;
use crate::api;
use crate::backend::Backends;
use crate::config::Live;
use crate::gate::Gate;
use crate::host::path_of;
use crate::host::state_dir::{StateDir, make_private_dir};
use crate::model::{is_random_id, random_id};

/// In a state directory: the folder that has one state directory for each private daemon.
const PRIVATE: &str = "private";

pub struct PrivateDaemon {
    dir: File,
    path: PathBuf,
    gate: Arc<Gate>,
}

impl PrivateDaemon {
    pub async fn start(config: Live) -> Result<Self> {
        let state_dir = config.get().state_dir.clone();
        let parent = state_dir.join(PRIVATE);
        make_private_dir(&parent)?;
        sweep_abandoned(&state_dir, &config).await;
        let state = {
            // So that no sweep takes the new folder for abandoned before it is locked.
            let _turn = take_turn(&parent)?;
            StateDir::lock(&parent.join(random_id()))?
        };
        let (dir, path) = (File::open(state.path())?, state.path().to_owned());
        let gate = assemble(config, state, true).await.inspect_err(|_| drop(fs::remove_dir_all(&path)))?;
        let daemon = Self { dir, path, gate: gate.clone() };
        tokio::spawn(api::serve(gate.clone(), UnixListener::bind(daemon.socket())?, None));
        tokio::spawn(async move { gate.runs.hold_to_cpu_budgets().await });
        Ok(daemon)
    }

    /// Named through a descriptor, so it is short enough wherever the state directory is.
    pub fn socket(&self) -> PathBuf {
        path_of(&self.dir).join("socket")
    }

    pub async fn stop(self) -> Result<()> {
        self.gate.servers.stop_all().await;
        self.gate.runs.destroy_all().await?;
        self.gate.runs.close().await;
        // The next sweep goes by what is in the folder.
        anyhow::ensure!(fs::read_dir(self.path.join("runs"))?.next().is_none(), "a Run could not be removed");
        let _turn = take_turn(self.path.parent().unwrap_or(&self.path))?;
        Ok(fs::remove_dir_all(&self.path)?)
    }
}

fn take_turn(parent: &Path) -> std::io::Result<File> {
    let dir = File::open(parent)?;
    dir.lock()?;
    Ok(dir)
}

/// Removes what killed private daemons left beneath `state_dir`.
pub async fn sweep_abandoned(state_dir: &Path, config: &Live) {
    let parent = state_dir.join(PRIVATE);
    let Ok(_turn) = take_turn(&parent) else { return };
    for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
        // One that is still locked has a living owner.
        if is_random_id(&entry.file_name().to_string_lossy())
            && let Ok(state) = StateDir::lock(&entry.path())
            && let Err(error) = sweep(Arc::new(state), config).await
        {
            tracing::warn!("cannot sweep {}: {error:#}", entry.path().display());
        }
    }
}

async fn sweep(state: Arc<StateDir>, config: &Live) -> Result<()> {
    let backends = Backends::new(state.clone(), config, true)?;
    backends.recover(HashMap::new()).await?;
    backends.close().await;
    anyhow::ensure!(state.run_ids()?.is_empty(), "a Run is still there");
    Ok(fs::remove_dir_all(state.path())?)
}
