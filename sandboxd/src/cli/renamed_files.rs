//! Tells the user which files the daemon renamed in a Run's writable mounts when the Run ended.
//!
//! The daemon renames whatever git would execute (see `sandboxd_host::git`), and has done so by the time that
//! it reports the Run as destroyed. This module finds those files by their new names. It only informs the
//! user, so a folder that the user cannot read is skipped.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandboxd_proto::v1;

use super::{client, print_notice};
use sandboxd_model::is_random_id;

/// The maximum number of paths that are reported individually.
const MAX_REPORTED: usize = 20;

/// Prints a notice for each file that was renamed since `run` was created. The mounts of a remote daemon are
/// not on this machine, so nothing is printed for them.
pub fn report(run: &v1::Run) {
    let Some(created) = run.create_time.filter(|_| !client::is_daemon_remote()) else { return };
    let mut renamed = BTreeSet::new();
    for mount in run.mounts.iter().filter(|mount| mount.writable) {
        search(Path::new(&mount.source), (created.seconds, created.nanos.into()), &mut renamed);
    }
    for path in renamed.iter().take(MAX_REPORTED) {
        print_notice(&format!("renamed what git could execute or follow, for you to review: {path:?}"));
    }
    if let more @ 1.. = renamed.len().saturating_sub(MAX_REPORTED) {
        print_notice(&format!("renamed {more} more for the same reason; their names contain .untrusted-"));
    }
}

/// Adds the entries under `root` that were renamed after `since`, which is in seconds and nanoseconds. Like
/// the mount itself, the search follows no symlink and stays on one filesystem.
fn search(root: &Path, since: (i64, i64), renamed: &mut BTreeSet<PathBuf>) {
    let device = |path: &Path| path.symlink_metadata().ok().map(|found| found.dev());
    let (root_device, mut folders) = (device(root), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let suffix = name.to_str().and_then(|name| name.rsplit_once(".untrusted-"));
            if suffix.is_some_and(|(_, random)| is_random_id(random)) {
                let is_new = entry.metadata().is_ok_and(|found| (found.ctime(), found.ctime_nsec()) >= since);
                renamed.extend(is_new.then(|| entry.path()));
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir())
                && device(&entry.path()) == root_device
            {
                folders.push(entry.path());
            }
        }
    }
}
