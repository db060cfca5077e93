//! What systemd gives a daemon and expects of it. Without systemd, none of this does anything.

use std::future::pending;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::net::UnixListener;

use crate::gate::Gate;
use crate::host::sys;

/// It stays open through a restart, so clients wait in its queue and are not refused.
pub fn passed_socket() -> Result<Option<UnixListener>> {
    let adopt = |socket| {
        let socket = std::os::unix::net::UnixListener::from(socket);
        // A TCP socket would have no TLS, and no uid to know a caller by.
        socket.local_addr().context("it must be a Unix socket; for TCP, use [remote]")?;
        socket.set_nonblocking(true)?;
        anyhow::Ok(UnixListener::from_std(socket)?)
    };
    sys::take_passed_socket()?.map(adopt).transpose().context("take the socket that systemd has passed")
}

pub fn announce(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Stops if the runtime is wedged, or the table of Runs stays locked. A slow disk is no cause for a kill.
pub async fn feed_watchdog(gate: &Gate) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        let runs = gate.runs.clone();
        if let Ok(count) = tokio::spawn(async move { runs.all().len() }).await {
            let state = if gate.is_draining() { "Draining" } else { "Serving" };
            announce(NotifyState::Status(&format!("{state}; live Runs: {count}")));
            announce(NotifyState::Watchdog);
        }
        tokio::time::sleep(limit / 4).await;
    }
}
