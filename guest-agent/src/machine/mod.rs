//! The init of a microVM. It does for a jail in the guest what the daemon does for one on the host.
//!
//! ```text
//! boot ─▶ MachinePlan: build a jail ─▶ (warmed up) ─▶ settle ─▶ (saved as a template) ┄┄▶ Assignment: become one Run ─▶ wait
//! ```
//!
//! Whatever can be is done before the template is saved, because a restored guest pays for each page that it
//! touches. This process stays the guest's root, unconfined, and takes no requests once it has a Run.

mod cgroup;
mod kernel;
mod template;

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use nix::sys::socket::{VsockAddr, bind};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{WaitOptions, waitpid};
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::agent::{Empty, Ready, VsockPort};
use sandboxd_proto::frame;

use self::template::Template;
use crate::launch::{report, report_failure};

pub fn is_init() -> bool {
    rustix::process::getpid().is_init() && std::env::args_os().next().is_some_and(|name| name == "/init")
}

/// Turns the machine off when the Run ends. If it returns, the kernel panics, which ends the VMM too.
pub fn run() -> Result<()> {
    kernel::prepare()?;
    let control = listen(VsockPort::Init).context("listen on vsock; the kernel needs virtio-vsock")?;

    let daemon = accept(&control)?;
    let built = frame::read_blocking(&mut &daemon, frame::MAX_REQUEST_BYTES)
        .map_err(Into::into)
        .and_then(Template::build);
    let template = answer(&daemon, built, |template| template.ready.clone())?;
    let agent = template.agent;
    frame::read_blocking::<Empty>(&mut &daemon, 0)?;
    answer(&daemon, template.settle(), |()| Ready::default())?;
    drop(daemon);

    let daemon = accept(&control)?;
    let assigned = frame::read_blocking(&mut &daemon, frame::MAX_REQUEST_BYTES)
        .map_err(Into::into)
        .and_then(|assignment| template.assign(assignment));
    let _tether = answer(&daemon, assigned, |(ready, _)| ready.clone())?;
    drop((daemon, control));

    waitpid(Some(agent), WaitOptions::empty())?;
    eprintln!("the agent has exited");
    Ok(rustix::system::reboot(rustix::system::RebootCommand::Restart)?)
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

fn answer<T>(daemon: &UnixStream, outcome: Result<T>, ready: impl FnOnce(&T) -> Ready) -> Result<T> {
    match &outcome {
        Ok(value) => report(daemon, Kind::Ready(ready(value)))?,
        Err(error) => {
            report_failure(daemon, error);
            // The daemon hangs up once it has read that. A panic any sooner could lose it.
            let _ = rustix::io::read(daemon, &mut [0]);
        }
    }
    outcome
}
