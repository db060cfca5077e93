//! The context of one pull, import, export, commit or build: its limits, and whether it has been canceled.
//!
//! A job runs on a thread that may block, and reaches async code through this file. This file also makes new
//! layers, so that every job leaves the same room on the disk.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::runtime::Handle;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use sandboxd_backend::image::{Images, WorkDir};
use sandboxd_config::ImageLimits;
use sandboxd_layers::{Changes, Scratch};
use sandboxd_model::units::MIB;
use sandboxd_model::{Digest, Error, Reason, Result};
use sandboxd_worker::Limits;

/// The free space that a job must leave beyond what is reserved for Runs, because the data that it has
/// written may not have reached the disk yet.
const SPACE_MARGIN_BYTES: u64 = 256 * MIB;
const CLAIM_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// A callback that fails unless the given number of bytes is free, beyond the space that is reserved for
/// Runs.
pub type SpaceCheck = Arc<dyn Fn(u64) -> Result<()> + Send + Sync>;

/// The context of one job. Its methods block.
#[derive(Clone)]
pub struct Job {
    pub images: Arc<Images>,
    pub limits: ImageLimits,
    /// Canceled when the caller has gone away or the time limit has passed.
    pub canceled: CancellationToken,
    runtime: Handle,
    check_space: SpaceCheck,
}

/// A blocking reader of an async stream of bytes. It fails when the job is canceled.
pub struct StreamReader<'a> {
    job: &'a Job,
    chunks: BoxStream<'a, Result<Bytes>>,
    chunk: Bytes,
}

impl Job {
    /// This must be called within the async runtime.
    pub fn new(images: Arc<Images>, limits: ImageLimits, check_space: SpaceCheck) -> Self {
        Self { images, limits, canceled: CancellationToken::new(), runtime: Handle::current(), check_space }
    }

    pub fn check_not_canceled(&self) -> Result<()> {
        if self.canceled.is_cancelled() { Err(canceled_error()) } else { Ok(()) }
    }

    /// Fails if the job has been canceled or the disk is too full. Whatever writes must call this at
    /// intervals.
    pub fn check(&self) -> Result<()> {
        self.check_not_canceled()?;
        self.images.library.make_disk_room(0)?;
        (self.check_space)(SPACE_MARGIN_BYTES + self.images.library.promised_bytes())
    }

    /// Blocks until `work` completes. Fails if the job is canceled first.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(self.canceled.run_until_cancelled(work)).ok_or_else(canceled_error)
    }

    pub fn reader<'a>(&'a self, chunks: impl Stream<Item = Result<Bytes>> + Send + 'a) -> StreamReader<'a> {
        StreamReader { job: self, chunks: Box::pin(chunks.fuse()), chunk: Bytes::new() }
    }

    /// Returns the limits of one image, with nothing used.
    pub fn worker_limits(&self) -> Limits {
        Limits::new(self.limits.max_size, self.limits.max_entries)
    }

    /// Makes a scratch overlay on the layers `lower`, with room for as much as an image may have.
    pub fn scratch(&self, work: &WorkDir, lower: &[OwnedFd]) -> Result<Scratch> {
        self.check()?;
        Ok(Scratch::new(&work.path, lower, self.limits.max_size, self.limits.max_entries)?)
    }

    /// Adds `changes` to the library as the layer `key`, which `work` then keeps.
    pub fn store_changes(&self, work: &WorkDir, key: Digest, changes: &Changes) -> Result<()> {
        let (bytes, path) = (changes.bytes()?, work.new_path());
        self.check_not_canceled()?;
        self.images.library.with_disk_room(bytes, || {
            (self.check_space)(self.images.library.promised_bytes())?;
            changes.seal(&path)
        })?;
        Ok(self.images.library.add_layer(work, key, &path)?)
    }
}

/// Waits until no other job, in any process, holds the work folder for `purpose`, and takes it.
pub async fn claim(images: &Images, purpose: Digest) -> Result<WorkDir> {
    loop {
        match block_in_place(|| images.library.try_claim(purpose))? {
            Some(work) => return Ok(work),
            None => tokio::time::sleep(CLAIM_RETRY_INTERVAL).await,
        }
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

fn canceled_error() -> Error {
    Error::new(Reason::UploadIncomplete, "its caller has left")
}
