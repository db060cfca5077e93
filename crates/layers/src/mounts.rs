//! Keeps recently used layers mounted, so that all users of a layer share one loop device and one page cache.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::Result;

use sandboxd_host::loop_mount::SharedImage;
use sandboxd_model::lock;

/// The most layers that are kept mounted. Each takes a loop device and three descriptors. An evicted layer
/// stays mounted for the Runs that use it.
const MAX_MOUNTED: usize = 1024;

/// The mounted layers, with the most recently used first.
#[derive(Default)]
pub struct LayerMounts(Mutex<VecDeque<Arc<Mounted>>>);

struct Mounted {
    /// The layer's file. While it is open, no other file can get its inode number.
    file: File,
    /// The file's device, inode number and modification time. The change time is left out, because each new
    /// hard link advances it.
    identity: (u64, u64, SystemTime),
    image: SharedImage,
}

impl LayerMounts {
    /// Returns a new, detached and read-only mount of the layer in `file`.
    pub fn mount(&self, file: File) -> Result<OwnedFd> {
        self.find_or_attach(file)?.image.mount()
    }

    fn find_or_attach(&self, file: File) -> Result<Arc<Mounted>> {
        let metadata = file.metadata()?;
        let identity = (metadata.dev(), metadata.ino(), metadata.modified()?);
        let mut all = lock(&self.0);
        let known = all.iter().position(|known| known.identity == identity).and_then(|at| all.remove(at));
        let mounted = match known {
            Some(known) => known,
            None => Arc::new(Mounted { image: SharedImage::new(&file)?, file, identity }),
        };
        all.push_front(mounted.clone());
        all.truncate(MAX_MOUNTED);
        Ok(mounted)
    }

    /// Evicts the layers whose files have been deleted, because a file's blocks are not freed while it is
    /// mounted.
    pub fn evict_deleted(&self) {
        let is_deleted = |mounted: &Arc<Mounted>| !mounted.file.metadata().is_ok_and(|file| file.nlink() > 0);
        let mut all = lock(&self.0);
        let (deleted, kept): (VecDeque<_>, _) = all.drain(..).partition(is_deleted);
        *all = kept;
        // Unmounting is slow, so no start should wait for it.
        drop(all);
        drop(deleted);
    }
}
