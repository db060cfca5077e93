//! Builds a Run's /dev and /proc, and sets the sysctls of its namespaces. `rootfs::enter` calls [`mount_all`]
//! after the pivot, which also has [`sysfs`] build /sys.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use rustix::net::{AddressFamily, SocketType};
use sandboxd_proto::agent::{JailPlan, Settings};

use super::cgroup_view::CgroupView;
use super::paths::make_folder;
use super::sysfs::{self, Disk};
use crate::sys;

/// The character devices that a Run gets, as (name, major, minor).
const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The limit on a Run's pseudo-terminals. All Runs share one pool of them in the kernel.
const MAX_TERMINALS: u32 = 64;
/// The id of the group `tty`, which owns terminals. It is the one that Docker uses.
const TTY_GID: u32 = 5;

/// The world-readable files in /proc that are masked because they describe the host. Others, such as
/// `meminfo` and `cpuinfo`, stay visible. A file that only the host's root can read needs no mask, because no
/// process in a Run is the host's root.
const MASKED_FILES: &[&str] = &[
    "bootconfig",
    "cmdline",
    "config.gz",
    "interrupts",
    "kallsyms",
    "key-users",
    "keys",
    "mdstat",
    "modules",
    "sched_debug",
    "schedstat",
];
/// The folders in /proc that are hidden for the same reason.
const MASKED_FOLDERS: &[&str] = &["acpi", "asound", "bus", "driver", "fs", "irq", "pressure", "scsi"];

const NOSUID_NOEXEC: MountFlags = MountFlags::NOSUID.union(MountFlags::NOEXEC);
pub const NOSUID_NOEXEC_NODEV: MountFlags = NOSUID_NOEXEC.union(MountFlags::NODEV);

/// Mounts /dev, /sys and /proc. `disk` is the mount of the Run's disk. Returns a descriptor for `/proc/sys`
/// that is still writable.
pub fn mount_all(
    plan: &JailPlan,
    settings: &Settings,
    cgroups: &CgroupView,
    disk: BorrowedFd,
) -> Result<OwnedFd> {
    let tty_gid = plan.ids.as_ref().and_then(|ids| ids.to_host(TTY_GID)).context("the plan has no ids")?;
    mount_dev(settings.memory_bytes, tty_gid).context("build /dev")?;
    let disk = sysfs::mount(disk, plan.in_microvm).context("build /sys")?;
    let sysctls = mount_proc(settings.memory_bytes, &disk)?;
    cgroups.mount().context("show the Run its cgroups")?;
    // This comes last, because the steps above create files in /sys.
    sys::set_mount_attributes(File::open("/sys")?.as_fd(), libc::MOUNT_ATTR_RDONLY, None)
        .context("make /sys read-only")?;
    Ok(sysctls)
}

fn mount_dev(memory_bytes: u64, tty_gid: u32) -> Result<()> {
    // Root may add files here. They use memory that no kill frees, so they get little of it.
    let options = format!("mode=755,size={},nr_inodes=512", (memory_bytes / 32).min(64 << 20));
    mount_new("tmpfs", "/dev", MountFlags::NOSUID, &options)?;
    for (name, major, minor) in DEVICES {
        let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
        mknodat(CWD, format!("/dev/{name}"), kind, mode, makedev(major, minor))?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, format!("/dev/{name}"))?;
    }
    // The agent opens /dev/null for calls. A mount point cannot be removed, so root cannot replace it with a
    // FIFO, which would block the agent, or with a symlink to one of the agent's descriptors.
    mount::mount_bind("/dev/null", "/dev/null")?;

    let options = format!("ptmxmode=666,mode=620,gid={tty_gid},max={MAX_TERMINALS}");
    mount_new("devpts", "/dev/pts", NOSUID_NOEXEC, &options)?;
    // Killing processes does not free shared memory. So /dev/shm gets only half of the memory cap: if it
    // could fill the cap, no later call could start.
    let options = format!("mode=1777,size={},nr_inodes={}", memory_bytes / 2, memory_bytes / (32 << 10));
    mount_new("tmpfs", "/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, &options)?;
    match mount_new("mqueue", "/dev/mqueue", NOSUID_NOEXEC_NODEV, "") {
        // This kernel was built without POSIX message queues.
        Err(error) if error.downcast_ref() == Some(&Errno::NODEV) => Ok(()),
        mounted => mounted,
    }
}

