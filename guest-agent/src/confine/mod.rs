//! The last stage of a jail's confinement: capabilities, Landlock and seccomp.
//!
//! `jail::run_agent` calls [`apply`] once the agent is in the Run's namespaces and root filesystem. The agent
//! confines itself once, and every call inherits the result. [`capabilities`] limits what root may do,
//! [`landlock`](self::landlock) restricts file access, and [`seccomp`] restricts system calls.
//! [`reset_inherited_state`] runs earlier, while the process is still root on the host.
//!
//! Nothing here may set `no_new_privs`, because it cannot be unset. `process::child` sets it for each process
//! that must not gain privileges.

pub mod capabilities;
mod landlock;
mod seccomp;

use std::fs;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::SigSet;
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, setrlimit};
use sandboxd_proto::agent::Ready;
use sandboxd_proto::ulimits::{MAX_MESSAGE_QUEUE_BYTES, MAX_OPEN_FILES};

use self::seccomp::Programs;
pub use self::seccomp::{CallFilter, SYS_SETSOCKOPT, SYS_SOCKET, SYS_SOCKETPAIR, Syscall};
use crate::sys;

/// Whether the Run has any host mounts, and whether any is writable. A writable mount needs additional
/// seccomp rules.
#[derive(Clone, Copy)]
pub struct HostMounts {
    pub any: bool,
    pub writable: bool,
}

/// Replaces the signal handling, resource limits and OOM score that this process inherited from the daemon.
/// An inherited hard limit stays if the table below gives no hard limit, or if this process may not raise it.
pub fn reset_inherited_state() -> Result<()> {
    // The agent itself needs SIGPIPE to be ignored. Each call's process restores the default action before
    // `execve`.
    (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE).for_each(sys::restore_signal);
    SigSet::empty().thread_set_mask()?;

    // Each row has a resource, its soft limit, and its hard limit or `None` to keep the inherited hard limit.
    let limits = [
        (Resource::Nofile, MAX_OPEN_FILES, Some(MAX_OPEN_FILES)),
        (Resource::Stack, 8 << 20, None),
        // The Run's cgroup and disk limit these instead.
        (Resource::As, libc::RLIM_INFINITY, None),
        (Resource::Cpu, libc::RLIM_INFINITY, None),
        (Resource::Data, libc::RLIM_INFINITY, None),
        (Resource::Fsize, libc::RLIM_INFINITY, None),
        // A host's core_pattern may pipe core dumps to a program on the host, outside the Run's cgroup.
        // The kernel treats a limit of exactly 1 as "no dump" for pipes as well as for files.
        (Resource::Core, 1, Some(1)),
        (Resource::Msgqueue, MAX_MESSAGE_QUEUE_BYTES, Some(MAX_MESSAGE_QUEUE_BYTES)),
        (Resource::Nice, 0, Some(0)),
        (Resource::Rtprio, 0, Some(0)),
    ];
    for (resource, soft, hard) in limits {
        let set = |maximum: Option<u64>| {
            setrlimit(resource, Rlimit { current: Some(soft.min(maximum.unwrap_or(soft))), maximum })
        };
        // Raising a hard limit needs a capability that the daemon may not have, so fall back to the inherited
        // hard limit.
        let inherited = getrlimit(resource).maximum;
        set(hard.or(inherited))
            .or_else(|_| set(inherited))
            .with_context(|| format!("set the {resource:?} limit"))?;
    }
    check_no_piped_core_dumps()?;
    // If the host itself runs out of memory, the kernel should kill Runs first.
    fs::write("/proc/self/oom_score_adj", "1000").context("raise the OOM score")
}

/// Fails if the core limit is stuck at 0 on a host that pipes core dumps, because the kernel ignores a limit
/// of 0 when it pipes a dump.
fn check_no_piped_core_dumps() -> Result<()> {
    if getrlimit(Resource::Core).current == Some(0) {
        let pattern = fs::read("/proc/sys/kernel/core_pattern").context("read kernel.core_pattern")?;
        ensure!(
            !pattern.starts_with(b"|"),
            "the host would pipe a Run's core dumps to a program outside the Run's cgroup; give the daemon \
             CAP_SYS_RESOURCE, or a hard limit on core files (`ulimit -Hc`) above 0"
        );
    }
    Ok(())
}

/// The parts of the seccomp setup that the server needs later.
pub struct Filters {
    pub for_calls: &'static CallFilter,
    /// The listener from `Programs::install_listener`, if one could be installed.
    /// `notifications::serve` answers the system calls that it reports.
    pub listener: Option<OwnedFd>,
}

/// Compiles the seccomp filters that most Runs use, so that the children of this process need not do so.
pub fn compile_default_filters() -> Result<()> {
    Programs::get(false, false).map(drop)
}

/// Confines this process. The returned `Ready` describes the protections that are in force. Its
/// `no_new_privs` and `seccomp` are read back from the kernel. `seccomp` shows only that some filter is in
/// force, so a filter that the daemon itself runs under would also make it true.
///
/// `cgroup_dirs` are the cgroup folders that the agent must still be able to write.
/// Without `with_32_bit`, a 32-bit system call kills its process.
pub fn apply<'a>(
    cgroup_dirs: impl Iterator<Item = BorrowedFd<'a>>,
    mounts: HostMounts,
    with_32_bit: bool,
) -> Result<(Ready, Filters)> {
    // Entering the user namespace granted every capability in it. Keep only the few that are needed.
    let capabilities = capabilities::restrict(mounts.writable).context("drop capabilities")?;
    // Prevent the Run's processes from tracing the agent, or reaching its memory and descriptors through
    // /proc. A change of credentials resets this flag, so it is set after the last one.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Restrict file access to the Run's root and its cgroups. From here on, the mounts cannot be changed.
    let landlock_abi = landlock::restrict(cgroup_dirs).context(
        "apply Landlock; the kernel must support Landlock ABI 2 or later, and its `lsm=` boot parameter must \
         include `landlock`",
    )?;
    // Restrict system calls. This comes last, because from here on the agent itself can use only those in the
    // allowlist.
    let programs = Programs::get(mounts.writable, with_32_bit).context("compile the seccomp filters")?;
    programs.restrict().context("apply seccomp")?;
    let listener = programs.install_listener().context("install the seccomp listener")?;
    capabilities::suspend_agent_only().context("suspend the agent's own capabilities")?;

    let mut caveats = Vec::new();
    let no_new_privs = rustix::thread::no_new_privs()?;
    if no_new_privs {
        caveats
            .push("the daemon runs under no_new_privs, so setuid programs such as sudo do not work".into());
    }
    if listener.is_none() {
        let refused =
            if mounts.writable { "setuid and setgid modes, fallocate, io_setup" } else { "io_setup" };
        caveats.push(format!(
            "the daemon runs under a seccomp listener, so {refused}, OFD locks and new sockets through \
             the 32-bit socketcall are refused, and sync does nothing"
        ));
    }
    if mounts.any && landlock_abi < landlock::SOCKET_ABI {
        caveats.push("this kernel's Landlock cannot block Unix sockets inside a mount".to_owned());
    }
    let ready = Ready {
        landlock_abi,
        seccomp: fs::read_to_string("/proc/self/status")?.contains("\nSeccomp:\t2\n"),
        no_new_privs,
        capabilities,
        caveats,
        guards_version: sandboxd_proto::GUARDS_VERSION,
        protocol_version: sandboxd_proto::protocol_version::CURRENT,
        ..Ready::default()
    };
    Ok((ready, Filters { for_calls: &programs.for_calls, listener }))
}
