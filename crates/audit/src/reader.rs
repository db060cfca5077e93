//! Reads the audit records that match a filter, for the gate's audit streams.
//!
//! A line that is not a record, or that is out of order, is skipped. Detecting such lines is the job of
//! `verify`.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::{Semaphore, watch};

use super::chain::{Head, Record};
use super::files;
use sandboxd_model::{AuditEntry, Result, Visibility};

/// How much of the log a reader scans before it lets another reader use the thread.
const STEP_BYTES: usize = 512 << 10;

/// Selects the records that a [`Reader`] returns.
#[derive(Clone)]
pub struct Filter {
    /// Whose records the caller may see.
    pub visibility: Visibility,
    /// A record must equal each non-empty field of this entry. The `run` field also matches a session's id.
    pub pattern: AuditEntry,
    pub since: Option<SystemTime>,
    /// Only records with a higher sequence number match.
    pub after: u64,
}

/// Reads the log in batches, on a blocking thread.
pub struct Reader {
    cursor: Cursor,
    /// Limits how many readers use a blocking thread at once.
    reading_threads: Arc<Semaphore>,
    head: watch::Receiver<Head>,
    /// The sequence number of the last record to read, or `None` if the reader follows the log.
    last: Option<u64>,
}

#[derive(Clone)]
struct Cursor {
    dir: PathBuf,
    filter: Filter,
    /// The current segment, identified by the number of its first record, and a byte offset in that segment.
    position: (u64, u64),
}

impl Filter {
    fn matches(&self, Record { seq, time, entry, .. }: &Record) -> bool {
        let (pattern, accepts) =
            (&self.pattern, |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual);
        *seq > self.after
            && self.visibility.covers(&entry.tenant, &entry.caller)
            && accepts(&pattern.tenant, &entry.tenant)
            && accepts(&pattern.caller, &entry.caller)
            && (accepts(&pattern.run, &entry.run) || pattern.run == entry.session)
            && accepts(&pattern.action, &entry.action)
            && accepts(&pattern.outcome, &entry.outcome)
            && accepts(&pattern.step, &entry.step)
            && accepts(&pattern.trace, &entry.trace)
            && self.since.is_none_or(|since| humantime::parse_rfc3339(time).is_ok_and(|time| time >= since))
    }
}

impl Reader {
    pub(super) fn new(
        dir: PathBuf,
        reading_threads: Arc<Semaphore>,
        filter: Filter,
        head: watch::Receiver<Head>,
        follow: bool,
    ) -> Self {
        let last = (!follow).then(|| head.borrow().seq);
        Self { cursor: Cursor { dir, filter, position: (0, 0) }, reading_threads, head, last }
    }

    /// Returns the next batch of matching lines, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<String>>> {
        loop {
            let (mut cursor, last) =
                (self.cursor.clone(), self.last.unwrap_or(self.head.borrow_and_update().seq));
            let permit = self.reading_threads.clone().acquire_owned().await;
            let step = move || (cursor.step(last).map(|found| (cursor, found)), permit).0;
            let stepped = tokio::task::spawn_blocking(step).await.map_err(anyhow::Error::from)?;
            let (cursor, lines) =
                stepped.map_err(|error| anyhow::Error::from(error).context("read the audit log"))?;
            let has_moved = std::mem::replace(&mut self.cursor, cursor).position != self.cursor.position;
            if !lines.is_empty() {
                return Ok(Some(lines));
            } else if !has_moved && (self.last.is_some() || self.head.changed().await.is_err()) {
                return Ok(None);
            }
        }
    }
}

impl Cursor {
    /// Scans the next part of the log and returns the matching lines. The position stays unchanged only if
    /// nothing is left to read up to record number `last`.
    fn step(&mut self, last: u64) -> io::Result<Vec<String>> {
        let segments = files::segments(&self.dir)?;
        // Segments before `wanted` hold only records that `filter.after` excludes.
        let wanted = segments.iter().map(|(first, _)| *first).rfind(|first| *first <= self.filter.after + 1);
        let from = self.position.0.max(wanted.unwrap_or(0));
        let mut rest = segments.iter().filter(|(first, _)| (from..=last).contains(first));
        let Some((first, path)) = rest.next() else { return Ok(Vec::new()) };
        if *first != self.position.0 {
            self.position = (*first, 0);
        }
        let mut file = BufReader::new(File::open(path)?);
        file.seek(SeekFrom::Start(self.position.1))?;
        let (mut line, mut found, mut bytes) = (Vec::new(), Vec::new(), 0);
        while bytes < STEP_BYTES {
            if !files::read_line(&mut file, &mut line)? || !line.ends_with(b"\n") {
                self.position = rest.next().map_or(self.position, |(next, _)| (*next, 0));
                break;
            }
            match serde_json::from_slice::<Record>(&line) {
                // This record is still being written, and is removed again if the write fails.
                Ok(record) if record.seq > last => break,
                Ok(record) => {
                    found.extend(
                        self.filter
                            .matches(&record)
                            .then(|| String::from_utf8_lossy(line.trim_ascii_end()).into()),
                    );
                    self.filter.after = self.filter.after.max(record.seq);
                }
                Err(_) => {}
            }
            bytes += line.len();
            self.position.1 += line.len() as u64;
        }
        Ok(found)
    }
}
