//! Records what was written to the stdin of a command that has an idempotency key, so that the gate can check
//! that a repeated request sends the same stdin.
//!
//! Only hashes are stored, so stdin may have any size. Each writer has a cursor that hashes what the writer
//! sends. When a cursor reaches the end of a recorded segment, its hash is compared with the segment's hash.
//! A writer that goes past the end of the record extends the record.
//!
//! A write without an offset may come from a writer that expects its bytes to be appended. So such a write is
//! treated as a repeat only if its bytes can be compared at once, and otherwise it is refused.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Digest, Hasher};

/// The most writers of one call that have a cursor. The writer that wrote least recently loses its cursor
/// first.
const MAX_WRITERS: usize = 128;
/// How many of the first bytes of the record are kept in memory, so that any part of them can be compared.
const MAX_FIRST_BYTES: usize = 4 << 10;

/// The hashes of a call's stdin so far. They are stored with the call's key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StdinRecord {
    /// The length of `Command.stdin`, which the key's fingerprint covers already.
    start: u64,
    /// A hash cannot be continued from its stored value, so a new segment begins whenever the record is loaded.
    segments: Vec<Segment>,
    pub is_closed: bool,
    /// The writer that last extended the record.
    last_writer: String,
}

/// The hash of the bytes of stdin from `start` to `end`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Segment {
    start: u64,
    end: u64,
    digest: Digest,
}

/// A [`StdinRecord`] together with the progress of its writers. The progress is held in memory only.
#[derive(Clone)]
pub struct StdinTracker {
    pub record: StdinRecord,
    /// The cursor at the end of the record.
    head: Cursor,
    writers: VecDeque<(String, Cursor)>,
    /// How many repeated requests have not begun to write yet.
    expected_repeats: usize,
    /// The beginning of the record. It is empty if the record was loaded with data in it.
    first_bytes: Vec<u8>,
}

#[derive(Clone)]
struct Cursor {
    position: u64,
    /// The hash of the bytes from `hashed_from` to `position`.
    hasher: Hasher,
    hashed_from: u64,
    has_closed: bool,
}

/// One `WriteStdin` request.
pub struct StdinWrite<'a> {
    /// The writer's name. It is empty if the caller gave no name.
    pub writer: &'a str,
    pub data: &'a [u8],
    pub offset: Option<u64>,
    pub close: bool,
    /// Whether the write is to be delivered to the command. If not, it is only compared with the record.
    pub is_delivered: bool,
}

/// A write that matches the record, as far as it can be compared yet.
#[derive(Debug, PartialEq)]
pub struct AcceptedWrite {
    /// Where the write starts in stdin.
    pub offset: u64,
    /// The writer has not reached the end of the record, so these bytes may still turn out to differ.
    pub is_behind: bool,
    /// The write has bytes that were not in the record yet.
    pub has_new_data: bool,
    /// The write repeats another writer's close.
    pub repeats_close: bool,
}

#[derive(Debug, PartialEq)]
pub enum RefusedWrite {
    /// The write differs from the recorded stdin.
    Differs,
    /// The bytes before the write's offset have not been compared, so the writer must start again at this
    /// offset.
    MustStartAt(u64),
    /// The write has no offset and falls inside the record, where its bytes cannot be compared yet.
    NeedsOffset,
}

impl StdinRecord {
    pub fn new(start: u64) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn end(&self) -> u64 {
        self.segments.last().map_or(self.start, |segment| segment.end)
    }
}

impl Cursor {
    fn at(position: u64) -> Self {
        Self { position, hasher: Hasher::default(), hashed_from: position, has_closed: false }
    }

    fn advance(&mut self, data: &[u8]) {
        self.hasher.add(data);
        self.position += data.len() as u64;
    }
}

impl StdinTracker {
    pub fn new(record: StdinRecord) -> Self {
        Self {
            head: Cursor::at(record.end()),
            record,
            writers: VecDeque::new(),
            expected_repeats: 0,
            first_bytes: Vec::new(),
        }
    }

    /// Prepares for a repeated request: the next write without a writer's name is treated as the beginning of
    /// that request's stdin, unless the request first begins to write under a name.
    pub fn expect_repeat(&mut self) {
        self.expected_repeats += 1;
    }

