//! Stores one output stream of a call, for the `output` module. If the stream exceeds its limit, only its
//! head and its tail are kept.
//!
//! Each byte is stored at its stream offset in a sparse memfd, and the middle is dropped by punching a hole.
//! Keeping the bytes on the heap would make every fork of the agent slower.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use bytes::Bytes;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

/// The size of the head, and of the tail, that a stream may keep even when the Run's budget is exceeded.
const GUARANTEED_BYTES: u64 = 32 << 10;

/// The limit on how many bytes all the logs of a Run may keep together. It can be exceeded: see
/// [`GUARANTEED_BYTES`].
pub struct Budget {
    limit: u64,
    used: Cell<u64>,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self { limit, used: Cell::new(0) }
    }

    pub fn is_exceeded(&self) -> bool {
        self.used.get() > self.limit
    }
}

/// One output stream. It holds the bytes before `head_limit` and the bytes from `tail_start` onward.
pub struct Log {
    file: Option<File>,
    /// The number of bytes that were ever appended.
    total: u64,
    head_limit: u64,
    tail_limit: u64,
    tail_start: u64,
    budget: Rc<Budget>,
    /// This log's share of `budget.used`.
    charged: u64,
}

impl Log {
    pub fn new(limit: u64, budget: Rc<Budget>) -> Self {
        let head_limit = limit / 2;
        Self {
            file: None,
            total: 0,
            head_limit,
            tail_limit: limit - head_limit,
            tail_start: head_limit,
            budget,
            charged: 0,
        }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// Returns whether the stream exceeds its limit, so that a reader that attaches later will miss part of
    /// it.
    pub fn is_truncated(&self) -> bool {
        self.total > self.head_limit + self.tail_limit
    }

    /// Returns whether the log holds no more than the guaranteed head and tail.
    pub fn is_small(&self) -> bool {
        self.charged <= 2 * GUARANTEED_BYTES
    }

    pub fn append(&mut self, data: &[u8]) {
        if self.budget.is_exceeded() {
            self.stop_growing();
        }
        let stored = self.store(data);
        self.total += data.len() as u64;
        if stored.is_err() {
            // The offsets stay correct, and the lost bytes are reported as truncation.
            self.evict();
        }
        self.update_budget();
    }

    fn store(&mut self, data: &[u8]) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(memfd_create("output", MemfdFlags::CLOEXEC)?.into()),
        };
        file.write_all_at(data, self.total)
    }

    /// Lowers the limits of the head and the tail to their current sizes, but not below [`GUARANTEED_BYTES`].
    fn stop_growing(&mut self) {
        if self.total < self.head_limit {
            self.head_limit = self.head_limit.min(self.total.max(GUARANTEED_BYTES));
            self.tail_start = self.head_limit;
        }
        self.tail_limit =
            self.tail_limit.min(self.total.saturating_sub(self.tail_start).max(GUARANTEED_BYTES));
    }

    /// Drops the bytes between the head and the tail, except those at or after the offset `needed_from`.
    pub fn trim(&mut self, needed_from: u64) {
        let tail_start = self.total.saturating_sub(self.tail_limit).min(needed_from);
        if tail_start <= self.tail_start {
            return;
        }
        // The kernel frees only whole pages, so start at the page that the previous trim left partly used.
        let page_bytes = rustix::param::page_size() as u64;
        let from = (self.tail_start / page_bytes * page_bytes).max(self.head_limit);
        if let Some(file) = &self.file {
            let _ = fallocate(
                file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                from,
                tail_start - from,
            );
        }
        self.tail_start = tail_start;
        self.update_budget();
    }

    /// Drops all stored bytes.
    pub fn evict(&mut self) {
        (self.file, self.head_limit, self.tail_limit, self.tail_start) = (None, 0, 0, self.total);
        self.update_budget();
    }

    /// Returns the first stored bytes in `from..to`, at most `max_bytes` of them, together with their offset.
    pub fn read(&self, from: u64, to: u64, max_bytes: usize) -> Option<(u64, Bytes)> {
        let has_gap = self.tail_start > self.head_limit;
        let (start, end) = match from < self.head_limit {
            true if has_gap => (from, self.head_limit),
            true => (from, self.total),
            false => (from.max(self.tail_start), self.total),
        };
        let length = end.min(to).checked_sub(start).filter(|length| *length > 0)?;
        let mut data = vec![0; max_bytes.min(length as usize)];
        self.file.as_ref()?.read_exact_at(&mut data, start).ok()?;
        Some((start, data.into()))
    }

    /// Updates the shared budget with the number of bytes that this log now holds.
    fn update_budget(&mut self) {
        let kept = self.total - (self.tail_start - self.head_limit);
        self.budget.used.update(|used| used - self.charged + kept);
        self.charged = kept;
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.evict();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use proptest::prelude::*;

    use super::*;

    fn log(limit: u64, budget: u64) -> Log {
        Log::new(limit, Rc::new(Budget::new(budget)))
    }

    fn kept(log: &Log) -> Vec<u8> {
        let (mut bytes, mut offset) = (Vec::new(), 0);
        while let Some((start, data)) = log.read(offset, u64::MAX, 1000) {
            offset = start + data.len() as u64;
            bytes.extend(data);
        }
        bytes
    }

    proptest! {
        #[test]
        fn head_and_tail_are_kept_however_the_stream_is_split(
            limit in 0..20_000usize,
            chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..5000), 0..10),
        ) {
            let mut log = log(limit as u64, u64::MAX);
            for chunk in &chunks {
                log.append(chunk);
                log.trim(u64::MAX);
            }
            let all = chunks.concat();
            let expected = match all.len() > limit {
                true => [&all[..limit / 2], &all[all.len() - limit.div_ceil(2)..]].concat(),
                false => all.clone(),
            };
            prop_assert_eq!(log.is_truncated(), all.len() > limit);
            prop_assert_eq!(log.budget.used.get(), expected.len() as u64);
            prop_assert_eq!(kept(&log), expected);
        }
    }

    #[test]
    fn what_a_reader_still_needs_is_not_trimmed() {
        let mut log = log(4, u64::MAX);
        log.append(b"0123456789");
        log.trim(5);
        assert_eq!(kept(&log), b"0156789");
    }

    #[test]
    fn a_flood_uses_no_more_memory_than_the_budget() {
        let mut log = log(1 << 30, 1 << 20);
        for _ in 0..2000 {
            log.append(&[7; 10_001]);
            log.trim(u64::MAX);
        }
        let allocated = log.file.as_ref().unwrap().metadata().unwrap().blocks() * 512;
        assert!(log.is_truncated() && allocated < (1 << 20) + 4 * GUARANTEED_BYTES, "{allocated}");
        let budget = log.budget.clone();
        drop(log);
        assert_eq!(budget.used.get(), 0);
    }
}
