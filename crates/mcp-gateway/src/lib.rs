//! Serves MCP servers over Streamable HTTP, as an OAuth resource server. It needs no privileges, and reaches
//! each server through the trait in `servers`.
//!
//! `routing` takes each request through these steps:
//! 1. `address` checks the `Host` and `Origin` headers, and `resource` reads the path.
//! 2. `issuer` verifies the token, with the keys from `issuer_keys` or `own_key`.
//! 3. `subjects` applies the limits of the token's user, and `body` reads the message.
//! 4. `scopes` checks that the token allows the message.
//! 5. `stateless` handles the 2026-07-28 revision, and `handshake` the earlier ones. Both find a `session` in
//!    `sessions`, and send it the message. `capacity` starts the server of a new session.
//! 6. `streams` passes each message from the server to its request, and `response` sends it to the client.

mod address;
mod body;
mod capacity;
mod handshake;
mod headers;
mod issuer;
mod issuer_keys;
mod own_key;
mod param_headers;
mod refusal;
mod resource;
mod response;
mod routing;
mod scopes;
mod servers;
mod session;
mod sessions;
mod stateless;
mod streams;
mod subjects;

use std::sync::Arc;
use std::time::Duration;

pub use sandboxd_http_server::{Listener, TlsFiles};
use tokio::signal::unix::{SignalKind, signal};
pub use url::Url;

pub use self::address::{Address, parse_origin};
pub use self::issuer::Issuer;
pub use self::own_key::OwnKey;
pub use self::resource::Resource;
pub use self::servers::{Channels, ConnectError, LARGE_LINE_BYTES, Servers};
pub use self::sessions::SessionLimits;
use self::sessions::Sessions;
use self::subjects::Subjects;

/// A connection is closed if its client accepts no data for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct Settings {
    pub address: Address,
    pub issuer: Issuer,
    /// Whether a client that has no token is told to request a whole resource, and not only to connect.
    pub requests_full_scope: bool,
    pub max_body_bytes: usize,
    pub sessions: SessionLimits,
}

struct Gateway {
    settings: Settings,
    subjects: Subjects,
    sessions: Sessions,
}

/// Serves requests until SIGTERM or SIGINT, and then ends every session.
pub async fn serve(listener: Listener, settings: Settings, servers: Arc<dyn Servers>) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    listener.set_stall_timeout(STALL_TIMEOUT)?;
    let sessions = Sessions::new(servers, settings.sessions);
    let gateway = Arc::new(Gateway { settings, subjects: Subjects::default(), sessions });
    let sweep = async {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            gateway.sessions.sweep();
            gateway.subjects.sweep();
        }
    };
    tokio::select! {
        () = listener.serve(gateway.clone()) => {}
        () = gateway.settings.issuer.keep_keys_current() => {}
        () = sweep => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    // If this takes too long, the daemon destroys what is left once it notices that the gateway has gone.
    _ = tokio::time::timeout(STOP_TIMEOUT, gateway.sessions.end_all()).await;
    Ok(())
}
