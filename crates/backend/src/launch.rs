//! Starts the guest agent, a static program that is embedded in `sandboxd`.
//!
//! The agent runs either as PID 1 of a jail (see `jail`) or as a VMM supervisor, which starts and
//! watches a microVM's Firecracker (see `microvm::vmm`). The steps are the same for both:
//!
//! 1. [`AgentProgram::begin`] gets a short-lived launcher process from the `fork_server`, and sends it a plan.
//! 2. The launcher clones the agent into new namespaces as a child of the daemon, reports its pid, and exits.
//! 3. [`Launch::finish`] sends the agent its descriptors, and waits until it reports success or failure.

use std::fs::{File, Permissions};
use std::io::{self, PipeReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions};
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::agent::{BootEvent, BootFailure, LaunchPlan, Ready, launch_plan};
use sandboxd_proto::{fd_passing, frame};
use tokio::io::unix::AsyncFd;

use super::fork_server::{ForkServer, Launcher};
use super::resources::RunResources;
use sandboxd_host::{fingerprint, sys};
use sandboxd_model::{Error, clip};

const BOOT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long [`AgentProcess::wait_briefly_for_exit`] waits. A killed agent usually exits sooner.
const BRIEF_EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Holds the agent's executable in a sealed memory file, and starts processes from it.
pub struct AgentProgram {
    fork_server: ForkServer,
    /// The executable's bytes, for a microVM's initramfs.
    pub agent: &'static [u8],
    /// A hash of `agent`, which is computed when a microVM first needs it.
    agent_fingerprint: OnceLock<String>,
    /// Whether sandboxes must die when this daemon does, as those of a private daemon must.
    pub exit_with_parent: bool,
}

impl AgentProgram {
    pub fn new(agent: &'static [u8], exit_with_parent: bool) -> Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = match rustix::fs::memfd_create("guest-agent", flags | MemfdFlags::EXEC) {
            // Kernels before 6.3 do not know the `EXEC` flag, and allow execution without it.
            Err(Errno::INVAL) => rustix::fs::memfd_create("guest-agent", flags),
            file => file,
        };
        let mut file = File::from(file.context("load the agent; vm.memfd_noexec must be 0 or 1")?);
        file.write_all(agent)?;
        // Every Run executes this one file, so it is sealed against changes. It is also made unreadable,
        // because the kernel then refuses to let a Run trace a process that executes it, such as a file
        // helper.
        rustix::fs::fcntl_add_seals(
            &file,
            SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
        )?;
        file.set_permissions(Permissions::from_mode(0o111))?;
        let fork_server = ForkServer::start(file)?;
        Ok(Self { fork_server, agent, agent_fingerprint: OnceLock::new(), exit_with_parent })
    }

    pub fn agent_fingerprint(&self) -> &str {
        self.agent_fingerprint.get_or_init(|| fingerprint(self.agent))
    }

    /// Starts a launcher and sends it its plan. This returns at once, so that the caller can do other work while
    /// the namespaces are made.
    pub fn begin(&self, sandbox: launch_plan::Sandbox) -> Result<Launch> {
        let Launcher { pid, socket, stderr } = self.fork_server.fork_launcher()?;
        let mut launch = Launch {
            launcher_pid: pid,
            socket,
            stderr: Some(stderr),
            exit_with_parent: self.exit_with_parent,
            agent_pid: None,
            outcome: None,
            handles_sent: false,
        };
        launch.socket.set_read_timeout(Some(BOOT_TIMEOUT))?;
        launch.socket.set_write_timeout(Some(BOOT_TIMEOUT))?;
        frame::write_blocking(&mut launch.socket, &LaunchPlan { sandbox: Some(sandbox) })
            .context("send the agent its plan")?;
        Ok(launch)
    }
}

/// A launch that is in progress. Dropping it before it has succeeded kills and reaps its processes.
pub struct Launch {
    launcher_pid: Pid,
    /// Carries the plan and the descriptors to the launcher and the agent, and their reports back.
    socket: UnixStream,
    /// The stderr of the launcher and the agent, until an [`AgentProcess`] takes it.
    stderr: Option<PipeReader>,
    exit_with_parent: bool,
    /// The agent's pid, from when the launcher reports it until an [`AgentProcess`] takes charge of the
    /// agent.
    agent_pid: Option<Pid>,
    /// The agent's report of success or failure, once it has arrived.
    outcome: Option<Result<Ready>>,
    handles_sent: bool,
}

impl Launch {
    /// Sends `handles` to the agent, and waits until the agent is ready.
    ///
    /// `meanwhile` runs while the agent sets itself up. It is given a pidfd of the agent, which is already in
    /// its cgroups and its network namespace.
    pub fn finish<T>(
        mut self,
        handles: &[BorrowedFd],
        meanwhile: impl FnOnce(BorrowedFd) -> Result<T>,
    ) -> Result<(AgentProcess, Ready, T)> {
        // Sending fails only if the agent has already failed, and the agent's report gives a better error.
        let _ = fd_passing::send(&self.socket, handles);
        self.handles_sent = true;
        let mut agent = AgentProcess::open(self.await_agent_pid()?)?;
        let result = meanwhile(agent.pidfd());
        // If both fail, return the agent's error, because it is the likely cause of the failure in
        // `meanwhile`.
        let (ready, result) = (self.await_ready()?, result?);

        let stderr = self.stderr.take().context("the agent has no stderr")?;
        rustix::fs::fcntl_setfl(&stderr, OFlags::NONBLOCK)?;
        agent.stderr = Some(stderr);
        agent._parent_socket = self.exit_with_parent.then(|| self.socket.try_clone()).transpose()?;
        self.agent_pid = None;
        Ok((agent, ready, result))
    }

