//! Applies one Run's settings to its root filesystem: the default user, the writable folders, the broker's
//! certificate, the mounts, and the read-only flag. A jail's agent does this after the pivot, and a microVM's
//! init does it when it assigns the guest to a Run.

use std::fs::File;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, anyhow, bail};
use sandboxd_proto::ADDED_USERS;
use sandboxd_proto::agent::{IdMap, JailMount, Settings};

use super::host_mounts;
use super::own_folders::{self, OwnFolder};
use crate::launch::InvalidField;
use crate::setid::OwnMounts;
use crate::{rootfs, users};

/// What [`customize_root`] has done.
pub struct Customized {
    /// Warnings about weaker or different behavior.
    pub caveats: Vec<String>,
    /// The Run's mounts, as it sees them.
    pub attached_mounts: Vec<OwnedFd>,
    /// All other mounts. They are listed only if the Run has a writable mount.
    pub own_mounts: OwnMounts,
}

/// Customizes the current root filesystem. `trees` holds a detached mount for each of `mounts`, and `proc` is
/// the /proc of this process's own PID namespace.
pub fn customize_root(
    settings: &Settings,
    ids: &IdMap,
    mounts: &[JailMount],
    trees: Vec<OwnedFd>,
    volumes: Vec<OwnFolder>,
    proc: &File,
) -> Result<Customized> {
    let to_host = |id| ids.to_host(id).with_context(|| format!("the Run has no id {id}"));
    let uid_base = to_host(0)?;
    if !settings.use_image_as_is
        && ADDED_USERS.contains(&&*settings.user)
        && !users::is_listed(&settings.user)
    {
        add_default_user(&settings.user, uid_base)
            .context("add the default user to the image")
            .context(InvalidField("image"))?;
    }
    let user = default_user(settings, ids).context(InvalidField("defaults.user"))?;
    let owner = (to_host(user.uid)?, to_host(user.gid)?);
    if !settings.use_image_as_is {
        rootfs::prepare_writable_folders((user.uid, user.gid), owner, settings.read_only_root)?;
    }
    if !settings.broker_certificate.is_empty() {
        rootfs::install_broker_certificate(&settings.broker_certificate, &settings.image_trust_variables)
            .context("install the broker's certificate")?;
    }
    let folders = volumes.into_iter().chain(OwnFolder::in_memory(settings)?);
    let (inside_mounts, outside_mounts) = folders.partition(|folder| folder.is_inside_any(mounts));
    own_folders::attach(outside_mounts)?;
    let has_writable_mount = mounts.iter().any(|mount| mount.writable);
    let own_mounts = if has_writable_mount { OwnMounts::list()? } else { OwnMounts::default() };
    let (caveats, attached_mounts) =
        host_mounts::attach(mounts, trees, owner, ids, proc).context(InvalidField("mounts"))?;
    own_folders::attach(inside_mounts)?;
    rootfs::make_folder(&settings.workdir, Some(owner))
        .with_context(|| format!("make {}", settings.workdir))
        .context(InvalidField("defaults.workdir"))?;
    if settings.read_only_root {
        rootfs::make_read_only().context("make the root read-only")?;
    }
    Ok(Customized { caveats, attached_mounts, own_mounts })
}

fn add_default_user(name: &str, uid_base: u32) -> std::io::Result<OwnedFd> {
    let user = users::add(name)?;
    rootfs::make_folder("/home", None)?;
    rootfs::make_folder(user.home, Some((uid_base + user.uid, uid_base + user.gid)))
}

fn default_user(settings: &Settings, ids: &IdMap) -> Result<users::User> {
    let user = users::look_up_in(&settings.user, ids).map_err(|message| anyhow!(message))?;
    if user.uid == 0 && !settings.allow_root {
        bail!("the profile forbids root; name another user, or use a profile with `allow_root = true`");
    }
    Ok(user)
}
