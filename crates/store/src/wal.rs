//! Checks SQLite's write-ahead log for damage before SQLite opens it. `loss_check` uses this for a state
//! directory that has no sync mark.
//!
//! SQLite silently drops every transaction from the first bad frame on. The format is described at
//! <https://www.sqlite.org/fileformat2.html#the_write_ahead_log>.

use std::io::{self, Read};

const HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 24;
/// The header's magic number without its lowest bit. That bit is set if checksums read their input as
/// big-endian.
const MAGIC: u32 = 0x377f_0682;

type Checksum = [u32; 2];

/// Whether the log holds a committed transaction that SQLite would drop because of damage.
pub fn would_drop_commits(mut log: impl Read) -> io::Result<bool> {
    let mut header = [0; HEADER_BYTES];
    if !read_whole(&mut log, &mut header)? {
        return Ok(false);
    }
    let (is_big_endian, page_bytes) = (read_u32(&header, 0) & 1 == 1, read_u32(&header, 8) as usize);
    let mut previous = [read_u32(&header, 24), read_u32(&header, 28)];
    if read_u32(&header, 0) & !1 != MAGIC
        || page_bytes > 1 << 16
        || checksum([0, 0], &header[..24], is_big_endian) != previous
    {
        return Ok(true);
    }

    let (mut frame, mut is_broken) = (vec![0; FRAME_HEADER_BYTES + page_bytes], false);
    while read_whole(&mut log, &mut frame)? {
        let stored = [read_u32(&frame, 16), read_u32(&frame, 20)];
        let header_checksum = checksum(previous, &frame[..8], is_big_endian);
        let is_intact = checksum(header_checksum, &frame[FRAME_HEADER_BYTES..], is_big_endian) == stored;
        // Frames with other salts are left over from before the log was last reset.
        let is_current = frame[8..16] == header[16..24];
        let has_damaged_salt = is_intact && !is_current && !is_broken;
        is_broken |= !(is_intact && is_current);
        let ends_transaction = read_u32(&frame, 4) != 0;
        if is_broken && ends_transaction && (is_current || has_damaged_salt) {
            return Ok(true);
        }
        previous = stored;
    }
    Ok(false)
}

/// Returns false if the log ends before `buffer` is full.
fn read_whole(log: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match log.read_exact(buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn read_u32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn checksum([mut first, mut second]: Checksum, bytes: &[u8], is_big_endian: bool) -> Checksum {
    let read = |at| if is_big_endian { read_u32(bytes, at) } else { read_u32(bytes, at).swap_bytes() };
    for at in (0..bytes.len() / 8).map(|pair| pair * 8) {
        first = first.wrapping_add(read(at)).wrapping_add(second);
        second = second.wrapping_add(read(at + 4)).wrapping_add(first);
    }
    [first, second]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_is_damage_and_a_cut_or_reused_log_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let db = rusqlite::Connection::open(dir.path().join("db")).unwrap();
        let log = || std::fs::read(dir.path().join("db-wal")).unwrap();
        db.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE t (x); INSERT INTO t VALUES (1)").unwrap();
        let intact = log();
        let last_frame_header = intact.len() - 4096 - FRAME_HEADER_BYTES;
        for at in
            (0..intact.len()).filter(|at| at % 97 == 0 || *at < 64 || at.abs_diff(last_frame_header) < 24)
        {
            let mut damaged = intact.clone();
            damaged[at] ^= 4;
            assert!(would_drop_commits(&damaged[..]).unwrap(), "{at}");
            assert!(!would_drop_commits(&intact[..at]).unwrap(), "{at}");
        }
        db.execute_batch("PRAGMA wal_checkpoint(RESTART); INSERT INTO t VALUES (2)").unwrap();
        assert!(!would_drop_commits(&intact[..]).unwrap() && !would_drop_commits(&log()[..]).unwrap());
    }
}
