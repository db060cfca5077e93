//! The code that runs in a new process between the fork in `Spawner::spawn` and `execve`.
//!
//! The process starts in its call's v2 cgroup, and has inherited the agent's namespaces, Landlock domain and
//! seccomp filters. On a hybrid host it first joins the v1 cgroups, which enforce the Run's limits there. It
//! then closes the agent's descriptors, adds one seccomp filter, sets `no_new_privs` unless the call may use
//! setuid programs, switches to the call's user, and executes the program.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::FdFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};
use rustix::thread::{self, CapabilitySet, CpuSet};
use rustix::{process, pty, stdio, termios};
use sandboxd_proto::v1::TerminalSize;

use super::{CallCgroup, Program, Spawner, StartError, Stdio};
use crate::confine::capabilities;
use crate::sys;
use crate::users::User;

/// The step at which starting a program failed.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Prepare,
    ChangeDirectory,
    Execute,
}

/// Executes the program. If that fails, it writes the step and the errno to `status_socket`, and returns the
/// child's exit status.
pub fn run(spawner: &Spawner, program: &Program, cgroup: &CallCgroup, status_socket: BorrowedFd) -> i32 {
    let Err(StartError { step, error }) = execute(spawner, program, cgroup, status_socket);
    let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
    let _ = rustix::io::write(status_socket, &[step as u8, errno as u8]);
    127
}

/// Decodes the two bytes that [`run`] writes when it fails.
pub fn decode_failure([step, errno]: [u8; 2]) -> StartError {
    let step = [Step::ChangeDirectory, Step::Execute].into_iter().find(|known| *known as u8 == step);
    StartError { step: step.unwrap_or(Step::Prepare), error: io::Error::from_raw_os_error(errno.into()) }
}

fn execute(
    spawner: &Spawner,
    program: &Program,
    cgroup: &CallCgroup,
    status_socket: BorrowedFd,
) -> Result<Infallible, StartError> {
    prepare(spawner, program, cgroup, status_socket)?;
    // This must come after `prepare`, so that it runs as the call's user and with the agent's descriptors
    // closed. Otherwise the path could reach one of those descriptors through /proc.
    process::chdir(program.workdir)
        .map_err(|e| StartError { step: Step::ChangeDirectory, error: e.into() })?;

    // Try each path. Skip those that are missing or forbidden, and report EACCES in preference to ENOENT.
    let mut error = io::Error::from_raw_os_error(libc::ENOENT);
    for path in &program.candidates {
        let failed = sys::execve(path, &program.argv, &program.env);
        match failed.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR) => {}
            Some(libc::EACCES) => error = failed,
            _ => return Err(StartError { step: Step::Execute, error: failed }),
        }
    }
    Err(StartError { step: Step::Execute, error })
}

/// Turns this copy of the agent into a process of the call's user.
fn prepare(
    spawner: &Spawner,
    program: &Program,
    cgroup: &CallCgroup,
    status_socket: BorrowedFd,
) -> io::Result<()> {
    // This comes first, while the process still has the agent's uid, which owns the cgroup files.
    spawner.cgroups.join_v1(cgroup)?;
    // The call gets its own POSIX session and process group, so that it can be signaled as a group and can
    // have a controlling terminal.
    process::setsid()?;
    process::umask(Mode::from_raw_mode(0o022));
    // The agent ignores SIGPIPE, and the program must not inherit that.
    sys::restore_signal(libc::SIGPIPE);
    restrict_affinity(spawner.cpus)?;

    if let Stdio::Descriptors(descriptors) = program.stdio {
        set_stdio(descriptors)?;
    }
    if let Some(fd) = program.extra_fd {
        rustix::io::fcntl_setfd(fd, FdFlags::empty())?;
    }
    let mut keep: Vec<_> = program.extra_fd.iter().chain([&status_socket]).map(AsRawFd::as_raw_fd).collect();
    // SAFETY: From here on, this process uses only stdio, the descriptors in `keep`, and descriptors that it
    // opens itself. It ends in `execve` or `_exit`, so the agent's values are never dropped.
    unsafe { sys::close_other_fds(&mut keep) }?;

    // This filter blocks the system calls that only the agent may use. Applying it needs CAP_SYS_ADMIN.
    capabilities::raise_agent_only()?;
    spawner.filter.apply()?;
    capabilities::keep_only(CapabilitySet::all())?;
    if !program.allow_setuid {
        thread::set_no_new_privs(true)?;
    }
    become_user(program.user)?;
    if let Stdio::Terminal(size) = program.stdio {
        // The terminal is opened after the change of user, because a terminal belongs to whoever opens it.
        open_terminal(size, status_socket)?;
    }
    // The limits come last, so that a low one cannot make the steps above fail.
    Ok(program.ulimits.iter().try_for_each(|(resource, limit)| process::setrlimit(*resource, *limit))?)
}

/// Restricts this process to `cpus` CPUs, so that `nproc` matches the Run's CPU limit, rounded up.
///
/// The set starts at the CPU on which the kernel placed this process. The kernel prefers an idle CPU, so
/// calls are spread across the host.
fn restrict_affinity(cpus: usize) -> io::Result<()> {
    let allowed = thread::sched_getaffinity(None)?;
    let here = thread::sched_getcpu();
    let mut chosen = CpuSet::new();
    for cpu in (here..CpuSet::MAX_CPU).chain(0..here).filter(|cpu| allowed.is_set(*cpu)).take(cpus) {
        chosen.set(cpu);
    }
    Ok(thread::sched_setaffinity(None, &chosen)?)
}

/// Switches to the user's ids. Root keeps this process's capabilities, and any other user gets none.
fn become_user(user: &User) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    thread::set_thread_groups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // The kernel clears capabilities by itself only when a process changes from uid 0, and the agent does not
    // have uid 0.
    if !uid.is_root() {
        capabilities::keep_only(CapabilitySet::empty())?;
    }
    Ok(())
}

fn set_stdio([input, output, error]: [BorrowedFd; 3]) -> io::Result<()> {
    stdio::dup2_stdin(input)?;
    stdio::dup2_stdout(output)?;
    Ok(stdio::dup2_stderr(error)?)
}

/// Opens a new pseudo-terminal, makes it this process's controlling terminal and stdio, and sends its master
/// side to the agent.
fn open_terminal(size: TerminalSize, status_socket: BorrowedFd) -> io::Result<()> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    resize_terminal(master.as_fd(), size)?;
    let terminal = pty::ioctl_tiocgptpeer(&master, flags)?;
    process::ioctl_tiocsctty(&terminal)?;
    let mut modes = termios::tcgetattr(&terminal)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&terminal, OptionalActions::Now, &modes)?;
    set_stdio([terminal.as_fd(); 3])?;

    rustix::fs::fcntl_setfl(&master, OFlags::NONBLOCK)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let fds = [master.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&fds));
    rustix::net::sendmsg(status_socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

pub fn resize_terminal(master: BorrowedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows as u16, ws_col: size.columns as u16, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(master, size)?)
}
