//! Builds a Run's /dev, /proc and /sys, and sets the sysctls of its namespaces. `rootfs::enter` calls
//! [`clone_views`] before the pivot and [`mount_all`] after it.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{self, MountFlags};
use rustix::net::{AddressFamily, SocketType};
use sandboxd_proto::agent::{OuterCgroup, Settings};

use super::{attach_at, make_folder, read_only_clone};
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

/// The world-readable files in /proc that are masked because they describe the host. Others, such as
/// `meminfo` and `cpuinfo`, stay visible. A file that only the host's root can read needs no mask, because no
/// process in a Run is the host's root.
const MASKED_FILES: &[&str] = &[
    "bootconfig",
    "cmdline",
    "config.gz",
    "diskstats",
    "interrupts",
    "kallsyms",
    "key-users",
    "keys",
    "mdstat",
    "modules",
    "partitions",
    "sched_debug",
    "schedstat",
];
/// The folders in /proc that are hidden for the same reason.
const MASKED_FOLDERS: &[&str] = &["acpi", "asound", "bus", "driver", "fs", "irq", "pressure", "scsi"];

/// The parts of /sys that language runtimes read to size their thread pools and heaps.
const SYS_VIEWS: [&str; 2] = ["/sys/devices/system/cpu", "/sys/kernel/mm/transparent_hugepage"];

const NOSUID_NOEXEC: MountFlags = MountFlags::NOSUID.union(MountFlags::NOEXEC);
const NOSUID_NOEXEC_NODEV: MountFlags = NOSUID_NOEXEC.union(MountFlags::NODEV);

/// Clones the host folders that appear read-only in the Run's /sys. Returns (path in the Run, detached mount)
/// pairs.
pub fn clone_views(cgroup: &OuterCgroup) -> Result<Vec<(String, OwnedFd)>> {
    let unified = if cgroup.legacy_dirs.is_empty() { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/unified" };
    let v1 = cgroup.legacy_dirs.iter().map(|(name, dir)| (format!("/sys/fs/cgroup/{name}"), &dir[..]));
    let views = SYS_VIEWS.into_iter().filter(|path| Path::new(path).exists()).map(|path| (path.into(), path));
    views
        .chain([(unified.into(), &cgroup.dir[..])])
        .chain(v1)
        .map(|(path, source)| Ok((path, read_only_clone(source).with_context(|| format!("bind {source}"))?)))
        .collect()
}

/// Mounts /dev, /sys and /proc. Returns a descriptor for `/proc/sys` that is still writable.
pub fn mount_all(settings: &Settings, views: Vec<(String, OwnedFd)>) -> Result<OwnedFd> {
    mount_dev(settings.memory_bytes).context("build /dev")?;

    mount_new("tmpfs", "/sys", NOSUID_NOEXEC_NODEV, "mode=755,size=64k")?;
    for (path, tree) in &views {
        attach_at(tree, path)?;
    }
    // This folder stays empty and read-only. It is mounted over the masked folders of /proc below.
    make_folder("/sys/firmware", None)?;
    make_read_only("/sys", NOSUID_NOEXEC_NODEV)?;

    mount_new("proc", "/proc", NOSUID_NOEXEC_NODEV, "")?;
    configure_namespaces(settings.memory_bytes)?;
    let sysctls = File::open("/proc/sys")?.into();
    mount::mount_bind("/proc/sys", "/proc/sys")?;
    make_read_only("/proc/sys", NOSUID_NOEXEC_NODEV)?;
    for (names, mask) in [(MASKED_FILES, "/dev/null"), (MASKED_FOLDERS, "/sys/firmware")] {
        for path in names.iter().map(|name| Path::new("/proc").join(name)).filter(|path| path.exists()) {
            mount::mount_bind(mask, &path).with_context(|| format!("mask {}", path.display()))?;
        }
    }
    Ok(sysctls)
}

fn mount_dev(memory_bytes: u64) -> Result<()> {
    mount_new("tmpfs", "/dev", NOSUID_NOEXEC, "mode=755,size=64k")?;
    for (name, major, minor) in DEVICES {
        let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
        mknodat(CWD, format!("/dev/{name}"), kind, mode, makedev(major, minor))?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, format!("/dev/{name}"))?;
    }
    mount_new("devpts", "/dev/pts", NOSUID_NOEXEC, &format!("ptmxmode=666,mode=620,max={MAX_TERMINALS}"))?;
    // Killing processes does not free shared memory. So /dev/shm gets only half of the memory cap: if it
    // could fill the cap, no later call could start.
    let shared = format!("mode=1777,size={},nr_inodes={}", memory_bytes / 2, memory_bytes / (32 << 10));
    mount_new("tmpfs", "/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, &shared)?;
    make_read_only("/dev", NOSUID_NOEXEC)
}

/// Brings up the loopback interface, and sets the sysctls of the Run's network and IPC namespaces.
fn configure_namespaces(memory_bytes: u64) -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sys::bring_up_loopback(socket.as_fd()).context("bring up lo")?;

    let sysv_bytes = memory_bytes / 4;
    let sysctls = [
        // No process in the Run has a capability in its network namespace, so binding a low port and sending
        // a ping must work without one.
        ("net/ipv4/ip_unprivileged_port_start", "0".to_owned()),
        ("net/ipv4/ping_group_range", format!("0 {}", i32::MAX)),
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

fn mount_new(kind: &str, path: &str, flags: MountFlags, options: &str) -> Result<()> {
    make_folder(path, None).with_context(|| format!("make {path}"))?;
    mount::mount(kind, path, kind, flags, &*CString::new(options)?).with_context(|| format!("mount {path}"))
}

fn make_read_only(path: &str, flags: MountFlags) -> Result<()> {
    mount::mount_remount(path, flags | MountFlags::BIND | MountFlags::RDONLY, "")
        .with_context(|| format!("make {path} read-only"))
}
