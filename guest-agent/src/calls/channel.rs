//! The agent's end of a call's pipe or terminal, and how the agent reads and writes it.
//!
//! The main thread only polls a pipe, which takes no lock. It leaves every read, write and close to
//! `pipe_workers`. A terminal honors `O_NONBLOCK`, so the main thread reads and writes that itself.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::pipe::{fcntl_getpipe_size, fcntl_setpipe_size};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::sleep;

use super::pipe_workers::{self, Job};
use crate::sys;

/// The most bytes in one read or write, unless the pipe has been enlarged.
pub const TRANSFER_BYTES: usize = 64 << 10;
/// The size to which a pipe is enlarged once a read has found it full. Each read costs a round trip to a
/// worker, so bulk output needs larger reads.
const LARGE_PIPE_BYTES: usize = 256 << 10;
/// How often a channel is tried if its readiness is misleading, as it is once the call has closed its end
/// and opened it again.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// These bound the agent's memory. The first limits the enlarged pipes, and the second the reads in progress.
static LARGE_PIPES: Semaphore = Semaphore::const_new(8);
static READS: Semaphore = Semaphore::const_new(32);

/// The agent's end of a pipe or a terminal.
#[derive(Clone)]
pub struct Channel {
    descriptor: Arc<Descriptor>,
    is_pipe: bool,
}

/// A descriptor that a worker closes.
struct Descriptor {
    /// This is `None` only during the drop.
    fd: Option<AsyncFd<OwnedFd>>,
    /// This is set if the descriptor is an enlarged pipe.
    large: OnceLock<SemaphorePermit<'static>>,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(fd) = self.fd.take() {
            pipe_workers::submit(Job::Close(fd.into_inner()));
        }
    }
}

impl Channel {
    pub fn pipe(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { is_pipe: true, ..Self::terminal(fd)? })
    }

    pub fn terminal(fd: OwnedFd) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        let descriptor = Descriptor { fd: Some(sys::register(fd)?), large: OnceLock::new() };
        Ok(Self { descriptor: Arc::new(descriptor), is_pipe: false })
    }

    fn fd(&self) -> &AsyncFd<OwnedFd> {
        self.descriptor.fd.as_ref().expect("a channel keeps its descriptor open")
    }

    /// Returns which of `events` hold now, and any hangup or error.
    fn poll(&self, events: PollFlags) -> PollFlags {
        let mut entries = [PollFd::new(self, events)];
        let polled = rustix::io::retry_on_intr(|| poll(&mut entries, Some(&Timespec::default())));
        // If polling fails, the read or write itself shows whether the channel is ready.
        polled.map_or(events, |_| entries[0].revents())
    }

    pub fn has_data(&self) -> bool {
        self.poll(PollFlags::IN).contains(PollFlags::IN)
    }

    /// Returns whether the other end is closed and nothing is left to read. The second poll is needed because
    /// the first can miss data that was written just before the hangup.
    pub fn is_at_end(&self) -> bool {
        self.poll(PollFlags::IN) == PollFlags::HUP && !self.has_data()
    }

    /// Returns whether the other end is closed. There may still be data to read.
    pub fn is_closed(&self) -> bool {
        self.poll(PollFlags::empty()).contains(PollFlags::HUP)
    }

    /// Waits until the channel can be read or written, or its other end is closed.
    ///
    /// Tokio's readiness can be out of date, so it is confirmed. Otherwise a worker would wait for the lock
    /// of a pipe that has nothing to transfer.
    pub async fn ready(&self, interest: Interest) -> io::Result<()> {
        let events = if interest.is_readable() { PollFlags::IN } else { PollFlags::OUT };
        loop {
            let mut guard = self.fd().ready(interest).await?;
            if !self.poll(events).is_empty() {
                return Ok(());
            }
            // Tokio takes a hangup as final, and reports the descriptor as ready from then on. But a call can
            // reopen its end through /proc. This loop would then spin, and no timeout would be enforced.
            let was_closed = guard.ready().is_read_closed() || guard.ready().is_write_closed();
            guard.clear_ready();
            if was_closed {
                sleep(RETRY_INTERVAL).await;
            }
        }
    }

    /// Reads once, with the result of [`Pending::finish`]. It returns fewer than [`TRANSFER_BYTES`] only if
    /// it has emptied the channel, and no bytes at end-of-file.
    pub async fn read(&self) -> Option<io::Result<Vec<u8>>> {
        let _permit = READS.acquire().await;
        let large = &self.descriptor.large;
        let size = if large.get().is_some() { LARGE_PIPE_BYTES } else { TRANSFER_BYTES };
        let outcome = self.start(Interest::READABLE, Vec::with_capacity(size)).finish().await?;
        if self.is_pipe
            && outcome.as_ref().is_ok_and(|bytes| bytes.len() == TRANSFER_BYTES)
            && let Ok(permit) = LARGE_PIPES.try_acquire()
        {
            let _ = large.set(permit);
        }
        Some(outcome)
    }

    /// Starts a write of as much of `data` as fits.
    pub fn write(&self, data: &[u8]) -> Pending {
        self.start(Interest::WRITABLE, data[..data.len().min(TRANSFER_BYTES)].to_vec())
    }

    fn start(&self, direction: Interest, bytes: Vec<u8>) -> Pending {
        let (reply, outcome) = oneshot::channel();
        let mut transfer = Transfer { channel: self.clone(), direction, bytes, reply };
        if self.is_pipe {
            pipe_workers::submit(Job::Transfer(transfer));
        } else {
            let outcome = transfer.perform();
            transfer.reply(outcome);
        }
        Pending(outcome)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd().as_fd()
    }
}

