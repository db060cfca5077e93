//! The fork server: a process that the daemon keeps running, and that forks one launcher for each sandbox.
//! That is cheaper than executing this program again, and all agents share what was prepared before the fork.
//!
//! A child inherits the server's memory, so the server must never learn anything about a Run. It receives only
//! two descriptors for each launcher, and closes them after the fork. The launcher reads its plan from the
//! first, which is a socket. The second is its stderr.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use sandboxd_proto::agent::launch_plan::Sandbox;
use sandboxd_proto::agent::{LaunchPlan, boot_event};
use sandboxd_proto::{fd_passing, frame};

use crate::launch::{report, report_failure};
use crate::{confine, jail, sys, vmm_supervisor};

pub const ARGUMENT: &str = "launch";

/// Serves the socket that the daemon passed as stdin, until the daemon closes it or dies.
pub fn run() -> Result<()> {
    // A Ctrl-C in the daemon's terminal is meant for the daemon alone.
    rustix::process::setsid().context("start a session")?;
    rustix::thread::set_name(c"fork-server")?;
    let daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    confine::compile_default_filters()?;
    while let Ok(([socket, stderr], _)) = fd_passing::receive(&daemon) {
        let socket = UnixStream::from(socket);
        // The launcher becomes the daemon's child, so that its own child does too.
        let forked = sys::fork(libc::CLONE_PARENT, None, || run_launcher(&socket, stderr));
        if let Err(error) = forked.context("fork a launcher") {
            report_failure(&socket, &error);
        }
    }
    Ok(())
}

/// Runs in a new child, and returns its exit status.
fn run_launcher(daemon: &UnixStream, stderr: OwnedFd) -> i32 {
    let launch = || {
        report(daemon, boot_event::Kind::LauncherPid(rustix::process::getpid().as_raw_pid()))?;
        close_server_socket(daemon, stderr).context("close the fork server's socket")?;
        rustix::thread::set_name(c"guest-agent")?;
        match frame::read_blocking::<LaunchPlan>(&mut &*daemon, frame::MAX_REQUEST_BYTES)?.sandbox {
            Some(Sandbox::Jail(plan)) => jail::launch(daemon, &plan),
            Some(Sandbox::VmmSupervisor(plan)) => vmm_supervisor::launch(daemon, &plan),
            None => bail!("the plan is empty"),
        }
    };
    launch().inspect_err(|error| report_failure(daemon, error)).map_or(1, |()| 0)
}

/// Leaves this process with only its own socket and stderr, and with /dev/null as stdin and stdout. Whoever held
/// the server's socket could read the descriptors of later sandboxes from it.
fn close_server_socket(own_socket: &UnixStream, stderr: OwnedFd) -> io::Result<()> {
    rustix::stdio::dup2_stdin(io::stdout())?;
    rustix::stdio::dup2_stderr(stderr)?;
    #[allow(unsafe_code)]
    // SAFETY: The only other value that owns a descriptor is the server's socket. This process never returns to
    // the function that holds it, because it ends in `_exit`.
    unsafe {
        sys::close_other_fds(&mut [own_socket.as_raw_fd()])
    }
}
