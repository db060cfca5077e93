//! Keeps the disk files of dead jails for a few seconds, so that new jails need not allocate their own.
//! `disks` decides whether the state disk has room for that.
//!
//! Only the allocated space is used again. A spare file reads as zeros, and gets a new filesystem.
//!
//! No write of the dead jail may reach the file later, and the kernel frees a loop device only when its last
//! user is gone. So everything that changes the data in a jail's disk file holds a shared lock on it, as the loop
//! device does through its own descriptor. A file becomes a spare only if it can be locked exclusively.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};

use sandboxd_host::ignore_missing;
use sandboxd_model::{lock, random_id};

const MAX_SPARES: usize = 8;
const LIFETIME: Duration = Duration::from_secs(5);

pub struct SpareDisks {
    dir: PathBuf,
    /// The path and the size of each spare, oldest first.
    spares: Mutex<Vec<(PathBuf, u64)>>,
}

impl SpareDisks {
    /// Opens the folder of spares, and removes those of an earlier daemon.
    pub fn open(dir: PathBuf) -> Arc<Self> {
        let spares = Self { dir, spares: Mutex::default() };
        spares.clear();
        spares.into()
    }

    /// Erases the disk file at `path` and moves it to the spares, unless there are enough of those. It fails if
    /// the file is still in use. This blocks.
    pub fn add(self: &Arc<Self>, path: &Path) -> io::Result<()> {
        let (file, spare) = (File::options().write(true).open(path)?, self.dir.join(random_id()));
        let size = file.metadata()?.len();
        file.try_lock()?;
        fallocate(&file, FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE, 0, size)?;
        file.unlock()?;
        match &mut *lock(&self.spares) {
            spares if spares.len() >= MAX_SPARES => return Ok(()),
            spares => fs::rename(path, &spare).map(|()| spares.push((spare.clone(), size)))?,
        }

        let spares = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(LIFETIME).await;
            tokio::task::spawn_blocking(move || {
                lock(&spares.spares).retain(|(path, _)| *path != spare);
                remove(&spare);
            });
        });
        Ok(())
    }

    /// Moves a spare of `size` bytes to `path` and opens it, if there is one.
    pub fn take(&self, path: &Path, size: u64) -> io::Result<Option<File>> {
        let mut spares = lock(&self.spares);
        // The newest is taken, so that the spares which are not needed expire.
        let Some(position) = spares.iter().rposition(|(_, found)| *found == size) else { return Ok(None) };
        fs::rename(spares.remove(position).0, path)?;
        File::options().read(true).write(true).open(path).map(Some)
    }

    /// Removes all spares. This blocks.
    pub fn clear(&self) {
        let mut spares = lock(&self.spares);
        spares.clear();
        fs::read_dir(&self.dir).into_iter().flatten().flatten().for_each(|entry| remove(&entry.path()));
    }
}

/// Removes a spare, unless a jail has taken it.
fn remove(spare: &Path) {
    if let Err(error) = ignore_missing(fs::remove_file(spare)) {
        tracing::warn!(%error, "cannot remove {}", spare.display());
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    const SIZE: u64 = 1 << 20;

    /// Returns an empty set of spares, and a used disk file beside its folder.
    fn spares_and_used_disk() -> (tempfile::TempDir, Arc<SpareDisks>, PathBuf) {
        let root = tempfile::tempdir_in("/var/tmp").unwrap();
        let (dir, disk) = (root.path().join("spares"), root.path().join("used"));
        fs::create_dir(&dir).unwrap();
        fs::write(&disk, vec![7; SIZE as usize]).unwrap();
        (root, SpareDisks::open(dir), disk)
    }

    #[tokio::test]
    async fn a_spare_reads_as_zeros_and_serves_one_disk_of_its_size() {
        let (root, spares, used) = spares_and_used_disk();
        let (new, mut content) = (root.path().join("new"), Vec::new());
        spares.add(&used).unwrap();
        assert!(spares.take(&new, 2 * SIZE).unwrap().is_none());
        spares.take(&new, SIZE).unwrap().unwrap().read_to_end(&mut content).unwrap();
        assert!(content == vec![0; SIZE as usize] && !used.exists());
        assert!(spares.take(&used, SIZE).unwrap().is_none());
    }

    #[tokio::test]
    async fn a_file_stays_where_it_is_if_there_are_enough_spares() {
        let (_root, spares, used) = spares_and_used_disk();
        for _ in 0..=MAX_SPARES {
            fs::write(&used, [7]).and_then(|()| spares.add(&used)).unwrap();
        }
        assert_eq!((spares.dir.read_dir().unwrap().count(), used.exists()), (MAX_SPARES, true));
    }

    #[tokio::test]
    async fn a_file_that_is_still_in_use_does_not_become_a_spare() {
        let (root, spares, used) = spares_and_used_disk();
        let writer = File::open(&used).unwrap();
        writer.lock_shared().unwrap();
        assert_eq!(spares.add(&used).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        assert!(spares.take(&root.path().join("new"), SIZE).unwrap().is_none());
        assert!(fs::read(&used).unwrap() == vec![7; SIZE as usize]);
    }
}
