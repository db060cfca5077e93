//! The jail backend: namespaces, cgroups, Landlock and seccomp confine a Run on the host's own kernel.
//!
//! Two programs build a jail. The daemon, in [`create`], prepares what the Run takes from the host: uids,
//! cgroups, the image, the disk and the sources of mounts. The guest agent, in its `jail` module, assembles
//! those into a root filesystem and confines itself. Every call is a descendant of the agent, and so inherits
//! that confinement. The two programs work in parallel:
//!
//! ```text
//! daemon                                       launcher, then agent
//! 1. open and check the mounts' sources
//! 2. make the Run's folder, lease uids
//! 3. mount the layers
//! 4. make the cgroups, cap the outer one
//! 5. start the launcher ──────── JailPlan ───▶ make the namespaces, clone the agent as their PID 1
//! 6. make the disk and the agent's socket
//! 7. wait for the agent ◀─── the agent's pid ─
//! 8. send descriptors ───────────────────────▶ mount the root filesystem and pivot into it,
//!    cap the workload's cgroup,                enter the user namespace, drop capabilities,
//!    set up the network,                       apply Landlock and seccomp
//!    allocate the disk's space
//!    wait until it is ready ◀────── Ready ────  serve requests
//! ```
//!
//! To "cap" a cgroup is to set its limits on CPU, memory and processes. The outer cgroup has two children:
//! `agent`, and `workload` for the calls.
//!
//! The daemon's mounts are all detached, which means that they exist only as descriptors. So nothing is
//! mounted in the daemon's namespace, and the kernel frees the mounts when their last user is gone.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use sandboxd_proto::agent::{JailMount, JailPlan, Measures, launch_plan};
use sandboxd_proto::{FREEZE_TIMEOUT, protocol_version, v1};
use tokio::net::UnixStream;

use super::host_context::HostContext;
use super::jail_snapshot::{self, FrozenJail, SealRequest};
use super::launch::AgentProcess;
use super::mount_owners;
use super::resources::RunResources;
use super::writable_mounts::{self, GitProtections};
use super::{
    BuiltSandbox, Disks, Sandbox, VolumeDisk, WriteStatus, agent_settings, blocking, enforcement,
    path_to_string, with_room_for_agent,
};
use sandboxd_host::cgroup::Cgroup;
use sandboxd_host::data_disk::DataDisk;
use sandboxd_host::image_ids::{self, IDS_FILE};
use sandboxd_host::loop_mount::{AttachedFiles, MountedDisk};
use sandboxd_host::proc_fd_path;
use sandboxd_host::sockets::EgressSockets;
use sandboxd_host::state_dir::{DISK, IMAGE_HOLD};
use sandboxd_layers::LayerMounts;
use sandboxd_model::{Caps, RunId, RunSpec, RunUsage, VolumeMount, lock};

/// The name of the socket on which the agent listens, in the Run's folder.
const SOCKET: &str = "agent.sock";

