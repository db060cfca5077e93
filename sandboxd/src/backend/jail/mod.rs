//! The jail: namespaces, Landlock, seccomp and cgroups on the host's kernel.
//!
//! This side gathers what a Run takes from the host. The agent's `jail` module assembles it.

mod launch;
mod sandbox;

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use sandboxd_proto::agent::{JailMount, JailPlan, Settings};
use tokio::task::spawn_blocking;

use self::launch::Launcher;
use self::sandbox::{Footprint, Jail};
use super::{Backend, Sandbox};
use crate::host::cgroup::Cgroup;
use crate::host::disk::{Formatter, MountedDisk};
use crate::host::mount_source;
use crate::host::state_dir::StateDir;
use crate::host::uids::{UIDS_PER_RUN, UidLease};
use crate::image::{Image, Images};
use crate::model::units::{KIB, MIB};
use crate::model::{Caps, Enforcement, Result, RunId, RunSpec, limits};

#[derive(Clone)]
pub struct Jails(Arc<Shared>);

struct Shared {
    state: Arc<StateDir>,
    cgroup_root: Cgroup,
    images: Images,
    formatter: Formatter,
    launcher: Launcher,
    tethered: bool,
}

impl Jails {
    /// With `tethered`, each Run dies when this process does.
    pub fn new(state: Arc<StateDir>, cgroup_parent: Option<&Path>, tethered: bool) -> anyhow::Result<Self> {
        UidLease::prepare()?;
        Ok(Self(Arc::new(Shared {
            launcher: Launcher::new()?,
            cgroup_root: Cgroup::open_root(&state, cgroup_parent)?,
            images: Images::new(state.clone()),
            formatter: Formatter::default(),
            state,
            tethered,
        })))
    }
}

#[async_trait]
impl Backend for Jails {
    async fn create(&self, id: &RunId, spec: &RunSpec) -> Result<(Box<dyn Sandbox>, Enforcement)> {
        let (shared, id, spec) = (self.0.clone(), id.clone(), spec.clone());
        let (jail, enforcement) =
            spawn_blocking(move || shared.create(&id, &spec)).await.context("create a jail")??;
        Ok((Box::new(jail), enforcement))
    }

    async fn recover(&self, wanted: Vec<RunId>) -> Result<HashMap<RunId, Box<dyn Sandbox>>> {
        let shared = self.0.clone();
        Ok(spawn_blocking(move || shared.recover(&wanted)).await.context("recover jails")??)
    }

    fn close(&self) {
        self.0.cgroup_root.remove_if_unused();
    }
}

impl Shared {
    fn footprint(&self, id: &RunId, lease: Option<UidLease>) -> Footprint {
        Footprint { dir: self.state.run(id), cgroup: self.cgroup_root.child(id.as_str()), lease }
    }

    fn create(&self, id: &RunId, spec: &RunSpec) -> anyhow::Result<(Jail, Enforcement)> {
        // First, so that a bad mount is refused before anything exists.
        let sources = spec.granted.mounts.iter().map(|mount| mount_source::open(mount, self.state.path()));
        let sources = sources.collect::<Result<Vec<_>>>()?;

        let mut footprint = self.footprint(id, None);
        self.build(id, spec, sources, &mut footprint).inspect_err(|_| {
            if let Err(error) = footprint.remove() {
                tracing::error!(run = %id, "cannot clean up after a failed create: {error:#}");
            }
        })
    }

