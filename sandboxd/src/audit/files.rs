//! The files of a log.

use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::chain::{self, Head};
use crate::model::Digest;

/// Far more than any record has.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// In order, each with the number of its first record.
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

pub fn open_segment(dir: &Path, first: u64) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(dir.join(format!("{first:020}.jsonl")))?;
    File::open(dir)?.sync_all().map(|()| file)
}

/// Returns false at the end.
pub fn read_line(from: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    Ok(from.take(MAX_LINE_BYTES).read_until(b'\n', line)? > 0)
}

/// Cuts off a line that a crash left unfinished. Returns the last record, if that is sound, and how much was cut.
pub fn mend_end(segment: &File) -> io::Result<(Option<Head>, u64)> {
    let length = segment.metadata()?.len();
    let mut end = vec![0; length.min(2 * MAX_LINE_BYTES) as usize];
    let start = length - end.len() as u64;
    segment.read_exact_at(&mut end, start)?;
    let whole = memchr::memrchr(b'\n', &end).map_or(0, |newline| newline + 1);
    if whole < end.len() {
        segment.set_len(start + whole as u64)?;
    }
    let last = end[..whole].split_inclusive(|byte| *byte == b'\n').next_back();
    Ok((last.and_then(|line| chain::check(line).ok()).map(|(_, head)| head), (end.len() - whole) as u64))
}

/// It is always of one length and is written in place, so that it needs no room on a full disk.
pub struct HeadFile(File);

impl HeadFile {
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
