//! Sets and reads the owner, mode, time and extended attributes of an image's files.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags};

use sandboxd_parsers::image::tarball::{Member, display_path};

/// The owner of files whose uid or gid is too large for Linux.
const NOBODY: u32 = 65534;
/// The kernel's limit on an attribute's value, and on the list of a file's attributes.
const MAX_ATTRIBUTE_BYTES: usize = 1 << 16;

/// Gives `file` the owner, mode, attributes and time of `member`. The owner is set first, because changing it
/// clears the setuid bits and the capabilities.
pub fn apply_metadata(file: impl AsFd, member: &Member) -> io::Result<()> {
    let (uid, gid) = owner(member);
    fs::fchown(&file, uid, gid)?;
    fs::fchmod(&file, Mode::from(member.mode))?;
    for (name, value) in
        member.attributes.iter().filter(|(name, _)| is_allowed_attribute(name) && !member.kind.is_fifo())
    {
        fs::fsetxattr(&file, &name[..], value, XattrFlags::empty()).map_err(|error| {
            io::Error::other(format!("its attribute {} cannot be set: {error}", display_path(name)))
        })?;
    }
    Ok(fs::futimens(&file, &times(member.modified))?)
}

/// Whether an extended attribute is kept. The others would control overlayfs or the host's security modules.
fn is_allowed_attribute(attribute: &[u8]) -> bool {
    attribute == b"security.capability"
        || (attribute.starts_with(b"user.") && !attribute.starts_with(b"user.overlay."))
}

/// Returns those extended attributes of `file` that an image may have.
pub fn read_attributes(file: impl AsFd) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut names = Vec::with_capacity(MAX_ATTRIBUTE_BYTES);
    fs::flistxattr(&file, spare_capacity(&mut names))?;
    let read = |name: &[u8]| {
        let mut value = Vec::with_capacity(MAX_ATTRIBUTE_BYTES);
        fs::fgetxattr(&file, name, spare_capacity(&mut value))?;
        Ok((name.to_vec(), value))
    };
    names.split(|byte| *byte == 0).filter(|name| is_allowed_attribute(name)).map(read).collect()
}

pub fn clear_attributes(file: impl AsFd) -> io::Result<()> {
    Ok(read_attributes(&file)?.keys().try_for_each(|name| fs::fremovexattr(&file, &name[..]))?)
}

pub fn owner(member: &Member) -> (Option<Uid>, Option<Gid>) {
    let [uid, gid] = [member.uid, member.gid].map(valid_id);
    (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))
}

pub fn valid_id(id: u64) -> u32 {
    u32::try_from(id).ok().filter(|id| *id != u32::MAX).unwrap_or(NOBODY)
}

pub fn modified(stat: &Stat) -> Timespec {
    Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ }
}

pub fn times(modified: Timespec) -> Timestamps {
    Timestamps { last_access: modified, last_modification: modified }
}
