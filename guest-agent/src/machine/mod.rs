//! The init of a microVM. It does for a jail in the guest what the daemon does for one on the host.
//!
//! ```text
//! boot ─▶ MachinePlan: build a jail ─▶ (saved as a template) ┄┄▶ Assignment: become one Run ─▶ wait
//! ```
//!
//! Whatever can be is done before the template is saved, because a restored guest pays for each page that it
//! touches. This process stays the guest's root, outside the jail, and takes no requests once it has a Run.

mod cgroup;
mod kernel;

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use nix::sys::socket::{VsockAddr, bind};
use rustix::fs::Mode;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::agent::{
    Assignment, BootEvent, Empty, JailPlan, MachinePlan, Ready, Settings, VsockPort,
};
use sandboxd_proto::{frame, handles};

use crate::launch::{report, report_failure};
use crate::{jail, rootfs, sys};

/// The drives, in the order in which the daemon adds them.
const IMAGE: &str = "/dev/vda";
const DISK: &str = "/dev/vdb";
const COPIES: &str = "/dev/vdc";

/// The guest's own ids for the jail. They mean nothing on the host.
const UID_BASE: u32 = 1 << 16;
const UID_COUNT: u32 = 1 << 16;
const AGENT_UID: u32 = UID_BASE + UID_COUNT;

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
        .and_then(Jail::build);
    let mut jail = answer(&daemon, built, |jail| jail.ready.clone())?;
    drop(daemon);

    let daemon = accept(&control)?;
    let assigned = frame::read_blocking(&mut &daemon, frame::MAX_REQUEST_BYTES)
        .map_err(Into::into)
        .and_then(|assignment| jail.assign(assignment));
    answer(&daemon, assigned, Ready::clone)?;
    drop((daemon, control));

    waitpid(Some(jail.agent), WaitOptions::empty())?;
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

struct Jail {
    agent: Pid,
    tether: UnixStream,
    ready: Ready,
}

impl Jail {
    fn build(plan: MachinePlan) -> Result<Self> {
        let (mut tether, theirs) = UnixStream::pair()?;
        // Before anything else is opened, so that the jail inherits as little as can be.
        let launcher = sys::fork(0, None, || launch_jail(&theirs))?;
        drop(theirs);
        frame::write_blocking(&mut tether, &jail_plan(&plan)?)?;
        let listener = listen(VsockPort::Agent)?;
        let (disk, image) = (kernel::mount_drive(DISK, true)?, kernel::mount_drive(IMAGE, false)?);
        handles::send(&tether, &[listener.as_fd(), disk.as_fd(), image.as_fd()])?;

        let (mut agent, mut ready) = (None, None);
        while agent.is_none() || ready.is_none() {
            match frame::read_blocking::<BootEvent>(&mut tether, frame::MAX_REPLY_BYTES)?.kind {
                Some(Kind::InitPid(pid)) => agent = Pid::from_raw(pid),
                Some(Kind::Ready(reported)) => ready = Some(reported),
                Some(Kind::Failed(failure)) => bail!("{}", failure.message),
                None => bail!("the agent sent an unknown event"),
            }
        }
        waitpid(Some(launcher), WaitOptions::empty())?;
        cgroup::cap_memory(plan.memory_bytes)?;
        // The first CPU cap makes the kernel patch its own code, which no Run should have to wait for.
        cgroup::cap_cpus_and_pids(plan.cpus.into(), 16)?;
        // Or every Run would write the same blocks.
        rustix::fs::sync();

        let (agent, ready) = agent.zip(ready).context("the agent did not start")?;
        let guest_kernel = rustix::system::uname().release().to_string_lossy().into();
        Ok(Self { agent, tether, ready: Ready { guest_kernel, ..ready } })
    }

    fn assign(&mut self, assignment: Assignment) -> Result<Ready> {
        kernel::set_clock(assignment.unix_time_nanos).context("set the clock")?;
        kernel::reseed(&assignment.entropy).context("reseed the random generator")?;
        let settings = assignment.settings.context("the assignment has no settings")?;
        frame::write_blocking(&mut self.tether, &settings)?;
        cgroup::cap_cpus_and_pids(assignment.cpus, assignment.pids)?;

        let copies = open_copies(assignment.mounts.len()).context("open the copies of the mounts")?;
        let proc = File::open("/proc")?;
        let namespaces = ThreadNameSpaceType::MOUNT | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME;
        move_into_thread_name_spaces(pidfd_open(self.agent, PidfdFlags::empty())?.as_fd(), namespaces)
            .context("enter the jail")?;
        jail::keep_capabilities()?;
        jail::make_files_as(UID_BASE);
        rustix::process::umask(Mode::empty());
        let mut ready = self.ready.clone();
        ready.caveats.extend(jail::furnish(&settings, UID_BASE, &assignment.mounts, copies, proc)?);

        frame::read_blocking::<Empty>(&mut self.tether, 0).context("hand the agent its settings")?;
        Ok(ready)
    }
}

/// Runs in a child, which never returns to the values of its parent.
fn launch_jail(init: &UnixStream) -> i32 {
    #[allow(unsafe_code)]
    // SAFETY: this process uses no inherited descriptor but `init`, and ends in `_exit` without dropping any.
    let closed = unsafe { sys::close_other_fds(&mut [init.as_raw_fd()]) };
    let launched = closed.map_err(Into::into).and_then(|()| jail::launch(init));
    launched.inspect_err(|error| report_failure(init, error)).map_or(1, |()| 0)
}

/// A jail that belongs to nobody yet.
fn jail_plan(plan: &MachinePlan) -> Result<JailPlan> {
    let staging_dir = "/jail";
    fs::create_dir(staging_dir)?;
    Ok(JailPlan {
        settings: Some(Settings {
            hostname: "template".into(),
            user: "65534".into(),
            workdir: rootfs::WORKSPACE.into(),
            allow_root: false,
            ttl_millis: u32::MAX.into(),
            memory_bytes: plan.memory_bytes,
            cpus: plan.cpus,
            output_budget_bytes: plan.output_budget_bytes,
        }),
        uid_base: UID_BASE,
        uid_count: UID_COUNT,
        agent_uid: AGENT_UID,
        staging_dir: staging_dir.into(),
        cgroup: Some(cgroup::create(AGENT_UID).context("make the cgroups")?),
        tethered: true,
        ..JailPlan::default()
    })
}

fn open_copies(count: usize) -> Result<Vec<OwnedFd>> {
    if count > 0 {
        rootfs::attach(&kernel::mount_drive(COPIES, false)?, rootfs::make_folder("/copies", None)?)?;
    }
    (0..count).map(|index| Ok(rootfs::clone_tree(&format!("/copies/{index}"))?)).collect()
}
