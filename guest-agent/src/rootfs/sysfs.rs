//! Builds a Run's /sys, for `kernel::mount_all`.
//!
//! The kernel's sysfs lists the host's hardware with its serial numbers, and the disks of all Runs. So a
//! Run's /sys is a small tmpfs, into which only chosen folders of sysfs are bound. No path here comes from
//! the image.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, fstat, major, minor};
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags};

use super::kernel::{NOSUID_NOEXEC_NODEV, mount_new};
use super::trees::clone_tree;
use crate::sys;

/// The folders of sysfs that every Run sees: its network interfaces, and the settings for huge pages.
const VIEWS: [&str; 2] = ["/sys/class/net", "/sys/kernel/mm"];
/// The devices that a jail sees besides its disk: the CPUs, NUMA nodes and clocks, and its own interfaces.
const JAIL_DEVICES: [&str; 2] = ["/sys/devices/system", "/sys/devices/virtual/net"];
/// A microVM sees all devices, because they are its own. The path of its network device depends on the VMM.
const MICROVM_DEVICES: &str = "/sys/devices";

/// A folder that stays empty, and is mounted over the folders that a Run must not see.
const EMPTY_FOLDER: &str = "/sys/firmware";
/// The other folders that programs expect to be able to list, even on a machine without such devices.
const FOLDERS: [&str; 12] = [
    "/sys/block",
    "/sys/bus/pci/devices",
    "/sys/bus/usb/devices",
    "/sys/class/block",
    "/sys/class/hwmon",
    "/sys/class/input",
    "/sys/class/power_supply",
    "/sys/class/thermal",
    "/sys/class/tty",
    "/sys/dev/block",
    "/sys/dev/char",
    "/sys/module",
];

/// The block device that holds the Run's disk.
pub struct Disk {
    pub name: String,
    pub major: u32,
    pub minor: u32,
    /// The size, in units of 512 bytes.
    pub sectors: u64,
}

/// Mounts /sys, and leaves its tmpfs writable. `disk` is the mount of the Run's disk.
pub fn mount(disk: BorrowedFd, in_microvm: bool) -> Result<Disk> {
    // A sysfs shows the interfaces of the network namespace in which it was mounted, so the host's is no use.
    mount_new("sysfs", "/sys", NOSUID_NOEXEC_NODEV | MountFlags::RDONLY, "")?;
    let device = fstat(disk)?.st_dev;
    let (major, minor) = (major(device), minor(device));
    let by_number = format!("/sys/dev/block/{major}:{minor}");
    let link = fs::read_link(&by_number).context("find the disk")?.to_string_lossy().into_owned();
    let disk_path = link.trim_start_matches("../");
    let disk_folder = format!("/sys/{disk_path}");
    let name = disk_path.rsplit('/').next().unwrap_or_default();
    let sectors = fs::read_to_string(format!("{disk_folder}/size"))?.trim().parse()?;

    let mut paths = VIEWS.to_vec();
    if in_microvm {
        paths.push(MICROVM_DEVICES);
    } else {
        paths.extend(JAIL_DEVICES);
        paths.push(&disk_folder);
    }
    let mut views = Vec::new();
    for path in paths {
        views.push((path, clone_tree(path).with_context(|| format!("bind {path}"))?));
    }

    // The tmpfs covers the sysfs for good, because nothing in a Run can unmount. Unmounting the sysfs here
    // would wait for an RCU grace period.
    mount::mount("tmpfs", "/sys", "tmpfs", NOSUID_NOEXEC_NODEV, c"mode=755,size=1m")?;
    FOLDERS.into_iter().chain([EMPTY_FOLDER]).try_for_each(make_folders)?;
    for (path, tree) in &views {
        attach(tree, path)?;
    }
    symlink(format!("../{disk_path}"), format!("/sys/block/{name}"))?;
    symlink(&link, format!("/sys/class/block/{name}"))?;
    symlink(&link, by_number)?;
    if !in_microvm {
        // This folder names the disk's file on the host.
        hide_folder(format!("{disk_folder}/loop").as_ref()).context("hide the disk's file")?;
        // The kernel never resets a loop device's counters, so they would show the I/O of earlier Runs.
        cover_file(&format!("{disk_folder}/stat"), |new| fs::write(new, zero_io_counters()))?;
    }
    Ok(Disk { name: name.into(), major, minor, sectors })
}

/// Returns a line of a disk's I/O counters, all of which are zero.
pub fn zero_io_counters() -> String {
    " 0".repeat(17) + "\n"
}

fn make_folders(path: &str) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path)
}

/// Attaches a detached mount at a new folder in /sys.
pub fn attach(tree: &OwnedFd, path: &str) -> Result<()> {
    make_folders(path).and_then(|()| move_to(tree, path)).with_context(|| format!("mount {path}"))
}

/// Mounts an empty, read-only folder over `path`.
pub fn hide_folder(path: &Path) -> io::Result<()> {
    move_to(&clone_as_cover(EMPTY_FOLDER)?, path)
}

/// Mounts a read-only file or a symlink over the file `path`. `create` makes it, at the path that it is
/// given.
pub fn cover_file(path: &str, create: impl FnOnce(&str) -> io::Result<()>) -> Result<()> {
    const NEW: &str = "/sys/cover";
    let cover = || {
        create(NEW)?;
        move_to(&clone_as_cover(NEW)?, path)?;
        fs::remove_file(NEW)
    };
    cover().with_context(|| format!("cover {path}"))
}

/// Returns a detached, read-only mount of `path`. If that is a symlink, the mount is of the symlink itself.
fn clone_as_cover(path: &str) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let tree = mount::open_tree(CWD, path, flags)?;
    sys::set_mount_attributes(tree.as_fd(), libc::MOUNT_ATTR_RDONLY, None).map(|()| tree)
}

fn move_to(tree: &OwnedFd, path: impl AsRef<Path>) -> io::Result<()> {
    Ok(mount::move_mount(tree, "", CWD, path.as_ref(), MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
