//! Keeps the folders of an archive writable while it is unpacked, and gives them their modes and times
//! afterwards.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

use super::write;

const OWNER_ACCESS: u32 = 0o700;
const SETGID: u32 = 0o2000;

// An ACL is stored as a version of four bytes, and then entries of eight: a tag, permission bits and an id.
const ACL_ATTRIBUTE: &str = "system.posix_acl_access";
const ACL_VERSION: [u8; 4] = [2, 0, 0, 0];
const ACL_OWNER: u8 = 0x01;
const ACL_GROUP: u8 = 0x04;
const ACL_MASK: u8 = 0x10;
const ACL_OTHER: u8 = 0x20;

/// The folders that an archive has named so far.
#[derive(Default)]
pub struct Folders(Vec<Folder>);

struct Folder {
    path: PathBuf,
    /// The mode that the folder must end with, if it has another one meanwhile.
    final_mode: Option<u32>,
    modified: Option<i64>,
}

impl Folders {
    /// Makes `path` a folder that its owner can fill. A new folder will get `mode`, and an existing folder
    /// will keep its own.
    pub fn prepare(&mut self, path: PathBuf, mode: u32, modified: Option<i64>) -> io::Result<()> {
        let final_mode = match path.metadata().ok().filter(fs::Metadata::is_dir) {
            // If the mode cannot be changed, the error comes from the first entry that needs the access.
            Some(existing) => Some(existing.mode() & 0o7777).filter(|old| {
                old & OWNER_ACCESS != OWNER_ACCESS && set_mode(&path, old | OWNER_ACCESS).is_ok()
            }),
            None => {
                write::make_parents(&path)?;
                // A folder inherits the setgid bit from its parent, and keeps it.
                let created = path.metadata()?.mode() & 0o7777;
                Some(mode | created & SETGID).filter(|mode| *mode != created)
            }
        };
        self.0.push(Folder { path, final_mode, modified });
        Ok(())
    }

    /// Sets the times and the modes. Inner folders come first, because a mode can deny access to them.
    pub fn finish(self) -> io::Result<()> {
        let mut outcome = Ok(());
        for Folder { path, final_mode, modified } in self.0.into_iter().rev() {
            write::set_time(&path, modified, AtFlags::empty());
            outcome = outcome.and(final_mode.map_or(Ok(()), |mode| set_mode(&path, mode)));
        }
        outcome
    }
}

/// Changes a folder's permission bits. `mode` must have the other bits that the folder has now.
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    // In a Run with a writable mount, the helper is refused a `chmod` that has the setgid bit.
    write::set_mode(mode, |permissions| {
        fs::set_permissions(path, permissions).or_else(|error| set_mode_by_acl(path, mode).map_err(|_| error))
    })
}

/// Changes only the nine permission bits, which `chmod` cannot do, by writing them to the folder's ACL. The
/// kernel stores no ACL that says only what the mode says.
fn set_mode_by_acl(path: &Path, mode: u32) -> Result<(), Errno> {
    let mut acl = vec![0; 64 << 10];
    match getxattr(path, ACL_ATTRIBUTE, &mut acl[..]) {
        Ok(length) => acl.truncate(length),
        Err(Errno::NODATA) => {
            let entries = [ACL_OWNER, ACL_GROUP, ACL_OTHER].map(|tag| [tag, 0, 0, 0, 0, 0, 0, 0]);
            acl = [&ACL_VERSION, entries.as_flattened()].concat();
        }
        Err(errno) => return Err(errno),
    }
    let entries = acl.get_mut(ACL_VERSION.len()..).ok_or(Errno::INVAL)?.as_chunks_mut::<8>().0;
    // If an ACL has a mask, the mode's group bits stand for the mask.
    let group = if entries.iter().any(|entry| entry[0] == ACL_MASK) { ACL_MASK } else { ACL_GROUP };
    for (tag, shift) in [(ACL_OWNER, 6), (group, 3), (ACL_OTHER, 0)] {
        let entry = entries.iter_mut().find(|entry| entry[0] == tag).ok_or(Errno::INVAL)?;
        entry[2] = (mode >> shift & 0o7) as u8;
    }
    setxattr(path, ACL_ATTRIBUTE, &acl, XattrFlags::empty())
}
