//! Wrappers for the system calls that no library wraps safely. The only other `unsafe` code in this crate is
//! in the callers of [`close_other_fds`].
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io;
use std::mem::size_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::Mutex;

use rustix::process::Pid;
use tokio::io::unix::AsyncFd;

/// The libc crate declares this flag as an `int`, which is too small to hold it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// This lock excludes [`fork`]. A thread other than the main one must hold it to run any code that may take a
/// lock which a child needs, such as the allocator's.
pub static FORK_LOCK: Mutex<()> = Mutex::new(());

/// Converts a negative return value into the error in `errno`.
fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Runs `child` in a new process, which exits with the status that `child` returns.
///
/// `flags` may request new namespaces and `CLONE_PARENT`. If `cgroup` is given, the process is created
/// directly in it, so there is no moment at which killing that cgroup would miss the process.
pub fn fork(flags: libc::c_int, cgroup: Option<BorrowedFd>, child: impl FnOnce() -> i32) -> io::Result<Pid> {
    assert_eq!(flags & (libc::CLONE_VM | libc::CLONE_FILES), 0, "the child must share nothing");
    let arguments = libc::clone_args {
        flags: u64::from(flags.cast_unsigned()) | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        // With `CLONE_PARENT` the child inherits the caller's exit signal, and the kernel requires zero here.
        exit_signal: if flags & libc::CLONE_PARENT == 0 { libc::SIGCHLD as u64 } else { 0 },
        cgroup: cgroup.map_or(0, |fd| fd.as_raw_fd() as u64),
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        stack: 0,
        stack_size: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
    };
    let fork_lock = FORK_LOCK.lock();
    // SAFETY: `arguments` outlives the system call and holds no pointer. The child gets its own copy of the
    // memory and the descriptors, as asserted above. The only other threads are in `calls::pipe_workers` and
    // `sync`. They follow the rule of `FORK_LOCK`, so they hold no lock that the child needs in that copy.
    let pid = check(unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of::<libc::clone_args>()) })?;
    drop(fork_lock);
    if let Some(pid) = Pid::from_raw(pid as i32) {
        return Ok(pid);
    }
    let status = child();
    // SAFETY: `_exit` has no preconditions. It keeps the child from running the parent's destructors.
    unsafe { libc::_exit(status) }
}

/// Closes every descriptor above stderr, except those in `keep`.
///
/// # Safety
///
/// Afterwards the caller may neither use nor drop any other value that owns a descriptor.
pub unsafe fn close_other_fds(keep: &mut [RawFd]) -> io::Result<()> {
    keep.sort_unstable();
    let mut first = 3;
    for next_kept in keep.iter().map(|fd| fd.cast_unsigned()).chain([u32::MAX]) {
        if first < next_kept {
            // SAFETY: the arguments are plain numbers, and the caller has given up these descriptors.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, next_kept - 1, 0) })?;
        }
        first = next_kept.saturating_add(1);
    }
    Ok(())
}

/// Registers a descriptor with the Tokio runtime, so that tasks can wait for it to become ready.
pub fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: An `OwnedFd` keeps the same descriptor open for as long as it lives, and the agent never
    // replaces the `OwnedFd` inside an `AsyncFd`.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

/// Replaces this process with the program at `path`. Returns only if that fails.
pub fn execve(path: &CStr, argv: &[CString], env: &[CString]) -> io::Error {
    let pointers =
        |list: &[CString]| list.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>();
    let (argv, env) = (pointers(argv), pointers(env));
    // SAFETY: Both arrays end in a null pointer. Their other entries point to NUL-terminated strings that are
    // borrowed for the whole system call.
    unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    io::Error::last_os_error()
}

/// Resets `signal` to its default action. An ignored signal would otherwise stay ignored across `execve`.
pub fn restore_signal(signal: libc::c_int) {
    set_signal_action(signal, false);
}

pub fn ignore_signal(signal: libc::c_int) {
    set_signal_action(signal, true);
}

fn set_signal_action(signal: libc::c_int, is_ignored: bool) {
    // This is the kernel's `struct sigaction`, whose first field is the handler. The raw system call is
    // needed because libc refuses to change the two signals that it reserves, although its own `posix_spawn`
    // leaves them ignored.
    let action = [if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }, 0, 0, 0];
    // SAFETY: The action has the size that the kernel reads, and it installs no handler. The kernel refuses a
    // signal that cannot be changed, which does no harm.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &action, 0usize, size_of::<u64>()) };
}

/// What `wait4` reported about a child.
pub struct Reaped {
    pub pid: i32,
    /// The raw wait status.
    pub status: libc::c_int,
    pub max_rss_bytes: u64,
    /// How much the child, and the descendants that it waited for, wrote to files on disks. Files that have
    /// been deleted since count too.
    pub written_bytes: u64,
}

