//! Makes the folders that a pulled or imported image declares as volumes, and that its layers lack.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::io::Errno;

use super::folder::error_at;
use super::limits::{Limits, Meter};
use super::process::{self, Check};
use super::protocol::Inputs;
use super::tree::Tree;
use sandboxd_model::Result;

pub const JOB: &str = "volumes";

/// Makes the missing folders at `paths` in `root`, which is a detached mount. Returns whether any was
/// missing.
///
/// A file that is in the way stays. Some images declare a file as a volume, and are usable all the same.
pub fn make_volumes(root: BorrowedFd, paths: &[&str], limits: Limits, check: Check) -> Result<bool> {
    process::run(JOB, &(paths, limits), &[root], check, |_| Ok(()))
}

pub fn work((paths, limits): (Vec<String>, Limits), Inputs { folders, .. }: Inputs) -> Result<bool> {
    let meter = Meter::new(limits);
    let tree = Tree::new(folders[0].as_fd(), &meter, false);
    for path in &paths {
        if tree.open(Path::new(path)).err() == Some(Errno::NOENT) {
            tree.make_folder(Path::new(path)).map_err(|error| error_at(path.as_bytes(), error))?;
        }
    }
    Ok(meter.entries.get() > 0)
}
