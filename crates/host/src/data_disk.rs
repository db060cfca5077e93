//! The disk of an MCP server's data folder. It is an ext4 file in a folder of its own:
//!
//! ```text
//! disk      the filesystem, whose size is the data folder's cap
//! device    names the loop device to which `disk` was last attached
//! ```
//!
//! Unlike a Run's disk, it has a journal and passes flushes on to the host's disk, so it survives a crash.
//! Only the host's kernel ever writes it.
//!
//! Several jails, daemons and commands may use one disk at once. They must share one loop device, because two
//! would corrupt the filesystem. So `disk` is locked before it is attached. The loop device keeps that open
//! file, and with it the lock, until the last mount is gone. No process has to remember or release anything.

use std::fs::{self, File, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, FallocateFlags};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags;

use super::disk::{self, BLOCK_BYTES, BYTES_PER_INODE};
use super::loop_mount::{attach_loop, mount_device_with, open_device};
use super::state_dir::DISK;
use super::{find_program, ignore_missing};

const DEVICE_FILE: &str = "device";
/// A disk has this name until it is complete.
const NEW_DISK: &str = "disk.new";
/// How long to wait for a lock on the disk that no loop device holds, such as that of a device which the
/// kernel is still freeing.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// The folder of a data disk. No other thread or process attaches or replaces the disk while this exists.
pub struct DataDisk<'a> {
    dir: &'a Path,
    locked_dir: File,
}

impl<'a> DataDisk<'a> {
    pub fn lock(dir: &'a Path) -> Result<Self> {
        let locked_dir = File::open(dir).and_then(|dir| dir.lock().map(|()| dir));
        Ok(Self { dir, locked_dir: locked_dir.with_context(|| format!("lock {}", dir.display()))? })
    }

    /// Returns the size of the disk, or `None` if it has not been created.
    pub fn size(&self) -> Result<Option<u64>> {
        let path = self.dir.join(DISK);
        Ok(path.try_exists()?.then(|| path.metadata()).transpose()?.map(|file| file.len()))
    }

    /// Creates the empty disk, and allocates all of its space.
    pub fn create(&self, size: u64) -> Result<()> {
        self.replace_with(|path| {
            let file = disk::create_sparse(path, size)?;
            let features = "has_journal,^sparse_super2";
            // The new file reads as zeros, so its journal needs no clearing.
            let options = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0";
            disk::format(path, &["-i", &BYTES_PER_INODE.to_string(), "-O", features, "-E", options])?;
            Ok(file)
        })
    }

    /// Changes the size of the disk, and returns false if it cannot because the disk is in use. The work is
    /// done on a copy, so a failure or a crash leaves the disk as it was.
    pub fn resize(&self, size: u64) -> Result<bool> {
        let old = self.open()?;
        if !try_lock(&old)? {
            return Ok(false);
        }
        self.replace_with(|path| {
            let file = disk::copy(&old, path, old.metadata()?.len())?;
            // Status 1 means that e2fsck has repaired something, such as the missing lost+found.
            run("e2fsck", &["-f".as_ref(), "-p".as_ref(), path], &[0, 1])?;
            run("resize2fs", &[path, (size / BLOCK_BYTES as u64).to_string().as_ref()], &[0])?;
            file.set_len(size)?;
            Ok(file)
        })?;
        Ok(true)
    }

    /// Returns a detached mount of the disk, on which nothing can be executed.
    pub fn mount(&self) -> Result<OwnedFd> {
        let (file, deadline) = (self.open()?, Instant::now() + LOCK_TIMEOUT);
        while !try_lock(&file)? {
            if let Some((name, _open)) = self.attached_device() {
                return mount_device(&name);
            }
            ensure!(
                Instant::now() < deadline,
                "another program has locked {}",
                self.dir.join(DISK).display()
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        // A crash may have interrupted a change of size.
        ignore_missing(fs::remove_file(self.dir.join(NEW_DISK)))?;
        // A disk that was restored from a backup may be sparse.
        allocate(&file)?;
        let device = attach_loop(&file, BLOCK_BYTES as u32)?;
        let name = device.path.file_name().unwrap_or_default().to_string_lossy();
        fs::write(self.dir.join(DEVICE_FILE), describe_device(&name)?)?;
        let mount = mount_device(&name)?;
        // Some programs refuse a folder that is not empty. This leaves a lost+found that has files.
        let _ = rustix::fs::unlinkat(&mount, "lost+found", AtFlags::REMOVEDIR);
        Ok(mount)
    }

    fn open(&self) -> Result<File> {
        let path = self.dir.join(DISK);
        File::options().read(true).write(true).open(&path).with_context(|| format!("open {}", path.display()))
    }

    /// Opens the loop device to which the disk is attached. While it is open, it cannot be freed and reused.
    fn attached_device(&self) -> Option<(String, File)> {
        let recorded = fs::read_to_string(self.dir.join(DEVICE_FILE)).ok()?;
        let name = recorded.split(' ').next()?;
        let open = open_device(name).ok()?;
        (describe_device(name).ok()? == recorded).then(|| (name.into(), open))
    }

    /// Makes the file that `build` creates the disk, atomically and durably.
    fn replace_with(&self, build: impl FnOnce(&Path) -> Result<File>) -> Result<()> {
        let path = self.dir.join(NEW_DISK);
        ignore_missing(fs::remove_file(&path))?;
        let replace = || {
            let file = build(&path)?;
            allocate(&file)?;
            file.sync_all()?;
            ignore_missing(fs::remove_file(self.dir.join(DEVICE_FILE)))?;
            fs::rename(&path, self.dir.join(DISK))?;
            Ok(self.locked_dir.sync_all()?)
        };
        replace().inspect_err(|_| _ = fs::remove_file(&path))
    }
}

/// Returns a text that identifies one attachment of a loop device. The kernel gives the device a new sequence
/// number whenever it is attached or freed.
fn describe_device(name: &str) -> Result<String> {
    let sequence = fs::read_to_string(format!("/sys/block/{name}/diskseq"))?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{name} {} {boot}", sequence.trim()))
}

fn mount_device(name: &str) -> Result<OwnedFd> {
    let attributes = MountAttrFlags::MOUNT_ATTR_NOEXEC
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV;
    // Zeroing the inode tables would punch holes in the file.
    mount_device_with(&Path::new("/dev").join(name), &["noinit_itable"], attributes)
}

fn try_lock(file: &File) -> Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Allocates the holes of a disk, so that its writes are not lost when the host's disk is full.
fn allocate(file: &File) -> std::io::Result<()> {
    let metadata = file.metadata()?;
    if metadata.blocks() * 512 >= metadata.len() {
        return Ok(());
    }
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, metadata.len()) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn run(program: &str, arguments: &[&Path], good_statuses: &[i32]) -> Result<()> {
    let path = find_program(program).with_context(|| format!("{program} is missing; install e2fsprogs"))?;
    let output = Command::new(path).env_clear().args(arguments).stdin(Stdio::null()).output()?;
    if !output.status.code().is_some_and(|status| good_statuses.contains(&status)) {
        let printed = String::from_utf8_lossy(&output.stderr);
        bail!("{program} failed: {}", sandboxd_model::clip(printed.trim(), 300));
    }
    Ok(())
}
