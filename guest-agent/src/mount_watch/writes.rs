//! Uses fanotify to measure how much the files that are written through one mount grow. Only the Run uses
//! that mount, so the watchdog can attribute all of this growth to the Run.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use crate::sys;

const MAX_REMEMBERED_FILES: usize = 65_536;
/// The most batches of events that one check reads, so that a check stays short however much the Run writes.
/// A batch has up to 128 events.
const MAX_BATCHES: usize = 32;

pub struct WriteTracker {
    /// The fanotify group, or `None` if it could not be created, for any reason. Without it, a loss of space
    /// is attributed to the Run only on the basis of its CPU time in the kernel.
    events: Option<OwnedFd>,
    /// The allocated size in bytes of each file when it was last seen, by inode number.
    sizes: HashMap<u64, u64>,
}

#[derive(Default)]
pub struct Growth {
    pub bytes: u64,
    pub files: u64,
}

impl WriteTracker {
    pub fn new(mount: &OwnedFd) -> Self {
        Self { events: sys::watch_writes(mount.as_fd()).ok(), sizes: HashMap::new() }
    }

    /// Returns the growth since this method was last called. A file that is seen for the first time counts as
    /// new.
    pub fn take_growth(&mut self) -> Growth {
        let mut growth = Growth::default();
        let Some(events) = &self.events else { return growth };
        if self.sizes.len() > MAX_REMEMBERED_FILES {
            self.sizes.clear();
        }
        let batches = std::iter::from_fn(|| sys::written_files(events.as_fd()).ok()).take(MAX_BATCHES);
        for metadata in batches.flatten().filter_map(|file| File::from(file).metadata().ok()) {
            let size = metadata.blocks() * 512;
            let before = self.sizes.insert(metadata.ino(), size);
            growth.bytes += size.saturating_sub(before.unwrap_or(0));
            growth.files += u64::from(before.is_none());
        }
        growth
    }
}
