//! Takes the daemon's privileges away from a worker, before the worker reads any input.
//!
//! The worker keeps the capabilities that it needs to give files any owner and mode. They are of no use
//! outside its job, because it can reach no other file, and can make no system call that acts on anything
//! else. The helper of a remote MCP server is confined in the same way, but gets no files and no
//! capabilities.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, AtFlags, CWD, Mode};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags,
};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::folder::FOLDER_FLAGS;
use super::sys;
use sandboxd_host::uids::WORKER_ID;

const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETFCAP);

/// The system calls that the language's runtime needs.
#[rustfmt::skip]
const RUNTIME_CALLS: &[libc::c_long] = {
    use libc::*;
    &[
        SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_getrandom, SYS_clock_gettime,
        SYS_sigaltstack, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_restart_syscall, SYS_exit, SYS_exit_group,
    ]
};

#[rustfmt::skip]
const FILE_CALLS: &[libc::c_long] = {
    use libc::*;
    &[
        // Data.
        SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_lseek, SYS_ftruncate, SYS_recvfrom, SYS_sendto,
        // Names.
        SYS_openat, SYS_openat2, SYS_close, SYS_getdents64, SYS_readlinkat, SYS_mkdirat, SYS_mknodat,
        SYS_symlinkat, SYS_linkat, SYS_unlinkat,
        // Metadata.
        SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fchown, SYS_fchownat, SYS_fchmod, SYS_utimensat,
        SYS_flistxattr, SYS_fgetxattr, SYS_fsetxattr, SYS_fremovexattr,
    ]
};

/// The system calls that use sockets which are already open, and that wait for them.
#[rustfmt::skip]
const SOCKET_CALLS: &[libc::c_long] = {
    use libc::*;
    &[
        SYS_read, SYS_write, SYS_writev, SYS_recvfrom, SYS_sendto, SYS_recvmsg, SYS_sendmsg, SYS_shutdown,
        SYS_close, SYS_epoll_ctl, SYS_epoll_pwait, SYS_sched_yield,
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait,
    ]
};

/// What a confined process may still use.
struct Allowance {
    capabilities: CapabilitySet,
    memory: u64,
    open_files: u64,
    /// The system calls that are allowed with any arguments, besides [`RUNTIME_CALLS`].
    system_calls: &'static [libc::c_long],
}

/// Opens the root folder of a detached mount. Any other folder is refused, because its `..` would lead to
/// files that are not part of the job.
pub fn open_mount_root(mount: &OwnedFd) -> Result<OwnedFd> {
    let (own, above) = (fs::fstat(mount)?, fs::statat(mount, "..", AtFlags::empty())?);
    ensure!((own.st_dev, own.st_ino) == (above.st_dev, above.st_ino), "a folder is not a detached mount");
    Ok(fs::openat(mount, ".", FOLDER_FLAGS, Mode::empty())?)
}

/// Confines this process, which must have only one thread. Its root becomes `root`, or else an empty folder.
/// `control` is its socket to the daemon.
pub fn confine(root: Option<&OwnedFd>, control: &UnixStream) -> Result<()> {
    let allowance =
        Allowance { capabilities: CAPABILITIES, memory: 2 << 30, open_files: 1024, system_calls: FILE_CALLS };
    apply(&allowance, root, control)
}

/// Confines a process that only talks over the sockets that the daemon gives it. It keeps no capability, and
/// can open no file and no socket. The process must have only one thread.
pub fn confine_to_sockets(control: &UnixStream, memory: u64, open_files: u64) -> Result<()> {
    let capabilities = CapabilitySet::empty();
    apply(&Allowance { capabilities, memory, open_files, system_calls: SOCKET_CALLS }, None, control)
}

fn apply(allowance: &Allowance, root: Option<&OwnedFd>, control: &UnixStream) -> Result<()> {
    sys::enter_new_namespaces().context("enter new namespaces")?;
    drop_host_mounts().context("drop the host's mounts")?;
    if let Some(root) = root {
        process::fchdir(root).and_then(|()| process::chroot(".")).context("change the root")?;
    }
    process::umask(Mode::empty());
    for (resource, limit) in [
        (Resource::Core, 0),
        (Resource::Data, allowance.memory),
        (Resource::Nofile, allowance.open_files),
        (Resource::Nproc, 0),
    ] {
        let limit = Some(process::getrlimit(resource).maximum.map_or(limit, |maximum| maximum.min(limit)));
        process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    drop_privileges(allowance.capabilities).context("drop privileges")?;
    // These two come after the change of uid, which resets them.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(process::getppid() == Some(socket_peercred(control)?.pid), "the daemon has exited");
    seccompiler::apply_filter(&seccomp_filter(allowance.system_calls)?).context("install the seccomp filter")
}

/// Leaves only an empty, read-only filesystem in the mount namespace.
fn drop_host_mounts() -> rustix::io::Result<()> {
    // Without this, the changes below would propagate to the host.
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let context = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_create(&context)?;
    let empty = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    mount::move_mount(&empty, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    process::fchdir(&empty)?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)
}

fn drop_privileges(kept: CapabilitySet) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(WORKER_ID), Gid::from_raw(WORKER_ID));
    thread::set_no_new_privs(true)?;
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let inheritable = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })
}

fn seccomp_filter(system_calls: &[libc::c_long]) -> Result<BpfProgram> {
    let rule = |argument, comparison, value: libc::c_int| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value as u64)?;
        SeccompRule::new(vec![condition])
    };
    let mut rules =
        BTreeMap::from_iter(RUNTIME_CALLS.iter().chain(system_calls).map(|number| (*number, Vec::new())));
    rules.insert(libc::SYS_mmap, vec![rule(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0)?]);
    // Other commands could have signals sent to other workers, which have the same uid.
    let commands = [libc::F_GETFD, libc::F_GETFL, libc::F_DUPFD_CLOEXEC];
    let commands = commands.into_iter().map(|command| rule(1, SeccompCmpOp::Eq, command));
    rules.insert(libc::SYS_fcntl, commands.collect::<Result<_, _>>()?);
    let (otherwise, matched) = (SeccompAction::Errno(libc::ENOSYS as u32), SeccompAction::Allow);
    Ok(SeccompFilter::new(rules, otherwise, matched, std::env::consts::ARCH.try_into()?)?.try_into()?)
}
