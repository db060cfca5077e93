//! Builds a jail, on the host or inside a microVM, and then runs the agent's server in it.
//!
//! ```text
//! fork server ─fork─▶ launcher ─clone─▶ agent: root filesystem ─▶ confinement ─▶ server
//!                     (exits)           (PID 1 of the Run, and a child of the daemon)
//! ```
//!
//! [`launch()`] and [`run_agent`] are the steps by which the agent confines itself, in order. It starts as
//! root on the host, gives up root's uid in step 7, and gives up its capabilities on the host in step 8. No
//! code from the Run executes before the sequence is complete, and every call inherits its result. Inside a
//! microVM, read "the guest's init" for "the daemon" and "the guest" for "the host".
//!
//! [`namespaces`] creates the user and cgroup namespaces, [`customize`] applies the Run's settings to its
//! files, [`host_mounts`] mounts host folders in the Run, and [`protected_paths`] protects parts of those
//! mounts. [`own_folders`] mounts volumes and folders in memory.

mod customize;
mod host_mounts;
mod namespaces;
mod own_folders;
mod protected_paths;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Gid, Mode, OFlags, Uid, openat};
use rustix::thread::{self, CapabilitiesSecureBits, LinkNameSpaceType};
use sandboxd_proto::agent::{JailPlan, OuterCgroup, boot_event};
use sandboxd_proto::fd_passing;

use self::customize::Customized;
pub use self::customize::customize_root;
use self::namespaces::RunNamespaces;
use self::own_folders::OwnFolder;
use crate::launch::{self, report};
use crate::mount_watch::{self, MountWatch};
use crate::process::Cgroups;
use crate::sync::Filesystems;
use crate::{confine, rootfs, server};

/// The launcher: creates the namespaces, and starts [`run_agent`] in them.
pub fn launch(daemon: &UnixStream, plan: &JailPlan) -> Result<()> {
    let cgroup = plan.cgroup.as_ref().context("the plan has no cgroup")?;
    // 1. Leave the daemon's POSIX session and v1 cgroups first, so that every later process inherits the
    //    change.
    launch::detach_from_daemon(cgroup)?;
    // 2. Create the user and cgroup namespaces, but do not enter them yet: the steps up to 7 need root on the
    //    host. Creating them changes the uid briefly, which must not clear the capabilities.
    keep_capabilities()?;
    let namespaces = RunNamespaces::create(plan, cgroup)?;
    // 3. Start PID 1 of new mount, PID, network, IPC and UTS namespaces. It has to be a new process, because
    //    a process cannot change its own PID namespace.
    launch::start_pid_1(daemon, cgroup, || run_agent(daemon, plan, cgroup, namespaces))
}

