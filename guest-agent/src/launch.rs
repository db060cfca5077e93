//! What a jail and a keeper have in common: a launcher takes a plan, starts PID 1 of new namespaces, and exits.
//! Both report on the socket that the plan came from.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use sandboxd_proto::agent::{BootEvent, BootFailure, OuterCgroup, boot_event};
use sandboxd_proto::frame;

use crate::sys;

/// Marks an error as the fault of a field in the request for the Run.
#[derive(Debug)]
pub struct Blame(pub &'static str);

impl fmt::Display for Blame {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

pub fn from_stdin(launch: fn(&UnixStream) -> Result<()>) -> Result<()> {
    let daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    launch(&daemon).inspect_err(|error| report_failure(&daemon, error))
}

pub fn leave_daemon(cgroup: &OuterCgroup) -> Result<()> {
    // Neither a Ctrl-C meant for the daemon nor its terminal may reach the Run.
    rustix::process::setsid().context("start a session")?;
    for dir in cgroup.legacy_dirs.values() {
        fs::write(Path::new(dir).join("tasks"), "0").with_context(|| format!("join the cgroup {dir}"))?;
    }
    Ok(())
}

/// Runs `init` in the cgroup `agent`, as a child of the launcher's own parent.
pub fn start_init(
    daemon: &UnixStream,
    cgroup: &OuterCgroup,
    init: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // These namespaces belong to the host's user namespace, so no capability in the Run counts in them.
    let flags =
        libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    let cgroup = File::open(Path::new(&cgroup.dir).join("agent"))?;
    let init = sys::fork(flags | libc::CLONE_PARENT, Some(cgroup.as_fd()), || {
        let Err(error) = init() else { return 0 };
        report_failure(daemon, &error);
        let _ = writeln!(io::stderr(), "{error:#}");
        1
    })
    .context("create the Run's namespaces")?;
    Ok(report(daemon, boot_event::Kind::InitPid(init.as_raw_pid()))?)
}

pub fn report(mut daemon: &UnixStream, kind: boot_event::Kind) -> io::Result<()> {
    frame::write_blocking(&mut daemon, &BootEvent { kind: Some(kind) })
}

pub fn report_failure(daemon: &UnixStream, error: &anyhow::Error) {
    let field = error.downcast_ref::<Blame>().map(|blame| blame.0);
    let causes: Vec<_> = error.chain().skip(field.map_or(0, |_| 1)).map(ToString::to_string).collect();
    let failure = BootFailure { message: causes.join(": "), field: field.unwrap_or_default().into() };
    // If the daemon is gone, so is the need to tell it.
    let _ = report(daemon, boot_event::Kind::Failed(failure));
}