/// Builds a jail, and returns once its agent is confined and serving. If `snapshot` is given, the layers in
/// that folder are stacked on the image. This blocks.
pub fn create(
    host: &HostContext,
    id: &RunId,
    spec: &RunSpec,
    snapshot: Option<&Path>,
    volumes: &[Arc<VolumeDisk>],
) -> Result<BuiltSandbox> {
    let (caps, layer_mounts) = (&spec.granted.caps, host.images.layer_mounts());
    // 1. Open and check the mounts first, so that a bad mount is refused before anything has been made. From
    //    here on each source is a descriptor, so a rename or a symlink cannot replace what was checked.
    let sources = host.open_mounts(spec)?;
    writable_mounts::check_free_space(&spec.granted.mounts, &sources, host.mount_reserve())?;
    let git_protections = GitProtections::prepare(&spec.granted.mounts, &sources)?;
    tracing::debug!(run = %id, mounts = sources.len(), "checked the mounts");
    let (data_mount, data_tree) = mount_data_folder(spec)?.unzip();
    // 2. Make the Run's folder and lease its uids. Everything that follows is removed again if a step fails.
    host.build(id, |resources, lease| {
        // 3. Mount the layers. This also records in the Run's folder that they are in use.
        let mut image = host.images.mount_for_jail(spec, &resources.dir)?;
        if let Some(dir) = snapshot {
            image.layers.extend(jail_snapshot::inherit(dir, &resources.dir, layer_mounts)?);
        }
        tracing::debug!(run = %id, image = %spec.image, "mounted the image");
        let extra_ids = image_ids::choose(&image.high_ids, &spec.defaults.user, snapshot, &resources.dir)
            .context("find the image's ids")?;
        let volumes =
            spec.volumes.iter().zip(volumes).map(|(volume, disk)| disk.mount(&image, &volume.target));
        let volumes = volumes.collect::<Result<Vec<_>>>()?;
        // 4. Make the cgroups, and cap the outer one before any process is in it, so that the agent is
        //    limited from its start. The outer caps are higher than the Run's, to leave room for the agent.
        resources.cgroup.create_for_agent(lease.agent_uid())?;
        resources.cgroup.set_caps(&with_room_for_agent(caps))?;
        tracing::debug!(run = %id, cgroup = %resources.cgroup.unified.display(), "made the cgroups");
        // 5. Start the launcher before the disk exists, so that it makes the namespaces in the meantime.
        let mut mounts =
            mount_owners::plan(spec, &sources, git_protections.plan(&spec.granted.mounts), &resources.dir)?;
        let has_writable_host_mount = mounts.iter().any(|mount| mount.writable);
        mounts.extend(data_mount);
        let plan = JailPlan {
            settings: Some(agent_settings(id, spec)),
            layer_count: image.layers.len() as u32,
            keep_hard_links: snapshot.is_some(),
            ids: Some(lease.id_map(&extra_ids)),
            agent_uid: lease.agent_uid(),
            staging_dir: path_to_string(&resources.dir),
            image_binds: image.binds,
            mounts,
            volumes: spec.volumes.iter().map(volume_in_plan).collect(),
            mount_reserve_bytes: host.mount_reserve(),
            cgroup: Some(resources.outer_cgroup()),
            in_microvm: false,
            exit_with_parent: host.agent_program.exit_with_parent,
        };
        let mut launch = host.agent_program.begin(launch_plan::Sandbox::Jail(plan))?;
        tracing::debug!(run = %id, "started the launcher");

        // 6. Make and mount the disk. The agent's socket is bound here too, because the Run's folder cannot
        //    be reached from inside the jail.
        let disk = make_disk(host, id, caps.disk).context("make the disk")?;
        tracing::debug!(run = %id, bytes = caps.disk, "made and mounted the disk");
        let dir = File::open(&resources.dir)?;
        let listener =
            UnixListener::bind(proc_fd_path(&dir).join(SOCKET)).context("make the agent's socket")?;
        let handles = [listener.as_fd(), disk.mount.as_fd()];
        let mounts = image.layers.iter().chain(&sources).chain(&data_tree).chain(&volumes);
        let handles: Vec<_> = handles.into_iter().chain(mounts.map(AsFd::as_fd)).collect();
        // 7. Wait for the agent's pid before starting the ttl. The agent starts its own count when it
        //    receives the descriptors, so nothing slow may come between reading the clock and sending them.
        launch.await_agent_pid()?;
        let start_time = SystemTime::now();
        // 8. Send the descriptors. While the agent confines itself, cap the workload and set up the network.
        //    Neither can be done earlier: on cgroup v2 the workload's limit files exist only once the
        //    launcher has enabled the controllers, and the network namespace is created with the agent. No
        //    call can start before the caps are in place, because calls reach the agent only through the
        //    `Jail` that this function returns.
        let (agent, ready, (caveat, sockets)) = launch.finish(&handles, |agent| {
            let caveat = resources.cgroup.child("workload").set_caps(caps)?;
            let addresses = spec.network_addresses();
            let set_up =
                || sandboxd_net::configure_jail().and_then(|()| sandboxd_net::add_to_jail(&addresses));
            let sockets = EgressSockets::open_with_setup(agent, &addresses, set_up)?;
            host.disks.allocate_ahead(id);
            Ok((caveat, Some(sockets)))
        })?;
        tracing::debug!(run = %id, agent = %agent.pid, "the agent is confined and serving");

        let git_protections = has_writable_host_mount.then_some(git_protections);
        let jail = JailInner {
            git_protections: git_protections.into(),
            disks: Some(host.disks.clone()),
            ..JailInner::new(resources, agent, Some(disk), layer_mounts)
        };
        let sandbox = Box::new(Jail(jail.into()));
        Ok(BuiltSandbox { sandbox, enforcement: enforcement(ready, resources, caveat), sockets, start_time })
    })
}

