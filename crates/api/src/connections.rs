//! Accepts connections on the Unix socket and over TLS, and hands them to the gRPC server as one stream. Each
//! connection carries its peer's credentials, which the middleware uses to identify the caller.

mod slots;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::transport::server::Connected;

use self::slots::{MAX_OPEN, Slots};
pub use self::slots::{MAX_REMOTE, RemoteConnection};
use sandboxd_config::LiveConfig;
use sandboxd_gate::Credentials;

const KEEPALIVE: Duration = Duration::from_secs(60);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A remote connection on which no caller has been identified is closed after this time.
const UNIDENTIFIED_TIMEOUT: Duration = Duration::from_secs(30);
/// Such a connection is also closed after this many requests.
const MAX_UNIDENTIFIED_REQUESTS: u64 = 32;

trait Io: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

/// What is known about the other end of a connection.
#[derive(Clone)]
pub struct Peer {
    /// The peer's uid or certificates. There is no token here, because each request carries its own.
    pub credentials: Credentials,
    /// The connection's entry in the table of remote connections. Absent for a local connection.
    pub remote_connection: Option<Arc<RemoteConnection>>,
}

pub struct Connection {
    io: Pin<Box<dyn Io>>,
    peer: Peer,
    /// Absent for a local connection.
    deadlines: Option<Deadlines>,
}

/// The events that make the daemon close a remote connection.
struct Deadlines {
    unidentified_timeout: Pin<Box<Sleep>>,
    eviction: Pin<Box<WaitForCancellationFutureOwned>>,
}

/// Returns the stream of all incoming connections. A remote connection appears once its TLS handshake is
/// complete.
pub fn accept(
    local: UnixListener,
    remote: Option<TcpListener>,
    config: LiveConfig,
) -> impl Stream<Item = io::Result<Connection>> {
    let local = UnixListenerStream::new(local).filter_map(skip_accept_error).map(|stream| {
        let credentials = Credentials::Local(stream.peer_cred().ok().map(|peer| peer.uid()));
        Connection {
            io: Box::pin(stream),
            peer: Peer { credentials, remote_connection: None },
            deadlines: None,
        }
    });
    let slots = Arc::<Slots>::default();
    let remote = stream::iter(remote)
        .flat_map(TcpListenerStream::new)
        .filter_map(skip_accept_error)
        // Each handshake runs in its own task, so that its cryptography does not delay accepting other
        // connections.
        .map(move |stream| tokio::spawn(accept_tls(stream, config.clone(), slots.clone())))
        .buffer_unordered(MAX_OPEN + 1)
        .filter_map(async |accepted| accepted.ok().flatten());
    stream::select(local, remote).map(Ok)
}

/// Logs a failed `accept` and waits a moment. Running out of file descriptors must neither stop the daemon
/// nor make it spin.
async fn skip_accept_error<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        tracing::warn!(%error, "cannot accept a connection");
        sleep(Duration::from_millis(100)).await;
    }
    accepted.ok()
}

/// Registers a remote connection and performs its TLS handshake. Returns `None` if that fails.
async fn accept_tls(stream: TcpStream, config: LiveConfig, slots: Arc<Slots>) -> Option<Connection> {
    let from = stream.peer_addr().ok()?;
    let remote_connection = slots.accept(from.ip());
    stream.set_nodelay(true).ok()?;
    // Keepalive detects a peer that has vanished, which would otherwise hold its slot and its open requests
    // forever.
    SockRef::from(&stream)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 6))
        .ok()?;
    let config = config.get();
    let (remote, eviction) = (config.remote.as_ref()?, remote_connection.eviction());
    remote.report_expired_revocations();
    let handshake = TlsAcceptor::from(remote.tls.clone()).accept(stream);
    let stream = eviction
        .run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, handshake))
        .await?
        .ok()?
        .inspect_err(|error| tracing::debug!(%from, %error, "TLS failed"))
        .ok()?;
    let credentials = Credentials::Remote {
        certificates: stream.get_ref().1.peer_certificates().unwrap_or_default().into(),
        token: None,
    };
    let peer = Peer { credentials, remote_connection: Some(remote_connection.into()) };
    let deadlines = Deadlines {
        unidentified_timeout: Box::pin(sleep(UNIDENTIFIED_TIMEOUT)),
        eviction: Box::pin(eviction.cancelled_owned()),
    };
    Some(Connection { io: Box::pin(stream), peer, deadlines: Some(deadlines) })
}

impl Connection {
    /// Returns the socket. Fails if the connection was evicted, or if no caller was identified on it within
    /// the limits on time and requests.
    fn io(&mut self, context: &mut Context) -> io::Result<Pin<&mut dyn Io>> {
        if let (Some(Deadlines { unidentified_timeout, eviction }), Some(remote_connection)) =
            (&mut self.deadlines, &self.peer.remote_connection)
        {
            let is_overdue = !remote_connection.has_slot()
                && (unidentified_timeout.as_mut().poll(context).is_ready()
                    || remote_connection.requests() > MAX_UNIDENTIFIED_REQUESTS);
            if is_overdue || eviction.as_mut().poll(context).is_ready() {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        Ok(self.io.as_mut())
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.io(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.io(context)?.poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        data: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.io(context)?.poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.io(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.io(context)?.poll_shutdown(context)
    }
}