/// A read or write that has been started. It takes place even if this value is dropped.
pub struct Pending(oneshot::Receiver<io::Result<Vec<u8>>>);

impl Pending {
    /// Returns the bytes that were transferred, or `None` if the channel was not ready after all. If this
    /// future is dropped early, the method can be called again.
    pub async fn finish(&mut self) -> Option<io::Result<Vec<u8>>> {
        let outcome = (&mut self.0).await.ok()?;
        let would_block = outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        (!would_block).then_some(outcome)
    }
}

/// Pauses before the next attempt at a channel that was not ready after all.
pub async fn back_off() {
    sleep(RETRY_INTERVAL).await;
}

/// One read or write, in the form in which a worker receives it.
pub struct Transfer {
    channel: Channel,
    direction: Interest,
    bytes: Vec<u8>,
    reply: oneshot::Sender<io::Result<Vec<u8>>>,
}

impl Transfer {
    /// Makes the system calls, and leaves the transferred bytes in `bytes`. This must neither allocate nor
    /// free memory, for the reason that `pipe_workers` gives.
    pub fn perform(&mut self) -> rustix::io::Result<()> {
        let Self { channel, bytes, .. } = self;
        if self.direction.is_writable() {
            return rustix::io::write(&*channel, bytes).map(|count| bytes.truncate(count));
        }
        // One read returns only a part of what a terminal holds, or a pipe in packet mode.
        loop {
            match rustix::io::read(&*channel, spare_capacity(bytes)) {
                Ok(1..) if bytes.len() < bytes.capacity() && channel.has_data() => {}
                Err(error) if bytes.is_empty() => return Err(error),
                _ => break,
            }
        }
        if channel.descriptor.large.get().is_some()
            && fcntl_getpipe_size(&*channel).is_ok_and(|size| size < LARGE_PIPE_BYTES)
        {
            // If the kernel refuses, the reads merely stay small.
            let _ = fcntl_setpipe_size(&*channel, LARGE_PIPE_BYTES);
        }
        Ok(())
    }

    pub fn reply(self, outcome: rustix::io::Result<()>) {
        let _ = self.reply.send(outcome.map(|()| self.bytes).map_err(Into::into));
    }
}
