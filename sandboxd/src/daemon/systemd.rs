//! Integration with systemd: socket activation, status notifications and the watchdog.
//!
//! `daemon::serve` calls these functions. They have no effect if the daemon was not started by systemd.

use std::future::pending;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::net::UnixListener;

use sandboxd_gate::Gate;
use sandboxd_host::sys;

/// Returns the listening socket that systemd passed to this process, if any. systemd keeps that socket open
/// while the daemon restarts, so clients wait in its backlog instead of being refused.
pub fn passed_socket() -> Result<Option<UnixListener>> {
    let adopt = |socket| {
        let socket = std::os::unix::net::UnixListener::from(socket);
        // Reject a TCP socket, because it would have no TLS and no peer uid to identify the caller.
        socket.local_addr().context("it must be a Unix socket; for TCP, use [remote]")?;
        socket.set_nonblocking(true)?;
        anyhow::Ok(UnixListener::from_std(socket)?)
    };
    sys::take_activation_socket()?.map(adopt).transpose().context("take the socket that systemd has passed")
}

pub fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Sends watchdog pings and a status line to systemd, and never returns.
///
/// The pings stop, so that systemd restarts the daemon, if the async runtime is stuck or the table of Runs
/// stays locked. The check does not touch the disk, because a restart would not fix a slow disk.
pub async fn feed_watchdog(gate: &Gate) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        let runs = gate.runs.clone();
        if let Ok(count) = tokio::spawn(async move { runs.all().len() }).await {
            let state = if gate.is_draining() { "Draining" } else { "Serving" };
            notify(NotifyState::Status(&format!("{state}; live Runs: {count}")));
            notify(NotifyState::Watchdog);
        }
        tokio::time::sleep(limit / 4).await;
    }
}
