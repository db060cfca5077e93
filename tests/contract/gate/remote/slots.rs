//! Tests that silent connections to the remote listener do not lock out other callers.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpSocket;

use super::*;

/// The number of silent connections. It exceeds the daemon's 2,048 slots plus its 64 extra connections.
const SILENT_CONNECTIONS: usize = 2200;

#[tokio::test]
async fn silent_connections_neither_block_new_callers_nor_evict_identified_ones() {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit }).unwrap();
    let authority = Authority::start();
    let _daemon = Daemon::with_config(&authority.config());
    let earlier = authority.client_for("acme", "alice", "");
    let run = earlier.create(Default::default()).await.unwrap();
    let call_id = run.start(argv(&["sleep", "3000"])).await;
    let attached = run.attach(&call_id, 0).await;

    // The second address is also the real callers' address, as if all connections came through one proxy.
    for source in ["127.0.0.2:0", "127.0.0.1:0"] {
        let mut silent = Vec::new();
        for count in 0..SILENT_CONNECTIONS {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind(source.parse().unwrap()).unwrap();
            silent.push(socket.connect("127.0.0.1:7443".parse().unwrap()).await.unwrap());
            // A handshake completes only after the earlier connections have been accepted, so this request
            // keeps the listener's backlog from overflowing.
            if count % 100 == 0 {
                whoami(&authority.client_for("acme", "bob", ""), None).await.unwrap();
            }
        }
        whoami(&authority.client_for("acme", "bob", ""), None).await.unwrap();
    }
    run.cancel(&call_id).await;
    assert_eq!(attached.finish().await.result.ending(), Ending::Canceled);
}