/// Runs as PID 1 of the Run. It builds the root filesystem, confines itself, and then serves the daemon.
fn run_agent(
    daemon: &UnixStream,
    plan: &JailPlan,
    cgroup: &OuterCgroup,
    namespaces: RunNamespaces,
) -> Result<()> {
    let settings = plan.settings.clone().context("the plan has no settings")?;
    // 4. Set the rlimits and open the cgroups. Raising a hard limit needs a capability on the host, and the
    //    cgroups' paths are unreachable after the pivot in step 5.
    confine::reset_inherited_state()?;
    let cgroups = Cgroups::open(cgroup, settings.memory_bytes)?;

    // The descriptors are received as late as possible, because the daemon creates the disk in parallel with
    // the steps above.
    let ([listener, disk], mut layers) =
        fd_passing::receive(daemon).context("receive the Run's descriptors")?;
    // The daemon began counting the TTL when it sent the descriptors.
    let start_time = Instant::now();
    let layer_count = plan.layer_count as usize;
    ensure!(layer_count <= layers.len(), "received {} of {layer_count} layers", layers.len());
    let mut trees = layers.split_off(layer_count);
    let volumes = trees.split_off(plan.mounts.len().min(trees.len()));
    let volumes = OwnFolder::volumes(&plan.volumes, volumes, namespaces.user.as_fd())?;

    // Create the file in which `mount_watch` reports a mount that the Run is filling. The file is on the
    // host, so this must precede the pivot.
    let mount_watch_report =
        mount_watch::create_report(plan).context("create the file that reports a full mount")?;
    // 5. Build the root filesystem and pivot into it, which makes the host's files unreachable. Files are
    //    created as the Run's uid 0, until step 7 changes the ids again.
    let ids = plan.ids.as_ref().context("the plan has no ids")?;
    set_filesystem_ids(ids.to_host(0).context("the Run has no root")?);
    let root = rootfs::enter(plan, &settings, cgroup, &disk, layers, namespaces.user.as_fd())?;
    // 6. Add this Run's hostname, user and mounts. This resolves paths in the untrusted image, so it must
    //    follow the pivot, or else a symlink could name a path on the host. It also mounts, so it must
    //    precede step 8.
    rootfs::HostnameFiles::create().and_then(|files| files.write(&settings)).context("set the hostname")?;
    let filesystems = Filesystems::open(&plan.mounts, &trees).context("open the writable filesystems")?;
    let Customized { mut caveats, attached_mounts, own_mounts } =
        customize_root(&settings, ids, &plan.mounts, trees, volumes, &File::open("/proc")?)?;

    // 7. Switch to the agent's own uid, keeping the capabilities. This must precede step 8, because that uid
    //    is not mapped in the Run's user namespace.
    switch_to_agent_ids(plan.agent_uid)?;
    // `MountWatch` must be created between steps 7 and 8. Its fanotify groups need a capability on the host,
    // and they should count against the agent's uid, because the kernel allows each uid only a few.
    let mount_watch =
        mount_watch_report.map(move |file| MountWatch::new(plan, attached_mounts, file)).transpose()?;
    // 8. Enter the Run's user namespace, which gives up every capability on the host for good.
    enter_run_namespaces(namespaces, root.sysctls)?;
    // 9. Drop capabilities, and apply Landlock and seccomp. This comes last, because entering a user
    //    namespace grants all capabilities in it, and because the filters forbid the mounts and namespace
    //    changes above.
    let host_mounts = confine::HostMounts {
        any: !plan.mounts.is_empty(),
        writable: plan.mounts.iter().any(|mount| mount.writable),
    };
    let (mut ready, filters) = confine::apply(cgroups.writable_dirs(), host_mounts, settings.allow_32_bit)?;
    ready.caveats.append(&mut caveats);
    // This list is not read back from the kernel, because a failure to create or enter any of these
    // namespaces would have returned an error above.
    ready.namespaces = ["user", "mount", "pid", "ipc", "uts", "cgroup", "net"].map(String::from).into();
    // 10. Report what is in force. Only now does the agent start to accept calls.
    report(daemon, boot_event::Kind::Ready(ready))?;

    let parent_socket = plan.exit_with_parent.then(|| daemon.try_clone()).transpose()?;
    server::run(server::Resources {
        settings,
        start_time,
        listener,
        parent_socket,
        disk,
        filesystems,
        cgroups,
        filters,
        mount_watch,
        own_mounts,
    })
}

/// Stops the kernel from clearing this process's capabilities when its uid changes. The ids change several
/// times while a jail is built, and the steps that follow each change still need the capabilities.
/// Calls do not inherit this setting, because entering the user namespace in step 8 resets it.
pub fn keep_capabilities() -> Result<()> {
    Ok(thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?)
}

/// Sets this process's filesystem uid and gid to those of the Run's root.
///
/// An id-mapped filesystem accepts new files only from an id that it can map back. Without this, the overlay
/// could not create its work folder, and would silently become read-only.
pub fn set_filesystem_ids(uid_base: u32) {
    nix::unistd::setfsuid(uid_base.into());
    nix::unistd::setfsgid(uid_base.into());
}

/// Switches to the agent's uid and gid. The process keeps its capabilities on the host until
/// [`enter_run_namespaces`].
fn switch_to_agent_ids(agent_uid: u32) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(agent_uid), Gid::from_raw(agent_uid));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

/// Enters the Run's cgroup and user namespaces, which permanently gives up every capability on the host.
///
/// The agent's uid is not mapped in the Run's user namespace, so root in the Run cannot take that uid or
/// write the agent's cgroup files.
fn enter_run_namespaces(namespaces: RunNamespaces, sysctls: OwnedFd) -> Result<()> {
    thread::move_into_link_name_space(namespaces.cgroup.as_fd(), Some(LinkNameSpaceType::ControlGroup))
        .context("enter the cgroup namespace")?;
    thread::move_into_link_name_space(namespaces.user.as_fd(), Some(LinkNameSpaceType::User))
        .context("enter the user namespace")?;

    // Forbid nested user namespaces, as a second defense behind seccomp. This sysctl applies to the user
    // namespace of the process that writes it, so it can be set only now.
    let limit = openat(sysctls, "user/max_user_namespaces", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
    limit.and_then(|limit| rustix::io::write(limit, b"0")).context("forbid nested user namespaces")?;
    Ok(())
}
