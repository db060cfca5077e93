//! Starts and stops the daemon.
//!
//! [`serve`] is `sandboxd serve`: it opens the listeners, builds every layer from the store up to the gate,
//! and serves the API until it gets a signal. `socket` creates the Unix socket, `systemd` handles socket
//! activation and notifications, and `private` runs a short-lived daemon inside a CLI process.

mod backends;
mod private;
mod socket;
mod systemd;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use rustix::process::{self, Resource, Rlimit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

pub use self::private::PrivateDaemon;
use self::socket::SocketFile;
use sandboxd_api as api;
use sandboxd_audit::Audit;
use sandboxd_config::LiveConfig;
use sandboxd_egress::Egress;
use sandboxd_gate::{Accounts, Drain, Gate, GateParts};
use sandboxd_host::HostSize;
use sandboxd_host::state_dir::{StateDir, make_trusted_dir};
use sandboxd_mcp::Servers;
use sandboxd_model::AuditEntry;
use sandboxd_monitoring::traces::Exporter;
use sandboxd_run::{CapacityTracker, Runs, Snapshots};
use sandboxd_store::{self as store, Store};

/// Serves until SIGTERM or SIGINT, and reloads the config on SIGHUP. Runs keep running after the daemon has
/// stopped, and the next daemon adopts them.
pub async fn serve(live_config: LiveConfig) -> Result<()> {
    ensure!(
        process::geteuid().is_root(),
        "the daemon needs root, to make namespaces, mounts and cgroups; use sudo"
    );
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let config = live_config.get();
    config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let state = lock_state_dir(&config.state_dir).await?;
    // Listen before the slow recovery below, so that a client that connects early waits instead of finding
    // no daemon.
    let (_socket_file, local) = match systemd::passed_socket()? {
        Some(passed) => (None, passed),
        None => SocketFile::bind(&config.socket, config.socket_gid)
            .map(|(file, listener)| (Some(file), listener))?,
    };
    let remote = listen(config.remote.as_ref().map(|remote| remote.listen)).await?;
    let metrics_listener = listen(config.monitoring.metrics).await?;
    let traces = config
        .monitoring
        .traces
        .as_deref()
        .map(|collector| Exporter::start(collector, &config.node))
        .transpose()?;
    private::sweep_abandoned(state.path(), &live_config).await;
    let gate = build_gate(live_config, state, false).await?;
    gate.record_daemon_start();
    let [address, metrics] = [&remote, &metrics_listener]
        .map(|listener| listener.as_ref()?.local_addr().ok().map(tracing::field::display));
    let socket = local.local_addr()?.as_pathname().unwrap_or(&config.socket).display().to_string();
    tracing::info!(%socket, address, metrics, version = env!("CARGO_PKG_VERSION"), "serving");
    systemd::notify(NotifyState::Ready);

    let reload_on_hangup = async {
        while hangup.recv().await.is_some() {
            // The error is ignored because `reload` has already logged it.
            let _ = gate.clone().reload(AuditEntry::new("reload_config", "")).await;
        }
    };
    let outcome = tokio::select! {
        result = api::serve(gate.clone(), local, remote) => result,
        () = api::serve_metrics(&gate, metrics_listener) => Ok(()),
        () = systemd::feed_watchdog(&gate) => Ok(()),
        () = gate.runs.run_maintenance() => Ok(()),
        () = gate.run_maintenance() => Ok(()),
        () = reload_on_hangup => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    systemd::notify(NotifyState::Stopping);
    gate.close().await;
    if let Some(traces) = traces {
        traces.stop().await;
    }
    outcome
}

async fn listen(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    TcpListener::bind(address).await.map(Some).with_context(|| format!("listen on {address}"))
}

/// Locks the state directory, retrying for about a second. If the previous daemon was killed just after it
/// forked, its child process holds the lock for a moment longer.
async fn lock_state_dir(state_dir: &Path) -> Result<StateDir> {
    for _ in 0..20 {
        if let Ok(state) = StateDir::lock(state_dir) {
            return Ok(state);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    StateDir::lock(state_dir)
}

/// Sets up this process, builds every layer, recovers the Runs in `state`, and returns the gate on top of
/// those layers. With `is_private`, there is no audit log, and Runs die when this process exits.
async fn build_gate(live_config: LiveConfig, state: StateDir, is_private: bool) -> Result<Arc<Gate>> {
    // Each Run and each call holds file descriptors, and the usual soft limit is only 1,024.
    let hard = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?;
    // Disable core dumps, which would contain secrets.
    process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?;
    // Runs read their own cgroup files, and a stricter inherited umask would make those unreadable to them.
    process::umask(Mode::from_raw_mode(0o022));

    let (config, state, host) = (live_config.get(), Arc::new(state), HostSize::measure()?);
    let store = if is_private {
        Store::open(&state.path().join(store::DATABASE))
    } else {
        Store::open_checked(state.path())
    }?;
    let audit = if is_private { Audit::default() } else { open_audit(&state, config.sync_audit)? };
    let backends = backends::open(state.clone(), &live_config, is_private)
        .context("this host cannot run sandboxes (`sandboxd doctor` says more)")?;
    let egress = Egress::new(&live_config, state.path(), store.clone(), is_private)?;
    let drain = Drain::open(state.path())?;
    let snapshots = Snapshots::open(state.path())?;
    let capacity = CapacityTracker::new(live_config.clone(), host.memory, state, backends.images());
    let accounts = Accounts::open(live_config.clone(), store.clone(), audit.clone()).await?;
    let images = backends.images();
    let runs = Runs::recover(
        config.node.clone(),
        backends,
        egress.clone(),
        capacity,
        store.clone(),
        accounts.clone(),
        snapshots,
    )
    .await?;
    let servers = Servers::recover(live_config.clone(), runs.clone(), egress.clone(), store.clone()).await?;
    Ok(Gate::new(GateParts {
        drain,
        config: live_config,
        runs,
        servers,
        images,
        egress,
        host,
        store,
        audit,
        accounts,
        is_private,
    })
    .await?)
}

fn open_audit(state: &StateDir, sync: bool) -> Result<Audit> {
    let dir = state.path().join("audit");
    make_trusted_dir(&dir, "the audit log's folder")?;
    Audit::open(&dir, sync)
}
