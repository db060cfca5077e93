//! Assembles a Run's root filesystem and moves into it.
//!
//! What comes from the host is cloned first, and attached only after the pivot. No path of the Run is ever
//! resolved while the host's tree is in reach, so no symlink in an image can lead there.

mod kernel;
mod trust;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{
    AtFlags, CWD, FsWord, Gid, Mode, OFlags, ResolveFlags, StatVfsMountFlags, Uid, fchown, fstatfs, mkdirat,
    openat, openat2, readlinkat, unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use sandboxd_proto::agent::{JailPlan, OuterCgroup, Settings};

pub use self::trust::add_authority;
use crate::sys;

pub const WORKSPACE: &str = "/workspace";

/// Mount attributes under which no file can raise privileges or reach a device.
pub const INERT: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;

/// Folders bound straight from the disk, because small files cost half as much again on an overlay:
/// (name on the disk, path in the Run, mode).
const DISK_FOLDERS: [(&str, &str, u32); 3] =
    [("workspace", WORKSPACE, 0o755), ("tmp", "/tmp", 0o1777), ("var-tmp", "/var/tmp", 0o1777)];

const KERNEL_FILESYSTEMS: [FsWord; 5] = [
    libc::PROC_SUPER_MAGIC,
    libc::SYSFS_MAGIC,
    libc::CGROUP_SUPER_MAGIC,
    libc::CGROUP2_SUPER_MAGIC,
    libc::DEVPTS_SUPER_MAGIC,
];

pub struct Root {
    /// `/proc/sys`, from before it was made read-only.
    pub sysctls: OwnedFd,
}

/// The overlay's two sides, as detached mounts.
pub struct Layers {
    pub image: OwnedFd,
    pub disk: OwnedFd,
}

pub fn enter(
    plan: &JailPlan,
    settings: &Settings,
    cgroup: &OuterCgroup,
    layers: &Layers,
    id_map: BorrowedFd,
) -> Result<Root> {
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)
        .context("make mounts private")?;
    // Modes below are exact. Calls get their own mask.
    rustix::process::umask(Mode::empty());

    let mut trees = Vec::new();
    for path in &plan.image_binds {
        // Not id-mapped: what only the host's root may read there stays closed to the Run's root.
        trees.push((path.clone(), read_only_clone(path).with_context(|| format!("bind {path}"))?));
    }
    let kernel_views = kernel::clone_views(cgroup)?;
    mount_overlay(plan, layers, id_map)?;
    let mut disk_folders = Vec::new();
    for (name, path, mode) in DISK_FOLDERS {
        make_on_disk(name, mode)?;
        disk_folders.push((path, clone_tree(name)?));
    }

    // Pivoting onto the same folder stacks the old root on the new one, from where it is detached.
    rustix::process::chdir("root")?;
    rustix::process::pivot_root(".", ".").context("pivot into the Run's root")?;
    mount::unmount(".", UnmountFlags::DETACH).context("detach the host's root")?;
    rustix::process::chdir("/")?;

    for (path, tree) in &trees {
        attach_at(tree, path)?;
    }
    for path in ["/dev", "/proc", "/sys"] {
        make_real_folder(path).with_context(|| format!("make {path}"))?;
    }
    for (path, tree) in disk_folders {
        attach_disk_folder(tree, path).with_context(|| format!("mount {path}"))?;
    }
    let sysctls = kernel::mount_all(settings, kernel_views)?;
    Ok(Root { sysctls })
}

/// Replaces a link or a file of the image's. Through a link, /proc could be mounted in one place and masked in another.
fn make_real_folder(path: &str) -> io::Result<OwnedFd> {
    let (parent, name) = path.rsplit_once('/').unwrap_or_default();
    match unlinkat(make_folder(format!("{parent}/"), None)?, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::ISDIR | Errno::NOENT) => make_folder(path, None),
        Err(error) => Err(error.into()),
    }
}

/// Where the image has files, its own folder is bound instead. That keeps them, and stays writable under a read-only root.
fn attach_disk_folder(tree: OwnedFd, path: &str) -> io::Result<()> {
    let point = make_real_folder(path)?;
    let has_files = std::fs::read_dir(path)?.next().is_some();
    attach(&if has_files { clone_tree(path)? } else { tree }, point)
}

/// Leaves the working directory on the disk, with the overlay at `root` in it.
fn mount_overlay(plan: &JailPlan, Layers { image, disk }: &Layers, id_map: BorrowedFd) -> Result<()> {
    sys::set_mount_attributes(image.as_fd(), INERT | libc::MOUNT_ATTR_RDONLY, Some(id_map))
        .context("id-map the image; the state directory must be on ext4, XFS or Btrfs")?;
    sys::set_mount_attributes(disk.as_fd(), INERT, Some(id_map)).context("id-map the disk")?;

    attach(disk, File::open(&plan.staging_dir)?).context("attach the disk")?;
    rustix::process::fchdir(disk)?;
    for name in ["lower", "upper", "work", "root"] {
        make_on_disk(name, 0o755)?;
    }
    attach(image, File::open("lower")?).context("attach the image")?;
    // Without redirect_dir, renaming a folder of the image fails with EXDEV.
    let options = c"lowerdir=lower,upperdir=upper,workdir=work,redirect_dir=on,index=off";
    mount::mount("overlay", "root", "overlay", MountFlags::NOSUID | MountFlags::NODEV, options)
        .context("mount the overlay")?;
    let flags = rustix::fs::statvfs("root")?.f_flag;
    ensure!(!flags.contains(StatVfsMountFlags::RDONLY), "the overlay came up read-only");
    Ok(())
}