    /// Compares a write with the record, and records any new data if the write is to be delivered. A refused
    /// write changes nothing.
    pub fn accept(&mut self, write: &StdinWrite) -> Result<AcceptedWrite, RefusedWrite> {
        let known = match write.writer.is_empty() && self.expected_repeats > 0 {
            true => Some(Cursor::at(self.record.start)),
            false => {
                self.writers.iter().find(|(name, _)| name == write.writer).map(|(_, cursor)| cursor.clone())
            }
        };
        let offset = write.offset.unwrap_or(known.as_ref().unwrap_or(&self.head).position);
        let (end, start) = (self.record.end(), self.record.start);
        let mut accepted =
            AcceptedWrite { offset, is_behind: false, has_new_data: false, repeats_close: false };
        if offset > end {
            // The write would leave a gap, so the agent will refuse it.
            return Ok(AcceptedWrite { has_new_data: true, ..accepted });
        }
        if write.data.is_empty() && !write.close {
            return Ok(AcceptedWrite { is_behind: write.offset.is_none() && offset < end, ..accepted });
        }
        // A new writer that begins at the start of an unnamed writer's stdin is one of the expected repeats.
        let is_named_repeat =
            known.is_none() && offset <= start && end > start && self.record.last_writer.is_empty();
        let mut cursor = match known {
            known if offset <= start => {
                Cursor { has_closed: known.is_some_and(|cursor| cursor.has_closed), ..Cursor::at(start) }
            }
            Some(cursor) if offset <= cursor.position => cursor,
            // The writer is retrying its own write after a restart of the daemon, or is continuing the stdin
            // of another writer.
            _ if offset == end || write.writer.is_empty() || write.writer == self.record.last_writer => {
                self.head.clone()
            }
            _ => return Err(RefusedWrite::MustStartAt(start)),
        };

        let unseen = write.data.get((cursor.position - offset) as usize..).unwrap_or_default();
        let new_data = self.compare(&mut cursor, unseen)?;
        accepted.is_behind = cursor.position < end;
        accepted.has_new_data = !new_data.is_empty();
        // A writer that continues after its own close is not repeating a request. The agent decides on such a
        // write, because a terminal allows it.
        let is_closed_by_other = self.record.is_closed && !cursor.has_closed;
        let closes_early = write.close && offset + (write.data.len() as u64) < end && accepted.is_behind;
        if closes_early || (accepted.has_new_data && is_closed_by_other) {
            return Err(RefusedWrite::Differs);
        }
        if accepted.is_behind && write.offset.is_none() {
            self.compare_at_once(offset, write.data)?;
        }
        accepted.repeats_close = write.close && is_closed_by_other;
        if write.writer.is_empty() {
            self.expected_repeats = 0;
        } else if is_named_repeat {
            self.expected_repeats = self.expected_repeats.saturating_sub(1);
        }
        if write.is_delivered {
            cursor.has_closed |= write.close;
            if accepted.has_new_data {
                self.extend(write.writer, new_data);
                cursor = Cursor { has_closed: cursor.has_closed, ..self.head.clone() };
            }
            self.record.is_closed |= write.close;
        }
        self.put_cursor(write.writer, cursor);
        Ok(accepted)
    }

