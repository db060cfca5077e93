//! Writes uploaded files for the file helper, in such a way that a failed upload leaves the old file intact.
//! The content goes to a temporary file first, which normally is then renamed over the target.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FallocateFlags, Timespec, Timestamps, UTIME_OMIT};
use sandboxd_archive::{copy_with_holes, data_extents};
use sandboxd_proto::frame::CHUNK_BYTES;
use tempfile::NamedTempFile;

use super::attributes::{self, Attributes};
use super::open_regular;

/// The name of an upload's temporary file is this prefix and a number of random characters.
const STAGING_PREFIX: &str = ".upload-";
const STAGING_RANDOM_BYTES: usize = 6;
const MAX_SYMLINKS: usize = 40;
const SETUID_AND_SETGID: u32 = 0o6000;

/// How the blocks of zeros in an upload are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Zeros {
    Written,
    /// They become holes. This is used for a file that was sparse at its source.
    AsHoles,
}

/// Replaces the contents of `path` with all of `content`, or leaves the file as it was. It follows symlinks,
/// and keeps an existing file's owner.
pub fn replace(
    path: &Path,
    mode: Option<u32>,
    attributes: &Attributes,
    content: &mut impl Read,
    zeros: Zeros,
) -> io::Result<()> {
    if path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(io::Error::from_raw_os_error(libc::EISDIR));
    }
    let path = follow_symlinks(path)?;
    let folder = path.parent().unwrap_or(&path);
    // Opening the file checks that the user may write it. A rename alone would not check that.
    let old = match open_regular(&path, OpenOptions::new().write(true)) {
        Ok(old) => Some(old),
        Err(error) if error.kind() == io::ErrorKind::NotFound => make_parents(folder).map(|()| None)?,
        Err(error) => return Err(error),
    };
    // The attributes come before the mode, which may deny the write access that setting them needs.
    let mut rename = |staged: NamedTempFile, default_mode| {
        attributes::replace(staged.as_file(), staged.path(), attributes)?;
        rename_over(staged, &path, mode.unwrap_or(default_mode), content, zeros)
    };
    let Some(old) = old else { return rename(stage_in(folder)?, 0o644) };

    let metadata = old.metadata()?;
    let replacement = stage_in(folder).ok().filter(|staged| {
        metadata.nlink() == 1
            && mount_id(staged.as_file()) == mount_id(&old)
            && fchown(staged, Some(metadata.uid()), Some(metadata.gid())).is_ok()
    });
    match replacement {
        Some(staged) => rename(staged, metadata.mode() & 0o777),
        None => overwrite((old, &path), mode, attributes, content, zeros),
    }
}

/// Puts a new file at `path`, replacing whatever is there without following a symlink, as tar does. A second
/// upload of a tree therefore succeeds despite the read-only files and symlinks from the first.
pub fn force_replace(path: &Path, mode: u32, content: &mut impl Read, zeros: Zeros) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    make_parents(folder)?;
    rename_over(stage_in(folder)?, path, mode, content, zeros)
}

/// Like `create_dir_all`, except that a file in the way gives ENOTDIR instead of "already exists".
pub fn make_parents(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => io::Error::from_raw_os_error(libc::ENOTDIR),
        _ => error,
    })
}

/// Applies `mode` with `chmod`. In a Run with a writable mount, the helper is refused the setuid and setgid
/// bits, which are then left out.
pub fn set_mode(mode: u32, chmod: impl Fn(Permissions) -> io::Result<()>) -> io::Result<()> {
    match chmod(Permissions::from_mode(mode)) {
        Err(error) if error.raw_os_error() == Some(libc::EPERM) && mode & SETUID_AND_SETGID != 0 => {
            chmod(Permissions::from_mode(mode & !SETUID_AND_SETGID))
        }
        outcome => outcome,
    }
}

/// Sets a modification time, in seconds, on which build tools rely. A failure is ignored, because the file
/// itself is still usable.
pub fn set_time(path: &Path, seconds: Option<i64>, flags: AtFlags) {
    let Some(tv_sec) = seconds else { return };
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec, tv_nsec: 0 },
    };
    let _ = rustix::fs::utimensat(CWD, path, &times, flags);
}

