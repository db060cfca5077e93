//! Starts the processes of calls and file helpers, each in its own cgroup, and reports when they exit.
//!
//! [`Spawner::spawn`] forks. [`child`] is the code that runs in the new process up to `execve`, [`cgroups`]
//! manages the cgroups, and [`reaper`] collects exit statuses. [`pipe_locks`] frees processes that wait for a
//! pipe's lock, and [`signals`] sets the signal handling of the agent and of its children.

mod cgroups;
mod child;
pub mod pipe_locks;
mod reaper;
pub mod signals;
pub mod ulimits;

use std::ffi::CString;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags, SocketType, recvmsg,
};
use sandboxd_proto::v1::TerminalSize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use self::cgroups::{CallCgroup, Cgroups};
pub use self::child::{Step, resize_terminal};
pub use self::reaper::{Exit, Reaper};
use crate::confine::CallFilter;
use crate::sys;
use crate::users::User;

/// Everything that a new process is given. Apart from this, it inherits only the agent's confinement.
pub struct Program<'a> {
    /// The paths to try with `execve`, in order. There is one for each non-empty `PATH` entry, unless the
    /// program's name contains a slash.
    pub candidates: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub user: &'a User,
    /// Whether setuid bits and file capabilities take effect. Otherwise the process gets `no_new_privs`.
    pub allow_setuid: bool,
    pub ulimits: &'a [(rustix::process::Resource, rustix::process::Rlimit)],
    pub workdir: &'a [u8],
    pub stdio: Stdio<'a>,
    /// An additional descriptor that the program inherits under the same number. A shell session reports its
    /// state through it.
    pub extra_fd: Option<BorrowedFd<'a>>,
}

pub enum Stdio<'a> {
    /// The descriptors for stdin, stdout and stderr.
    Descriptors([BorrowedFd<'a>; 3]),
    /// A new pseudo-terminal of this size.
    Terminal(TerminalSize),
}

/// Why a process failed to start, and at which step.
pub struct StartError {
    pub step: Step,
    pub error: io::Error,
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self { step: Step::Prepare, error }
    }
}

/// Holds what is needed to start processes and to wait for them.
pub struct Spawner {
    pub cgroups: Cgroups,
    pub reaper: Reaper,
    pub filter: &'static CallFilter,
    /// How many CPUs a process may run on.
    pub cpus: usize,
}

/// A process that has been forked, and may not have executed its program yet.
pub struct Child {
    /// The process id. Once the child has run `setsid`, this is also the id of its process group.
    pub pid: i32,
    pub exit: Exit,
    /// The socket on which the child sends its terminal's master side, or reports a failure to start.
    status_socket: AsyncFd<OwnedFd>,
}

impl Spawner {
    /// Forks a child into `cgroup`. The child runs [`child::run`], which executes `program`. Use
    /// [`Child::started`] to learn whether that succeeded.
    pub fn spawn(&self, program: &Program, cgroup: &CallCgroup) -> io::Result<Child> {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let status_socket = sys::register(ours)?;
        let pid = sys::fork(0, Some(cgroup.as_fd()), || {
            signals::unblock();
            child::run(self, program, cgroup, theirs.as_fd())
        })?;
        let pid = pid.as_raw_pid();
        Ok(Child { pid, exit: self.reaper.watch(pid), status_socket })
    }
}

impl Child {
    /// Waits until the child's `execve` has succeeded, or the child has been killed. Returns the master side
    /// of its terminal, if it has one.
    pub async fn started(&self) -> Result<Option<OwnedFd>, StartError> {
        tokio::select! {
            biased;
            outcome = self.receive_status() => outcome,
            never = pipe_locks::unblock_start(self.pid) => match never {},
        }
    }

    async fn receive_status(&self) -> Result<Option<OwnedFd>, StartError> {
        let mut terminal = None;
        loop {
            let mut report = [0; 2];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
            let receive = |socket: &OwnedFd| {
                Ok(recvmsg(socket, &mut [IoSliceMut::new(&mut report)], &mut control, flags)?)
            };
            // The child's end of the socket is close-on-exec, so end-of-file means that `execve` succeeded
            // or that the child was killed first.
            if self.status_socket.async_io(Interest::READABLE, receive).await?.bytes == 0 {
                return Ok(terminal);
            }
            match control.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut fds)) => terminal = fds.next(),
                _ => return Err(child::decode_failure(report)),
            }
        }
    }
}