    fn build(
        &self,
        id: &RunId,
        spec: &RunSpec,
        sources: Vec<OwnedFd>,
        footprint: &mut Footprint,
    ) -> anyhow::Result<(Jail, Enforcement)> {
        let caps = &spec.granted.caps;
        fs::create_dir(&footprint.dir).context("make the Run's folder")?;
        let lease = *footprint.lease.insert(UidLease::take(&footprint.dir)?);
        let image = self.images.hold_host_image(&footprint.dir)?;
        footprint.cgroup.create_for_agent(lease.agent_uid())?;
        footprint.cgroup.set_caps(&with_room_for_agent(caps))?;
        let launch = self.launcher.begin(&self.plan(id, spec, footprint, lease, image))?;

        let file = self.formatter.create(&self.state.disk(id), caps.disk).context("make the disk")?;
        let disk = MountedDisk::new(&file)?;
        let listener = footprint.listen().context("make the agent's socket")?;
        let handles =
            [listener.as_fd(), disk.mount.as_fd()].into_iter().chain(sources.iter().map(AsFd::as_fd));
        let (agent, ready) = launch.finish(&handles.collect::<Vec<_>>())?;
        // On v2 these files exist only now. No call can have started: nobody else knows of this Run yet.
        let caveat =
            footprint.cgroup.child("workload").set_caps(caps).inspect_err(|_| agent.kill_and_reap())?;

        let enforcement = Enforcement {
            namespaces: ready.namespaces,
            landlock_abi: ready.landlock_abi,
            seccomp: ready.seccomp,
            no_new_privs: ready.no_new_privs,
            root_capabilities: ready.capabilities,
            cgroups: if footprint.cgroup.is_v2() { "v2" } else { "hybrid" }.into(),
            host_uid_base: lease.base(),
            caveats: ready.caveats.into_iter().chain(caveat).collect(),
        };
        Ok((Jail::new(footprint.clone(), agent, Some(disk)), enforcement))
    }

    fn plan(
        &self,
        id: &RunId,
        spec: &RunSpec,
        footprint: &Footprint,
        lease: UidLease,
        image: Image,
    ) -> JailPlan {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let mounts = spec.granted.mounts.iter();
        JailPlan {
            settings: Some(Settings {
                hostname: id.to_string(),
                user: spec.defaults.user.clone(),
                workdir: spec.defaults.workdir.clone(),
                allow_root: spec.allow_root,
                ttl_millis: spec.granted.ttl.as_millis() as u64,
                memory_bytes: spec.granted.caps.memory,
                cpus: spec.granted.caps.cpus.ceil() as u32,
                output_budget_bytes: limits::OUTPUT_PER_RUN,
            }),
            uid_base: lease.base(),
            uid_count: UIDS_PER_RUN,
            agent_uid: lease.agent_uid(),
            staging_dir: text(&footprint.dir),
            image_dir: text(&image.dir),
            image_binds: image.binds,
            mounts: mounts
                .map(|mount| JailMount { target: text(&mount.target), writable: mount.writable })
                .collect(),
            cgroup_dir: text(&footprint.cgroup.unified),
            legacy_cgroup_dirs: footprint
                .cgroup
                .legacy
                .iter()
                .map(|(name, dir)| (name.clone(), text(dir)))
                .collect(),
            tethered: self.tethered,
        }
    }

    fn recover(&self, wanted: &[RunId]) -> anyhow::Result<HashMap<RunId, Box<dyn Sandbox>>> {
        let leases = UidLease::all().context("read the uid leases")?;
        let mut adopted = HashMap::<_, Box<dyn Sandbox>>::new();
        for id in self.state.run_ids()? {
            let footprint = self.footprint(&id, leases.get(&self.state.run(&id)).copied());
            if wanted.contains(&id)
                && let Some(jail) = Jail::adopt(&footprint).with_context(|| format!("adopt {id}"))?
            {
                adopted.insert(id, Box::new(jail));
            } else if let Err(error) = footprint.remove() {
                tracing::error!(run = %id, "cannot sweep: {error:#}");
            }
        }
        Ok(adopted)
    }
}

/// The outer caps. What is added keeps the agent alive and answering while the workload is at its own.
fn with_room_for_agent(caps: &Caps) -> Caps {
    // Each running call may hold a little output beyond the budget.
    let output = limits::OUTPUT_PER_RUN + caps.pids.min(1024) * 384 * KIB;
    Caps {
        cpus: caps.cpus + 0.25,
        memory: caps.memory + output + 96 * MIB,
        pids: caps.pids + 1024,
        disk: caps.disk,
    }
}
