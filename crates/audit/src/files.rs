//! Access to the files in the audit log's folder: the segments, which hold the records, and the `head` file.

use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::chain::{self, Head};
use sandboxd_model::Digest;

/// The longest line that is read. Every real record is far shorter.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Lists the segment files in order, each with the sequence number of its first record.
pub fn segments(dir: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let numbered = |path: PathBuf| {
        Some((
            path.file_name()?
                .to_str()?
                .strip_suffix(".jsonl")
                .filter(|name| name.len() == 20)?
                .parse()
                .ok()?,
            path,
        ))
    };
    let paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let mut segments: Vec<_> = paths.into_iter().filter_map(numbered).collect();
    segments.sort();
    Ok(segments)
}

/// Opens or creates the segment whose first record is number `first`, and makes its name durable.
pub fn open_segment(dir: &Path, first: u64) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(dir.join(format!("{first:020}.jsonl")))?;
    File::open(dir)?.sync_all().map(|()| file)
}

/// Reads the next line into `line`. Returns false at the end of the file.
pub fn read_line(from: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    Ok(from.take(MAX_LINE_BYTES).read_until(b'\n', line)? > 0)
}

/// Truncates a last line that a crash left unfinished. Returns the segment's last record, if that record is
/// valid, and the number of bytes that were removed.
pub fn truncate_torn_line(segment: &File) -> io::Result<(Option<Head>, u64)> {
    let length = segment.metadata()?.len();
    let mut tail = vec![0; length.min(2 * MAX_LINE_BYTES) as usize];
    let start = length - tail.len() as u64;
    segment.read_exact_at(&mut tail, start)?;
    let complete_bytes = memchr::memrchr(b'\n', &tail).map_or(0, |newline| newline + 1);
    if complete_bytes < tail.len() {
        segment.set_len(start + complete_bytes as u64)?;
    }
    let last = tail[..complete_bytes].split_inclusive(|byte| *byte == b'\n').next_back();
    Ok((
        last.and_then(|line| chain::parse_and_check(line).ok()).map(|(_, head)| head),
        (tail.len() - complete_bytes) as u64,
    ))
}

/// The `head` file, which identifies the last synced record. It has a fixed length and is overwritten in
/// place, so it can be updated on a full disk.
pub struct HeadFile(File);

impl HeadFile {
    /// Opens or creates the file. Also returns the head that it holds, if its content is valid.
    pub fn open(dir: &Path) -> io::Result<(Self, Option<Head>)> {
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(dir.join("head"))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let parse = || {
            let (seq, hash) = str::from_utf8(&bytes).ok()?.trim().split_once(' ')?;
            Some(Head { seq: seq.parse().ok()?, hash: Digest::parse(hash)? })
        };
        Ok((Self(file), parse()))
    }

    pub fn write(&self, Head { seq, hash }: Head) -> io::Result<()> {
        self.0.write_all_at(format!("{seq:020} {hash}\n").as_bytes(), 0)
    }
}
