//! Builds and destroys the sandboxes that isolate Runs.
//!
//! A backend builds a sandbox, connects to the guest agent inside it, and destroys it. The agent does
//! everything else, so commands, files and ports work the same way on every backend. The `run` crate calls
//! [`Backends`] to get a [`Sandbox`]. This crate calls the `host` crate for cgroups, disks and uids.
//!
//! `jail` and `microvm` are the two backends, and they share the other modules:
//!
//! - `settings` is what the daemon passes in from its config, and `host_context` has the daemon-wide state
//!   that a build needs.
//! - `image` supplies root filesystems, `disks` allocates disk space, and `spare_disks` reuses that space.
//! - `launch` starts the agent, with the help of the `fork_server`.
//! - `writable_mounts` protects the host folders that a jail can write, and `mount_owners` gives root's files
//!   in them to their owners.
//! - `resources` lists what a Run holds on the host and removes it. `teardown` queues those removals.
//! - `jail_snapshot` saves a jail's files as layers, and gives them to its copies.
//! - `pool_key` decides whether a pooled sandbox can serve a new Run.
//! - `volume` is a disk that several jails share.

mod disks;
mod fork_server;
mod host_context;
pub mod image;
mod jail;
mod jail_snapshot;
mod launch;
pub mod microvm;
mod mount_owners;
mod pool_key;
mod resources;
mod settings;
mod spare_disks;
mod teardown;
mod volume;
mod writable_mounts;

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use sandboxd_proto::agent::{Measures, Ready, Settings};
use tokio::net::UnixStream;

pub use self::disks::{Disks, WriteStatus};
use self::host_context::HostContext;
use self::jail::Jail;
pub use self::jail_snapshot::{SealRequest, has_layers, is_inherited_layer};
use self::microvm::{Microvm, Microvms};
pub use self::pool_key::same_pool_key;
use self::resources::RunResources;
pub use self::settings::{BackendSettings, LiveSettings};
pub use self::volume::VolumeDisk;
use crate::image::Images;
use sandboxd_host::cgroup::Cgroup;
use sandboxd_host::loop_mount::AttachedFiles;
use sandboxd_host::sockets::EgressSockets;
use sandboxd_host::state_dir::{DISK, StateDir};
use sandboxd_model::units::{KIB, MIB};
use sandboxd_model::{
    BackendKind, Caps, Enforcement, Result, RunId, RunSpec, RunUsage, SystemSettings, Tmpfs, limits,
    unusable_snapshot,
};

