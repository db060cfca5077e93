//! The audit log: files of JSON lines, each of which has the hash of the one before it.
//!
//! ```text
//! audit/  00000000000000000001.jsonl  00000000000000171302.jsonl  head
//! ```
//!
//! A file is named for its first record. `head` names the last record, so that a log whose end was cut off while
//! the daemon was down goes on with a gap.

mod chain;
mod files;
mod reader;
mod verify;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use anyhow::Context;
use tokio::sync::{Semaphore, oneshot, watch};

use self::chain::Head;
pub use self::chain::Record;
pub use self::reader::{Filter, Reader};
pub use self::verify::{Anchors, Verified, verify};
use self::writer::{Backlog, Job, Writer};
use crate::model::{Entry, Error, Reason, Result};

/// Of the records that wait for the disk. Beyond it they are only counted.
const MAX_BACKLOG: usize = 50_000;

/// For all readers together. The store needs threads from the same pool, and calls need the CPU.
const READING_THREADS: usize = 1;

/// The default keeps no log.
#[derive(Clone, Default)]
pub struct Audit(Option<Arc<Log>>);

struct Log {
    dir: PathBuf,
    jobs: mpsc::Sender<Job>,
    backlog: Arc<Backlog>,
    head: watch::Receiver<Head>,
    reading: Arc<Semaphore>,
}

impl Audit {
    /// With `sync`, a record is on the disk before its action starts. Otherwise it is within a second.
    pub fn open(dir: &Path, sync: bool) -> anyhow::Result<Self> {
        let writer =
            Writer::open(dir, sync).with_context(|| format!("open the audit log {}", dir.display()))?;
        let (jobs, queue) = mpsc::channel();
        let log = Log {
            dir: dir.into(),
            jobs,
            backlog: writer.backlog.clone(),
            head: writer.head.subscribe(),
            reading: Semaphore::new(READING_THREADS).into(),
        };
        std::thread::Builder::new().name("audit".into()).spawn(move || writer.serve(&queue))?;
        Ok(Self(Some(log.into())))
    }

    /// For what is about to happen, and must not unless this succeeds.
    pub async fn require(&self, entry: Entry) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        let (done, outcome) = oneshot::channel();
        let _ = log.jobs.send(Job::Require(entry, done));
        outcome.await.map_err(|_| {
            Error::new(Reason::AuditUnavailable, "the audit log has stopped; restart the daemon")
        })?
    }

    /// Whether the disk has room for [`Audit::require`].
    pub fn check_room(&self) -> Result<()> {
        self.0.iter().try_for_each(|log| writer::check_room(&log.dir).map_err(writer::explain))
    }

    /// For what has happened. If it cannot be written now, it is when it can be.
    pub fn note(&self, entry: Entry) {
        let Some(log) = &self.0 else { return };
        if log.backlog.waiting.load(Relaxed) < MAX_BACKLOG {
            log.backlog.waiting.fetch_add(1, Relaxed);
            let _ = log.jobs.send(Job::Note(entry));
        } else {
            log.backlog.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Like [`Audit::note`], but returns only when it has been tried.
    pub async fn report(&self, entry: Entry) {
        self.note(entry);
        self.catch_up(false).await;
    }

    /// Returns when all that has been noted is on the disk, as far as it can be.
    pub async fn sync(&self) {
        self.catch_up(true).await;
    }

    pub async fn read(&self, filter: Filter, follow: bool) -> Result<Reader> {
        let log = self.log()?;
        self.catch_up(false).await;
        Ok(Reader::new(log.dir.clone(), log.reading.clone(), filter, log.head.clone(), follow))
    }

    pub async fn verify(&self, anchors: Anchors) -> Result<Verified> {
        let log = self.log()?;
        self.sync().await;
        let (dir, own) = (log.dir.clone(), *log.head.borrow());
        tokio::task::spawn_blocking(move || verify(&dir, anchors, Some(own)))
            .await
            .map_err(anyhow::Error::from)?
    }

    async fn catch_up(&self, sync: bool) {
        let Some(log) = &self.0 else { return };
        let (done, caught_up) = oneshot::channel();
        let _ = log.jobs.send(Job::CatchUp { sync, done });
        let _ = caught_up.await;
    }

    fn log(&self) -> Result<&Log> {
        self.0
            .as_deref()
            .ok_or_else(|| Error::new(Reason::AuditUnavailable, "a private daemon keeps no audit log"))
    }
}
