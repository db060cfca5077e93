//! What a Run sees of the kernel: /dev, /proc, /sys and the settings of its namespaces.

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

/// (name, major, minor)
const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// All Runs draw on one pool of terminals in the kernel.
const MAX_TERMINALS: u32 = 64;

/// Parts of /proc that anyone may read and that describe the host. The rest of that kind is for the host's
/// root alone, which nobody in a Run is.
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
const MASKED_FOLDERS: &[&str] = &["acpi", "asound", "bus", "driver", "fs", "irq", "pressure", "scsi"];

/// The parts of /sys that runtimes read to size themselves.
const SYS_VIEWS: [&str; 2] = ["/sys/devices/system/cpu", "/sys/kernel/mm/transparent_hugepage"];

const NO_CODE: MountFlags = MountFlags::NOSUID.union(MountFlags::NOEXEC);
const DATA_ONLY: MountFlags = NO_CODE.union(MountFlags::NODEV);

/// Clones what the Run's /sys will show, as (path in the Run, tree).
pub fn clone_views(cgroup: &OuterCgroup) -> Result<Vec<(String, OwnedFd)>> {
    let unified = if cgroup.legacy_dirs.is_empty() { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/unified" };
    let legacy = cgroup.legacy_dirs.iter().map(|(name, dir)| (format!("/sys/fs/cgroup/{name}"), &dir[..]));
    let views = SYS_VIEWS.into_iter().filter(|path| Path::new(path).exists()).map(|path| (path.into(), path));
    views
        .chain([(unified.into(), &cgroup.dir[..])])
        .chain(legacy)
        .map(|(path, source)| Ok((path, read_only_clone(source).with_context(|| format!("bind {source}"))?)))
        .collect()
}

/// Returns a handle on `/proc/sys` that is still writable.
pub fn mount_all(settings: &Settings, views: Vec<(String, OwnedFd)>) -> Result<OwnedFd> {
    mount_dev(settings.memory_bytes).context("build /dev")?;

    mount_new("tmpfs", "/sys", DATA_ONLY, "mode=755,size=64k")?;
    for (path, tree) in &views {
        attach_at(tree, path)?;
    }
    make_folder("/sys/firmware", None)?;
    make_read_only("/sys", DATA_ONLY)?;

    mount_new("proc", "/proc", DATA_ONLY, "")?;
    tune_namespaces(settings.memory_bytes)?;
    let sysctls = File::open("/proc/sys")?.into();
    mount::mount_bind("/proc/sys", "/proc/sys")?;
    make_read_only("/proc/sys", DATA_ONLY)?;
    for (names, blank) in [(MASKED_FILES, "/dev/null"), (MASKED_FOLDERS, "/sys/firmware")] {
        for path in names.iter().map(|name| Path::new("/proc").join(name)).filter(|path| path.exists()) {
            mount::mount_bind(blank, &path).with_context(|| format!("mask {}", path.display()))?;
        }
    }
    Ok(sysctls)
}

fn mount_dev(memory_bytes: u64) -> Result<()> {
    mount_new("tmpfs", "/dev", NO_CODE, "mode=755,size=64k")?;
    for (name, major, minor) in DEVICES {
        let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
        mknodat(CWD, format!("/dev/{name}"), kind, mode, makedev(major, minor))?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, format!("/dev/{name}"))?;
    }
    mount_new("devpts", "/dev/pts", NO_CODE, &format!("ptmxmode=666,mode=620,max={MAX_TERMINALS}"))?;
    // No kill frees shared memory. If it could fill the cap, no later call could start.
    let shared = format!("mode=1777,size={},nr_inodes={}", memory_bytes / 2, memory_bytes / (32 << 10));
    mount_new("tmpfs", "/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, &shared)?;
    make_read_only("/dev", NO_CODE)
}

fn tune_namespaces(memory_bytes: u64) -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sys::raise_loopback(socket.as_fd()).context("bring up lo")?;

    let sysv_bytes = memory_bytes / 4;
    let sysctls = [
        // Nobody in the Run has a capability over its network, so nothing in it may need one.
        ("net/ipv4/ip_unprivileged_port_start", "0".to_owned()),
        ("net/ipv4/ping_group_range", format!("0 {}", i32::MAX)),
        // SysV objects outlive their processes, as /dev/shm does.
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
