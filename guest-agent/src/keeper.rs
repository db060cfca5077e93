//! The parent of a microVM's VMM, on the host. It gives the jailer new namespaces and a root with only the Run's
//! files in it, keeps the end of the console, and takes the VMM with it when it exits. It does all that while
//! the daemon is down, too.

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
use sandboxd_proto::agent::{KeeperPlan, OuterCgroup, Ready, boot_event};
use sandboxd_proto::{frame, handles};

use crate::{confine, launch, rootfs, sys};

const CONSOLE_BYTES: usize = 16 << 10;
/// The console comes a byte at a time, so it is left to gather. The VMM drops what the pipe has no room for.
const CONSOLE_PAUSE: Duration = Duration::from_millis(20);

pub fn launch(daemon: &UnixStream) -> Result<()> {
    let plan: KeeperPlan = frame::read_blocking(&mut &*daemon, frame::MAX_REQUEST_BYTES)?;
    let cgroup = plan.cgroup.as_ref().context("the plan has no cgroup")?;
    launch::leave_daemon(cgroup)?;
    launch::start_init(daemon, cgroup, || keep(daemon, &plan, cgroup))
}

fn keep(daemon: &UnixStream, plan: &KeeperPlan, cgroup: &OuterCgroup) -> Result<()> {
    confine::reset_inherited_state()?;
    let ([log], files) = handles::receive(daemon).context("receive the VMM's files")?;
    prepare_root(plan, files).context("prepare the VMM's root")?;
    let (vmm, output) = start_vmm(plan, cgroup).context("start the jailer")?;

    // Not the VMM's own uid, which could then signal this process.
    let (uid, gid) = (Uid::from_raw(plan.keeper_uid), Gid::from_raw(plan.keeper_uid));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    launch::report(daemon, boot_event::Kind::Ready(Ready::default()))?;

    let mut console = Console { file: log.into(), tail: Vec::new() };
    let tether = plan.tethered.then_some(daemon);
    // A VMM may close its output and live on.
    if console.record(output, tether)? && await_readable(pidfd_open(vmm, PidfdFlags::empty())?, tether)? {
        let (_, status) = waitpid(Some(vmm), WaitOptions::empty())?.context("the VMM is no child")?;
        console
            .append(format!("\nthe VMM ended with {}\n", ExitStatus::from_raw(status.as_raw())).as_bytes());
    }
    Ok(())
}

/// The VMM owns its root, so that is in memory: small, within the Run's cap, and gone with it.
fn prepare_root(plan: &KeeperPlan, files: Vec<OwnedFd>) -> Result<()> {
    // What the host unmounts must not stay mounted here.
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
    mount::mount("tmpfs", &plan.staging_dir, "tmpfs", MountFlags::NOSUID, c"mode=700,size=64m,nr_inodes=64")?;
    fs::create_dir_all(&plan.root_dir)?;
    for (file, tree) in plan.files.iter().zip(files) {
        let read_only = if file.writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
        sys::set_mount_attributes(tree.as_fd(), rootfs::INERT | libc::MOUNT_ATTR_NOEXEC | read_only, None)?;
        let point = File::create(Path::new(&plan.root_dir).join(&file.target))?;
        rootfs::attach(&tree, point).with_context(|| format!("attach {}", file.target))?;
    }
    Ok(())
}

fn start_vmm(plan: &KeeperPlan, cgroup: &OuterCgroup) -> Result<(Pid, PipeReader)> {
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

/// Returns false if the tether closes first.
fn await_readable(fd: impl AsFd, tether: Option<&UnixStream>) -> io::Result<bool> {
    let watched = [fd.as_fd()].into_iter().chain(tether.map(AsFd::as_fd));
    let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
    Ok(watched.get(1).is_none_or(|tether| tether.revents().is_empty()))
}

/// The end of all that the guest and the VMM have written, in a file of bounded size.
struct Console {
    file: File,
    tail: Vec<u8>,
}

impl Console {
    /// Returns true once the VMM has closed its output, or false once the tether has closed.
    fn record(&mut self, mut output: PipeReader, tether: Option<&UnixStream>) -> io::Result<bool> {
        let mut buffer = vec![0; 64 << 10];
        while await_readable(&output, tether)? {
            match output.read(&mut buffer)? {
                0 => return Ok(true),
                length => self.append(&buffer[..length]),
            }
            std::thread::sleep(CONSOLE_PAUSE);
        }
        Ok(false)
    }

    fn append(&mut self, bytes: &[u8]) {
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(CONSOLE_BYTES));
        // A full disk is no reason to end the Run.
        let _ = self.file.write_all_at(&self.tail, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flooded_console_keeps_only_its_end() {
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
