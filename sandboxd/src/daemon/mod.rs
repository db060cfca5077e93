//! Puts a daemon together, and takes it apart.

mod private;
mod socket;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use rustix::process::{self, Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};

pub use self::private::PrivateDaemon;
use self::socket::Socket;
use crate::api;
use crate::backend::Backends;
use crate::config::Config;
use crate::egress::Egress;
use crate::gate::Gate;
use crate::host::HostSize;
use crate::host::state_dir::StateDir;
use crate::mcp::Servers;
use crate::run::{Ledger, Runs};
use crate::store::Store;

/// Serves until SIGTERM or SIGINT. Runs carry on, for the next daemon to adopt.
pub async fn serve(config: Config) -> Result<()> {
    ensure!(
        process::geteuid().is_root(),
        "the daemon needs root, to make namespaces, mounts and cgroups; use sudo"
    );
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let state = lock_patiently(&config.state_dir).await?;
    // Before the slow part: a client that comes early waits, and is not told that there is no daemon.
    let (socket, listener) = Socket::bind(&config.socket, config.socket_gid)?;
    private::sweep_abandoned(state.path(), &config).await;
    let (gate, runs, servers) = assemble(config, state, false).await?;
    tracing::info!(socket = %socket.path().display(), version = env!("CARGO_PKG_VERSION"), "serving");

    let outcome = tokio::select! {
        result = api::serve(gate, listener) => result,
        () = runs.keep_tidy() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    servers.stop_all().await;
    runs.close();
    outcome
}

/// A child that a killed daemon had just forked holds that daemon's lock a moment longer.
async fn lock_patiently(state_dir: &Path) -> Result<StateDir> {
    for _ in 0..20 {
        if let Ok(state) = StateDir::lock(state_dir) {
            return Ok(state);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    StateDir::lock(state_dir)
}

/// With `tethered`, each Run dies when this process does.
async fn assemble(
    config: Config,
    state: StateDir,
    tethered: bool,
) -> Result<(Gate, Arc<Runs>, Arc<Servers>)> {
    // Each Run and each call holds descriptors, and the usual soft limit is 1,024.
    let hard = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?;
    // A core dump would hold secrets.
    process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?;
    // Runs read their own cgroup files, which a stricter inherited mask would close to them.
    process::umask(Mode::from_raw_mode(0o022));

    let (state, host) = (Arc::new(state), HostSize::measure()?);
    let store = Store::open(&state.path().join("sandboxd.db"))?;
    let backends = Backends::new(state.clone(), &config, tethered)
        .context("this host cannot run sandboxes (`sandboxd doctor` says more)")?;
    let egress = Egress::new(&config, state.path(), store.clone(), tethered)?;
    let ledger = Ledger::new(config.capacity, host.memory, state);
    let runs = Runs::recover(config.node.clone(), backends, egress, ledger, store.clone()).await?;
    let servers = Servers::new(config.node.clone(), &config.state_dir, runs.clone())?;
    Ok((Gate::new(config, host, runs.clone(), servers.clone(), store), runs, servers))
}
