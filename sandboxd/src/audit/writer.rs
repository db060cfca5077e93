//! The one thread that appends to the log. What has come in since its last write goes out in one.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::chain::Head;
use super::files::{self, HeadFile};
use crate::model::{Entry, Error, Reason, Result, is_out_of_space};

const SEGMENT_BYTES: u64 = 64 << 20;
/// With less than this free, nothing new starts, so that what is under way can still be recorded.
const RESERVE_BYTES: u64 = 16 << 20;
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BATCH: usize = 1024;

pub enum Job {
    Require(Entry, oneshot::Sender<Result<()>>),
    Note(Entry),
    CatchUp { sync: bool, done: oneshot::Sender<()> },
}

/// Counts notes.
#[derive(Default)]
pub struct Backlog {
    pub waiting: AtomicUsize,
    pub dropped: AtomicU64,
}

pub struct Writer {
    pub head: watch::Sender<Head>,
    pub backlog: Arc<Backlog>,
    dir: PathBuf,
    always_syncs: bool,
    /// Absent after a failure that may have left half a line in it.
    segment: Option<File>,
    head_file: HeadFile,
    notes: Vec<Entry>,
    /// When the oldest record was written that may not be on the disk.
    unsynced_since: Option<Instant>,
}

impl Writer {
    pub fn open(dir: &Path, always_syncs: bool) -> anyhow::Result<Self> {
        let (head_file, named) = HeadFile::open(dir)?;
        let (mut segment, mut found, mut torn_bytes) = (None, None, 0);
        for (first, _) in files::segments(dir)?.into_iter().rev() {
            let file = files::open_segment(dir, first)?;
            let (last, cut) = files::mend_end(&file)?;
            (found, torn_bytes) = (last, torn_bytes + cut);
            segment.get_or_insert(file);
            if found.is_some() {
                break;
            }
        }
        // The head file lags by up to a second. If it is ahead, records have been removed.
        let head = found.into_iter().chain(named).max_by_key(|head| head.seq).unwrap_or_default();
        if found.unwrap_or_default() != head {
            tracing::warn!(
                "the audit log does not end with record {}, as it did; run `sandboxd audit verify`",
                head.seq
            );
            segment = None;
        }
        let notes =
            Vec::from_iter((torn_bytes > 0).then(|| Entry::new("audit", "mended").with("bytes", torn_bytes)));
        let backlog = Arc::new(Backlog { waiting: notes.len().into(), ..Backlog::default() });
        let head = watch::Sender::new(head);
        Ok(Self {
            head,
            backlog,
            dir: dir.into(),
            always_syncs,
            segment,
            head_file,
            notes,
            unsynced_since: None,
        })
    }

    /// Returns when no sender is left.
    pub fn serve(mut self, queue: &Receiver<Job>) {
        loop {
            let patience = match self.unsynced_since {
                Some(since) => SYNC_INTERVAL.saturating_sub(since.elapsed()),
                None if self.notes.is_empty() => Duration::MAX,
                None => SYNC_INTERVAL,
            };
            let first = queue.recv_timeout(patience);
            let is_last = matches!(first, Err(RecvTimeoutError::Disconnected));
            self.work(first.into_iter().chain(queue.try_iter().take(MAX_BATCH)));
            if is_last {
                return;
            }
        }
    }

    fn work(&mut self, jobs: impl Iterator<Item = Job>) {
        let (mut required, mut waiters, mut catching_up, mut must_sync) = (vec![], vec![], vec![], false);
        for job in jobs {
            match job {
                Job::Note(entry) => self.notes.push(entry),
                Job::Require(entry, done) => {
                    required.push(entry);
                    waiters.push(done);
                }
                Job::CatchUp { sync, done } => {
                    must_sync |= sync;
                    catching_up.push(done);
                }
            }
        }
        // In this order, so that no action is on record before the ending of one that came before it.
        let outcome = self.write_notes().and_then(|()| self.write_required(&required)).map_err(explain);
        waiters.into_iter().for_each(|waiter| _ = waiter.send(outcome.clone()));
        if (must_sync || self.unsynced_since.is_some_and(|since| since.elapsed() >= SYNC_INTERVAL))
            && let Err(error) = self.sync()
        {
            tracing::error!(%error, "cannot sync the audit log");
        }
        drop(catching_up);
    }

    fn write_notes(&mut self) -> io::Result<()> {
        let (mut notes, dropped) = (std::mem::take(&mut self.notes), self.backlog.dropped.load(Relaxed));
        let count = notes.len();
        notes.extend((dropped > 0).then(|| Entry::new("audit", "dropped").with("count", dropped)));
        if let Err(error) = self.append(&notes) {
            notes.truncate(count);
            self.notes = notes;
            return Err(error);
        }
        self.backlog.waiting.fetch_sub(count, Relaxed);
        self.backlog.dropped.fetch_sub(dropped, Relaxed);
        Ok(())
    }

    fn write_required(&mut self, entries: &[Entry]) -> io::Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        check_room(&self.dir)?;
        self.append(entries)?;
        if self.always_syncs { self.sync() } else { Ok(()) }
    }

    /// All of them, or none.
    fn append(&mut self, entries: &[Entry]) -> io::Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let (mut head, mut lines) = (*self.head.borrow(), Vec::new());
        let (mut segment, length) = self.take_segment(head.seq + 1)?;
        // A large backlog should not be put into words again and again for a disk that takes nothing.
        let written = entries.chunks(MAX_BATCH).try_for_each(|batch| {
            lines.clear();
            batch.iter().try_for_each(|entry| head.append(entry, &mut lines))?;
            segment.write_all(&lines)
        });
        match written {
            Ok(()) => {
                self.head.send_replace(head);
                self.unsynced_since.get_or_insert_with(Instant::now);
            }
            Err(_) => segment.set_len(length)?,
        }
        self.segment = Some(segment);
        written
    }

    /// With its length.
    fn take_segment(&mut self, next: u64) -> io::Result<(File, u64)> {
        if let Some(segment) = self.segment.take() {
            let metadata = segment.metadata()?;
            // One that was removed or replaced would take records that nobody can read.
            if metadata.nlink() > 0 && metadata.len() < SEGMENT_BYTES {
                return Ok((segment, metadata.len()));
            }
            segment.sync_data()?;
        }
        let segment = files::open_segment(&self.dir, next)?;
        let length = segment.metadata()?.len();
        Ok((segment, length))
    }

    fn sync(&mut self) -> io::Result<()> {
        if self.unsynced_since.take().is_none() {
            return Ok(());
        }
        self.segment.iter().try_for_each(File::sync_data)?;
        // Only now, so that it never names a record that a power cut could lose.
        self.head_file.write(*self.head.borrow())
    }
}

pub fn check_room(dir: &Path) -> io::Result<()> {
    let disk = rustix::fs::statvfs(dir)?;
    if disk.f_bavail * disk.f_frsize < RESERVE_BYTES {
        return Err(io::ErrorKind::StorageFull.into());
    }
    Ok(())
}

pub fn explain(error: io::Error) -> Error {
    if is_out_of_space(&error) {
        return Error::state_disk_full();
    }
    let problem =
        format!("nothing can start, because the audit log cannot be written: {error}; tell the operator");
    Error::new(Reason::AuditUnavailable, problem).retry_after(Duration::from_secs(5))
}
