//! The supervisor of a microVM's virtual machine monitor (VMM), Firecracker. It runs on the host as the VMM's
//! parent.
//!
//! The supervisor starts Firecracker's jailer in new namespaces, with a root that holds only the Run's files,
//! and records the tail of the console output. It is PID 1 of those namespaces, so the VMM dies when it
//! exits. It keeps working while the daemon is down.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Gid, Uid};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use rustix::thread;
use sandboxd_proto::agent::{OuterCgroup, Ready, VmmSupervisorPlan, boot_event};
use sandboxd_proto::fd_passing;

use crate::{confine, launch, rootfs, sys};

/// How much of the end of the console output is kept.
const CONSOLE_BYTES: usize = 16 << 10;
/// The pause between reads of the console. The output arrives one byte at a time, so it is left to
/// accumulate. The VMM drops any output that does not fit in the pipe.
const CONSOLE_READ_INTERVAL: Duration = Duration::from_millis(20);

/// The launcher: starts the supervisor in new namespaces.
pub fn launch(daemon: &UnixStream, plan: &VmmSupervisorPlan) -> Result<()> {
    let cgroup = plan.cgroup.as_ref().context("the plan has no cgroup")?;
    launch::detach_from_daemon(cgroup)?;
    launch::start_pid_1(daemon, cgroup, || supervise(daemon, plan, cgroup))
}

/// Starts the VMM, drops root, and records the console until the VMM or the parent socket is gone.
fn supervise(daemon: &UnixStream, plan: &VmmSupervisorPlan, cgroup: &OuterCgroup) -> Result<()> {
    confine::reset_inherited_state()?;
    let ([log], files) = fd_passing::receive(daemon).context("receive the VMM's files")?;
    prepare_root(plan, files).context("prepare the VMM's root")?;
    let (vmm, output) = start_vmm(plan, cgroup).context("start the jailer")?;

    // This uid differs from the VMM's, so that the VMM cannot signal this process.
    let (uid, gid) = (Uid::from_raw(plan.supervisor_uid), Gid::from_raw(plan.supervisor_uid));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    launch::report(daemon, boot_event::Kind::Ready(Ready::default()))?;

    let mut console = Console { file: log.into(), tail: Vec::new() };
    let parent_socket = plan.exit_with_parent.then_some(daemon);
    // A VMM may close its output and keep running, so also wait for it to exit.
    if console.record(output, parent_socket)?
        && wait_until_readable(pidfd_open(vmm, PidfdFlags::empty())?, parent_socket)?
    {
        let (_, status) =
            waitpid(Some(vmm), WaitOptions::empty())?.context("the VMM is not a child of this process")?;
        console
            .append(format!("\nthe VMM ended with {}\n", ExitStatus::from_raw(status.as_raw())).as_bytes());
    }
    Ok(())
}

/// Creates the VMM's root folder, and mounts the Run's files in it. The VMM can write to its root, so the
/// root is a tmpfs, which is small, counts against the Run's memory cap, and disappears with the Run.
fn prepare_root(plan: &VmmSupervisorPlan, files: Vec<OwnedFd>) -> Result<()> {
    // Keep receiving the host's unmounts, so that this namespace does not keep those filesystems mounted.
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
    mount::mount("tmpfs", &plan.staging_dir, "tmpfs", MountFlags::NOSUID, c"mode=700,size=64m,nr_inodes=64")?;
    fs::create_dir_all(&plan.root_dir)?;
    for (file, tree) in plan.files.iter().zip(files) {
        let read_only = if file.writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
        sys::set_mount_attributes(
            tree.as_fd(),
            rootfs::NOSUID_NODEV | libc::MOUNT_ATTR_NOEXEC | read_only,
            None,
        )?;
        let point = File::create(Path::new(&plan.root_dir).join(&file.target))?;
        rootfs::attach(&tree, point).with_context(|| format!("attach {}", file.target))?;
    }
    Ok(())
}

/// Starts the jailer, which executes Firecracker. Returns its pid and the pipe that carries its stdout and
/// stderr.
fn start_vmm(plan: &VmmSupervisorPlan, cgroup: &OuterCgroup) -> Result<(Pid, PipeReader)> {
    let (program, arguments) = plan.argv.split_first().context("the plan has no command")?;
    let (output, mut input) = io::pipe()?;
    let mut jailer = Command::new(program);
    jailer
        .args(arguments)
        .env_clear()
        .stdin(Stdio::null())
        .stdout(input.try_clone()?)
        .stderr(input.try_clone()?);
    thread::set_no_new_privs(true)?;
    let cgroup = File::open(Path::new(&cgroup.dir).join("vmm"))?;
    let pid = sys::fork(0, Some(cgroup.as_fd()), || {
        let _ = writeln!(input, "cannot run {program}: {}", jailer.exec());
        127
    })?;
    Ok((pid, output))
}

/// Waits until `fd` is readable. Returns false if the parent socket closes first.
fn wait_until_readable(fd: impl AsFd, parent_socket: Option<&UnixStream>) -> io::Result<bool> {
    let watched = [fd.as_fd()].into_iter().chain(parent_socket.map(AsFd::as_fd));
    let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
    Ok(watched.get(1).is_none_or(|parent_socket| parent_socket.revents().is_empty()))
}

/// Keeps the tail of the guest's and the VMM's output in a file of bounded size.
struct Console {
    file: File,
    tail: Vec<u8>,
}

impl Console {
    /// Records `output`. Returns true once the VMM has closed it, or false once the parent socket has closed.
    fn record(&mut self, mut output: PipeReader, parent_socket: Option<&UnixStream>) -> io::Result<bool> {
        let mut buffer = vec![0; 64 << 10];
        while wait_until_readable(&output, parent_socket)? {
            match output.read(&mut buffer)? {
                0 => return Ok(true),
                length => self.append(&buffer[..length]),
            }
            std::thread::sleep(CONSOLE_READ_INTERVAL);
        }
        Ok(false)
    }

    fn append(&mut self, bytes: &[u8]) {
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(CONSOLE_BYTES));
        // A write error is ignored, because a full disk is no reason to end the Run.
        let _ = self.file.write_all_at(&self.tail, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flooded_console_keeps_only_its_tail() {
        let mut console = Console { file: tempfile::tempfile().unwrap(), tail: Vec::new() };
        let (output, mut input) = io::pipe().unwrap();
        let flood =
            std::thread::spawn(move || input.write_all(&[vec![b'x'; 1 << 20], b"last".into()].concat()));
        assert!(console.record(output, None).unwrap());
        flood.join().unwrap().unwrap();
        let kept = io::read_to_string(&console.file).unwrap();
        assert!(kept.len() == CONSOLE_BYTES && kept.ends_with("xlast"));
    }
}
