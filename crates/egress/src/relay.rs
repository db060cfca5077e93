//! Moves bytes between two TCP sockets for `connection.rs`. Bulk data is spliced inside the kernel, so it
//! uses none of the daemon's memory.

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

use super::ConnectionError;
use super::meter::Meter;

const BATCH_BYTES: usize = 1 << 20;
/// The idle time before TCP keepalive starts, which detects a peer that vanished without closing.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

/// Sets the options of a relayed socket. Until [`finish`] is called, closing the socket sends a reset. A
/// truncated stream therefore never looks complete, even if the daemon is killed.
pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE_IDLE)?;
    Ok(sockopt::set_socket_linger(stream, Some(Duration::ZERO))?)
}

/// Waits until all buffered data has been sent, and then shuts down the write side. It waits because a closed
/// socket would keep unsent data in kernel memory that no cap counts.
pub async fn finish(stream: &TcpStream) -> io::Result<()> {
    poll_fn(|context| poll_finish(stream, context)).await
}

pub fn poll_finish(stream: &TcpStream, context: &mut Context) -> Poll<io::Result<()>> {
    // With this option, the socket is writable only when it has no unsent data.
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

/// Splices `count` bytes from one socket to the other. Returns false if the stream ends first.
pub async fn splice_bytes(
    from: &TcpStream,
    to: &TcpStream,
    mut count: u64,
    meter: &Meter,
) -> Result<bool, ConnectionError> {
    // The pipe is closed whenever the connection is idle.
    let mut pipe: Option<(OwnedFd, OwnedFd)> = None;
    while count > 0 {
        from.readable().await?;
        let (read_end, write_end) = &*match &mut pipe {
            Some(pipe) => pipe,
            none => none.insert(open_pipe()?),
        };
        let fill = || {
            Ok(splice(
                from,
                None,
                write_end,
                None,
                count.min(BATCH_BYTES as u64) as usize,
                SpliceFlags::NONBLOCK,
            )?)
        };
        let mut in_pipe = match from.try_io(Interest::READABLE, fill) {
            Ok(0) => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                pipe = None;
                continue;
            }
            filled => filled?,
        };
        meter.charge(in_pipe as u64)?;
        count -= in_pipe as u64;
        while in_pipe > 0 {
            let drain = || Ok(splice(read_end, None, to, None, in_pipe, SpliceFlags::NONBLOCK)?);
            in_pipe -=
                to.async_io(Interest::WRITABLE, drain).await.map_err(|_| ConnectionError::WriteClosed)?;
        }
        tokio::task::consume_budget().await;
    }
    Ok(true)
}

/// Charges `bytes` to the meter, and writes all of them.
pub async fn send(mut bytes: &[u8], to: &TcpStream, meter: &Meter) -> Result<(), ConnectionError> {
    meter.charge(bytes.len() as u64)?;
    while !bytes.is_empty() {
        let write = || Ok(rustix::net::send(to, bytes, rustix::net::SendFlags::NOSIGNAL)?);
        bytes = &bytes
            [to.async_io(Interest::WRITABLE, write).await.map_err(|_| ConnectionError::WriteClosed)?..];
    }
    Ok(())
}

/// Waits for data, and appends it to `buffer`. Returns false at the end of the stream.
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
    let (read_end, write_end) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // A failure is ignored, because a smaller pipe is only slower.
    let _ = pipe::fcntl_setpipe_size(&write_end, BATCH_BYTES);
    Ok((read_end, write_end))
}