    /// Waits for the agent's pid. It returns the pid even if the agent has failed, because the agent is the
    /// daemon's child and must be reaped.
    pub fn await_agent_pid(&mut self) -> Result<Pid> {
        loop {
            match self.agent_pid {
                Some(agent_pid) => return Ok(agent_pid),
                None => self.read_event()?,
            }
        }
    }

    fn await_ready(&mut self) -> Result<Ready> {
        loop {
            match self.outcome.take() {
                Some(outcome) => return outcome,
                None => self.read_event()?,
            }
        }
    }

    /// Reads and records one event. The launcher and the agent both send events, which may arrive in either
    /// order.
    fn read_event(&mut self) -> Result<()> {
        match frame::read_blocking::<BootEvent>(&mut self.socket, frame::MAX_REPLY_BYTES)
            .map(|event| event.kind)
        {
            Ok(Some(Kind::AgentPid(pid))) => self.agent_pid = Pid::from_raw(pid),
            Ok(Some(Kind::Ready(ready))) => self.outcome = Some(Ok(ready)),
            Ok(Some(Kind::Failed(failure))) => self.outcome = Some(Err(boot_error(&failure))),
            Ok(_) => bail!("the agent sent an unknown event"),
            Err(error) => {
                let reported_error = self.outcome.take().and_then(Result::err);
                return Err(reported_error.unwrap_or(anyhow!("the agent did not start: {error}")));
            }
        }
        Ok(())
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        if !self.handles_sent {
            // Closing our end tells the agent that no descriptors will come, so it gives up. Its pid is still
            // needed to reap it.
            let _ = self.socket.shutdown(Shutdown::Write);
            let _ = self.await_agent_pid();
        }
        for pid in [self.launcher_pid].into_iter().chain(self.agent_pid) {
            let _ = process::kill_process(pid, Signal::KILL);
            let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

/// Converts a failure that the agent reported. If it names a field, the request for the Run was invalid.
pub fn boot_error(BootFailure { message, field }: &BootFailure) -> anyhow::Error {
    match field.is_empty() {
        true => anyhow!("build the sandbox: {}", clip(message, 500)),
        false => Error::invalid(&clip(field, 40), clip(message, 500)).into(),
    }
}

/// A running agent or VMM supervisor, which is PID 1 of the Run's PID namespace on the host.
pub struct AgentProcess {
    pub pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
    /// The pipe that is the process's stderr. An adopted process has none.
    stderr: Option<PipeReader>,
    /// Present if the process must die with the daemon. The process exits when this socket is closed.
    _parent_socket: Option<UnixStream>,
}

impl AgentProcess {
    /// Finds the process that an earlier daemon started for this Run. Returns `None` if it is no longer
    /// alive.
    pub fn find(resources: &RunResources) -> io::Result<Option<Self>> {
        let cgroup = resources.cgroup.child("agent");
        let Some(pid) = cgroup.processes().pop().and_then(Pid::from_raw) else { return Ok(None) };
        let agent = match Self::open(pid) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(None),
            agent => agent?,
        };
        // Check again, because the pid could have been reused by another process before the pidfd was opened.
        Ok((cgroup.processes() == [pid.as_raw_pid()]).then_some(agent))
    }

    fn open(pid: Pid) -> io::Result<Self> {
        let pidfd = sys::watch_readable(process::pidfd_open(pid, PidfdFlags::empty())?)?;
        Ok(Self { pid, pidfd, stderr: None, _parent_socket: None })
    }

    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Completes when the process has exited. By then the kernel has killed the rest of its PID namespace.
    pub async fn exited(&self) {
        let _ = self.pidfd.readable().await;
    }

    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    /// Waits a short time for a killed process to exit, which usually saves the caller from polling the
    /// cgroup. The process may still be alive afterwards.
    pub fn wait_briefly_for_exit(&self) {
        let _ = poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&BRIEF_EXIT_TIMEOUT));
    }

    /// Consumes up to 1,024 unread bytes of the process's stderr, and returns them clipped and escaped for
    /// use in an error message.
    pub fn take_stderr(&self) -> Option<String> {
        let mut buffer = [0; 1024];
        let length = self.stderr.as_ref().and_then(|mut pipe| pipe.read(&mut buffer).ok()).unwrap_or(0);
        let output = clip(String::from_utf8_lossy(&buffer[..length]).trim(), 500);
        (!output.is_empty()).then(|| format!("its last words: {output}"))
    }

    /// Kills the process and blocks until it is dead. An adopted process is not the daemon's child, so its
    /// own parent reaps it and this does not wait.
    pub fn kill_and_reap(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        let _ = process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED);
    }
}
