//! Completes the upper folder of an overlay with `index=on`, before that folder is sealed.
//!
//! When a file with several names in a lower layer is changed, the upper folder gets only the name that was
//! used. The other names reach the changed file through the index in the work folder, which a layer does not
//! have. So overlayfs is made to add each of them to the upper folder. It also adds their parent folders, and
//! it knows where the names are after any renames.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Statx, lgetxattr, utimensat};

use super::attributes::times;
use super::overlay::WORK;
use super::walk::{Entry, Step, open_folder, walk};

/// The name of an index entry is the lower file's handle in hex. This many digits come before the inode
/// number.
const HANDLE_HEADER_DIGITS: usize = 42;

/// What all names of a file have in common: the low half of its inode number, its size and its modification
/// time. A merged view may put the layer's number in the high half.
type Signature = (u32, u64, i64, u32);

/// Gives the upper folder every name of each changed file. `disk` has the overlay's work folder, and `root`
/// is the overlay itself, with nothing mounted beneath it. This changes nothing in the merged view except the
/// change times of those files.
pub fn copy_up_hard_links(disk: BorrowedFd, root: BorrowedFd) -> Result<()> {
    let incomplete = read_index(disk).context("read the overlay's index")?;
    if incomplete.is_empty() {
        return Ok(());
    }
    walk(root, |step| {
        if let Step::File(Entry { folder, name, stat }) = step
            && let Some(upper_names) = incomplete.get(&signature(stat.stx_ino as u32, stat))
            && stat.stx_nlink > *upper_names
        {
            utimensat(folder, *name, &times(stat), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    })
}

/// Returns the changed files that may have names outside the upper folder, each with its number of names in
/// it.
fn read_index(disk: BorrowedFd) -> Result<HashMap<Signature, u32>> {
    let mut incomplete = HashMap::new();
    let index = match open_folder(disk, format!("{WORK}/index")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(incomplete),
        index => index?,
    };
    walk(index.as_fd(), |step| {
        if let Step::File(entry) = step
            && let Some(inode) = lower_inode(entry)
            && !is_complete(entry)
        {
            incomplete.insert(signature(inode, &entry.stat), entry.stat.stx_nlink - 1);
        }
        Ok(())
    })?;
    Ok(incomplete)
}

/// Returns `None` for the temporary files that overlayfs keeps in the same folder.
fn lower_inode(entry: &Entry) -> Option<u32> {
    let digits = entry.name.to_str().ok()?.get(HANDLE_HEADER_DIGITS..HANDLE_HEADER_DIGITS + 8)?;
    Some(u32::from_ne_bytes(u32::from_str_radix(digits, 16).ok()?.to_be_bytes()))
}

/// Returns whether overlayfs has recorded that the file has no names but its upper ones, less the index
/// entry.
fn is_complete(entry: &Entry) -> bool {
    let mut value = [0; 16];
    lgetxattr(entry.path(), "trusted.overlay.nlink", &mut value[..]).is_ok_and(|end| &value[..end] == b"U-1")
}

fn signature(inode: u32, stat: &Statx) -> Signature {
    (inode, stat.stx_size, stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec)
}
