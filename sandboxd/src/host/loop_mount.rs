//! Mounts ext4 files that no guest's kernel has written, through loop devices that free themselves.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags};

use super::disk::BLOCK_BYTES;
use super::sys;

/// A disk's filesystem, mounted nowhere yet. Once nothing uses it, its loop device frees itself.
pub struct MountedDisk {
    pub mount: OwnedFd,
}

impl MountedDisk {
    pub fn new(file: &File) -> Result<Self> {
        Self::with_flags(file, &[])
    }

    /// For one that will be kept: what is deleted in it is given back to the host.
    pub fn thrifty(file: &File) -> Result<Self> {
        Self::with_flags(file, &["discard"])
    }

    fn with_flags(file: &File, more: &[&str]) -> Result<Self> {
        let device = attach_loop(file, BLOCK_BYTES as u32)?;
        // The host would cache the disk a second time, outside the Run's memory cap.
        ensure!(
            device.is_direct,
            "the state directory's filesystem has no direct I/O; use ext4, XFS or Btrfs"
        );
        // Zeroing inode tables would fill the sparse file, and a barrier would flush the host's disk.
        let flags = [&["noinit_itable", "nobarrier", "no_prefetch_block_bitmaps"], more].concat();
        Ok(Self { mount: device.mount(&flags)? })
    }

    /// Puts all that was written in the file, and says if that failed, which unmounting would not.
    pub fn finish(self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(self.open_root()?)?)
    }

    /// As [`Self::finish`], and nothing more is written to the file, however late the kernel unmounts it.
    pub fn seal(&self) -> io::Result<()> {
        rustix::fs::syncfs(self.open_root()?)?;
        let make_read_only = || {
            let context =
                mount::fspick(&self.mount, "", FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH)?;
            mount::fsconfig_set_flag(&context, "ro")?;
            mount::fsconfig_reconfigure(&context)
        };
        // A child that another thread has just forked has our files open until it executes.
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

    /// Drops what has not been written yet. Unmounting would write it all, only for the file to be deleted.
    pub fn discard_writes(&self) {
        if let Err(error) = self.open_root().and_then(|root| sys::shut_down_ext4(&root)) {
            tracing::debug!(%error, "a disk will be written out before it is deleted");
        }
    }
}

/// A read-only filesystem. All its mounts share one cache, which stays warm for as long as this lives.
pub struct SharedImage {
    device: LoopDevice,
    _mount: OwnedFd,
}

impl SharedImage {
    pub fn new(file: &File) -> Result<Self> {
        // The smallest blocks, so that the filesystem may have any.
        let device = attach_loop(file, 512)?;
        Ok(Self { _mount: device.mount(&["ro"])?, device })
    }

    pub fn mount(&self) -> Result<OwnedFd> {
        self.device.mount(&["ro"])
    }
}

struct LoopDevice {
    path: String,
    is_direct: bool,
    _open: File,
}

impl LoopDevice {
    fn mount(&self, flags: &[&str]) -> Result<OwnedFd> {
        let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", &self.path)?;
        flags.iter().try_for_each(|flag| mount::fsconfig_set_flag(&context, *flag))?;
        mount::fsconfig_create(&context).with_context(|| format!("mount {}", self.path))?;
        Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
    }
}

fn attach_loop(file: &File, block_bytes: u32) -> Result<LoopDevice> {
    /// Finding a free device and taking it are two steps. Our own threads, at least, need not race.
    static TURN: Mutex<()> = Mutex::new(());
    let open = |path: &str| {
        File::options().read(true).write(true).open(path).with_context(|| format!("open {path}"))
    };
    let control = open("/dev/loop-control")?;
    let _turn = TURN.lock();
    for _ in 0..1000 {
        let path = format!("/dev/loop{}", sys::free_loop_number(&control).context("find a loop device")?);
        let configure = |device: File| Ok((sys::configure_loop(&device, file, block_bytes)?, device));
        match open(&path).and_then(configure) {
            Ok((is_direct, device)) => return Ok(LoopDevice { path, is_direct, _open: device }),
            // Another process took it, and may be freeing it already.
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