/// A live jail or microVM. Dropping this value leaves the sandbox running, because Runs outlive the daemon.
/// The exception is a private daemon's sandbox, which exits when the daemon's socket to it closes.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// Opens a new connection to the agent. The caller must set a timeout.
    async fn connect(&self) -> io::Result<UnixStream>;

    /// Returns a pidfd of a process in the host-side network namespace that receives the Run's packets.
    fn netns_pidfd(&self) -> BorrowedFd<'_>;

    /// Returns how many connections to the agent can be open at once, if the backend limits that.
    fn max_connections(&self) -> Option<usize> {
        None
    }

    /// Completes when the agent is gone, with a phrase that says what happened.
    async fn exited(&self) -> &'static str;

    /// Does the setup that must succeed before a caller can use the sandbox. It is not called while the
    /// sandbox waits in a pool.
    fn prepare_for_caller(&self) -> anyhow::Result<()> {
        Ok(())
    }

    /// If the sandbox exited because it was filling the filesystem behind a mount, returns the index of that
    /// mount.
    fn full_mount_index(&self) -> Option<usize> {
        None
    }

    /// Returns the start of the agent's unread stderr, or the end of the microVM's console, clipped and
    /// escaped. It may explain why the sandbox was lost.
    fn last_output(&self) -> Option<String>;

    /// Returns the workload's usage. The figures that the host cannot measure are taken from `reported`,
    /// which the agent sent. The disk usage is left at zero.
    fn usage(&self, reported: &Measures) -> RunUsage;

    /// Returns the CPU time in [`Self::usage`], which is cheaper to read than the whole.
    fn cpu_time(&self) -> Duration;

    /// Returns how many bytes of the host's memory the sandbox uses, including its agent or its VMM.
    fn host_memory(&self) -> u64;

    /// Returns the workload's cgroup, if the workload runs on the host's kernel.
    fn workload_cgroup(&self) -> Option<Cgroup> {
        None
    }

    /// Returns whether the cgroup that the agent says it has killed is empty, as far as the host can see.
    /// `cgroup` is the N of `call-N`. A cgroup that does not exist counts as empty. The host cannot see a
    /// guest's cgroups, so this is always true for a microVM.
    fn call_cgroup_is_empty(&self, cgroup: u64) -> bool;

    /// Freezes or thaws the workload, and returns once that has taken effect. The agent keeps running.
    async fn set_frozen(&self, is_frozen: bool) -> anyhow::Result<()>;

    /// Freezes or thaws a microVM's whole VMM, and with it the agent, because the host does not trust a guest
    /// to keep its workload frozen. It does nothing for a jail.
    fn set_vmm_frozen(&self, _is_frozen: bool) -> io::Result<()> {
        Ok(())
    }

    /// Checks whether any write to the Run's disk has failed on the host. It may flush the sandbox's cached
    /// writes.
    async fn check_writes(&self) -> WriteStatus;

    /// Writes the files of a snapshot into `dir`. The workload must be frozen. Connections to the agent may
    /// break. `protocol_version` is the version that the agent stated.
    async fn save(&self, caps: &Caps, protocol_version: u32, dir: &Path) -> anyhow::Result<()>;

    /// Writes a jail's changes to its image as layers, and returns their paths, lowest first. Those from its
    /// snapshot may be hard links, which must not be changed. The workload must be frozen.
    async fn seal_changes(&self, _: SealRequest) -> anyhow::Result<Vec<PathBuf>> {
        anyhow::bail!("the host cannot read this sandbox's disk")
    }

    /// Resumes a sandbox that an earlier daemon was saving when it died.
    async fn recover_interrupted_save(&self, _: &Caps) -> anyhow::Result<()> {
        Ok(())
    }

    /// Asks a microVM's init for an archive of the root filesystem, and returns the connection on which that
    /// arrives. The workload must be frozen, and the caller must set a timeout for each frame.
    async fn pack_root(&self) -> anyhow::Result<UnixStream> {
        anyhow::bail!("this sandbox has no guest")
    }

    /// Kills the sandbox, and returns once every process is dead. Its other resources are then removed in the
    /// background. If this fails, it may be retried.
    async fn destroy(&self) -> anyhow::Result<()>;
}

/// A sandbox that has just been built, and what the build found out about it.
pub struct BuiltSandbox {
    pub sandbox: Box<dyn Sandbox>,
    /// The confinement that is really in force.
    pub enforcement: Enforcement,
    /// The egress sockets, if the backend could open them while the agent was starting.
    pub sockets: Option<EgressSockets>,
    /// A moment just before the agent began to count the Run's ttl.
    pub start_time: SystemTime,
}

/// The entry point of this crate, which builds and recovers sandboxes on either backend.
pub struct Backends {
    host: Arc<HostContext>,
    microvms: Microvms,
}

impl Backends {
    pub fn new(state: Arc<StateDir>, settings: BackendSettings) -> anyhow::Result<Self> {
        let host = Arc::new(HostContext::new(state, &settings)?);
        Ok(Self { microvms: Microvms::new(host.clone(), settings.microvm), host })
    }

    pub fn disks(&self) -> &Arc<Disks> {
        &self.host.disks
    }

    /// Names a cgroup for processes that the daemon runs outside any sandbox. The caller creates it. If it is
    /// still there when the daemon stops or starts, it is destroyed.
    pub fn helper_cgroup(&self, id: &RunId) -> Cgroup {
        self.host.helper_cgroup(id)
    }

    pub fn images(&self) -> Arc<Images> {
        self.host.images.clone()
    }

    /// Builds a sandbox, and returns once its agent is confined and serving. A failure leaves none of the
    /// Run's resources behind, as long as this future is not dropped. `snapshot` is the folder of a snapshot
    /// to restore, and a restored sandbox may start out frozen. `volumes` has the disk of each volume in `spec`.
    pub async fn create(
        &self,
        id: &RunId,
        spec: &RunSpec,
        snapshot: Option<PathBuf>,
        volumes: Vec<Arc<VolumeDisk>>,
    ) -> Result<BuiltSandbox> {
        tracing::debug!(run = %id, backend = ?spec.backend, ?snapshot, "building a sandbox");
        if let Some(dir) = &snapshot {
            self.check_snapshot(spec, dir).await?;
        }
        Ok(match spec.backend {
            BackendKind::Jail => {
                let (host, id, spec) = (self.host.clone(), id.clone(), spec.clone());
                blocking(move || jail::create(&host, &id, &spec, snapshot.as_deref(), &volumes)).await?
            }
            BackendKind::Microvm => self.microvms.create(id, spec, snapshot).await?,
        })
    }

