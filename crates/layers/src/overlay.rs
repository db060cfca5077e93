//! Stacks layers with overlayfs, for the daemon's own use. A jail's overlay is mounted by its agent.
//!
//! Before Linux 6.15, an overlay's layers must be attached in the mounter's namespace. So each overlay is
//! mounted by a thread with a mount namespace of its own, which ends with the thread.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, Mode};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
};

use sandboxd_host::{clone_mount, loop_mount, on_own_thread};

/// The folders at the top of a disk that hold an overlay's changes and its temporary files.
pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
const EXT4_ROOT_INODE: u64 = 2;

/// Returns a detached, read-only mount of the files that a stack of layers adds up to.
///
/// Layers from [`LayerMounts`](crate::LayerMounts) can be used again afterwards. A layer can also be a
/// detached mount of a folder, which can be used only once.
pub fn merged_view(layers: &[OwnedFd]) -> Result<OwnedFd> {
    mount_overlay(layers, None)
}

/// Returns a detached overlay of `layers`. It is writable if there is a `disk`, which is a detached mount
/// with the folders [`UPPER`] and [`WORK`].
pub fn mount_overlay(layers: &[OwnedFd], disk: Option<&OwnedFd>) -> Result<OwnedFd> {
    let mount_on_thread = || {
        enter_private_folder()?;
        let lower = attach_layers(layers)?.join(":");
        let options = match disk {
            // With `redirect_dir=on` or `xino=on`, overlayfs would mark every new folder as opaque, which
            // would hide files if the layer were put on other parents. Without `volatile`, unmounting would
            // write all the changes to the host's disk.
            Some(disk) => {
                attach_disk(disk)?;
                format!("upperdir=disk/{UPPER},workdir=disk/{WORK},redirect_dir=follow,metacopy=off,volatile")
            }
            // The layers of a snapshot may have files whose data is in a lower layer.
            None => "redirect_dir=on,metacopy=on".to_owned(),
        };
        let options = CString::new(format!("lowerdir={lower},{options},index=off,nfs_export=off,xino=auto"))?;
        let mut flags = MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOEXEC | MountFlags::NOATIME;
        flags.set(MountFlags::RDONLY, disk.is_none());
        fs::create_dir("root")?;
        mount::mount("overlay", "root", "overlay", flags, options.as_c_str())?;
        Ok(clone_mount(File::open("root")?)?)
    };
    on_own_thread(mount_on_thread).context("mount an overlay of layers")
}

/// Returns a detached mount of the folder [`UPPER`] of `disk`, which is a detached mount.
pub fn mount_upper(disk: OwnedFd) -> Result<OwnedFd> {
    let mount_on_thread = || {
        enter_private_folder()?;
        attach_disk(&disk)?;
        Ok(clone_mount(File::open(format!("disk/{UPPER}"))?)?)
    };
    on_own_thread(mount_on_thread).context("mount the changes of an overlay")
}

fn attach_disk(disk: &OwnedFd) -> Result<()> {
    fs::create_dir("disk")?;
    Ok(mount::move_mount(disk, "", CWD, "disk", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Gives this thread its own mount namespace, and an empty tmpfs as its working directory.
fn enter_private_folder() -> Result<()> {
    unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_create(&context)?;
    let folder = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    // A mount on top of the root hides nothing, because absolute paths start beneath it.
    mount::move_mount(&folder, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    Ok(rustix::process::fchdir(&folder)?)
}

/// Mounts the layers in the working directory, and returns their folders, highest first. The names are short,
/// because all of an overlay's options must fit in one page.
fn attach_layers(layers: &[OwnedFd]) -> Result<Vec<String>> {
    let mut distinct = Vec::new();
    for layer in layers.iter().rev() {
        // Overlayfs refuses a layer that occurs twice. The higher one hides all that the lower one has.
        let stat = rustix::fs::fstat(layer)?;
        if distinct.iter().all(|(known, _)| *known != (stat.st_dev, stat.st_ino)) {
            distinct.push(((stat.st_dev, stat.st_ino), layer));
        }
    }
    // An overlay without an upper folder needs two layers, so empty folders make up the number.
    let names = Vec::from_iter((0..distinct.len().max(2)).map(|number| number.to_string()));
    names.iter().try_for_each(fs::create_dir)?;
    for (((_, inode), layer), name) in distinct.into_iter().zip(&names) {
        match inode {
            // The device is mounted again, because a detached mount can be attached only once.
            EXT4_ROOT_INODE => {
                mount::mount(loop_mount::device_path(layer)?, name, "ext4", MountFlags::RDONLY, None)?
            }
            _ => mount::move_mount(layer, "", CWD, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?,
        }
    }
    Ok(names)
}
