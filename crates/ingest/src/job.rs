//! The context of one pull or import: its limits, its progress, and whether it has been canceled.
//!
//! `ingest` creates a [`Job`]. The job runs on a thread that may block, and reaches async code through this
//! file.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use sandboxd_config::ImageLimits;
use sandboxd_host::state_dir;
use sandboxd_model::units::{MIB, format_size};
use sandboxd_model::{Error, Reason, Result};

/// The free space that a job must leave on the disk. It is twice what is reserved for the store, because
/// unpacked data may not have reached the disk yet.
const DISK_RESERVE: u64 = 512 * MIB;
const SPACE_CHECK_INTERVAL_BYTES: u64 = 16 * MIB;
/// The disk space that the smallest file takes.
const BLOCK_BYTES: u64 = 4096;

/// How many bytes of an image's layers have been received, and how many there are.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub done_bytes: u64,
    pub total_bytes: u64,
}

/// A callback that fails unless the given number of bytes is free, beyond the space that is reserved for
/// Runs.
pub type SpaceCheck = Arc<dyn Fn(u64) -> Result<()> + Send + Sync>;

/// The context of one pull or import.
#[derive(Clone)]
pub struct Job {
    pub limits: ImageLimits,
    pub progress: watch::Sender<Progress>,
    /// Canceled when the caller has gone away or the time limit has passed.
    pub canceled: CancellationToken,
    pub runtime: Handle,
    /// A folder on the disk that the job writes to, which is used to measure the free space.
    pub dir: PathBuf,
    pub check_space: SpaceCheck,
}

/// Counts what is unpacked against a job's limits.
pub struct Meter<'a> {
    job: &'a Job,
    bytes: Cell<u64>,
    entries: Cell<u64>,
    /// The number of written bytes at which the free space is next checked.
    next_space_check: Cell<u64>,
}

/// A reader that counts every byte against a [`Meter`].
pub struct MeteredReader<'a, R>(pub R, pub &'a Meter<'a>);

/// A blocking reader of an async stream of bytes. It fails when the job is canceled.
pub struct StreamReader<'a> {
    job: &'a Job,
    chunks: Pin<Box<dyn Stream<Item = Result<Bytes>> + 'a>>,
    chunk: Bytes,
}

impl Job {
    pub fn check_not_canceled(&self) -> Result<()> {
        if self.canceled.is_cancelled() { Err(canceled_error()) } else { Ok(()) }
    }

    /// Blocks until `work` completes. Fails if the job is canceled first.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(self.canceled.run_until_cancelled(work)).ok_or_else(canceled_error)
    }

    pub fn reader<'a>(&'a self, chunks: impl Stream<Item = Result<Bytes>> + 'a) -> StreamReader<'a> {
        StreamReader { job: self, chunks: Box::pin(chunks.fuse()), chunk: Bytes::new() }
    }

    pub fn meter(&self) -> Meter<'_> {
        Meter { job: self, bytes: Cell::new(0), entries: Cell::new(0), next_space_check: Cell::new(0) }
    }

    /// Fails if `bytes` is more than `images.max_size`.
    pub fn check_size(&self, bytes: u64) -> Result<()> {
        let limit = self.limits.max_size;
        if bytes > limit { Err(too_large("max_size", format_size(limit))) } else { Ok(()) }
    }
}

impl Meter<'_> {
    /// Fails if `bytes` more would exceed the size limit. This refuses an announced size before the data
    /// arrives.
    pub fn check_fits(&self, bytes: u64) -> Result<()> {
        self.job.check_size(self.bytes.get().saturating_add(bytes))
    }

    pub fn count_entry(&self) -> Result<()> {
        let limit = self.job.limits.max_entries;
        self.entries.set(self.entries.get() + 1);
        if self.entries.get() > limit {
            Err(too_large("max_entries", limit.to_string()))
        } else {
            self.check_periodically()
        }
    }

    pub fn count_bytes(&self, bytes: u64) -> Result<()> {
        self.check_fits(bytes)?;
        self.bytes.set(self.bytes.get() + bytes);
        self.check_periodically()
    }

    /// Fails if the job has been canceled or, at intervals, if the disk is too full.
    fn check_periodically(&self) -> Result<()> {
        let written = self.bytes.get() + self.entries.get() * BLOCK_BYTES;
        if written >= self.next_space_check.get() {
            self.next_space_check.set(written + SPACE_CHECK_INTERVAL_BYTES);
            if state_dir::free_and_total_bytes(&self.job.dir).map_err(anyhow::Error::from)?.0 < DISK_RESERVE {
                let problem = "the disk with the daemon's state has no room for this image; prune some, or destroy a Run";
                return Err(Error::new(Reason::StateDiskFull, problem));
            }
            (self.job.check_space)(DISK_RESERVE / 2)?;
        }
        self.job.check_not_canceled()
    }
}

impl<R: Read> Read for MeteredReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.count_bytes(count as u64).map(|()| count).map_err(io::Error::other)
    }
}

impl Read for StreamReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match self.job.wait(self.chunks.next()).and_then(Option::transpose).map_err(io::Error::other)? {
                Some(chunk) => self.chunk = chunk,
                None => return Ok(0),
            }
        }
        let count = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

fn too_large(key: &'static str, limit: String) -> Error {
    let problem = format!("the image is over images.{key}, which is {limit}; the operator can raise that");
    Error::new(Reason::ImageTooLarge, problem).with("limit", format!("images.{key}"))
}

fn canceled_error() -> Error {
    Error::new(Reason::UploadIncomplete, "its caller has left")
}
