//! Keeps recently used images mounted, so that jails with the same image share a warm page cache.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use anyhow::Result;

use sandboxd_host::installed::FileStamp;
use sandboxd_host::loop_mount::SharedImage;
use sandboxd_model::lock;

/// The most images that are kept mounted. Each takes a loop device. An evicted image stays mounted for the
/// Runs that use it.
const MAX_MOUNTED: usize = 64;

/// The mounted images, with the most recently used first.
#[derive(Default)]
pub struct MountCache(Mutex<VecDeque<Mounted>>);

struct Mounted {
    file: File,
    stamp: FileStamp,
    image: SharedImage,
}

impl MountCache {
    /// Returns a new detached mount of the image in `file`.
    pub fn mount(&self, file: File) -> Result<OwnedFd> {
        let stamp = FileStamp::from_metadata(file.metadata()?);
        let mut all = lock(&self.0);
        let mounted = match all.iter().position(|known| known.stamp == stamp).and_then(|at| all.remove(at)) {
            Some(known) => known,
            None => Mounted { image: SharedImage::new(&file)?, file, stamp },
        };
        let tree = mounted.image.mount();
        all.push_front(mounted);
        all.truncate(MAX_MOUNTED);
        tree
    }

    /// Evicts the images whose files have been deleted, because a file's blocks are not freed while it is
    /// mounted.
    pub fn evict_deleted(&self) {
        lock(&self.0).retain(|mounted| mounted.file.metadata().is_ok_and(|file| file.nlink() > 0));
    }
}
