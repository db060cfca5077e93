//! Mounts files that hold an ext4 filesystem through loop devices, for jails' disks, microVMs' drives of
//! mounts, and layers.
//!
//! The host's kernel parses these filesystems, so a file that a guest's kernel has written must never be
//! mounted here. Each mount is detached, and its loop device frees itself when the last user is gone.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags};

use super::disk::{BLOCK_BYTES, EmptyFilesystem};
use super::{device_node, sys, udev};

/// A writable detached mount of a disk file. Its loop device frees itself once nothing uses the mount.
pub struct MountedDisk {
    pub mount: OwnedFd,
}

impl MountedDisk {
    pub fn new(file: &File) -> Result<Self> {
        Self::from_device(&attach_loop(file, BLOCK_BYTES as u32)?)
    }

    /// Mounts a new `filesystem` in a file that holds only zeros. It is written through the loop device, so
    /// that the mount finds those blocks in the device's cache.
    pub fn format(file: &File, filesystem: &EmptyFilesystem) -> Result<Self> {
        let device = attach_loop(file, BLOCK_BYTES as u32)?;
        filesystem.write_to(&device.file).context("format the disk")?;
        Self::from_device(&device)
    }

    fn from_device(device: &LoopDevice) -> Result<Self> {
        // Without direct I/O the host would cache the disk a second time, outside the Run's memory cap.
        ensure!(
            device.is_direct,
            "the state directory's filesystem has no direct I/O; use ext4, XFS or Btrfs"
        );
        // Zeroing inode tables would fill the sparse file, and a barrier would flush the host's disk.
        let flags = ["noinit_itable", "nobarrier", "no_prefetch_block_bitmaps"];
        Ok(Self { mount: mount_device(&device.path, &flags)? })
    }

    /// Returns another mount of the same filesystem. Unlike a mount that a jail has id-mapped, it shows the
    /// owners as they are stored.
    pub fn mount_again(&self) -> Result<OwnedFd> {
        mount_device(&device_path(&self.mount)?, &[])
    }

