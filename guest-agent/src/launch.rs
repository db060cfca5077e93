//! The launcher code that `jail` and `vmm_supervisor` share.
//!
//! A launcher is a short-lived child of the fork server or of a microVM's init. It starts a process that is
//! PID 1 of new namespaces, and exits. The launcher and the new process both send `BootEvent`s on one socket.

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

/// An error context that names the field of the `CreateRun` request which caused the error. It must be the
/// outermost context, because [`report_failure`] keeps the field's name out of the message by skipping that
/// context.
#[derive(Debug)]
pub struct InvalidField(pub &'static str);

impl fmt::Display for InvalidField {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

/// Starts a new POSIX session and joins the Run's v1 cgroups, if the host has any. The launcher's children
/// inherit both.
pub fn detach_from_daemon(cgroup: &OuterCgroup) -> Result<()> {
    // The Run must not share the daemon's terminal, or receive a Ctrl-C that is meant for the daemon.
    rustix::process::setsid().context("start a session")?;
    for dir in cgroup.legacy_dirs.values() {
        fs::write(Path::new(dir).join("tasks"), "0").with_context(|| format!("join the cgroup {dir}"))?;
    }
    Ok(())
}

/// Runs `main` as PID 1 of new mount, PID, network, IPC and UTS namespaces, and reports its pid. The process
/// starts in the cgroup `agent`, and is a child of the launcher's own parent, which can therefore reap it
/// after the launcher has exited.
pub fn start_pid_1(
    daemon: &UnixStream,
    cgroup: &OuterCgroup,
    main: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // These namespaces are owned by the host's user namespace, so capabilities in the Run's user namespace
    // give no rights over them.
    let flags =
        libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    let cgroup = File::open(Path::new(&cgroup.dir).join("agent"))?;
    let pid = sys::fork(flags | libc::CLONE_PARENT, Some(cgroup.as_fd()), || {
        let Err(error) = main() else { return 0 };
        report_failure(daemon, &error);
        let _ = writeln!(io::stderr(), "{error:#}");
        1
    })
    .context("create the Run's namespaces")?;
    Ok(report(daemon, boot_event::Kind::AgentPid(pid.as_raw_pid()))?)
}

pub fn report(mut daemon: &UnixStream, kind: boot_event::Kind) -> io::Result<()> {
    frame::write_blocking(&mut daemon, &BootEvent { kind: Some(kind) })
}

pub fn report_failure(daemon: &UnixStream, error: &anyhow::Error) {
    let field = error.downcast_ref::<InvalidField>().map(|invalid| invalid.0);
    let causes: Vec<_> = error.chain().skip(field.map_or(0, |_| 1)).map(ToString::to_string).collect();
    let failure = BootFailure { message: causes.join(": "), field: field.unwrap_or_default().into() };
    // If the daemon is gone, nobody needs the report.
    let _ = report(daemon, boot_event::Kind::Failed(failure));
}
