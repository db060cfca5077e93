//! Assembles a Run's root filesystem and pivots into it. `jail` calls [`enter`] while the agent is still root
//! on the host.
//!
//! The root is an [`overlay`] of the read-only layers and the Run's writable disk. [`kernel`] adds /dev and
//! /proc, and [`sysfs`] and [`cgroup_view`] add /sys. [`folders`] prepares /workspace, /tmp and /var/tmp,
//! [`hostname`] writes the Run's names, [`ping`] keeps that program working, and [`trust`] installs the
//! credential broker's certificate. They all open the Run's files through [`paths`].
//!
//! Before the pivot, only the overlay and its layers are mounted. Everything else from the host is held as a
//! detached mount (see [`trees`]), and is attached after the pivot. No path of the Run is ever resolved while
//! the host's filesystem is reachable, so no symlink in an image can lead to the host.

mod cgroup_view;
mod folders;
mod hostname;
mod kernel;
mod overlay;
mod paths;
mod ping;
mod sysfs;
mod trees;
mod trust;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use sandboxd_proto::agent::{JailPlan, OuterCgroup, Settings};

use self::cgroup_view::CgroupView;
pub use self::folders::prepare_writable_folders;
pub use self::hostname::HostnameFiles;
pub use self::paths::{
    make_file, make_folder, make_mount_point, mark, mark_folder, open_in_run, open_regular_in_run,
};
use self::paths::{make_real_folder, replace_file};
pub use self::trees::{NOSUID_NODEV, attach, clone_tree};
pub use self::trust::install_broker_certificate;

/// What the agent keeps from building the root filesystem.
pub struct Root {
    /// A writable descriptor for `/proc/sys`, which was opened before that folder was made read-only. The
    /// agent needs it later, to forbid nested user namespaces.
    pub sysctls: OwnedFd,
}

/// Builds the root filesystem and makes it this process's root. `disk` and `layers` are detached mounts, and
/// the lowest layer comes first.
///
/// They are id-mapped through `id_map`, which is the Run's user namespace. A file with uid N on disk then
/// belongs to uid N in the Run, whichever host uids the Run has leased.
pub fn enter(
    plan: &JailPlan,
    settings: &Settings,
    cgroup: &OuterCgroup,
    disk: &OwnedFd,
    layers: Vec<OwnedFd>,
    id_map: BorrowedFd,
) -> Result<Root> {
    // This comes first, so that none of the mounts below propagates to the host.
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)
        .context("make mounts private")?;
    // Clear the umask, so that the modes below apply exactly. Each call's process sets its own umask.
    rustix::process::umask(Mode::empty());

    // Clone everything that is needed from the host, while it is still reachable.
    let mut binds = Vec::new();
    for path in &plan.image_binds {
        // These are not id-mapped, so a file that only the host's root may read stays unreadable to the Run's
        // root.
        binds.push((path, trees::read_only_clone(path).with_context(|| format!("bind {path}"))?));
    }
    let cgroups = CgroupView::open(cgroup)?;
    overlay::mount_and_enter(plan, settings.allow_32_bit, disk, layers, id_map)?;

    // With the same folder for both arguments, `pivot_root` stacks the old root on top of the new one. The
    // unmount then detaches the old root.
    rustix::process::pivot_root(".", ".").context("pivot into the Run's root")?;
    mount::unmount(".", UnmountFlags::DETACH).context("detach the host's root")?;
    rustix::process::chdir("/")?;

    // The host's filesystem is now unreachable, so it is safe to resolve paths in the image.
    for (path, tree) in &binds {
        make_folder(path, None)
            .and_then(|point| attach(tree, point))
            .with_context(|| format!("mount {path}"))?;
    }
    for path in ["/dev", "/proc", "/sys"] {
        make_real_folder(path).with_context(|| format!("make {path}"))?;
    }
    let sysctls = kernel::mount_all(plan, settings, &cgroups, disk.as_fd())?;
    ping::make_executable();
    // Only the image `host` has binds. Any other image keeps its own machine id, as it does under Docker.
    if !plan.image_binds.is_empty() {
        // A snapshot may have a folder at that path. The Run must still start.
        let _ = write_machine_id();
    }
    Ok(Root { sysctls })
}

/// Gives the Run a random machine id.
fn write_machine_id() -> io::Result<()> {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/uuid")?.replace('-', "");
    replace_file(&make_folder("/etc", None)?, "machine-id")?.write_all_at(id.as_bytes(), 0)
}

/// Makes the overlay and /dev read-only. The other mounts are not affected.
pub fn make_read_only() -> io::Result<()> {
    kernel::make_dev_read_only()?;
    let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NODEV;
    Ok(mount::mount_remount("/", flags, "")?)
}