/// Collects one child that has exited or one tracee that has stopped. Returns `None`, without blocking, if
/// there is neither.
pub fn reap() -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers, for which zero is valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: Both pointers refer to live local variables of the types that `wait4` writes.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage) };
    let (max_rss_bytes, written_bytes) = (usage.ru_maxrss as u64 * 1024, usage.ru_oublock as u64 * 512);
    (pid > 0).then_some(Reaped { pid, status, max_rss_bytes, written_bytes })
}

/// Detaches from a stopped tracee, which then resumes. `signal` is delivered to it unless that is 0.
pub fn stop_tracing(pid: i32, signal: libc::c_int) {
    // SAFETY: PTRACE_DETACH reads neither of its last two arguments as a pointer.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, pid, 0usize, signal as usize) };
}

/// Sends a signal, which may be a real-time signal. `target` has the same meaning as in kill(2).
pub fn kill(target: i32, signal: libc::c_int) -> io::Result<()> {
    // SAFETY: The arguments are plain numbers.
    check(unsafe { libc::kill(target, signal) }.into()).map(drop)
}

/// Sets `MOUNT_ATTR_*` flags on a mount and on all mounts beneath it. If `id_map` is given, the mounts are
/// also id-mapped through that user namespace.
pub fn set_mount_attributes(mount: BorrowedFd, set: u64, id_map: Option<BorrowedFd>) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: set | id_map.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        // Private propagation ensures that what the host mounts later never appears in the Run.
        propagation: libc::MS_PRIVATE,
        userns_fd: id_map.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    let (fd, flags) = (mount.as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
    // SAFETY: The path is a NUL-terminated literal. `attributes` outlives the system call and has the size
    // that is passed with it.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            &attributes,
            size_of::<libc::mount_attr>(),
        )
    };
    check(result).map(drop)
}

/// Reseeds the kernel's random number generator from its entropy pool, which includes whatever has just been
/// written to `random`.
pub fn reseed(random: BorrowedFd) -> io::Result<()> {
    const RNDRESEEDCRNG: libc::c_ulong = 0x5207;
    // SAFETY: This ioctl takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) }.into()).map(drop)
}

/// Brings up the loopback interface of the network namespace that `socket` belongs to.
pub fn bring_up_loopback(socket: BorrowedFd) -> io::Result<()> {
    // SAFETY: `ifreq` holds only integers, arrays and a raw pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as libc::c_char, b'o' as libc::c_char]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as libc::c_short;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which is the type of `request`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }.into()).map(drop)
}

/// Applies a seccomp filter. Unlike `seccompiler::apply_filter`, this does not set `no_new_privs`, so it
/// needs CAP_SYS_ADMIN.
pub fn apply_filter(filter: &[seccompiler::sock_filter]) -> io::Result<()> {
    set_filter(filter, 0).map(drop)
}

/// Applies a seccomp filter that can suspend system calls until a listener answers. Returns the listener
/// descriptor, on which the notifications arrive.
pub fn apply_filter_with_listener(filter: &[seccompiler::sock_filter]) -> io::Result<OwnedFd> {
    let apply = |flags: libc::c_ulong| set_filter(filter, flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // With this flag, a signal handler cannot interrupt a system call that the agent has begun to perform. A
    // kernel older than 5.19 that has had Landlock backported may lack it.
    let listener = match apply(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => apply(0),
        applied => applied,
    }?;
    // SAFETY: The system call has just opened this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as RawFd) })
}

fn set_filter(filter: &[seccompiler::sock_filter], flags: libc::c_ulong) -> io::Result<libc::c_long> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: The kernel only reads `program` and the instructions that it points to. Both are borrowed for
    // the system call, and both have the layout that the kernel expects.
    check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
}

/// Blocks until the filter behind `listener` has suspended a system call, and returns the notification.
pub fn receive_seccomp_notification(listener: BorrowedFd) -> io::Result<libc::seccomp_notif> {
    // SAFETY: `seccomp_notif` holds only integers, for which zero is valid. The kernel requires the structure
    // to be zeroed.
    let mut notification: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: This ioctl writes one `seccomp_notif`, which is the type of `notification`.
    let status =
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) };
    check(status.into())?;
    Ok(notification)
}

/// The outcome of a suspended system call.
pub enum Answer {
    /// The kernel performs the system call. What its arguments point to may have changed meanwhile.
    Continue,
    /// The system call fails with this errno.
    Fail(libc::c_int),
    /// The system call is skipped, and returns this value.
    Return(i64),
    /// The system call is skipped, and returns a new descriptor for `file`. This answer blocks until the
    /// suspended thread has run and taken the descriptor.
    Descriptor { file: OwnedFd, close_on_exec: bool },
}

