//! Copies a file's owner, mode, times and extended attributes, and decides which of the last a layer keeps.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Statx, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::walk::{Entry, file_type};

/// The kernel's limit on an attribute's value, and on a file's list of attribute names.
const MAX_XATTR_BYTES: usize = 64 << 10;

const ACCESS_ACL: &str = "system.posix_acl_access";
/// The attribute of a file that has only metadata, and whose data is in a lower layer.
const METACOPY: &str = "trusted.overlay.metacopy";
/// A Run's programs set the first kind of attribute, and its agent sets the second.
const KEPT_PREFIXES: [&str; 2] = ["user.", "trusted.sandboxd."];
/// The other attributes that are kept.
const FILE_XATTRS: [&str; 3] = [ACCESS_ACL, "system.posix_acl_default", "security.capability"];
/// The attributes of overlayfs that mean something in a lower layer. Its others describe one mount.
const OVERLAY_XATTRS: [&str; 3] = ["trusted.overlay.opaque", "trusted.overlay.redirect", METACOPY];

/// Gives `to` the attributes of `from`, which is an open folder or regular file that `stat` describes. If
/// `to` `is_complete`, it needs nothing from a lower layer, and does not get the attributes of overlayfs.
pub fn copy_attributes(from: BorrowedFd, stat: &Statx, to: BorrowedFd, is_complete: bool) -> io::Result<()> {
    // The owner comes first, because changing it clears setuid bits and capabilities.
    fs::fchown(to, Some(Uid::from_raw(stat.stx_uid)), Some(Gid::from_raw(stat.stx_gid)))?;
    fs::fchmod(to, Mode::from_raw_mode(stat.stx_mode.into()))?;
    if fs::flistxattr_query(from)? > 0 {
        let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
        fs::flistxattr(from, spare_capacity(&mut names))?;
        let is_kept = |name: &&[u8]| {
            let is_in = |list: &[&str]| list.iter().any(|kept| kept.as_bytes() == *name);
            KEPT_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
                || is_in(&FILE_XATTRS)
                || (!is_complete && is_in(&OVERLAY_XATTRS))
        };
        for name in names.split(|byte| *byte == 0).filter(is_kept) {
            let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
            fs::fgetxattr(from, name, spare_capacity(&mut value))?;
            fs::fsetxattr(to, name, &value, XattrFlags::empty())?;
        }
    }
    Ok(fs::futimens(to, &times(stat))?)
}

/// Does the same for a symlink, a FIFO, a socket or a device, whose copy is in the folder `to`. Neither file
/// is opened.
pub fn copy_special_attributes(entry: &Entry, to: BorrowedFd) -> io::Result<()> {
    let Entry { name, stat, .. } = entry;
    let (uid, gid) = (Uid::from_raw(stat.stx_uid), Gid::from_raw(stat.stx_gid));
    fs::chownat(to, *name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if file_type(stat) != FileType::Symlink {
        fs::chmodat(to, *name, Mode::from_raw_mode(stat.stx_mode.into()), AtFlags::empty())?;
        let copy = Entry { folder: to, name, stat: *stat };
        let mut acl = Vec::with_capacity(MAX_XATTR_BYTES);
        match fs::lgetxattr(entry.path(), ACCESS_ACL, spare_capacity(&mut acl)) {
            Err(Errno::NODATA | Errno::OPNOTSUPP) => {}
            read => read.and_then(|_| fs::lsetxattr(copy.path(), ACCESS_ACL, &acl, XattrFlags::empty()))?,
        }
    }
    Ok(fs::utimensat(to, *name, &times(stat), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Marks a folder that holds whiteouts. Overlayfs lists a folder that only one layer has without filtering
/// it, unless it has an origin. An empty origin means an unknown one.
pub fn hide_whiteouts(folder: BorrowedFd) -> io::Result<()> {
    Ok(fs::fsetxattr(folder, "trusted.overlay.origin", &[], XattrFlags::empty())?)
}

pub fn is_metacopy(file: BorrowedFd) -> io::Result<bool> {
    match fs::fgetxattr_query(file, METACOPY) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(false),
        found => Ok(found.map(|_| true)?),
    }
}

pub fn times(stat: &Statx) -> Timestamps {
    let [last_access, last_modification] = [stat.stx_atime, stat.stx_mtime]
        .map(|time| Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec.into() });
    Timestamps { last_access, last_modification }
}
