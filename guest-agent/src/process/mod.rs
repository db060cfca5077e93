//! Starting processes in cgroups of their own, and seeing them end.

mod cgroups;
mod child;
mod reaper;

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

/// All that a new process gets. It inherits nothing else but the agent's confinement.
pub struct Program<'a> {
    /// The paths to try in turn.
    pub candidates: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub user: &'a User,
    pub workdir: &'a [u8],
    pub stdio: Stdio<'a>,
    /// One more descriptor, which keeps its number.
    pub extra_fd: Option<BorrowedFd<'a>>,
}

pub enum Stdio<'a> {
    Descriptors([BorrowedFd<'a>; 3]),
    Terminal(TerminalSize),
}

/// The step at which a process failed to start.
pub struct StartError {
    pub step: Step,
    pub error: io::Error,
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        Self { step: Step::Prepare, error }
    }
}

pub struct Spawner {
    pub cgroups: Cgroups,
    pub reaper: Reaper,
    pub filter: CallFilter,
    /// How many CPUs a process may run on.
    pub cpus: usize,
}

pub struct Child {
    /// Also the id of its session and its process group.
    pub pid: i32,
    pub exit: Exit,
    reports: AsyncFd<OwnedFd>,
}

impl Spawner {
    pub fn spawn(&self, program: &Program, cgroup: &CallCgroup) -> io::Result<Child> {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let reports = sys::register(ours)?;
        let pid = sys::fork(0, Some(cgroup.as_fd()), || child::run(self, program, cgroup, theirs.as_fd()))?;
        let pid = pid.as_raw_pid();
        Ok(Child { pid, exit: self.reaper.watch(pid), reports })
    }
}

impl Child {
    /// Waits until the program has been executed. Returns the other side of its terminal, if it has one.
    pub async fn started(&self) -> Result<Option<OwnedFd>, StartError> {
        let mut terminal = None;
        loop {
            let mut report = [0; 2];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
            let receive = |socket: &OwnedFd| {
                Ok(recvmsg(socket, &mut [IoSliceMut::new(&mut report)], &mut control, flags)?)
            };
            // The child's end closes when it executes.
            if self.reports.async_io(Interest::READABLE, receive).await?.bytes == 0 {
                return Ok(terminal);
            }
            match control.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut fds)) => terminal = fds.next(),
                _ => return Err(child::decode_failure(report)),
            }
        }
    }
}