    /// Flushes all writes to the disk file and drops the mount. Unlike a plain unmount, this reports a failed
    /// write.
    pub fn finish(self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(self.open_root()?)?)
    }

    /// Flushes all writes and makes the filesystem read-only, so that the file does not change again, however
    /// late the kernel unmounts it.
    pub fn seal(&self) -> io::Result<()> {
        rustix::fs::syncfs(self.open_root()?)?;
        let make_read_only = || {
            let context =
                mount::fspick(&self.mount, "", FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH)?;
            mount::fsconfig_set_flag(&context, "ro")?;
            mount::fsconfig_reconfigure(&context)
        };
        // Retry while a file is still open for writing. A child that another thread has just forked holds
        // this process's files open until its `execve`.
        for _ in 0..500 {
            match make_read_only() {
                Err(Errno::BUSY) => std::thread::sleep(Duration::from_millis(10)),
                outcome => return Ok(outcome?),
            }
        }
        Err(Errno::BUSY.into())
    }

    pub fn open_root(&self) -> io::Result<OwnedFd> {
        Ok(rustix::fs::openat(&self.mount, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
    }

    /// Discards pending writes. Otherwise unmounting would write them all to a file that is about to be
    /// deleted.
    pub fn discard_writes(&self) {
        if let Err(error) = self.open_root().and_then(|root| sys::shut_down_ext4(&root)) {
            tracing::debug!(%error, "a disk will be written out before it is deleted");
        }
    }
}

/// The names of the loop devices that are attached on this host, by their files' [`short_path`].
pub struct AttachedFiles(HashMap<PathBuf, String>);

impl AttachedFiles {
    pub fn list() -> io::Result<Self> {
        let names =
            fs::read_dir("/sys/block")?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(Self(names.filter_map(|name| Some((backing_file(&name)?, name))).collect()))
    }

    /// Returns a new mount of the disk file at `path`, which an earlier daemon mounted and which is still in
    /// use.
    pub fn mount_again(&self, path: &Path) -> Result<MountedDisk> {
        let path = short_path(path);
        let name = self.0.get(&path).context("its disk has no loop device")?;
        // While the device is open, it cannot be freed and attached to another file.
        let _open = open_device(name)?;
        ensure!(backing_file(name) == Some(path), "its disk has no loop device any more");
        Ok(MountedDisk { mount: mount_device(&Path::new("/dev").join(name), &[])? })
    }
}

fn backing_file(device: &str) -> Option<PathBuf> {
    let path = fs::read(format!("/sys/block/{device}/loop/backing_file")).ok()?;
    Some(short_path(OsStr::from_bytes(path.trim_ascii_end()).as_ref()))
}

/// Returns the last two parts of a path, which for a disk include its Run's id. The rest depends on the mount
/// namespace in which the file was opened.
fn short_path(path: &Path) -> PathBuf {
    path.iter().skip(path.iter().count().saturating_sub(2)).collect()
}

/// A read-only image on a loop device. All of its mounts share one page cache, and this value holds one mount
/// so that the cache survives between Runs.
pub struct SharedImage {
    device: LoopDevice,
    _mount: OwnedFd,
}

impl SharedImage {
    pub fn new(file: &File) -> Result<Self> {
        // Use the smallest block size for the device, so that the filesystem can have any block size.
        let device = attach_loop(file, 512)?;
        Ok(Self { _mount: mount_device(&device.path, &["ro"])?, device })
    }

    /// Returns a new detached mount of the image.
    pub fn mount(&self) -> Result<OwnedFd> {
        mount_device(&self.device.path, &["ro"])
    }
}

/// Returns the path of the loop device that holds the filesystem of `opened`. The device can be mounted again
/// for as long as `opened` stays open.
pub fn device_path(opened: impl AsFd) -> Result<PathBuf> {
    let device = rustix::fs::fstat(opened)?.st_dev;
    let link = format!("/sys/dev/block/{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let folder = fs::read_link(link).context("find a mount's loop device")?;
    Ok(Path::new("/dev").join(folder.file_name().unwrap_or_default()))
}

/// Calls `work` while writes to the disk of `opened` may use the blocks that ext4 holds back, which are 2% of
/// a small disk. If sysfs is read-only, `work` has to do without them.
pub fn with_reserved_blocks<T>(opened: impl AsFd, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let device = device_path(opened)?;
    let setting =
        Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default()).join("reserved_clusters");
    let reserved = fs::read(&setting).and_then(|reserved| fs::write(&setting, "0").map(|()| reserved));
    let outcome = work();
    reserved
        .map_or(Ok(()), |reserved| fs::write(&setting, reserved))
        .context("restore the disk's reserve")?;
    outcome
}

pub(super) struct LoopDevice {
    pub path: PathBuf,
    is_direct: bool,
    /// The open device, which stays attached at least as long as this is open.
    file: File,
}

fn mount_device(path: &Path, flags: &[&str]) -> Result<OwnedFd> {
    mount_device_with(path, flags, MountAttrFlags::empty())
}

pub(super) fn mount_device_with(path: &Path, flags: &[&str], attributes: MountAttrFlags) -> Result<OwnedFd> {
    let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", path)?;
    flags.iter().try_for_each(|flag| mount::fsconfig_set_flag(&context, *flag))?;
    mount::fsconfig_create(&context).with_context(|| format!("mount {}", path.display()))?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

pub(super) fn attach_loop(file: &File, block_bytes: u32) -> Result<LoopDevice> {
    /// Finding a free device and attaching it are two steps. This lock keeps the daemon's own threads from
    /// racing.
    static LOCK: Mutex<()> = Mutex::new(());
    let control = open_control()?;
    let _guard = LOCK.lock();
    for _ in 0..1000 {
        let name = free_device_name(&control)?;
        let configure =
            |device: File| Ok((sys::configure_loop(&device, file, block_bytes, udev::LOOP_MARK)?, device));
        match open_device(&name).and_then(configure) {
            Ok((is_direct, device)) => {
                return Ok(LoopDevice { path: Path::new("/dev").join(name), is_direct, file: device });
            }
            // Another process took the device first, and may already be freeing it. Try the next one.
            Err(error)
                if error
                    .downcast_ref()
                    .and_then(io::Error::raw_os_error)
                    .is_some_and(|e| [libc::EBUSY, libc::ENXIO].contains(&e)) => {}
            Err(error) => return Err(error.context("attach a loop device")),
        }
    }
    bail!("other processes keep taking every free loop device")
}

/// Fails unless this process can open a free loop device.
pub fn check_available() -> Result<()> {
    open_device(&free_device_name(&open_control()?)?).map(drop)
}

fn open_control() -> Result<File> {
    // The numbers are the same on every host. Opening the node loads the driver, if it is a module.
    device_node::open("loop-control", FileType::CharacterDevice, || Ok((10, 237)))
}

fn free_device_name(control: &File) -> Result<String> {
    Ok(format!("loop{}", sys::free_loop_number(control).context("find a loop device")?))
}

pub(super) fn open_device(name: &str) -> Result<File> {
    // The minor number depends on the driver's parameter `max_part`, so it is not always the one in the name.
    device_node::open(name, FileType::BlockDevice, || device_node::block_numbers(name))
}
