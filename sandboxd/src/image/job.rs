//! One pull or import, on a thread that may block: its limits, its progress, and whether anyone still wants it.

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

use crate::config::ImageLimits;
use crate::host::state_dir;
use crate::model::units::{MIB, format_size};
use crate::model::{Error, Reason, Result};

/// Twice what is kept for the store, because what has been unpacked may not have reached the disk yet.
const DISK_RESERVE: u64 = 512 * MIB;
const BYTES_BETWEEN_LOOKS: u64 = 16 * MIB;
/// What the smallest file takes.
const BLOCK_BYTES: u64 = 4096;

/// Of an image's layers, as they come.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub done_bytes: u64,
    pub total_bytes: u64,
}

/// Fails unless so many bytes are free beyond what Runs have been promised.
pub type RoomCheck = Arc<dyn Fn(u64) -> Result<()> + Send + Sync>;

#[derive(Clone)]
pub struct Job {
    pub limits: ImageLimits,
    pub progress: watch::Sender<Progress>,
    pub abandoned: CancellationToken,
    pub runtime: Handle,
    /// On the disk that it fills.
    pub dir: PathBuf,
    pub check_room: RoomCheck,
}

/// Counts what is unpacked against a job's limits.
pub struct Meter<'a> {
    job: &'a Job,
    bytes: Cell<u64>,
    entries: Cell<u64>,
    next_look: Cell<u64>,
}

/// Counts all that is read.
pub struct Metered<'a, R>(pub R, pub &'a Meter<'a>);

/// Reads what comes in on the runtime.
pub struct Pipe<'a> {
    job: &'a Job,
    pieces: Pin<Box<dyn Stream<Item = Result<Bytes>> + 'a>>,
    piece: Bytes,
}

impl Job {
    pub fn check_wanted(&self) -> Result<()> {
        if self.abandoned.is_cancelled() { Err(abandoned()) } else { Ok(()) }
    }

    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.runtime.block_on(self.abandoned.run_until_cancelled(work)).ok_or_else(abandoned)
    }

    pub fn pipe<'a>(&'a self, pieces: impl Stream<Item = Result<Bytes>> + 'a) -> Pipe<'a> {
        Pipe { job: self, pieces: Box::pin(pieces.fuse()), piece: Bytes::new() }
    }

    pub fn meter(&self) -> Meter<'_> {
        Meter { job: self, bytes: Cell::new(0), entries: Cell::new(0), next_look: Cell::new(0) }
    }

    pub fn check_size(&self, bytes: u64) -> Result<()> {
        let limit = self.limits.max_size;
        if bytes > limit { Err(too_large("max_size", format_size(limit))) } else { Ok(()) }
    }
}

impl Meter<'_> {
    /// Refuses what is announced, before it has come.
    pub fn expect(&self, bytes: u64) -> Result<()> {
        self.job.check_size(self.bytes.get().saturating_add(bytes))
    }

    pub fn count_entry(&self) -> Result<()> {
        let limit = self.job.limits.max_entries;
        self.entries.set(self.entries.get() + 1);
        if self.entries.get() > limit {
            Err(too_large("max_entries", limit.to_string()))
        } else {
            self.look()
        }
    }

    pub fn count_bytes(&self, bytes: u64) -> Result<()> {
        self.expect(bytes)?;
        self.bytes.set(self.bytes.get() + bytes);
        self.look()
    }

    fn look(&self) -> Result<()> {
        let written = self.bytes.get() + self.entries.get() * BLOCK_BYTES;
        if written >= self.next_look.get() {
            self.next_look.set(written + BYTES_BETWEEN_LOOKS);
            if state_dir::space(&self.job.dir).map_err(anyhow::Error::from)?.0 < DISK_RESERVE {
                let problem = "the disk with the daemon's state has no room for this image; prune some, or destroy a Run";
                return Err(Error::new(Reason::StateDiskFull, problem));
            }
            (self.job.check_room)(DISK_RESERVE / 2)?;
        }
        self.job.check_wanted()
    }
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.count_bytes(count as u64).map(|()| count).map_err(io::Error::other)
    }
}

impl Read for Pipe<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            match self.job.wait(self.pieces.next()).and_then(Option::transpose).map_err(io::Error::other)? {
                Some(piece) => self.piece = piece,
                None => return Ok(0),
            }
        }
        let count = buffer.len().min(self.piece.len());
        self.piece.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

fn too_large(key: &'static str, limit: String) -> Error {
    let problem = format!("the image is over images.{key}, which is {limit}; the operator can raise that");
    Error::new(Reason::ImageTooLarge, problem).with("limit", format!("images.{key}"))
}

fn abandoned() -> Error {
    Error::new(Reason::UploadIncomplete, "its caller has left")
}
