//! The daemon's connections, on its socket and over TLS, each with what is known of who is at its other end.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tonic::transport::server::Connected;

use crate::config::Live;
use crate::gate::Credentials;
use crate::model::lock;

/// So that the network cannot take the descriptors that Runs and local callers need.
pub const MAX_REMOTE: usize = 2048;
/// These are kept only to be told that there is no room. Any more are closed with no word.
const MAX_SURPLUS: usize = 64;
const KEEPALIVE: Duration = Duration::from_secs(60);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
/// How long a remote connection lasts, and for how many requests, unless someone is identified on it.
const STRANGER_PATIENCE: Duration = Duration::from_secs(30);
const STRANGER_REQUESTS: u64 = 32;

trait Io: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

#[derive(Clone)]
pub struct Peer {
    /// With no token, because each request has its own.
    pub credentials: Credentials,
    pub standing: Arc<Standing>,
    /// Absent for a local one.
    pub seat: Option<Arc<Seat>>,
}

/// A remote connection's share of [`MAX_REMOTE`].
pub struct Seat {
    all: Arc<Semaphore>,
    own: OnceLock<OwnedSemaphorePermit>,
    /// Held until it has its own.
    surplus: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Seat {
    /// Whether it has one, or can take one now.
    pub fn secure(&self) -> bool {
        if self.own.get().is_none()
            && let Ok(permit) = self.all.clone().try_acquire_owned()
        {
            self.own.get_or_init(|| permit);
            lock(&self.surplus).take();
        }
        self.own.get().is_some()
    }
}

#[derive(Default)]
pub struct Standing {
    pub is_identified: AtomicBool,
    pub requests: AtomicU64,
}

pub struct Connection {
    io: Pin<Box<dyn Io>>,
    peer: Peer,
    /// Only a remote one has it.
    patience: Option<Pin<Box<Sleep>>>,
}

pub fn accept(
    local: UnixListener,
    remote: Option<TcpListener>,
    config: Live,
) -> impl Stream<Item = io::Result<Connection>> {
    let local = UnixListenerStream::new(local).filter_map(survive).map(|stream| {
        let credentials = Credentials::Local(stream.peer_cred().ok().map(|peer| peer.uid()));
        Connection {
            io: Box::pin(stream),
            peer: Peer { credentials, standing: Arc::default(), seat: None },
            patience: None,
        }
    });
    let slots = [MAX_REMOTE, MAX_SURPLUS].map(|count| Arc::new(Semaphore::new(count)));
    let remote = stream::iter(remote)
        .flat_map(TcpListenerStream::new)
        .filter_map(survive)
        // In tasks of their own, so that their cryptography does not hold up the accepting of others.
        .map(move |stream| tokio::spawn(greet(stream, config.clone(), slots.clone())))
        .buffer_unordered(MAX_REMOTE + MAX_SURPLUS + 1)
        .filter_map(async |greeted| greeted.ok().flatten());
    stream::select(local, remote).map(Ok)
}

/// Running out of descriptors must neither end the daemon nor make it spin.
async fn survive<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        tracing::warn!(%error, "cannot accept a connection");
        sleep(Duration::from_millis(100)).await;
    }
    accepted.ok()
}

async fn greet(stream: TcpStream, config: Live, [slots, surplus]: [Arc<Semaphore>; 2]) -> Option<Connection> {
    let seat = Seat { all: slots, own: OnceLock::new(), surplus: Mutex::default() };
    if !seat.secure() {
        *lock(&seat.surplus) = Some(surplus.try_acquire_owned().ok()?);
    }
    let from = stream.peer_addr().ok()?;
    stream.set_nodelay(true).ok()?;
    // A peer that has gone without a word must not keep its slot and its calls for good.
    SockRef::from(&stream)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 6))
        .ok()?;
    let handshake = TlsAcceptor::from(config.get().remote.as_ref()?.tls.clone()).accept(stream);
    let stream = timeout(HANDSHAKE_PATIENCE, handshake)
        .await
        .ok()?
        .inspect_err(|error| tracing::debug!(%from, %error, "TLS failed"))
        .ok()?;
    let credentials = Credentials::Remote {
        certificates: stream.get_ref().1.peer_certificates().unwrap_or_default().into(),
        token: None,
    };
    let peer = Peer { credentials, standing: Arc::default(), seat: Some(seat.into()) };
    Some(Connection { io: Box::pin(stream), peer, patience: Some(Box::pin(sleep(STRANGER_PATIENCE))) })
}

impl Connection {
    /// Its socket, unless a stranger has had it for too long.
    fn io(&mut self, context: &mut Context) -> io::Result<Pin<&mut dyn Io>> {
        if let Some(patience) = &mut self.patience
            && !self.peer.standing.is_identified.load(Relaxed)
            && (patience.as_mut().poll(context).is_ready()
                || self.peer.standing.requests.load(Relaxed) > STRANGER_REQUESTS)
        {
            return Err(io::ErrorKind::TimedOut.into());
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
