//! Sets up the guest's kernel for a microVM's init: modules, basic filesystems and sysctls at boot, the
//! drives, and the clock and entropy after a restore.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags};
use rustix::time::{ClockId, clock_settime};

use crate::sys;

/// The filesystems that init mounts at boot, as (type, mount point).
const FILESYSTEMS: [(&str, &str); 4] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", "/sys/fs/cgroup")];

/// Prepares a freshly booted guest for building a jail.
pub fn prepare() -> Result<()> {
    // PID 1 starts out sharing its root and working directory with the kernel's own threads.
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
    load_modules()?;
    leave_initramfs().context("leave the initramfs")?;
    for (kind, path) in FILESYSTEMS {
        fs::create_dir_all(path)?;
        mount::mount(kind, path, kind, MountFlags::NOSUID | MountFlags::NOEXEC, None)
            .with_context(|| format!("mount {kind}"))?;
    }
    // Forbid loading further modules. A kernel that was built without module support lacks this setting and
    // does not need it.
    let modules_disabled = "/proc/sys/kernel/modules_disabled";
    if fs::exists(modules_disabled)? {
        fs::write(modules_disabled, "1")?;
    }
    // A Run's quota of asynchronous I/O events (see `quotas`) is a sixteenth of this setting. The Run has the
    // guest to itself, so the setting is raised to sixteen times its default. A kernel without asynchronous
    // I/O lacks the setting.
    let aio_events = "/proc/sys/fs/aio-max-nr";
    if fs::exists(aio_events)? {
        fs::write(aio_events, (16 * 65_536).to_string())?;
    }
    // By default these limits scale with the size of RAM, so a small guest would reach them before the Run's
    // cap on processes.
    for (name, value) in [("kernel/threads-max", "131072"), ("kernel/pid_max", "4194304")] {
        fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("set {name}"))?;
    }
    let unlimited = rustix::process::Rlimit { current: None, maximum: None };
    Ok(rustix::process::setrlimit(rustix::process::Resource::Nproc, unlimited)?)
}

fn load_modules() -> Result<()> {
    let mut paths: Vec<_> =
        fs::read_dir("/modules").into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        rustix::system::finit_module(File::open(&path)?, c"", 0)
            .with_context(|| format!("load {}; is the initramfs for this kernel?", path.display()))?;
    }
    Ok(())
}

/// Switches to a new tmpfs root. Building a jail uses `pivot_root`, which the kernel refuses on the
/// initramfs.
fn leave_initramfs() -> io::Result<()> {
    fs::create_dir("/next")?;
    mount::mount("tmpfs", "/next", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    rustix::process::chdir("/next")?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(rustix::process::chdir("/")?)
}

/// Mounts an ext4 drive, and returns the mount detached.
pub fn mount_drive(device: &str, writable: bool) -> Result<OwnedFd> {
    let mount = || {
        let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", device)?;
        // Zeroing the inode tables would fill the sparse file on the host. Barriers are unnecessary, because
        // a disk never has to survive a crash.
        let flags: &[_] =
            if writable { &["noinit_itable", "nobarrier", "no_prefetch_block_bitmaps"] } else { &["ro"] };
        flags.iter().try_for_each(|flag| mount::fsconfig_set_flag(&context, *flag))?;
        mount::fsconfig_create(&context)?;
        mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    };
    mount().with_context(|| format!("mount {device} as ext4"))
}

/// Sets the wall clock. A restored guest still has the time at which it was saved.
pub fn set_clock(unix_time_nanos: u64) -> Result<()> {
    Ok(clock_settime(ClockId::Realtime, Duration::from_nanos(unix_time_nanos).try_into()?)?)
}

/// Mixes `entropy` into the kernel's random number generator and reseeds it. Firecracker also notifies the
/// kernel of a restore, but init could not tell when, or whether, the kernel has acted on that.
pub fn reseed(mut random: &File, entropy: &[u8]) -> io::Result<()> {
    random.write_all(entropy)?;
    sys::reseed(random.as_fd())
}
