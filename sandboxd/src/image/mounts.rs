//! Keeps the images that jails have used lately mounted, so that their Runs share one warm page cache.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use anyhow::Result;

use crate::host::installed::Stamp;
use crate::host::loop_mount::SharedImage;
use crate::model::lock;

/// Each takes a loop device. One that is dropped here stays for the Runs that have it.
const MAX_MOUNTED: usize = 64;

/// The latest comes first.
#[derive(Default)]
pub struct Mounts(Mutex<VecDeque<Mounted>>);

struct Mounted {
    file: File,
    stamp: Stamp,
    image: SharedImage,
}

impl Mounts {
    pub fn mount(&self, file: File) -> Result<OwnedFd> {
        let stamp = Stamp::of(file.metadata()?);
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

    /// A file's blocks are not freed while it is mounted.
    pub fn forget_deleted(&self) {
        lock(&self.0).retain(|mounted| mounted.file.metadata().is_ok_and(|file| file.nlink() > 0));
    }
}