/// A disk from a snapshot has it already. No Run can reach the top of its disk, to have put anything else there.
fn make_on_disk(name: &str, mode: u32) -> Result<()> {
    match mkdirat(CWD, name, Mode::from_raw_mode(mode)) {
        Err(Errno::EXIST) => Ok(()),
        made => made.with_context(|| format!("make {name} on the disk")),
    }
}

/// The overlay alone, and not what is mounted on it.
pub fn make_read_only() -> io::Result<()> {
    let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    Ok(mount::mount_remount("/", flags, "")?)
}

/// The files that hold the Run's hostname, open so that it can be written without finding them again.
pub struct NameFiles([File; 2]);

impl NameFiles {
    /// Also names the daemon as the name server.
    pub fn create() -> io::Result<Self> {
        let etc = make_folder("/etc", None)?;
        let name_server = format!("nameserver {}\n", sandboxd_net::GATEWAY);
        replace_file(&etc, "resolv.conf")?.write_all_at(name_server.as_bytes(), 0)?;
        Ok(Self([replace_file(&etc, "hostname")?, replace_file(&etc, "hosts")?]))
    }

    /// The name must be no shorter than one that was set before.
    pub fn set_hostname(&self, hostname: &str) -> io::Result<()> {
        rustix::system::sethostname(hostname.as_bytes())?;
        let hosts = format!("127.0.0.1\tlocalhost {hostname}\n::1\tlocalhost ip6-localhost ip6-loopback\n");
        self.0[0].write_all_at(format!("{hostname}\n").as_bytes(), 0)?;
        self.0[1].write_all_at(hosts.as_bytes(), 0)
    }
}

/// Whatever the image has there is replaced, not written through.
fn replace_file(folder: &OwnedFd, name: &str) -> io::Result<File> {
    let _ = unlinkat(folder, name, AtFlags::empty());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, Mode::from_raw_mode(0o644))?.into())
}

pub fn clone_tree(path: &str) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(CWD, path, flags)?)
}

fn read_only_clone(path: &str) -> io::Result<OwnedFd> {
    let tree = clone_tree(path)?;
    sys::set_mount_attributes(tree.as_fd(), INERT | libc::MOUNT_ATTR_RDONLY, None)?;
    Ok(tree)
}

pub fn attach(tree: &OwnedFd, point: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", point, "", flags)?)
}

fn attach_at(tree: &OwnedFd, path: &str) -> Result<()> {
    make_folder(path, None).and_then(|point| attach(tree, point)).with_context(|| format!("mount {path}"))
}

/// Any path may be a link of the image's, and this process may still be the host's root. So it follows no link in
/// /proc, where our own descriptors lead to the host, and gives none of the kernel's own files.
pub fn open_in_run(path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::from_raw_mode(0o644) } else { Mode::empty() };
    let file = openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_MAGICLINKS)?;
    if KERNEL_FILESYSTEMS.contains(&fstatfs(&file)?.f_type) { Err(Errno::PERM) } else { Ok(file) }
}

/// Opens a folder of the Run, first making what is missing of it for `owner`, a host (uid, gid).
pub fn make_folder(path: impl AsRef<Path>, owner: Option<(u32, u32)>) -> io::Result<OwnedFd> {
    let path = path.as_ref();
    match (open_in_run(path, OFlags::PATH | OFlags::DIRECTORY), path.parent(), path.file_name()) {
        (Err(Errno::NOENT), Some(parent), Some(name)) => {
            let above = make_folder(parent, owner)?;
            // A link that leads nowhere yet. Had it led in a circle, the kernel would have said so.
            if let Ok(target) = readlinkat(&above, name, []) {
                return make_folder(parent.join(OsStr::from_bytes(target.as_bytes())), owner);
            }
            mkdirat(above, name, Mode::from_raw_mode(0o755))?;
            let folder = open_in_run(path, OFlags::DIRECTORY | OFlags::NOFOLLOW)?;
            if let Some((uid, gid)) = owner {
                fchown(&folder, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
            }
            Ok(folder)
        }
        (opened, ..) => Ok(opened?),
    }
}

/// Opens a file of the Run as a mount point, first making it and its parents if need be.
pub fn make_file(path: &str) -> io::Result<OwnedFd> {
    let path = Path::new(path);
    make_folder(path.parent().unwrap_or(path), None)?;
    match open_in_run(path, OFlags::PATH) {
        Err(Errno::NOENT) => Ok(open_in_run(path, OFlags::CREATE | OFlags::EXCL)?),
        opened => Ok(opened?),
    }
}