    /// Moves the cursor over the part of `data` that the record covers, and returns the rest.
    fn compare<'a>(&self, cursor: &mut Cursor, mut data: &'a [u8]) -> Result<&'a [u8], RefusedWrite> {
        for segment in &self.record.segments {
            if segment.end <= cursor.position || data.is_empty() {
                continue;
            }
            if cursor.hashed_from != segment.start {
                (cursor.hasher, cursor.hashed_from) = (Hasher::default(), segment.start);
            }
            let covered;
            (covered, data) = data.split_at((segment.end - cursor.position).min(data.len() as u64) as usize);
            cursor.advance(covered);
            if cursor.position == segment.end && cursor.hasher.clone().finish() != segment.digest {
                return Err(RefusedWrite::Differs);
            }
        }
        Ok(data)
    }

    /// Fails unless `data`, which ends inside the record, certainly equals the recorded bytes at `offset`.
    fn compare_at_once(&self, offset: u64, data: &[u8]) -> Result<(), RefusedWrite> {
        // At the end of a segment, `compare` has already checked the hash.
        if self.record.segments.iter().any(|segment| segment.end == offset + data.len() as u64) {
            return Ok(());
        }
        let from = (offset - self.record.start) as usize;
        match self.first_bytes.get(from..from + data.len()) {
            Some(recorded) if recorded == data => Ok(()),
            Some(_) => Err(RefusedWrite::Differs),
            None => Err(RefusedWrite::NeedsOffset),
        }
    }

    fn extend(&mut self, writer: &str, data: &[u8]) {
        if self.record.start + self.first_bytes.len() as u64 == self.head.position {
            let room = MAX_FIRST_BYTES - self.first_bytes.len();
            self.first_bytes.extend_from_slice(&data[..data.len().min(room)]);
        }
        self.head.advance(data);
        let (start, end) = (self.head.hashed_from, self.head.position);
        self.record.segments.retain(|segment| segment.start != start);
        self.record.segments.push(Segment { start, end, digest: self.head.hasher.clone().finish() });
        self.record.last_writer = writer.into();
    }

    fn put_cursor(&mut self, writer: &str, cursor: Cursor) {
        self.writers.retain(|(name, _)| name != writer);
        self.writers.truncate(MAX_WRITERS - 1);
        self.writers.push_front((writer.into(), cursor));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Writes all of `data` in parts and then closes stdin. If `reloads` is set, the in-memory state is
    /// dropped before each part, as in a restart of the daemon.
    fn send(
        tracker: &mut StdinTracker,
        writer: &str,
        data: &[u8],
        part_bytes: usize,
        reloads: bool,
    ) -> Result<(), RefusedWrite> {
        let mut offset = 0;
        for data in data.chunks(part_bytes).chain([&[][..]]) {
            if reloads {
                *tracker = StdinTracker::new(tracker.record.clone());
            }
            let write =
                StdinWrite { writer, data, offset: Some(offset), close: data.is_empty(), is_delivered: true };
            // The second write is a retry.
            tracker.accept(&write)?;
            tracker.accept(&write)?;
            offset += data.len() as u64;
        }
        Ok(())
    }

    proptest! {
        #[test]
        fn a_repeat_is_accepted_exactly_if_its_stdin_is_the_same(
            first in prop::collection::vec(0..2u8, 0..6),
            second in prop::collection::vec(0..2u8, 0..6),
            part_bytes in [1..7usize, 1..7usize],
            reloads: bool,
        ) {
            let mut tracker = StdinTracker::new(StdinRecord::new(0));
            send(&mut tracker, "first", &first, part_bytes[0], reloads).unwrap();
            let record = tracker.record.clone();
            let outcome = send(&mut tracker, "second", &second, part_bytes[1], false);
            prop_assert_eq!(outcome, if first == second { Ok(()) } else { Err(RefusedWrite::Differs) });
            prop_assert_eq!(send(&mut tracker, "third", &first, part_bytes[1], false), Ok(()));
            prop_assert_eq!(tracker.record, record);
        }
    }

    /// Returns a write that has neither a writer's name nor an offset.
    fn append(data: &[u8]) -> StdinWrite<'_> {
        StdinWrite { writer: "", data, offset: None, close: false, is_delivered: true }
    }

    #[test]
    fn a_close_that_was_only_compared_leaves_the_real_close_a_repeat() {
        let mut tracker = StdinTracker::new(StdinRecord::new(0));
        send(&mut tracker, "first", b"ab", 2, false).unwrap();
        let close = |is_delivered| StdinWrite {
            writer: "second",
            data: b"ab",
            offset: Some(0),
            close: true,
            is_delivered,
        };
        tracker.accept(&close(false)).unwrap();
        assert!(tracker.accept(&close(true)).unwrap().repeats_close);
    }

    #[test]
    fn the_first_writer_goes_on_after_a_repeat_that_writes_under_a_name() {
        let mut tracker = StdinTracker::new(StdinRecord::new(0));
        tracker.accept(&append(b"one")).unwrap();
        tracker.expect_repeat();
        tracker.accept(&StdinWrite { writer: "repeat", offset: Some(0), ..append(b"one") }).unwrap();
        assert_eq!(
            tracker.accept(&append(b"o")),
            Ok(AcceptedWrite { offset: 3, is_behind: false, has_new_data: true, repeats_close: false })
        );
    }

    #[test]
    fn a_write_without_an_offset_is_skipped_only_if_it_is_known_to_be_a_repeat() {
        let mut tracker = StdinTracker::new(StdinRecord::new(0));
        tracker.accept(&append(b"one")).unwrap();
        let mut reloaded = StdinTracker::new(tracker.record.clone());
        tracker.expect_repeat();
        assert_eq!(tracker.accept(&append(b"x")), Err(RefusedWrite::Differs));
        assert!(tracker.accept(&append(b"o")).unwrap().is_behind);

        reloaded.expect_repeat();
        assert_eq!(reloaded.accept(&append(b"o")), Err(RefusedWrite::NeedsOffset));
        assert!(!reloaded.accept(&append(b"one")).unwrap().has_new_data);
    }

    #[test]
    fn a_repeat_whose_cursor_was_lost_must_start_again() {
        let mut tracker = StdinTracker::new(StdinRecord::new(0));
        send(&mut tracker, "first", b"abcd", 4, false).unwrap();
        assert_eq!(send(&mut tracker, "second", b"xbcd", 2, true), Err(RefusedWrite::MustStartAt(0)));
    }
}
