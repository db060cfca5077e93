//! The init process of a microVM. It builds and controls a jail in the guest, as the daemon does on the host,
//! and takes its instructions from the daemon over vsock.
//!
//! ```text
//! booted
//!   │ MachinePlan: build a jail
//!   ▼
//! built (the daemon warms the jail up)
//!   │ Empty: uncharge the warmed pages
//!   ▼
//! template (the daemon saves the guest, and restores a copy for each Run)
//!   │ Assignment: configure the jail for one Run
//!   ▼
//! assigned (handles Control commands until the agent exits)
//! ```
//!
//! [`kernel`] sets up the guest's kernel, [`cgroup`] manages the caps and the freezer, [`template`] builds
//! and assigns the jail, and [`pack`] sends its files for a commit. As much as possible is done before the
//! template is saved, because a restored guest takes a page fault for each page that it first touches.
//!
//! This process stays root in the guest, and is not confined. Only the daemon can reach it, because processes
//! in the jail cannot open a vsock.

mod cgroup;
mod kernel;
mod pack;
mod template;

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use nix::sys::socket::{VsockAddr, bind};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, pidfd_open};
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::agent::control::Command;
use sandboxd_proto::agent::{Control, Empty, Ready, VsockPort};
use sandboxd_proto::frame;

use self::template::Template;
use crate::launch::{report, report_failure};

/// Returns whether the guest's kernel started this process as its init.
pub fn is_init() -> bool {
    rustix::process::getpid().is_init() && std::env::args_os().next().is_some_and(|name| name == "/init")
}

/// Runs init, and reboots the guest when the Run ends, which makes Firecracker exit. If this function returns
/// instead, the kernel panics, which also ends the VMM.
pub fn run() -> Result<()> {
    kernel::prepare()?;
    let control = listen(VsockPort::Init).context("listen on vsock; the kernel needs virtio-vsock")?;

    let daemon = accept(&control)?;
    let built = frame::read_blocking(&mut &daemon, frame::MAX_REQUEST_BYTES)
        .map_err(Into::into)
        .and_then(Template::build);
    let mut template = report_outcome(&daemon, built, |template| Kind::Ready(template.ready.clone()))?;
    let agent = template.agent;
    frame::read_blocking::<Empty>(&mut &daemon, 0)?;
    report_outcome(&daemon, template.prepare_to_save(), |()| Kind::Ready(Ready::default()))?;
    drop(daemon);

    let daemon = accept(&control)?;
    let assigned = frame::read_blocking(&mut &daemon, frame::MAX_REQUEST_BYTES)
        .map_err(Into::into)
        .and_then(|assignment| template.assign(assignment));
    report_outcome(&daemon, assigned.map(Kind::Ready), Kind::clone)?;
    drop(daemon);

    let agent = pidfd_open(agent, PidfdFlags::empty())?;
    loop {
        let mut watched = [&agent, &control].map(|fd| PollFd::new(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            break;
        }
        // An error has either been reported to the daemon, or means that the daemon has disconnected. Neither
        // is a reason to end the Run.
        let _ = accept(&control)
            .and_then(|daemon| report_outcome(&daemon, handle_control(&mut template, &daemon), Kind::clone));
    }
    eprintln!("the agent has exited");
    Ok(rustix::system::reboot(rustix::system::RebootCommand::Restart)?)
}

/// Reads one `Control` message, executes its command, and returns the reply.
fn handle_control(template: &mut Template, daemon: &UnixStream) -> Result<Kind> {
    match frame::read_blocking::<Control>(&mut &*daemon, frame::MAX_REQUEST_BYTES)?.command {
        Some(Command::Freeze(is_frozen)) => {
            template.freezer.set(is_frozen).map(|()| Kind::Ready(Ready::default()))
        }
        Some(Command::Reassign(assignment)) => template.assign(assignment).map(Kind::Ready),
        Some(Command::ListFreeSpace(_)) => template.free_space().map(Kind::FreeSpace),
        Some(Command::PackRoot(_)) => {
            pack::send_root(daemon, &template::id_map()).map(|()| Kind::Ready(Ready::default()))
        }
        None => bail!("this guest's agent is too old for that"),
    }
}

fn listen(port: VsockPort) -> Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    bind(socket.as_raw_fd(), &VsockAddr::new(libc::VMADDR_CID_ANY, port as u32))?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}

fn accept(listener: &OwnedFd) -> Result<UnixStream> {
    Ok(rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?.into())
}

/// Reports `outcome` to the daemon, and returns it. `event` builds the reply for a success.
fn report_outcome<T>(daemon: &UnixStream, outcome: Result<T>, event: impl FnOnce(&T) -> Kind) -> Result<T> {
    match &outcome {
        Ok(value) => report(daemon, event(value))?,
        Err(error) => {
            report_failure(daemon, error);
            // Wait for the daemon to close the connection, which it does once it has read the failure. If
            // init exited sooner, the kernel panic could lose the message.
            let _ = rustix::io::read(daemon, &mut [0]);
        }
    }
    outcome
}
