//! Prepares the folders in which every Run can write: /workspace, /tmp and /var/tmp. They are ordinary
//! folders of the overlay, so files can be renamed and linked between them.
//!
//! A folder that is already right is left alone, because any change would copy it to the Run's disk.

use std::io;

use anyhow::{Context, Result};
use rustix::fs::{Gid, Mode, Uid, fchmod, fchown, fstat};
use sandboxd_proto::marks;

use super::paths::{is_in_overlay, make_real_folder, mark};
use super::trees::{attach, clone_tree};

const WORKSPACE: &str = "/workspace";
/// Each folder, with the bits that its mode must have.
const FOLDERS: [(&str, u32); 3] = [(WORKSPACE, 0o700), ("/tmp", 0o1777), ("/var/tmp", 0o1777)];

/// Makes the folders, and gives /workspace to a (uid, gid) that is `user` in the Run and `owner` on the host.
///
/// With `as_mounts`, each folder is mounted on itself, so that it stays writable under a read-only root.
pub fn prepare_writable_folders(user: (u32, u32), owner: (u32, u32), as_mounts: bool) -> Result<()> {
    for (path, needed_bits) in FOLDERS {
        let prepare = || -> io::Result<()> {
            let folder = make_real_folder(path)?;
            // The copy of a microVM's snapshot has its mounts already, and one of them may be here.
            if !is_in_overlay(&folder) {
                return Ok(());
            }
            let found = fstat(&folder)?;
            if path == WORKSPACE && (found.st_uid, found.st_gid) != owner {
                fchown(&folder, Some(Uid::from_raw(owner.0)), Some(Gid::from_raw(owner.1)))?;
                mark(&folder, marks::OWNER, format!("{}:{}", user.0, user.1));
            }
            if found.st_mode & needed_bits != needed_bits {
                let mode = found.st_mode & 0o7777 | needed_bits;
                fchmod(&folder, Mode::from_raw_mode(mode))?;
                mark(&folder, marks::MODE, mode.to_string());
            }
            if as_mounts { attach(&clone_tree(path)?, folder) } else { Ok(()) }
        };
        prepare().with_context(|| format!("prepare {path}"))?;
    }
    Ok(())
}
