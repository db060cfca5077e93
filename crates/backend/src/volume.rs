//! The disk of a volume, which several jails mount at once. It is an ext4 file, like a jail's own disk.
//!
//! The `run` crate decides which Runs share a volume. The disk is deleted when that crate drops it, and a
//! starting daemon removes every volume that no adopted Run has.

use std::collections::HashSet;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::host_context::HostContext;
use super::image::JailImage;
use sandboxd_host::loop_mount::{AttachedFiles, MountedDisk};
use sandboxd_host::state_dir::{DISK, StateDir, make_private_dir};
use sandboxd_host::{ignore_missing, open_in_root};
use sandboxd_model::units::format_size;
use sandboxd_model::{Error, Reason, lock, random_id};

pub struct VolumeDisk {
    pub id: String,
    pub size: u64,
    host: Arc<HostContext>,
    /// Whether an earlier daemon made the disk.
    is_adopted: bool,
    /// It is absent until a jail that this daemon builds needs the volume.
    disk: Mutex<Option<MountedDisk>>,
}

impl VolumeDisk {
    /// An empty `id` stands for a new volume. Nothing is made until [`Self::mount`] is called.
    pub(super) fn new(host: Arc<HostContext>, id: &str, size: u64) -> Self {
        let (is_adopted, id) = (!id.is_empty(), if id.is_empty() { random_id() } else { id.into() });
        Self { id, size, host, is_adopted, disk: Mutex::default() }
    }

    /// Returns a detached mount of the volume. A new volume is first filled with what `image` has at
    /// `target`. This blocks.
    pub(super) fn mount(&self, image: &JailImage, target: &Path) -> Result<OwnedFd> {
        let mut disk = lock(&self.disk);
        match &mut *disk {
            Some(disk) => disk,
            empty if self.is_adopted => {
                empty.insert(AttachedFiles::list()?.mount_again(&self.dir().join(DISK))?)
            }
            empty => empty.insert(self.create(image, target)?),
        }
        .mount_again()
    }

    fn dir(&self) -> PathBuf {
        self.host.state.volumes().join(&self.id)
    }

    fn create(&self, image: &JailImage, target: &Path) -> Result<MountedDisk> {
        let path = self.dir().join(DISK);
        // Another Run may have failed to make the volume.
        ignore_missing(fs::remove_file(&path))?;
        make_private_dir(&self.dir())?;
        let file = self.host.formatter.create(&path, self.size).context("make a volume")?;
        // Nothing watches a volume for lost writes, so it is never left sparse.
        self.host.disks.allocate_in_full(&path).map_err(|error| {
            match sandboxd_model::is_out_of_space(&error) {
                true => {
                    let problem =
                        "the host's disk has no room for the volume; try again later, or ask for less";
                    Error::for_field(Reason::HostFull, "volumes", problem)
                        .retry_after(Duration::from_secs(1))
                        .into()
                }
                false => anyhow::Error::from(error),
            }
        })?;
        let disk = MountedDisk::new(&file)?;
        let root = disk.open_root()?;
        // Databases refuse to use a folder that is not empty.
        rustix::fs::unlinkat(&root, "lost+found", AtFlags::REMOVEDIR).context("empty a new volume")?;
        copy_from_image(image, target, &root).map_err(|error| {
            match sandboxd_layers::is_out_of_space(&error) {
                true => {
                    let size = format_size(self.size);
                    Error::invalid(
                        "volumes",
                        format!("the image's {target:?} does not fit in {size}; ask for more"),
                    )
                    .into()
                }
                false => error.context("fill a new volume"),
            }
        })?;
        Ok(disk)
    }
}

/// Copies the folder `target` of an image, with its owner and mode, to `root`. If the image has no such folder,
/// every user may write in `root`.
fn copy_from_image(image: &JailImage, target: &Path, root: &OwnedFd) -> Result<()> {
    match open_in_root(image.merged_view()?.as_fd(), target, OFlags::DIRECTORY) {
        Ok(folder) => sandboxd_layers::copy_into_overlay(folder.as_fd(), root.as_fd()),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(rustix::fs::fchmod(root, Mode::from_raw_mode(0o777))?),
        Err(error) => Err(error.into()),
    }
}

impl Drop for VolumeDisk {
    fn drop(&mut self) {
        let (dir, disk, teardown) = (self.dir(), lock(&self.disk).take(), self.host.teardown.clone());
        let release = move || disk.iter().for_each(MountedDisk::discard_writes);
        let remove = move || ignore_missing(fs::remove_dir_all(dir)).context("remove a volume");
        tokio::spawn(async move { teardown.begin(release, remove).await });
    }
}

/// Removes every volume whose id is not in `kept`.
pub fn sweep(state: &StateDir, kept: &HashSet<&str>) -> Result<()> {
    for entry in fs::read_dir(state.volumes())? {
        let entry = entry?;
        if !entry.file_name().to_str().is_some_and(|id| kept.contains(id)) {
            fs::remove_dir_all(entry.path()).context("remove a volume that no Run has")?;
        }
    }
    Ok(())
}
