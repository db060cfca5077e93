//! The jail inside a microVM. Init builds it before the guest belongs to any Run, and the daemon saves that
//! guest as a template. After each restore, [`Template::assign`] configures the jail for one Run.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::move_into_link_name_space;
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::agent::{
    Assignment, BootEvent, ByteRange, Empty, FreeSpace, IdMap, IdRange, JailPlan, MachinePlan, Ready,
    Settings, VsockPort,
};
use sandboxd_proto::{ext4, fd_passing, frame};

use super::cgroup::{self, Caps, Freezer};
use super::{kernel, listen};
use crate::launch::report_failure;
use crate::rootfs::{self, HostnameFiles};
use crate::{jail, sys};

/// The guest's drives, in the order in which the daemon adds them. The third holds copies of the Run's
/// mounts.
const IMAGE: &str = "/dev/vda";
const DISK: &str = "/dev/vdb";
const MOUNT_COPIES: &str = "/dev/vdc";

/// The ids of the jail within the guest. They have no meaning on the host.
const UID_BASE: u32 = 1 << 16;
const AGENT_UID: u32 = 1000;

/// The default profile's cap on processes. The template uses it, so that most Runs need no change.
const DEFAULT_PIDS: u64 = 256;
/// The most free ranges that fit in one reply frame.
const MAX_FREE_RANGES: usize = frame::MAX_REPLY_BYTES / 32;
/// The template's hostname. It is one character long, because a later name must be at least as long.
const PLACEHOLDER_HOSTNAME: &str = "-";

/// Init's handle on the jail. Init stays in the jail's mount namespace, so it keeps open everything that it
/// needs from outside.
pub struct Template {
    pub agent: Pid,
    pub ready: Ready,
    pub freezer: Freezer,
    /// The other end of the agent's parent socket. Init sends settings on it, and the agent exits when it
    /// closes.
    parent_socket: UnixStream,
    memory_bytes: u64,
    caps: Caps,
    hostname_files: Option<HostnameFiles>,
    /// The guest's addresses on private networks.
    addresses: Vec<Ipv4Addr>,
    random: File,
    disk: File,
    proc: File,
    init_mount_namespace: File,
    jail_mount_namespace: File,
}

impl Template {
    /// Builds the jail, connects its network, and moves init into its network, UTS and mount namespaces.
    pub fn build(plan: MachinePlan) -> Result<Self> {
        let (agent, ready, parent_socket) = start_jail(&plan)?;
        let guest_kernel = rustix::system::uname().release().to_string_lossy().into();
        // Cap the workload's memory already, so that an image cannot use up the guest's RAM during the
        // warm-up.
        cgroup::uncharge_pages(plan.memory_bytes)?;
        let (mut caps, freezer) = (Caps::open()?, Freezer::open()?);
        caps.set(plan.cpus.into(), DEFAULT_PIDS)?;
        let (random, proc) = (File::options().write(true).open("/dev/urandom")?, File::open("/proc")?);
        let disk = File::open(DISK)?;
        let namespace = |kind| File::open(format!("/proc/{agent}/ns/{kind}"));
        let (init_mount_namespace, jail_mount_namespace) =
            (File::open("/proc/self/ns/mnt")?, namespace("mnt")?);

        sandboxd_net::move_device_to(agent.as_raw_pid())?;
        enter_namespace(&namespace("net")?)?;
        sandboxd_net::configure_guest()?;
        enter_namespace(&namespace("uts")?)?;
        enter_namespace(&jail_mount_namespace)?;
        jail::keep_capabilities()?;
        jail::set_filesystem_ids(UID_BASE);
        rustix::process::umask(Mode::empty());
        let hostname_files = HostnameFiles::create()?;
        hostname_files.write(&Settings { hostname: PLACEHOLDER_HOSTNAME.into(), ..Settings::default() })?;
        // Flush now. Otherwise every Run that is restored from the template would write the same dirty
        // blocks.
        rustix::fs::sync();
        let ready = Ready { guest_kernel, ..ready };
        Ok(Self {
            agent,
            ready,
            parent_socket,
            memory_bytes: plan.memory_bytes,
            caps,
            hostname_files: Some(hostname_files),
            addresses: Vec::new(),
            freezer,
            random,
            disk,
            proc,
            init_mount_namespace,
            jail_mount_namespace,
        })
    }

