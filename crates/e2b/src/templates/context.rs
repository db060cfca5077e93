//! Joins the archives of a template's COPY steps into one build context.
//!
//! What step N copies goes into the folder `N` of the context. Nothing is unpacked here: the entries are only
//! renamed, and the daemon treats the result as hostile input.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use flate2::read::GzDecoder;
use tar::{Builder, EntryType, Header};

use super::uploads::Archive;

/// The tar library reads an entry's long name into memory, so the bytes before each entry are limited.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The files of one COPY step. The archive has their paths as they are in the client's context.
pub struct Source {
    pub folder: String,
    archive: Arc<Archive>,
    /// The part of those paths that is not copied.
    base: PathBuf,
    /// Whether the step copies one file. Otherwise it copies the contents of `base`.
    pub is_file: bool,
}

impl Source {
    /// `pattern` is the step's source, which the SDK has already matched against the client's files.
    pub fn new(folder: String, archive: Arc<Archive>, pattern: &str) -> io::Result<Self> {
        let pattern = normalize(Path::new(pattern));
        let mut first = None;
        for_each_entry(&archive.file, |entry| {
            first = Some((normalize(&entry.path()?), entry.header().entry_type().is_dir()));
            Ok(ControlFlow::Break(()))
        })?;
        let (first_path, is_folder) = first.unwrap_or_default();
        let has_wildcard =
            |part: &Component| part.as_os_str().to_string_lossy().contains(['*', '?', '[', '{']);
        let is_file = first_path == pattern && !is_folder;
        let base = match is_file {
            true => pattern.parent().unwrap_or(&pattern).into(),
            false if first_path.starts_with(&pattern) => pattern,
            false => pattern.components().take_while(|part| !has_wildcard(part)).collect(),
        };
        Ok(Self { folder, archive, base, is_file })
    }

    fn rename(&self, path: &Path) -> io::Result<PathBuf> {
        let path = normalize(path);
        let is_plain = |rest: &&Path| rest.components().all(|part| matches!(part, Component::Normal(_)));
        let outside = || io::Error::other(format!("{path:?} is outside the source of its COPY step"));
        Ok(Path::new(&self.folder)
            .join(path.strip_prefix(&self.base).ok().filter(is_plain).ok_or_else(outside)?))
    }
}

/// Writes the build context as a tar archive.
pub fn write(sources: &[Source], output: impl Write) -> io::Result<()> {
    let mut context = Builder::new(output);
    for source in sources {
        let mut folder = header(EntryType::Directory, 0o755, 0, 0);
        context.append_data(&mut folder, &source.folder, io::empty())?;
        for_each_entry(&source.archive.file, |entry| {
            let (path, old) = (source.rename(&entry.path()?)?, entry.header());
            let kind = old.entry_type();
            let size = if kind.is_file() { entry.size() } else { 0 };
            let mut new = header(kind, old.mode()?, old.mtime().unwrap_or_default(), size);
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            match kind {
                EntryType::Directory if path == Path::new(&source.folder) => {}
                EntryType::Directory | EntryType::Regular => {
                    context.append_data(&mut new, path, entry.take(size))?
                }
                EntryType::Symlink => context.append_link(&mut new, path, target)?,
                EntryType::Link => context.append_link(&mut new, path, source.rename(&target)?)?,
                _ => {
                    return Err(io::Error::other(format!(
                        "{:?} is not a file, a folder or a link",
                        entry.path()?
                    )));
                }
            }
            Ok(ControlFlow::Continue(()))
        })?;
    }
    context.into_inner()?.flush()
}

fn header(kind: EntryType, mode: u32, modify_time: u64, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_mtime(modify_time);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if normal.file_name().is_some() => _ = normal.pop(),
            _ => normal.push(part),
        }
    }
    normal
}

fn for_each_entry(
    file: &File,
    mut visit: impl FnMut(&mut tar::Entry<Bounded>) -> io::Result<ControlFlow<()>>,
) -> io::Result<()> {
    let mut magic = [0; 2];
    file.read_exact_at(&mut magic, 0)?;
    let bytes = FileReader { file, offset: 0 };
    let input: Box<dyn Read> =
        if magic == GZIP_MAGIC { Box::new(GzDecoder::new(bytes)) } else { Box::new(BufReader::new(bytes)) };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    for entry in tar::Archive::new(Bounded { input, allowance: &allowance }).entries()? {
        let mut entry = entry?;
        allowance.set(entry.size());
        if visit(&mut entry)?.is_break() {
            break;
        }
        allowance.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

/// Reads a file from its start, without moving the position that concurrent builds share.
struct FileReader<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for FileReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|count| self.offset += *count as u64)
    }
}

/// Fails once more bytes have been read than `allowance` was last set to.
struct Bounded<'a> {
    input: Box<dyn Read + 'a>,
    allowance: &'a Cell<u64>,
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let rest = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(rest.ok_or_else(|| io::Error::other("an entry's header is over 1 MiB"))?);
        Ok(count)
    }
}