    /// Refuses the snapshot in `dir` if it is truncated, or if its CPU or its image no longer matches.
    pub async fn check_snapshot(&self, spec: &RunSpec, dir: &Path) -> Result<()> {
        let (host, spec, dir) = (self.host.clone(), spec.clone(), dir.to_owned());
        let check = move || {
            match spec.backend {
                BackendKind::Jail => jail_snapshot::check_sizes(&dir)?,
                BackendKind::Microvm => {
                    check_size(&dir, DISK, spec.granted.caps.disk)?;
                    microvm::check_snapshot(&dir, microvm::Shape::for_caps(&spec.granted.caps))?;
                }
            }
            host.images.check_unchanged(&spec, &dir)
        };
        Ok(blocking(check).await?)
    }

    /// Writes layers into `dir` with the files of the jail's snapshot in `old_dir`, which is a whole disk.
    /// `spec` is that of the saved Run. This blocks.
    pub fn convert_snapshot(&self, spec: &RunSpec, old_dir: &Path, dir: &Path) -> anyhow::Result<()> {
        jail_snapshot::convert_whole_disk(&self.host.images, spec, old_dir, dir)
    }

    /// Unmounts the layers of deleted snapshots that no Run uses, which frees their space. This blocks.
    pub fn release_deleted_snapshots(&self) {
        self.host.images.layer_mounts().evict_deleted();
    }

    /// Makes the checks of [`Backends::create`] on the image, the mounts and the installed files, without
    /// building anything. Returns a fingerprint of their present state, which shows when a pooled sandbox has
    /// become stale.
    pub async fn check_and_fingerprint(&self, spec: &RunSpec) -> Result<String> {
        let check = || pool_key::host_fingerprint(&self.host, &self.microvms.config, spec);
        // Without mounts the check only looks at a few files, which is faster than handing work to another
        // thread.
        Ok(if spec.granted.mounts.is_empty() { check() } else { tokio::task::block_in_place(check) }?)
    }

    /// Like [`Sandbox::full_mount_index`], for a dead Run that [`Backends::recover`] has not removed yet.
    pub fn full_mount_index(&self, id: &RunId) -> Option<usize> {
        writable_mounts::full_mount_index(&self.host.state.run(id))
    }

    /// Adopts the `wanted` Runs that are still alive, and removes every other sandbox that an earlier daemon
    /// left.
    pub async fn recover(
        &self,
        wanted: HashMap<RunId, BackendKind>,
    ) -> Result<HashMap<RunId, Box<dyn Sandbox>>> {
        let (attached, mounts) =
            (AttachedFiles::list().map_err(anyhow::Error::from)?, self.host.images.layer_mounts().clone());
        let adopt = move |id: &RunId, resources: &RunResources| {
            Ok(match wanted.get(id) {
                None => None,
                Some(BackendKind::Jail) => {
                    Jail::adopt(resources, &attached, &mounts)?.map(|jail| Box::new(jail) as Box<dyn Sandbox>)
                }
                Some(BackendKind::Microvm) => Microvm::adopt(resources)?.map(|vm| Box::new(vm) as _),
            })
        };
        let host = self.host.clone();
        Ok(blocking(move || host.sweep(adopt)).await?)
    }

    /// Returns the disk of the volume `id`, or of a new volume if `id` is empty.
    pub fn volume_disk(&self, id: &str, size: u64) -> VolumeDisk {
        VolumeDisk::new(self.host.clone(), id, size)
    }

    /// Removes the volumes of an earlier daemon, except for those of the `adopted` Runs. This blocks.
    pub fn sweep_volumes<'a>(&self, adopted: impl Iterator<Item = &'a RunSpec>) -> anyhow::Result<()> {
        let kept = adopted.flat_map(|spec| &spec.volumes).map(|volume| volume.id.as_str());
        volume::sweep(&self.host.state, &kept.collect())
    }

    /// Removes unused templates and images.
    pub async fn prune(&self) {
        self.microvms.prune().await;
        let images = self.images();
        if let Err(error) = blocking(move || images.maintain()).await {
            tracing::warn!("cannot free unused images: {error:#}");
        }
    }

    /// Waits until dead Runs have been removed, and then removes the daemon's root cgroup if no Run is left
    /// in it.
    pub async fn close(&self) {
        self.host.close().await;
    }
}

