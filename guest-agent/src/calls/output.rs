//! A call's two output streams, and how far each of their readers has got.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use sandboxd_proto::frame::CHUNK_BYTES;
use sandboxd_proto::v1::{OutputChunk, Stream};
use tokio::sync::Notify;

use super::log::{Budget, Log};

pub const STDOUT: usize = 0;
pub const STDERR: usize = 1;

/// How far a stream may get ahead of its slowest reader before the call has to wait.
const WINDOW_BYTES: u64 = 64 << 10;
/// How much that was sent may not have reached the client yet, and would be wanted again after a break.
const IN_FLIGHT_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReaderId(u64);

struct Reader {
    /// Empty unless a client may come back under it.
    name: String,
    offsets: [u64; 2],
    /// Nobody is connected. The place is kept for someone who is expected.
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

    pub fn totals(&self) -> [u64; 2] {
        self.logs.borrow().each_ref().map(Log::total)
    }

    pub fn is_truncated(&self) -> bool {
        self.logs.borrow().iter().any(Log::is_truncated)
    }

    pub fn is_small(&self) -> bool {
        self.logs.borrow().iter().all(Log::is_small)
    }

    pub fn has_room(&self, stream: usize) -> bool {
        self.totals()[stream].saturating_sub(self.slowest_reader(stream)) < WINDOW_BYTES
    }

    pub fn append(&self, stream: usize, data: &[u8]) {
        self.logs.borrow_mut()[stream].append(data);
        self.trim_and_notify();
    }

    pub fn evict_unless_read(&self) {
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

    /// Has `id` relieve the reader of that name, or else one that is absent, whose client may have crashed.
    pub fn take_place(&self, id: ReaderId, name: &str) {
        let mut readers = self.readers.borrow_mut();
        let namesake = readers.iter().find(|(_, reader)| !name.is_empty() && reader.name == name);
        let absent = readers.iter().filter(|(_, reader)| reader.absent);
        if let Some((&relieved, _)) = namesake.or(absent.min_by_key(|(_, reader)| !reader.name.is_empty())) {
            readers.remove(&relieved);
        }
        readers.entry(id).and_modify(|reader| reader.name = name.into());
        drop(readers);
        self.trim_and_notify();
    }

    pub fn remove_absent_readers(&self) {
        self.readers.borrow_mut().retain(|_, reader| !reader.absent);
        self.trim_and_notify();
    }

    /// Moves a reader on to `offset`, if it is not there yet.
    pub fn skip_to(&self, id: ReaderId, stream: usize, offset: u64) {
        if let Some(reader) = self.readers.borrow_mut().get_mut(&id) {
            reader.offsets[stream] = reader.offsets[stream].max(offset);
        }
        self.trim_and_notify();
    }

    /// Takes a reader's next chunk from before `end`.
    pub fn next_chunk(&self, id: ReaderId, stream: usize, end: u64) -> Option<OutputChunk> {
        let from = self.readers.borrow().get(&id)?.offsets[stream];
        let (offset, data) = self.logs.borrow()[stream].read(from, end, CHUNK_BYTES)?;
        self.skip_to(id, stream, offset + data.len() as u64);
        let stream = if stream == STDOUT { Stream::Stdout } else { Stream::Stderr };
        Some(OutputChunk { stream: stream.into(), offset: offset as i64, data })
    }

    /// Lets a reader that has caught up pass over a gap at the very end of a stream.
    pub fn skip_missing(&self, id: ReaderId, stream: usize) {
        let total = self.totals()[stream];
        if self.readers.borrow().get(&id).is_some_and(|reader| reader.offsets[stream] < total) {
            self.skip_to(id, stream, total);
        }
    }

    fn slowest_reader(&self, stream: usize) -> u64 {
        self.readers.borrow().values().map(|reader| reader.offsets[stream]).min().unwrap_or(u64::MAX)
    }

    fn trim_and_notify(&self) {
        for (stream, log) in self.logs.borrow_mut().iter_mut().enumerate() {
            let margin = if self.budget.is_spent() { 0 } else { IN_FLIGHT_BYTES };
            log.trim(self.slowest_reader(stream).saturating_sub(margin));
        }
        self.changed.notify_waiters();
    }
}
