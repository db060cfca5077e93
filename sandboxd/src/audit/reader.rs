//! Reads the records that match a filter. A line that is not a record, or is out of order, is passed over: `verify` is what finds those.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::{Semaphore, watch};

use super::chain::{Head, Record};
use super::files;
use crate::model::{Entry, Result, Sight};

/// Of the log, in one step.
const STEP_BYTES: usize = 512 << 10;

#[derive(Clone)]
pub struct Filter {
    pub sight: Sight,
    /// A record must have each of these that is not empty. `run` may be a session's id.
    pub like: Entry,
    pub since: Option<SystemTime>,
    pub after: u64,
}

pub struct Reader {
    cursor: Cursor,
    turns: Arc<Semaphore>,
    head: watch::Receiver<Head>,
    /// The last record to read, unless it follows the log.
    last: Option<u64>,
}

#[derive(Clone)]
struct Cursor {
    dir: PathBuf,
    filter: Filter,
    /// The number of a file, and an offset in it.
    position: (u64, u64),
}

impl Filter {
    fn matches(&self, Record { seq, time, entry, .. }: &Record) -> bool {
        let (like, is) = (&self.like, |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual);
        *seq > self.after
            && self.sight.covers(&entry.tenant, &entry.caller)
            && is(&like.tenant, &entry.tenant)
            && is(&like.caller, &entry.caller)
            && (is(&like.run, &entry.run) || like.run == entry.session)
            && is(&like.action, &entry.action)
            && is(&like.outcome, &entry.outcome)
            && is(&like.step, &entry.step)
            && is(&like.trace, &entry.trace)
            && self.since.is_none_or(|since| humantime::parse_rfc3339(time).is_ok_and(|time| time >= since))
    }
}

impl Reader {
    pub(super) fn new(
        dir: PathBuf,
        turns: Arc<Semaphore>,
        filter: Filter,
        head: watch::Receiver<Head>,
        follow: bool,
    ) -> Self {
        let last = (!follow).then(|| head.borrow().seq);
        Self { cursor: Cursor { dir, filter, position: (0, 0) }, turns, head, last }
    }

    /// Gives some lines, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<String>>> {
        loop {
            let (mut cursor, last) =
                (self.cursor.clone(), self.last.unwrap_or(self.head.borrow_and_update().seq));
            let turn = self.turns.clone().acquire_owned().await;
            let step = move || (cursor.step(last).map(|found| (cursor, found)), turn).0;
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
    /// Stays where it is only if there is nothing more up to the record `last`.
    fn step(&mut self, last: u64) -> io::Result<Vec<String>> {
        let segments = files::segments(&self.dir)?;
        // Those before this one hold nothing that is wanted.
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
                // It is being written, and may yet be taken back.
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
