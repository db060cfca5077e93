//! The daemon's handle on the fork server, which is the agent's program waiting to fork a launcher for each new
//! sandbox. `launch` uses it.
//!
//! The server's children share its address layout and its stack canary. So it is replaced regularly, which
//! limits how many agents have the same ones. It exits when its socket closes, and so never outlives the daemon.

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::Pid;
use sandboxd_proto::agent::BootEvent;
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::{fd_passing, frame};

use sandboxd_host::proc_fd_path;
use sandboxd_model::lock;

/// How many launchers one server forks before it is replaced.
const FORKS_PER_SERVER: u32 = 32;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct ForkServer {
    program: File,
    current: Mutex<ServerProcess>,
}

/// A new launcher, which is a child of the daemon and waits for its plan.
pub struct Launcher {
    pub pid: Pid,
    pub socket: UnixStream,
    pub stderr: PipeReader,
}

/// One server. Dropping this value kills it, which does not affect the processes that it has forked.
struct ServerProcess {
    child: Child,
    socket: UnixStream,
    forks_left: u32,
}

impl ForkServer {
    /// Starts a server from `program`, which is the agent's executable.
    pub fn start(program: File) -> Result<Self> {
        Ok(Self { current: ServerProcess::start(&program)?.into(), program })
    }

    /// Forks a launcher. A server that is used up or has died is replaced first. This blocks.
    pub fn fork_launcher(&self) -> Result<Launcher> {
        let mut server = lock(&self.current);
        if server.forks_left > 0 {
            match server.fork_launcher() {
                Ok(launcher) => return Ok(launcher),
                Err(error) => tracing::warn!("replacing the fork server: {error:#}"),
            }
        }
        *server = ServerProcess::start(&self.program)?;
        server.fork_launcher()
    }
}

impl ServerProcess {
    fn start(program: &File) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let child = Command::new(proc_fd_path(program))
            .arg0("guest-agent")
            .arg("launch")
            .env_clear()
            // Otherwise libc maps a separate heap for the first thread of each agent.
            .env("MALLOC_ARENA_MAX", "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(File::options().read(true).write(true).open("/dev/null")?)
            .stderr(Stdio::null())
            .spawn()
            .context("start the agent's program")?;
        Ok(Self { child, socket, forks_left: FORKS_PER_SERVER })
    }

    fn fork_launcher(&mut self) -> Result<Launcher> {
        let ((mut socket, their_socket), (stderr, their_stderr)) = (UnixStream::pair()?, io::pipe()?);
        socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
        self.forks_left -= 1;
        fd_passing::send(&self.socket, &[their_socket.as_fd(), their_stderr.as_fd()])
            .context("ask the fork server for a launcher")?;
        // With this end closed, the read fails at once if the server dies before it has forked.
        drop(their_socket);
        let reply = frame::read_blocking::<BootEvent>(&mut socket, frame::MAX_REPLY_BYTES);
        match reply.context("wait for a launcher")?.kind {
            Some(Kind::LauncherPid(pid)) => {
                Ok(Launcher { pid: Pid::from_raw(pid).context("the launcher sent no pid")?, socket, stderr })
            }
            Some(Kind::Failed(failure)) => bail!("{}", failure.message),
            _ => bail!("the launcher sent an unknown event"),
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