/// Makes /dev read-only. The devices, and the mounts in it, can still be written.
pub fn make_dev_read_only() -> io::Result<()> {
    Ok(mount::mount_remount("/dev", MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?)
}

fn mount_proc(memory_bytes: u64, disk: &Disk) -> Result<OwnedFd> {
    mount_new("proc", "/proc", NOSUID_NOEXEC_NODEV, "")?;
    configure_namespaces(memory_bytes)?;
    let sysctls = File::open("/proc/sys")?.into();
    mount::mount_bind("/proc/sys", "/proc/sys")?;
    mount::mount_remount("/proc/sys", NOSUID_NOEXEC_NODEV | MountFlags::BIND | MountFlags::RDONLY, "")
        .context("make /proc/sys read-only")?;

    for name in MASKED_FILES {
        let path = Path::new("/proc").join(name);
        if path.exists() {
            mount::mount_bind("/dev/null", &path).with_context(|| format!("mask {}", path.display()))?;
        }
    }
    for path in MASKED_FOLDERS.iter().map(|name| Path::new("/proc").join(name)).filter(|path| path.exists()) {
        sysfs::hide_folder(&path).with_context(|| format!("mask {}", path.display()))?;
    }

    // The kernel's own tables would show the disks of the host and of other Runs, and how busy each one is.
    let Disk { name, major, minor, sectors } = disk;
    let partitions = format!("major minor  #blocks  name\n\n{major:4} {minor:7} {:10} {name}\n", sectors / 2);
    let statistics = format!("{major:4} {minor:7} {name}{}", sysfs::zero_io_counters());
    for (path, table) in [("/proc/partitions", partitions), ("/proc/diskstats", statistics)] {
        sysfs::cover_file(path, |new| fs::write(new, table))?;
    }
    Ok(sysctls)
}

/// Brings up the loopback interface, and sets the sysctls of the Run's network and IPC namespaces.
fn configure_namespaces(memory_bytes: u64) -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sys::bring_up_loopback(socket.as_fd()).context("bring up lo")?;

    // No process in the Run has a capability in its network namespace, so sending a ping must work without
    // one. The range is in host gids. A jail's high ones are above 2^31, which older kernels refuse.
    let allow_ping = |last: u32| fs::write("/proc/sys/net/ipv4/ping_group_range", format!("0 {last}"));
    allow_ping(u32::MAX - 1)
        .or_else(|_| allow_ping(u32::MAX / 2))
        .context("set net/ipv4/ping_group_range")?;

    let sysv_bytes = memory_bytes / 4;
    let sysctls = [
        // Binding a low port must work without a capability too.
        ("net/ipv4/ip_unprivileged_port_start", "0".to_owned()),
        // SysV objects outlive their processes, like files in /dev/shm, so they are limited too.
        ("kernel/shmmax", sysv_bytes.to_string()),
        ("kernel/shmall", (sysv_bytes / rustix::param::page_size() as u64).to_string()),
        ("kernel/shmmni", "512".to_owned()),
        ("kernel/msgmni", (memory_bytes >> 24).max(1).to_string()),
        ("kernel/sem", "250 8000 100 512".to_owned()),
    ];
    for (name, value) in sysctls {
        fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("set {name}"))?;
    }
    Ok(())
}

pub fn mount_new(kind: &str, path: &str, flags: MountFlags, options: &str) -> Result<()> {
    make_folder(path, None).with_context(|| format!("make {path}"))?;
    mount::mount(kind, path, kind, flags, &*CString::new(options)?).with_context(|| format!("mount {path}"))
}