fn make_disk(host: &HostContext, id: &RunId, size: u64) -> Result<MountedDisk> {
    let filesystem = host.formatter.empty_filesystem(&host.state.disk(id), size)?;
    MountedDisk::format(&host.disks.create(id, size)?, &filesystem)
}

/// Mounts the data folder of an MCP server, if the Run has one. Its files belong to root on the disk, and
/// appear to belong to the Run's user, so they stay usable if the entry changes its user.
fn mount_data_folder(spec: &RunSpec) -> Result<Option<(JailMount, OwnedFd)>> {
    let Some(folder) = spec.server.as_ref().and_then(|server| server.data_folder.as_ref()) else {
        return Ok(None);
    };
    let tree = DataDisk::lock(&folder.source)?.mount().context("mount the data folder")?;
    let target = path_to_string(&folder.target);
    Ok(Some((JailMount { target, writable: true, may_fill: true, ..JailMount::default() }, tree)))
}

fn volume_in_plan(volume: &VolumeMount) -> v1::Volume {
    v1::Volume { target: path_to_string(&volume.target), read_only: volume.read_only, ..Default::default() }
}

/// A live jail.
pub struct Jail(Arc<JailInner>);

/// The state of a [`Jail`], which is shared with the threads that do its blocking work.
struct JailInner {
    resources: RunResources,
    agent: AgentProcess,
    /// The mount of the Run's disk. An adopted jail has none if its loop device could not be found.
    disk: Mutex<Option<MountedDisk>>,
    /// Present if the jail has a writable mount, until [`Sandbox::prepare_for_caller`] stores the list of git
    /// directories that each mount had at the start.
    git_protections: Mutex<Option<GitProtections>>,
    /// An open folder on the Run's disk, for detecting failed writes. It is kept open because `syncfs`
    /// reports each failed write once to every descriptor that was open when the write failed.
    disk_folder: Mutex<Option<Arc<OwnedFd>>>,
    layer_mounts: Arc<LayerMounts>,
    /// Takes the disk's file for reuse when the jail ends. An adopted jail has `None` here, because an earlier
    /// release may have built it without locking the file.
    disks: Option<Arc<Disks>>,
}

impl Jail {
    /// Takes over a jail that an earlier daemon built. Returns `None` if its agent is no longer alive.
    pub fn adopt(
        resources: &RunResources,
        attached: &AttachedFiles,
        layer_mounts: &Arc<LayerMounts>,
    ) -> io::Result<Option<Self>> {
        let Some(agent) = AgentProcess::find(resources)? else { return Ok(None) };
        let disk = attached.mount_again(&resources.dir.join(DISK)).inspect_err(|error| {
            tracing::warn!("the jail in {} cannot be saved: {error:#}", resources.dir.display());
        });
        Ok(Some(Self(JailInner::new(resources, agent, disk.ok(), layer_mounts).into())))
    }
}

impl JailInner {
    fn new(
        resources: &RunResources,
        agent: AgentProcess,
        disk: Option<MountedDisk>,
        layer_mounts: &Arc<LayerMounts>,
    ) -> Self {
        Self {
            resources: resources.clone(),
            agent,
            disk_folder: disk.as_ref().and_then(|disk| disk.open_root().ok()).map(Arc::new).into(),
            disk: disk.into(),
            git_protections: Mutex::default(),
            layer_mounts: layer_mounts.clone(),
            disks: None,
        }
    }

    /// Prepares to read the files of the jail, whose workload must be frozen.
    fn as_frozen(&self) -> Result<FrozenJail<'_>> {
        let disk = lock(&self.disk).as_ref().context("its disk is not mounted")?.mount_again()?;
        Ok(FrozenJail { run_dir: &self.resources.dir, disk, agent_pidfd: self.agent.pidfd() })
    }

    fn save(&self, protocol_version: u32, dir: &Path) -> Result<()> {
        let jail = self.as_frozen()?;
        match protocol_version >= protocol_version::LAYERS {
            true => jail.save(dir)?,
            false => jail_snapshot::save_whole_disk(jail.run_dir, jail.disk.as_fd(), dir)?,
        }
        Ok([IDS_FILE, IMAGE_HOLD].iter().try_for_each(|name| self.resources.link_file(name, dir))?)
    }
}

