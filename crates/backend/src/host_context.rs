//! The daemon-wide state that both backends need, and the steps that they have in common: opening mounts,
//! giving a new Run its folder and uids, and sweeping up after an earlier daemon.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};

use super::Sandbox;
use super::disks::Disks;
use super::launch::AgentProgram;
use super::resources::RunResources;
use super::teardown::Teardown;
use crate::image::{Images, Library};
use crate::settings::{BackendSettings, LiveSettings};
use sandboxd_host::cgroup::Cgroup;
use sandboxd_host::disk::Formatter;
use sandboxd_host::state_dir::StateDir;
use sandboxd_host::uids::UidLease;
use sandboxd_host::{find_program, mount_source, udev};
use sandboxd_model::{RunId, RunSpec};

const HELPER_CGROUP_PREFIX: &str = "helper-";
const HELPER_KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// What all the sandboxes of one daemon share on the host.
pub struct HostContext {
    pub state: Arc<StateDir>,
    pub images: Arc<Images>,
    pub formatter: Formatter,
    pub disks: Arc<Disks>,
    pub agent_program: AgentProgram,
    /// This daemon's node name, which is used to generate Run ids.
    pub node: String,
    pub teardown: Teardown,
    cgroup_root: Cgroup,
    /// The paths that later Runs are made from, and that no Run may therefore write.
    never_writable: Vec<PathBuf>,
    live: Arc<dyn LiveSettings>,
}

impl HostContext {
    pub fn new(state: Arc<StateDir>, settings: &BackendSettings) -> Result<Self> {
        UidLease::prepare()?;
        udev::install_rules()?;
        let vm = &settings.microvm;
        let programs = vm.firecracker.clone().or_else(|| find_program("firecracker"));
        let programs = programs.into_iter().flat_map(|path| [path.with_file_name("jailer"), path]);
        let files = [&settings.image_dir, &vm.template_dir, &vm.kernel].into_iter().chain(&vm.initramfs);
        let live = settings.live.clone();
        let library = Library::new(&settings.state_dir, move || live.max_image_bytes());
        // This comes before the fork server starts, because it checks whether the daemon is alone in its cgroup.
        let cgroup_root = Cgroup::open_root(&state, settings.cgroup_root.as_deref())?;
        Ok(Self {
            never_writable: files.cloned().chain(programs).collect(),
            live: settings.live.clone(),
            agent_program: AgentProgram::new(settings.agent, settings.exit_with_parent)?,
            cgroup_root,
            images: Arc::new(Images::new(state.clone(), library, &settings.image_dir)),
            formatter: Formatter::default(),
            disks: Arc::new(Disks::new(state.clone(), settings.live.clone())?),
            teardown: Teardown::default(),
            node: settings.node.clone(),
            state,
        })
    }

    /// Checks the source of each of the Run's mounts, and returns a detached mount of each, in the same
    /// order.
    pub fn open_mounts(&self, spec: &RunSpec) -> Result<Vec<OwnedFd>> {
        let (never_writable, never_readable) = (
            [self.never_writable.clone(), self.live.access_control_files()].concat(),
            self.live.secret_files(),
        );
        spec.granted
            .mounts
            .iter()
            .map(|mount| Ok(mount_source::open(mount, self.state.path(), &never_writable, &never_readable)?))
            .collect()
    }

    /// Returns the configured number of bytes that a Run must leave free on the filesystem of a writable
    /// mount.
    pub fn mount_reserve(&self) -> u64 {
        self.live.mount_reserve()
    }

    /// Makes a new Run's folder, leases its uids, and calls `build`. If anything fails, it removes all of the
    /// Run's resources. The folder comes first, because the sweep after a crash finds Runs by their folders.
    pub fn build<T>(
        &self,
        id: &RunId,
        build: impl FnOnce(&RunResources, UidLease) -> Result<T>,
    ) -> Result<T> {
        let mut resources = self.resources(id, None);
        let attempt = || {
            fs::create_dir(&resources.dir).context("make the Run's folder")?;
            let lease = *resources.lease.insert(UidLease::take(&resources.dir)?);
            tracing::debug!(run = %id, uid_base = lease.base(), "made the Run's folder and leased its uids");
            build(&resources, lease)
        };
        attempt().inspect_err(|error| {
            tracing::debug!(run = %id, "undoing a failed build: {error:#}");
            if let Err(error) = resources.remove() {
                tracing::error!(run = %id, "cannot clean up after a failed create: {error:#}");
            }
        })
    }

    /// Offers each Run in the state directory to `adopt`, and removes the Runs that are not adopted.
    pub fn sweep(
        &self,
        adopt: impl Fn(&RunId, &RunResources) -> io::Result<Option<Box<dyn Sandbox>>>,
    ) -> Result<HashMap<RunId, Box<dyn Sandbox>>> {
        self.remove_helper_cgroups();
        let leases = UidLease::all().context("read the uid leases")?;
        let mut adopted = HashMap::new();
        for id in self.state.run_ids()? {
            let resources = self.resources(&id, leases.get(&self.state.run(&id)).copied());
            if let Some(sandbox) = adopt(&id, &resources).with_context(|| format!("adopt {id}"))? {
                tracing::debug!(run = %id, "adopted a sandbox");
                adopted.insert(id, sandbox);
                continue;
            }
            match resources.remove() {
                Ok(()) => tracing::info!(run = %id, "swept a sandbox that was dead or had no Run record"),
                Err(error) => tracing::error!(run = %id, "cannot sweep: {error:#}"),
            }
        }
        Ok(adopted)
    }

    pub async fn close(&self) {
        tokio::task::block_in_place(|| self.remove_helper_cgroups());
        self.teardown.finished().await;
        tokio::task::block_in_place(|| self.disks.remove_spares());
        self.cgroup_root.remove_if_unused();
    }

    pub fn helper_cgroup(&self, id: &RunId) -> Cgroup {
        self.cgroup_root.child(&format!("{HELPER_CGROUP_PREFIX}{id}"))
    }

    /// Removes the cgroups of all helpers. Unlike a Run, a helper never outlives its daemon.
    fn remove_helper_cgroups(&self) {
        let trees = self.cgroup_root.legacy.values().chain([&self.cgroup_root.unified]);
        for entry in trees.flat_map(fs::read_dir).flatten().flatten() {
            if let Some(name) = entry.file_name().to_str()
                && name.starts_with(HELPER_CGROUP_PREFIX)
                && let Err(error) = self.cgroup_root.child(name).destroy(HELPER_KILL_TIMEOUT)
            {
                tracing::error!("cannot remove a helper's cgroup: {error:#}");
            }
        }
    }

    fn resources(&self, id: &RunId, lease: Option<UidLease>) -> RunResources {
        let cgroup = self.cgroup_root.child(id.as_str());
        RunResources { dir: self.state.run(id), cgroup, lease, teardown: self.teardown.clone() }
    }
}
