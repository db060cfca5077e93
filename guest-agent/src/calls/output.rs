//! A call's stdout and stderr, and the position of each reader in them. A reader is an `Attach` or `Excerpt`
//! operation of the daemon.
//!
//! `supervise` appends to the streams, and `readers` sends them to the daemon. The slowest reader determines
//! both when the agent stops reading from the call's process and which bytes may be dropped. Arrays of two
//! are indexed by [`STDOUT`] and [`STDERR`].

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use sandboxd_proto::frame::CHUNK_BYTES;
use sandboxd_proto::v1::{OutputChunk, Stream};
use tokio::sync::Notify;

use super::log::{Budget, Log};

pub const STDOUT: usize = 0;
pub const STDERR: usize = 1;

/// How far a stream may get ahead of its slowest reader before the agent stops reading it. The process then
/// blocks once its pipe is full.
const WINDOW_BYTES: u64 = 64 << 10;
/// How much output stays stored behind the slowest reader, unless the Run is over its output budget. Output
/// that has been sent may not have reached the client yet, and the client would request it again after a
/// disconnect.
const IN_FLIGHT_BYTES: u64 = 4 << 20;

/// The longest stream that is sent together with the call's ending.
const SHORT_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReaderId(u64);

struct Reader {
    /// The name under which the client may reconnect, or empty if it will not.
    name: String,
    offsets: [u64; 2],
    /// Set while no client is connected. The position is kept for a client that is expected.
    absent: bool,
}

pub struct Output {
    logs: RefCell<[Log; 2]>,
    readers: RefCell<BTreeMap<ReaderId, Reader>>,
    next_reader: Cell<u64>,
    budget: Rc<Budget>,
    changed: Rc<Notify>,
}

impl Output {
    pub fn new(limit: u64, budget: &Rc<Budget>, changed: Rc<Notify>) -> Self {
        let logs = RefCell::new([STDOUT, STDERR].map(|_| Log::new(limit, budget.clone())));
        Self { logs, readers: RefCell::default(), next_reader: Cell::new(0), budget: budget.clone(), changed }
    }

    /// Returns how many bytes have been written to each stream, including those that were dropped.
    pub fn totals(&self) -> [u64; 2] {
        self.logs.borrow().each_ref().map(Log::total)
    }

    pub fn is_truncated(&self) -> bool {
        self.logs.borrow().iter().any(Log::is_truncated)
    }

    /// Returns the stored part of the last `max_bytes` of each stream, as one text.
    pub fn last_text(&self, max_bytes: usize) -> String {
        let tails = self.logs.borrow().each_ref().map(|log| {
            let tail = log.read(log.total().saturating_sub(max_bytes as u64), log.total(), max_bytes);
            tail.map(|(_, data)| data).unwrap_or_default()
        });
        String::from_utf8_lossy(&tails.join(&b'\n')).into_owned()
    }

    /// Returns each stream that is short, as far as it is stored without a gap. Any other is returned empty.
    pub fn short_streams(&self) -> [Bytes; 2] {
        self.logs.borrow().each_ref().map(|log| {
            let start = (log.total() <= SHORT_BYTES as u64).then(|| log.read(0, log.total(), SHORT_BYTES));
            start.flatten().filter(|(offset, _)| *offset == 0).map(|(_, data)| data).unwrap_or_default()
        })
    }

    pub fn is_small(&self) -> bool {
        self.logs.borrow().iter().all(Log::is_small)
    }

    /// Returns whether more of a stream may be read from the process without getting too far ahead of a
    /// reader.
    pub fn has_room(&self, stream: usize) -> bool {
        self.totals()[stream].saturating_sub(self.slowest_reader(stream)) < WINDOW_BYTES
    }

    pub fn append(&self, stream: usize, data: &[u8]) {
        self.logs.borrow_mut()[stream].append(data);
        self.trim_and_notify();
    }

    /// Drops all stored output, unless there is a reader.
    pub fn evict_if_no_readers(&self) {
        if self.readers.borrow().is_empty() {
            self.logs.borrow_mut().iter_mut().for_each(Log::evict);
        }
    }

    pub fn add_reader(&self, offsets: [u64; 2]) -> ReaderId {
        let id = ReaderId(self.next_reader.replace(self.next_reader.get() + 1));
        self.readers.borrow_mut().insert(id, Reader { name: String::new(), offsets, absent: false });
        id
    }

    pub fn remove_reader(&self, id: ReaderId) {
        self.readers.borrow_mut().remove(&id);
        self.trim_and_notify();
    }

    pub fn mark_absent(&self, id: ReaderId) {
        self.readers.borrow_mut().entry(id).and_modify(|reader| reader.absent = true);
    }

    /// Names the reader `id`, and removes the reader that it replaces. That is the reader with the same name,
    /// if there is one. Otherwise it is an absent reader, whose client may have crashed. Unnamed absent
    /// readers, such as the one for `Start.hold_output`, are replaced first.
    pub fn replace_reader(&self, id: ReaderId, name: &str) {
        let mut readers = self.readers.borrow_mut();
        let same_name = readers.iter().find(|(_, reader)| !name.is_empty() && reader.name == name);
        let absent = readers.iter().filter(|(_, reader)| reader.absent);
        if let Some((&replaced, _)) = same_name.or(absent.min_by_key(|(_, reader)| !reader.name.is_empty())) {
            readers.remove(&replaced);
        }
        readers.entry(id).and_modify(|reader| reader.name = name.into());
        drop(readers);
        self.trim_and_notify();
    }

    pub fn remove_absent_readers(&self) {
        self.readers.borrow_mut().retain(|_, reader| !reader.absent);
        self.trim_and_notify();
    }

    /// Advances a reader to `offset`, unless it is already past it.
    pub fn skip_to(&self, id: ReaderId, stream: usize, offset: u64) {
        if let Some(reader) = self.readers.borrow_mut().get_mut(&id) {
            reader.offsets[stream] = reader.offsets[stream].max(offset);
        }
        self.trim_and_notify();
    }

    /// Returns a reader's next chunk before the offset `end`, and advances the reader past it.
    pub fn next_chunk(&self, id: ReaderId, stream: usize, end: u64) -> Option<OutputChunk> {
        let from = self.readers.borrow().get(&id)?.offsets[stream];
        let (offset, data) = self.logs.borrow()[stream].read(from, end, CHUNK_BYTES)?;
        self.skip_to(id, stream, offset + data.len() as u64);
        let stream = if stream == STDOUT { Stream::Stdout } else { Stream::Stderr };
        Some(OutputChunk { stream: stream.into(), offset: offset as i64, data })
    }

    /// Moves a reader to the end of a stream, so that it does not hold the process back when the last bytes
    /// have been dropped. The reader must have read everything that is stored.
    pub fn skip_missing(&self, id: ReaderId, stream: usize) {
        let total = self.totals()[stream];
        if self.readers.borrow().get(&id).is_some_and(|reader| reader.offsets[stream] < total) {
            self.skip_to(id, stream, total);
        }
    }

    /// Returns the lowest offset of any reader, or `u64::MAX` if there is no reader.
    fn slowest_reader(&self, stream: usize) -> u64 {
        self.readers.borrow().values().map(|reader| reader.offsets[stream]).min().unwrap_or(u64::MAX)
    }

    fn trim_and_notify(&self) {
        for (stream, log) in self.logs.borrow_mut().iter_mut().enumerate() {
            let margin = if self.budget.is_exceeded() { 0 } else { IN_FLIGHT_BYTES };
            log.trim(self.slowest_reader(stream).saturating_sub(margin));
        }
        self.changed.notify_waiters();
    }
}