/// Returns what a Run counts for against the host's capacity.
pub fn host_reservation(spec: &RunSpec) -> Caps {
    match spec.backend {
        BackendKind::Jail => spec.granted.caps,
        BackendKind::Microvm => microvm::host_reservation(&spec.granted),
    }
}

/// Returns the most disk space that the host needs while it takes a snapshot of a Run with this spec.
pub fn snapshot_space_needed(spec: &RunSpec) -> u64 {
    let reservation = host_reservation(spec);
    spec.granted.caps.disk + if spec.backend == BackendKind::Microvm { 2 * reservation.memory } else { 0 }
}

/// Refuses a snapshot whose file `name` has the wrong size. This also works for older snapshots, which have
/// no checksums.
fn check_size(snapshot: &Path, name: &str, expected: u64) -> anyhow::Result<()> {
    let size = snapshot.join(name).metadata().map_or(0, |file| file.len());
    let problem =
        format!("it is damaged: its {name} has {size} bytes and not {expected}; restore it or remove it");
    anyhow::ensure!(size == expected, unusable_snapshot(problem));
    Ok(())
}

/// Runs `work` on a thread that may block.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Converts a path to a string for a message to the agent. Nothing is lost, because each such path was
/// originally given as UTF-8 text.
fn path_to_string(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub fn wire_tmpfs(tmpfs: &Tmpfs) -> sandboxd_proto::v1::Tmpfs {
    sandboxd_proto::v1::Tmpfs {
        target: path_to_string(&tmpfs.target),
        size_bytes: tmpfs.size.map(u64::cast_signed),
        mode: Some(tmpfs.mode.cast_signed()),
    }
}

fn agent_settings(id: &RunId, spec: &RunSpec) -> Settings {
    let SystemSettings { hostname, extra_hosts, tmpfs, ulimits: _ } = &spec.system;
    Settings {
        hostname: if hostname.is_empty() { id.to_string() } else { hostname.clone() },
        addresses: spec.network_addresses().into_iter().map(u32::from).collect(),
        extra_hosts: extra_hosts.iter().map(|(name, address)| (name.clone(), address.to_string())).collect(),
        tmpfs: tmpfs.iter().map(wire_tmpfs).collect(),
        user: spec.defaults.user.clone(),
        workdir: spec.defaults.workdir.clone(),
        allow_root: spec.allow_root,
        allow_32_bit: spec.allow_32_bit,
        use_image_as_is: spec.is_build_step,
        ttl_millis: (spec.granted.ttl + spec.time_after_deadline()).as_millis() as u64,
        memory_bytes: spec.granted.caps.memory,
        cpus: spec.granted.caps.cpus.ceil() as u32,
        output_budget_bytes: limits::OUTPUT_PER_RUN,
        image_trust_variables: spec.image_trust_variables.clone(),
        broker_certificate: spec.broker_certificate.clone().unwrap_or_default(),
        read_only_root: spec.server.as_ref().is_some_and(|server| server.read_only_root),
    }
}

/// Returns `caps` plus enough room to keep the agent alive and responsive while the workload is at its
/// limits.
fn with_room_for_agent(caps: &Caps) -> Caps {
    // A running call may hold a little output beyond the Run's output budget, so this adds 384 KiB for each.
    // A running call has at least one process, and the agent runs at most 1,024 calls at once.
    let output = limits::OUTPUT_PER_RUN + caps.pids.min(1024) * 384 * KIB;
    Caps {
        cpus: caps.cpus + 0.25,
        memory: caps.memory + output + 96 * MIB,
        pids: caps.pids + 1024,
        disk: caps.disk,
    }
}

/// Combines what the agent reported in `ready` with what the host enforces. `caveats` are those of the host.
fn enforcement(
    ready: Ready,
    resources: &RunResources,
    caveats: impl IntoIterator<Item = String>,
) -> Enforcement {
    Enforcement {
        namespaces: ready.namespaces,
        landlock_abi: ready.landlock_abi,
        seccomp: ready.seccomp,
        no_new_privs: ready.no_new_privs,
        root_capabilities: ready.capabilities,
        cgroups: if resources.cgroup.is_v2() { "v2" } else { "hybrid" }.into(),
        host_uid_base: resources.lease.map_or(0, |lease| lease.base()),
        caveats: ready.caveats.into_iter().chain(caveats).collect(),
        guest_kernel: ready.guest_kernel,
        guards_version: ready.guards_version,
        protocol_version: ready.protocol_version,
    }
}
