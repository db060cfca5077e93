//! Builds a jail. This is the only part of the agent that runs as the host's root.
//!
//! ```text
//! daemon ─exec─▶ launcher ─clone─▶ init: root filesystem ─▶ confinement ─▶ server
//!                (exits)           (PID 1 of the Run, and a child of the daemon)
//! ```

mod host_mounts;
mod namespaces;

use std::fmt;
use std::fs::{self, File};
use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{Gid, Mode, OFlags, Uid, openat};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::thread::{self, CapabilitiesSecureBits, LinkNameSpaceType};
use sandboxd_proto::agent::{BootEvent, BootFailure, JailPlan, Settings, boot_event};
use sandboxd_proto::frame;

use self::namespaces::RunNamespaces;
use crate::process::Cgroups;
use crate::{confine, rootfs, server, sys, users};

/// The descriptors that follow a [`JailPlan`].
struct Handles {
    listener: UnixListener,
    disk: OwnedFd,
    mounts: Vec<OwnedFd>,
}

/// Marks an error as the fault of a field in the request for the Run.
#[derive(Debug)]
struct Blame(&'static str);

impl fmt::Display for Blame {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

pub fn launch() -> Result<()> {
    let daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    start_init(&daemon).inspect_err(|error| report_failure(&daemon, error))
}

fn start_init(daemon: &UnixStream) -> Result<()> {
    let plan: JailPlan = frame::read_blocking(&mut &*daemon, frame::MAX_REQUEST_BYTES)?;

    // Neither a Ctrl-C meant for the daemon nor its terminal may reach the Run.
    rustix::process::setsid().context("start a session")?;
    // Ids change several times below. Capabilities are dropped once, and on purpose.
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    for dir in plan.legacy_cgroup_dirs.values() {
        fs::write(Path::new(dir).join("tasks"), "0").with_context(|| format!("join the cgroup {dir}"))?;
    }
    let namespaces = RunNamespaces::create(&plan)?;

    // These namespaces belong to the host's user namespace, so no capability in the Run counts in them.
    let flags =
        libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    let cgroup = File::open(Path::new(&plan.cgroup_dir).join("agent"))?;
    let init = sys::fork(flags | libc::CLONE_PARENT, Some(cgroup.as_fd()), || {
        let Err(error) = init(daemon, &plan, namespaces) else { return 0 };
        report_failure(daemon, &error);
        let _ = writeln!(io::stderr(), "{error:#}");
        1
    })
    .context("create the Run's namespaces")?;
    Ok(report(daemon, boot_event::Kind::InitPid(init.as_raw_pid()))?)
}

fn init(daemon: &UnixStream, plan: &JailPlan, namespaces: RunNamespaces) -> Result<()> {
    let settings = plan.settings.clone().context("the plan has no settings")?;
    confine::reset_inherited_state()?;
    let cgroups = Cgroups::open(&plan.cgroup_dir, &plan.legacy_cgroup_dirs, settings.memory_bytes)?;

    // As late as can be, because the daemon has been making the disk meanwhile.
    let handles = receive_handles(daemon).context("receive the Run's descriptors")?;

    // An id-mapped filesystem takes new files only from an id that it can map back, and an overlay that
    // cannot create its work folder turns read-only without a word. So files are made as the Run's root.
    nix::unistd::setfsuid(plan.uid_base.into());
    nix::unistd::setfsgid(plan.uid_base.into());
    let root = rootfs::enter(plan, &settings, &handles.disk, namespaces.user.as_fd())?;

    let user = default_user(&settings).context(Blame("defaults.user"))?;
    let owner = (plan.uid_base + user.uid, plan.uid_base + user.gid);
    std::os::unix::fs::chown(rootfs::WORKSPACE, Some(owner.0), Some(owner.1)).context("own the workspace")?;
    let mut caveats = host_mounts::attach(&plan.mounts, handles.mounts, owner).context(Blame("mounts"))?;
    rootfs::make_folder(&settings.workdir, Some(owner))
        .with_context(|| format!("make {}", settings.workdir))
        .context(Blame("defaults.workdir"))?;

    become_agent(plan.agent_uid, namespaces, root.sysctls)?;
    let host_mounts = confine::HostMounts {
        any: !plan.mounts.is_empty(),
        writable: plan.mounts.iter().any(|mount| mount.writable),
    };
    let (mut ready, call_filter) = confine::apply(&cgroups, host_mounts)?;
    ready.caveats.append(&mut caveats);
    ready.namespaces = ["user", "mount", "pid", "ipc", "uts", "cgroup", "net"].map(String::from).into();
    report(daemon, boot_event::Kind::Ready(ready))?;

    let tether = plan.tethered.then(|| daemon.try_clone()).transpose()?;
    server::run(server::Parts {
        settings,
        listener: handles.listener,
        tether,
        disk: handles.disk,
        cgroups,
        call_filter,
    })
}

fn default_user(settings: &Settings) -> Result<users::User> {
    let user = users::look_up(&settings.user).map_err(|message| anyhow!(message))?;
    if user.uid == 0 && !settings.allow_root {
        bail!("the profile forbids root; name another user");
    }
    Ok(user)
}

/// Gives up the host's root for good. The agent's uid has no number in the Run's user namespace, so root
/// in the Run has no rights over the agent or its cgroup files.
fn become_agent(agent_uid: u32, namespaces: RunNamespaces, sysctls: OwnedFd) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(agent_uid), Gid::from_raw(agent_uid));
    thread::move_into_link_name_space(namespaces.cgroup.as_fd(), Some(LinkNameSpaceType::ControlGroup))
        .context("enter the cgroup namespace")?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    thread::move_into_link_name_space(namespaces.user.as_fd(), Some(LinkNameSpaceType::User))
        .context("enter the user namespace")?;

    // A second lock behind seccomp. The setting belongs to the writer's namespace, hence only now.
    let limit = openat(sysctls, "user/max_user_namespaces", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
    limit.and_then(|limit| rustix::io::write(limit, b"0")).context("forbid nested user namespaces")?;
    Ok(())
}

fn receive_handles(daemon: &UnixStream) -> Result<Handles> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(253))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(daemon, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else { bail!("none came") };
    let listener = fds.next().context("no socket came")?.into();
    let disk = fds.next().context("no disk came")?;
    Ok(Handles { listener, disk, mounts: fds.collect() })
}

fn report(mut daemon: &UnixStream, kind: boot_event::Kind) -> io::Result<()> {
    frame::write_blocking(&mut daemon, &BootEvent { kind: Some(kind) })
}

fn report_failure(daemon: &UnixStream, error: &anyhow::Error) {
    let field = error.downcast_ref::<Blame>().map(|blame| blame.0);
    let causes: Vec<_> = error.chain().skip(field.map_or(0, |_| 1)).map(ToString::to_string).collect();
    let failure = BootFailure { message: causes.join(": "), field: field.unwrap_or_default().into() };
    // If the daemon is gone, so is the need to tell it.
    let _ = report(daemon, boot_event::Kind::Failed(failure));
}
