//! Searches a folder tree without recursion, because a Run can make a tree of any depth.
//!
//! `mount_source` and `secret_files` call [`find_in`], which examines every file and fails at the first error.
//! `git::tree` has a walk that visits only folders and continues after an error. Both use [`PendingFolders`].

use std::ffi::OsString;
use std::fs::{self, DirEntry, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::{ignore_missing, proc_fd_path};
use sandboxd_model::clip;

/// The stack of folders that a walk has yet to enter. Siblings share one copy of their parent's path, which
/// can be far longer than their names.
pub struct PendingFolders(Vec<(Rc<Path>, OsString)>);

impl PendingFolders {
    pub fn starting_at(root: &Path) -> Self {
        Self(vec![(root.into(), OsString::new())])
    }

    pub fn push(&mut self, parent: &Rc<Path>, name: OsString) {
        self.0.push((parent.clone(), name));
    }

    pub fn pop(&mut self) -> Option<Rc<Path>> {
        self.0.pop().map(|(parent, name)| parent.join(name).into())
    }
}

/// Returns the path, within `tree`, of a file or folder that `is_wanted` accepts. It follows no symlink.
pub fn find_in(tree: &OwnedFd, is_wanted: impl Fn(&Path, &Metadata) -> bool) -> io::Result<Option<PathBuf>> {
    let root = proc_fd_path(tree);
    let relative = |path: &Path| path.strip_prefix(&root).unwrap_or(path).to_owned();
    let metadata = root.metadata()?;
    let mut found = is_wanted(&root, &metadata).then(PathBuf::new);
    if !metadata.is_dir() {
        return Ok(found);
    }
    let mut pending = PendingFolders::starting_at(&root);
    while found.is_none()
        && let Some(folder) = pending.pop()
    {
        let mut examine = |entry: DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata()?);
            if is_wanted(&path, &metadata) {
                found = Some(relative(&path));
            } else if metadata.is_dir() {
                pending.push(&folder, entry.file_name());
            }
            io::Result::Ok(())
        };
        // Other processes may be changing the tree. An entry that has been removed meanwhile is no danger.
        let searched = fs::read_dir(&folder)
            .and_then(|mut entries| entries.try_for_each(|entry| ignore_missing(examine(entry?))));
        ignore_missing(searched).map_err(|error| {
            let shown = clip(&relative(&folder).to_string_lossy(), 200);
            io::Error::new(error.kind(), format!("{error}, at {shown:?}"))
        })?;
    }
    Ok(found)
}