/// Answers a seccomp notification.
pub fn answer_seccomp_notification(listener: BorrowedFd, id: u64, answer: Answer) -> io::Result<()> {
    let (val, errno, flags) = match answer {
        Answer::Continue => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Answer::Fail(errno) => (0, errno, 0),
        Answer::Return(value) => (value, 0, 0),
        Answer::Descriptor { file, close_on_exec } => {
            let added =
                add_descriptor(listener, id, file.as_fd(), close_on_exec, libc::SECCOMP_ADDFD_FLAG_SEND);
            // If the thread has no room for the descriptor, it still needs an answer.
            let Err(error) = added else { return Ok(()) };
            (0, error.raw_os_error().unwrap_or(libc::EMFILE), 0)
        }
    };
    let response = libc::seccomp_notif_resp { id, val, error: -errno, flags };
    // SAFETY: This ioctl reads one `seccomp_notif_resp`, which is the type of `response`.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) }.into())
        .map(drop)
}

/// Gives the thread behind a seccomp notification a duplicate of `file`, and returns its number there.
pub fn add_descriptor(
    listener: BorrowedFd,
    id: u64,
    file: BorrowedFd,
    close_on_exec: bool,
    flags: libc::c_ulong,
) -> io::Result<RawFd> {
    let addition = libc::seccomp_notif_addfd {
        id,
        flags: flags as u32,
        srcfd: file.as_raw_fd().cast_unsigned(),
        newfd: 0,
        newfd_flags: if close_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 },
    };
    // SAFETY: This ioctl reads one `seccomp_notif_addfd`, which is the type of `addition`.
    let fd = unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &addition) };
    check(fd.into()).map(|_| fd)
}

/// Sets any socket option to the given bytes.
pub fn set_socket_option(socket: BorrowedFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let (pointer, length) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: `value` is borrowed for the system call and has the length that is passed with it. The kernel
    // checks any pointer inside it.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) }.into()).map(drop)
}

/// Returns whether the thread behind a seccomp notification is still waiting for its answer.
pub fn is_awaiting_answer(listener: BorrowedFd, id: u64) -> bool {
    // SAFETY: This ioctl reads one `u64`, which is the type of `id`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) == 0 }
}

/// Takes ownership of the descriptor that a system call has just returned.
///
/// # Safety
///
/// `result` must be negative, or a new descriptor that nothing else owns.
unsafe fn into_owned_fd(result: libc::c_long) -> io::Result<OwnedFd> {
    // SAFETY: The caller guarantees that a non-negative result is an open descriptor with no other owner.
    check(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Returns a fanotify group that reports the files that are written through `mount`.
pub fn watch_writes(mount: BorrowedFd) -> io::Result<OwnedFd> {
    let open_flags = (libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK).cast_unsigned();
    // SAFETY: The arguments are plain numbers.
    let result = unsafe { libc::fanotify_init(libc::FAN_CLOEXEC | libc::FAN_NONBLOCK, open_flags) };
    // SAFETY: `fanotify_init` returns either a new descriptor or a negative value.
    let group = unsafe { into_owned_fd(result.into()) }?;
    let path = CString::new(format!("/proc/self/fd/{}", mount.as_raw_fd()))?;
    let (flags, events) =
        (libc::FAN_MARK_ADD | libc::FAN_MARK_MOUNT, libc::FAN_MODIFY | libc::FAN_CLOSE_WRITE);
    // SAFETY: `path` is NUL-terminated and outlives the system call.
    let result =
        unsafe { libc::fanotify_mark(group.as_raw_fd(), flags, events, libc::AT_FDCWD, path.as_ptr()) };
    check(result.into()).map(|_| group)
}

/// Reads the next batch of events from a group that [`watch_writes`] created, and returns the files that were
/// written. It fails if no event is pending.
pub fn written_files(group: BorrowedFd) -> io::Result<Vec<OwnedFd>> {
    // This kind of group appends no extra records to an event, so all events have the same size.
    const EVENT_BYTES: usize = size_of::<libc::fanotify_event_metadata>();
    const FD: usize = std::mem::offset_of!(libc::fanotify_event_metadata, fd);
    let mut events = [0; 128 * EVENT_BYTES];
    let length = rustix::io::read(group, &mut events[..])?;
    let file = |event: &[u8]| {
        let fd = RawFd::from_ne_bytes(*event[FD..].first_chunk()?);
        // SAFETY: The read opened this descriptor for this event alone, so nothing else owns it. The value is
        // negative if the event reports a queue overflow.
        unsafe { into_owned_fd(fd.into()) }.ok()
    };
    Ok(events[..length].chunks_exact(EVENT_BYTES).filter_map(file).collect())
}
