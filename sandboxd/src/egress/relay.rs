//! Moves bytes between two sockets inside the kernel, so that a connection takes none of the daemon's memory.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use rustix::pipe::{self, PipeFlags, SpliceFlags, splice};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::Stop;
use super::meter::Meter;

const BATCH_BYTES: usize = 1 << 20;
/// Finds an end that has gone without a word.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Until [`finish`], closing it is a reset. So no cut stream passes for a whole one, even if the daemon is killed.
pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    Ok(sockopt::set_socket_linger(stream, Some(Duration::ZERO))?)
}

/// Says that all has been sent, once it has. A closed socket would keep the rest in memory that no cap counts.
pub async fn finish(stream: &TcpStream) -> io::Result<()> {
    poll_fn(|context| poll_finish(stream, context)).await
}

pub fn poll_finish(stream: &TcpStream, context: &mut Context) -> Poll<io::Result<()>> {
    // From now on it is writable only with nothing unsent.
    SockRef::from(stream).set_tcp_notsent_lowat(1)?;
    let is_empty = || match poll(&mut [PollFd::new(stream, PollFlags::OUT)], Some(&Timespec::default()))? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    };
    loop {
        ready!(stream.poll_write_ready(context))?;
        if stream.try_io(Interest::WRITABLE, is_empty).is_ok() {
            sockopt::set_socket_linger(stream, None)?;
            return Poll::Ready(Ok(rustix::net::shutdown(stream, rustix::net::Shutdown::Write)?));
        }
    }
}

/// Passes on `count` bytes. Returns false if the stream ends first.
pub async fn pass(from: &TcpStream, to: &TcpStream, mut count: u64, meter: &Meter) -> Result<bool, Stop> {
    // An idle connection has none.
    let mut pipe: Option<(OwnedFd, OwnedFd)> = None;
    while count > 0 {
        from.readable().await?;
        let (out, into) = &*match &mut pipe {
            Some(pipe) => pipe,
            none => none.insert(open_pipe()?),
        };
        let fill = || {
            Ok(splice(from, None, into, None, count.min(BATCH_BYTES as u64) as usize, SpliceFlags::NONBLOCK)?)
        };
        let mut held = match from.try_io(Interest::READABLE, fill) {
            Ok(0) => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                pipe = None;
                continue;
            }
            filled => filled?,
        };
        meter.charge(held as u64)?;
        count -= held as u64;
        while held > 0 {
            let drain = || Ok(splice(out, None, to, None, held, SpliceFlags::NONBLOCK)?);
            held -= to.async_io(Interest::WRITABLE, drain).await.map_err(|_| Stop::Unheard)?;
        }
        tokio::task::consume_budget().await;
    }
    Ok(true)
}

pub async fn send(mut bytes: &[u8], to: &TcpStream, meter: &Meter) -> Result<(), Stop> {
    meter.charge(bytes.len() as u64)?;
    while !bytes.is_empty() {
        let write = || Ok(rustix::net::send(to, bytes, rustix::net::SendFlags::NOSIGNAL)?);
        bytes = &bytes[to.async_io(Interest::WRITABLE, write).await.map_err(|_| Stop::Unheard)?..];
    }
    Ok(())
}

/// Adds what has come to `buffer`. Returns false at the end.
pub async fn receive(from: &TcpStream, buffer: &mut Vec<u8>) -> io::Result<bool> {
    let read = || {
        let mut chunk = [0; 16 << 10];
        let length = rustix::io::read(from, &mut chunk)?;
        buffer.extend(&chunk[..length]);
        Ok(length > 0)
    };
    from.async_io(Interest::READABLE, read).await
}

fn open_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (out, into) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // A smaller one is only slower.
    let _ = pipe::fcntl_setpipe_size(&into, BATCH_BYTES);
    Ok((out, into))
}