/// Whether `name` has the form of the temporary file of an upload.
pub fn is_staging_name(name: &OsStr) -> bool {
    let random = name.as_bytes().strip_prefix(STAGING_PREFIX.as_bytes());
    random.is_some_and(|random| {
        random.len() == STAGING_RANDOM_BYTES && random.iter().all(u8::is_ascii_alphanumeric)
    })
}

fn stage_in(folder: &Path) -> io::Result<NamedTempFile> {
    // Keep only the kind of the error. Its text names the temporary file, which would mean nothing to the
    // caller.
    tempfile::Builder::new()
        .prefix(STAGING_PREFIX)
        .rand_bytes(STAGING_RANDOM_BYTES)
        .tempfile_in(folder)
        .map_err(|error| error.kind().into())
}

fn rename_over(
    staged: NamedTempFile,
    path: &Path,
    mode: u32,
    content: &mut impl Read,
    zeros: Zeros,
) -> io::Result<()> {
    fill(staged.as_file(), content, zeros)?;
    set_mode(mode, |permissions| staged.as_file().set_permissions(permissions))?;
    staged.persist(path).map(drop).map_err(|failed| failed.error)
}

/// Overwrites a file in place. This is for a file that a rename cannot replace: one that has other hard links
/// or another owner, is a mount point, or is in a folder that the user cannot write.
///
/// The file is modified only after all of the content has arrived and space for it has been reserved.
fn overwrite(
    (mut old, path): (File, &Path),
    mode: Option<u32>,
    attributes: &Attributes,
    content: &mut impl Read,
    zeros: Zeros,
) -> io::Result<()> {
    let mut staged = tempfile::tempfile_in("/tmp")?;
    let length = fill(&staged, content, zeros)?;
    let extents = data_extents(&staged, length).filter(|_| zeros == Zeros::AsHoles);
    let extents = extents.unwrap_or_else(|| std::iter::once(0..length).collect());
    for extent in &extents {
        if let Err(error @ rustix::io::Errno::NOSPC) =
            rustix::fs::fallocate(&old, FallocateFlags::KEEP_SIZE, extent.start, extent.end - extent.start)
        {
            return Err(error.into());
        }
    }
    attributes::replace(&old, path, attributes)?;
    if let Some(mode) = mode.filter(|mode| old.metadata().is_ok_and(|old| old.mode() & 0o7777 != *mode)) {
        set_mode(mode, |permissions| old.set_permissions(permissions))?;
    }
    // The file is not truncated first, because that would release the space that has just been reserved.
    let (old_length, mut position) = (old.metadata()?.len(), 0);
    for extent in extents {
        clear(&mut old, position..extent.start.min(old_length))?;
        staged.seek(SeekFrom::Start(extent.start))?;
        old.seek(SeekFrom::Start(extent.start))?;
        io::copy(&mut (&staged).take(extent.end - extent.start), &mut old)?;
        position = extent.end;
    }
    clear(&mut old, position..length.min(old_length))?;
    old.set_len(length)
}

/// Makes a range of the file read as zeros. It becomes a hole if the filesystem can make one.
fn clear(file: &mut File, range: Range<u64>) -> io::Result<()> {
    let length = range.end.saturating_sub(range.start);
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if length > 0 && rustix::fs::fallocate(&*file, punch, range.start, length).is_err() {
        file.seek(SeekFrom::Start(range.start))?;
        io::copy(&mut io::repeat(0).take(length), file)?;
    }
    Ok(())
}

/// Copies `content` into an empty file, and returns its length.
fn fill(file: &File, content: &mut impl Read, zeros: Zeros) -> io::Result<u64> {
    if zeros == Zeros::AsHoles {
        return copy_with_holes(content, file, |_| Ok(()));
    }
    let mut buffered = BufWriter::with_capacity(CHUNK_BYTES, file);
    let length = io::copy(content, &mut buffered)?;
    buffered.flush()?;
    Ok(length)
}

fn mount_id(file: &File) -> Option<u64> {
    let status = rustix::fs::statx(file, "", rustix::fs::AtFlags::EMPTY_PATH, rustix::fs::StatxFlags::MNT_ID);
    status.ok().map(|status| status.stx_mnt_id)
}

/// Follows symlinks in the last component of `path`, and returns the final target, which need not exist.
fn follow_symlinks(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        match fs::read_link(&path) {
            Ok(target) => path = path.parent().unwrap_or(&path).join(target),
            Err(_) => return Ok(path),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}