    /// Uncharges the pages that the daemon's warm-up has read. This is the last step before the template is
    /// saved.
    pub fn prepare_to_save(&self) -> Result<()> {
        enter_namespace(&self.init_mount_namespace)?;
        cgroup::uncharge_pages(self.memory_bytes).context("share the warmed pages")?;
        enter_namespace(&self.jail_mount_namespace)
    }

    /// Configures the jail for one Run. A guest that is restored from that Run's snapshot is assigned again.
    pub fn assign(&mut self, assignment: Assignment) -> Result<Ready> {
        kernel::set_clock(assignment.unix_time_nanos).context("set the clock")?;
        kernel::reseed(&self.random, &assignment.entropy).context("reseed the random generator")?;
        let settings = assignment.settings.context("the assignment has no settings")?;
        frame::write_blocking(&mut self.parent_socket, &settings)?;
        self.caps.set(assignment.cpus, assignment.pids)?;
        // `take` lets the files close after this write, because the root cannot be made read-only while a
        // file in it is open for writing.
        match self.hostname_files.take() {
            Some(hostname_files) => hostname_files.write(&settings),
            // This is a reassignment. The previous Run may have filled the disk or had a mount at these
            // paths, so if the files cannot be written, only the kernel's hostname is set.
            None => HostnameFiles::create()
                .and_then(|hostname_files| hostname_files.write(&settings))
                .or_else(|_| Ok(rustix::system::sethostname(settings.hostname.as_bytes())?)),
        }
        .context("set the hostname")?;
        let addresses = Vec::from_iter(settings.addresses.iter().copied().map(Ipv4Addr::from_bits));
        sandboxd_net::replace_in_guest(&self.addresses, &addresses)?;
        self.addresses = addresses;
        let copies =
            self.open_mount_copies(assignment.mounts.len()).context("open the copies of the mounts")?;
        let caveats =
            jail::customize_root(&settings, &id_map(), &assignment.mounts, copies, Vec::new(), &self.proc)?
                .caveats;
        frame::read_blocking::<Empty>(&mut self.parent_socket, 0).context("hand the agent its settings")?;
        Ok(Ready { caveats: [self.ready.caveats.clone(), caveats].concat(), ..self.ready.clone() })
    }

    /// Returns the largest parts of the disk that no file uses. The workload must be frozen, so that they
    /// stay unused.
    pub fn free_space(&self) -> Result<FreeSpace> {
        rustix::fs::sync();
        let mut free = ext4::free_ranges(&self.disk).context("read the disk's block bitmaps")?;
        free.sort_by_key(|range| std::cmp::Reverse(range.end - range.start));
        let ranges = free
            .into_iter()
            .take(MAX_FREE_RANGES)
            .map(|range| ByteRange { start: range.start, end: range.end });
        Ok(FreeSpace { ranges: ranges.collect() })
    }

    /// Mounts the drive with the copies of the Run's mounts, and returns a detached mount for each copy.
    fn open_mount_copies(&self, count: usize) -> Result<Vec<OwnedFd>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        enter_namespace(&self.init_mount_namespace)?;
        rootfs::attach(&kernel::mount_drive(MOUNT_COPIES, false)?, rootfs::make_folder("/copies", None)?)?;
        let copies = (0..count)
            .map(|index| rootfs::clone_tree(&format!("/copies/{index}")))
            .collect::<Result<_, _>>()?;
        enter_namespace(&self.jail_mount_namespace).map(|()| copies)
    }
}