#[async_trait]
impl Sandbox for Jail {
    async fn connect(&self) -> io::Result<UnixStream> {
        let dir = File::open(&self.0.resources.dir)?;
        // A Unix socket connects at once or not at all, but tokio's `connect` would wait for its event loop.
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(proc_fd_path(&dir).join(SOCKET))?)?;
        UnixStream::from_std(socket.into())
    }

    fn netns_pidfd(&self) -> BorrowedFd<'_> {
        self.0.agent.pidfd()
    }

    async fn exited(&self) -> &'static str {
        self.0.agent.exited().await;
        "its agent died"
    }

    fn prepare_for_caller(&self) -> Result<()> {
        let Some(protections) = lock(&self.0.git_protections).take() else { return Ok(()) };
        mount_owners::mark_live(&self.0.resources.dir)?;
        tokio::task::block_in_place(|| protections.save_baselines(&self.0.resources.dir))
    }

    fn full_mount_index(&self) -> Option<usize> {
        writable_mounts::full_mount_index(&self.0.resources.dir)
    }

    fn last_output(&self) -> Option<String> {
        self.0.agent.take_stderr()
    }

    fn usage(&self, reported: &Measures) -> RunUsage {
        let measured = self.0.resources.cgroup.child("workload").usage();
        RunUsage {
            oom_kills: measured.oom_kills.saturating_add(reported.removed_cgroup_oom_kills),
            ..measured
        }
    }

    fn cpu_time(&self) -> Duration {
        self.0.resources.cgroup.child("workload").cpu_time()
    }

    fn host_memory(&self) -> u64 {
        self.0.resources.cgroup.usage().memory
    }

    fn workload_cgroup(&self) -> Option<Cgroup> {
        Some(self.0.resources.cgroup.child("workload"))
    }

    fn call_cgroup_is_empty(&self, cgroup: u64) -> bool {
        self.0.resources.cgroup.child(&format!("workload/call-{cgroup}")).is_empty()
    }

    async fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        let (workload, started) = (self.0.resources.cgroup.child("workload"), Instant::now());
        workload.set_frozen(is_frozen)?;
        while is_frozen && !workload.is_frozen() {
            ensure!(started.elapsed() < FREEZE_TIMEOUT, "some of its processes do not stop");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    async fn check_writes(&self) -> WriteStatus {
        let Some(folder) = lock(&self.0.disk_folder).clone() else { return WriteStatus::Unknown };
        match tokio::task::spawn_blocking(move || rustix::fs::syncfs(&*folder)).await {
            Ok(Ok(())) => WriteStatus::Succeeded,
            Ok(Err(_)) => WriteStatus::Failed,
            Err(_) => WriteStatus::Unknown,
        }
    }

    async fn save(&self, _: &Caps, protocol_version: u32, dir: &Path) -> Result<()> {
        let (inner, dir) = (self.0.clone(), dir.to_owned());
        blocking(move || inner.save(protocol_version, &dir)).await
    }

    async fn seal_changes(&self, request: SealRequest) -> Result<Vec<PathBuf>> {
        let inner = self.0.clone();
        blocking(move || inner.as_frozen()?.seal_for_image(request, &inner.layer_mounts)).await
    }

    async fn destroy(&self) -> Result<()> {
        let inner = self.0.clone();
        // Writes are discarded only after the kill, so that no program sees its disk fail.
        let after_kill = move || {
            lock(&inner.disk).iter().for_each(MountedDisk::discard_writes);
            inner.agent.wait_briefly_for_exit();
        };
        let inner = self.0.clone();
        let release = move || {
            inner.agent.kill_and_reap();
            // Dropping these last references unmounts the disk.
            let disk = (lock(&inner.disk_folder).take(), lock(&inner.disk).take());
            drop(disk);
            if let Some(disks) = &inner.disks {
                disks.keep_as_spare(&inner.resources.dir.join(DISK));
            }
            jail_snapshot::release_inherited(&inner.resources.dir, &inner.layer_mounts);
        };
        self.0.resources.destroy(after_kill, release).await
    }
}
