//! Detects whether a mount would expose a secret file under a different path, through a bind mount or a hard
//! link.
//!
//! `mount_source` calls this in addition to comparing paths.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::{AtFlags, StatxFlags};

use super::tree_walk::find_in;
use super::{clone_mount, proc_fd_path};

/// Returns whether any of `files` is `source` itself or is inside `source`, under any name.
pub fn is_any_within(source: &OwnedFd, files: &[PathBuf]) -> io::Result<bool> {
    if files.is_empty() {
        return Ok(false);
    }
    let mounts = fs::read("/proc/self/mountinfo")?;
    let folder = Location::find(source, &mounts)?;
    let mut linked = Vec::new();
    for path in files {
        let file = match File::options().read(true).custom_flags(libc::O_PATH).open(path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                continue;
            }
            opened => opened?,
        };
        let metadata = file.metadata()?;
        // A config may be read from a pipe, which no mount can expose.
        if !metadata.is_file() {
            continue;
        }
        let location = Location::find(&file, &mounts)?;
        if let (Some(location), Some(folder)) = (&location, &folder) {
            if location.device != folder.device {
                continue;
            } else if location.path.starts_with(&folder.path) {
                return Ok(true);
            } else if metadata.nlink() == 1 {
                continue;
            }
        }
        linked.push((metadata.dev(), metadata.ino()));
    }
    // Only a full search can find a file's other names, so search only if some file may have other names.
    Ok(!linked.is_empty() && holds_inode(&clone_mount(source)?, &linked)?)
}

/// A file's device and its path from the root of that filesystem, which are the same through every mount.
struct Location {
    device: Vec<u8>,
    path: PathBuf,
}

impl Location {
    /// `mounts` is the content of /proc/self/mountinfo. Returns `None` if that does not list the file's
    /// mount, which can happen in a chroot.
    fn find(file: &impl AsFd, mounts: &[u8]) -> io::Result<Option<Self>> {
        let id = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id.to_string();
        let path = fs::read_link(proc_fd_path(file))?;
        Ok(mounts.split(|byte| *byte == b'\n').find_map(|line| {
            let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
            let [mount_id, _parent, device, root, mount_point, ..] = fields[..] else { return None };
            let below =
                path.strip_prefix(unescape(mount_point)).ok().filter(|_| mount_id == id.as_bytes())?;
            Some(Self { device: device.into(), path: unescape(root).join(below) })
        }))
    }
}

/// Decodes a path in mountinfo, where a space, tab, newline or backslash is written as `\` and three octal
/// digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        path.push(digits.iter().fold(0, |byte, digit| (byte << 3) | (digit & 7)));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// Whether `tree` holds any of `inodes`, which are pairs of a device and an inode number.
fn holds_inode(tree: &OwnedFd, inodes: &[(u64, u64)]) -> io::Result<bool> {
    Ok(find_in(tree, |_, metadata| inodes.contains(&(metadata.dev(), metadata.ino())))?.is_some())
}