/// Returns the jail's ids. A guest has only one jail, so that gets every id, whatever its image and its user
/// are. The exception is a gap at 2^31, which makes room for the guest's own ids below [`UID_BASE`].
pub fn id_map() -> IdMap {
    let after_gap = (1 << 31) + UID_BASE;
    let ranges = vec![
        IdRange { first: 0, host_first: UID_BASE, count: 1 << 31 },
        IdRange { first: after_gap, host_first: after_gap, count: u32::MAX - after_gap },
    ];
    IdMap { ranges }
}

fn enter_namespace(namespace: &File) -> Result<()> {
    move_into_link_name_space(namespace.as_fd(), None).context("enter a namespace")
}

/// Starts a jail as the daemon does on a host. Returns the agent's pid, its `Ready` report, and the socket to
/// it.
fn start_jail(plan: &MachinePlan) -> Result<(Pid, Ready, UnixStream)> {
    let (mut parent_socket, theirs) = UnixStream::pair()?;
    let plan = jail_plan(plan)?;
    let launcher = sys::fork(0, None, || launch_jail(&theirs, &plan))?;
    drop(theirs);
    let listener = listen(VsockPort::Agent)?;
    let (disk, image) = (kernel::mount_drive(DISK, true)?, kernel::mount_drive(IMAGE, false)?);
    fd_passing::send(&parent_socket, &[listener.as_fd(), disk.as_fd(), image.as_fd()])?;

    let (mut agent, mut ready) = (None, None);
    while agent.is_none() || ready.is_none() {
        match frame::read_blocking::<BootEvent>(&mut parent_socket, frame::MAX_REPLY_BYTES)?.kind {
            Some(Kind::AgentPid(pid)) => agent = Pid::from_raw(pid),
            Some(Kind::Ready(reported)) => ready = Some(reported),
            Some(Kind::Failed(failure)) => bail!("{}", failure.message),
            _ => bail!("the agent sent an unknown event"),
        }
    }
    waitpid(Some(launcher), WaitOptions::empty())?;
    let (agent, ready) = agent.zip(ready).context("the agent did not start")?;
    Ok((agent, ready, parent_socket))
}

/// Acts as the jail's launcher, in a forked child of init. Returns the child's exit status.
fn launch_jail(init: &UnixStream, plan: &JailPlan) -> i32 {
    #[allow(unsafe_code)]
    // SAFETY: Apart from stdio, this process uses no inherited descriptor except `init`. It ends in `_exit`,
    // so it never drops the values that own the others.
    let closed = unsafe { sys::close_other_fds(&mut [init.as_raw_fd()]) };
    let launched = closed.map_err(Into::into).and_then(|()| jail::launch(init, plan));
    launched.inspect_err(|error| report_failure(init, error)).map_or(1, |()| 0)
}

/// Returns the plan for a jail that belongs to no Run yet, and creates its staging folder and its cgroups.
fn jail_plan(plan: &MachinePlan) -> Result<JailPlan> {
    let staging_dir = "/jail";
    fs::create_dir(staging_dir)?;
    Ok(JailPlan {
        settings: Some(Settings {
            hostname: PLACEHOLDER_HOSTNAME.into(),
            user: "65534".into(),
            workdir: "/".into(),
            // The Run may be a build step, so nothing is added to the image until the guest is assigned.
            use_image_as_is: true,
            allow_root: false,
            allow_32_bit: plan.allow_32_bit,
            ttl_millis: u32::MAX.into(),
            memory_bytes: plan.memory_bytes,
            cpus: plan.cpus,
            output_budget_bytes: plan.output_budget_bytes,
            ..Settings::default()
        }),
        layer_count: 1,
        ids: Some(id_map()),
        agent_uid: AGENT_UID,
        staging_dir: staging_dir.into(),
        cgroup: Some(cgroup::create(AGENT_UID).context("make the cgroups")?),
        exit_with_parent: true,
        in_microvm: true,
        ..JailPlan::default()
    })
}
