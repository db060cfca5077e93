//! The jail: namespaces, Landlock, seccomp and cgroups on the host's kernel.
//!
//! This side gathers what a Run takes from the host. The agent's `jail` module assembles it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use sandboxd_proto::FREEZE_PATIENCE;
use sandboxd_proto::agent::{JailMount, JailPlan, Measures};
use tokio::net::UnixStream;

use super::footprint::{Footprint, text};
use super::launch::AgentProcess;
use super::site::Site;
use super::{Built, Sandbox, agent_settings, blocking, enforcement, with_room_for_agent};
use crate::host::loop_mount::MountedDisk;
use crate::host::sockets::Sockets;
use crate::host::state_dir::{DISK, IMAGE_HOLD};
use crate::host::uids::UIDS_PER_RUN;
use crate::host::{disk, path_of};
use crate::model::{Caps, Error, Reason, RunId, RunSpec, RunUsage, lock};

const SOCKET: &str = "agent.sock";

pub fn create(site: &Site, id: &RunId, spec: &RunSpec, snapshot: Option<&Path>) -> Result<Built> {
    let caps = &spec.granted.caps;
    // First, so that a bad mount is refused before anything exists.
    let sources = site.open_mounts(spec)?;
    site.build(id, |footprint, lease| {
        let image = site.images.mount_for_jail(spec, &footprint.dir)?;
        footprint.cgroup.create_for_agent(lease.agent_uid())?;
        footprint.cgroup.set_caps(&with_room_for_agent(caps))?;
        let mounts = spec.granted.mounts.iter();
        let plan = JailPlan {
            settings: Some(agent_settings(id, spec)),
            uid_base: lease.base(),
            uid_count: UIDS_PER_RUN,
            agent_uid: lease.agent_uid(),
            staging_dir: text(&footprint.dir),
            image_binds: image.binds,
            mounts: mounts
                .map(|mount| JailMount { target: text(&mount.target), writable: mount.writable })
                .collect(),
            cgroup: Some(footprint.outer_cgroup()),
            tethered: site.launcher.tethered,
        };
        let mut launch = site.launcher.begin("jail", &plan)?;

        let file = match snapshot {
            Some(dir) => {
                disk::copy(&File::open(dir.join(DISK))?, &site.state.disk(id), caps.disk).map_err(Into::into)
            }
            None => site.formatter.create(&site.state.disk(id), caps.disk),
        };
        let file = file.context("make the disk")?;
        let disk = MountedDisk::new(&file)?;
        let dir = File::open(&footprint.dir)?;
        let listener = UnixListener::bind(path_of(&dir).join(SOCKET)).context("make the agent's socket")?;
        let handles = [listener.as_fd(), disk.mount.as_fd(), image.tree.as_fd()];
        let handles: Vec<_> = handles.into_iter().chain(sources.iter().map(AsFd::as_fd)).collect();
        // The agent counts the ttl from when it gets these, so nothing slow may come between the two clocks' starts.
        launch.await_init()?;
        let start_time = SystemTime::now();
        // On v2 the files of these caps exist only now. No call can start: nobody else knows of this Run yet.
        let (agent, ready, (caveat, sockets)) = launch.finish(&handles, |agent| {
            let caveat = footprint.cgroup.child("workload").set_caps(caps)?;
            Ok((caveat, Some(Sockets::open_after(agent, sandboxd_net::wire_jail)?)))
        })?;

        let sandbox = Box::new(Jail::new(footprint, agent, Some(disk)));
        Ok(Built { sandbox, enforcement: enforcement(ready, footprint, caveat), sockets, start_time })
    })
}

pub struct Jail(Arc<Parts>);

struct Parts {
    footprint: Footprint,
    agent: AgentProcess,
    /// Lost when the daemon restarts, which only makes teardown slower.
    disk: Mutex<Option<MountedDisk>>,
}

impl Jail {
    fn new(footprint: &Footprint, agent: AgentProcess, disk: Option<MountedDisk>) -> Self {
        Self(Arc::new(Parts { footprint: footprint.clone(), agent, disk: Mutex::new(disk) }))
    }

    /// Takes over an earlier daemon's jail, if it still lives.
    pub fn adopt(footprint: &Footprint) -> io::Result<Option<Self>> {
        Ok(AgentProcess::find(footprint)?.map(|agent| Self::new(footprint, agent, None)))
    }
}

impl Parts {
    /// The filesystem is not frozen, because it would stay so if the daemon died. A process that is killed can still
    /// change it, so the copy counts only if nothing was written meanwhile: the host's kernel will mount it.
    fn save(&self, dir: &Path) -> Result<()> {
        let root = File::open(format!("/proc/{}/root", self.agent.pid))?;
        // Or else the number may have been another's by then.
        ensure!(!self.agent.has_exited(), "its agent has died");
        let file = File::open(self.footprint.dir.join(DISK))?;
        let settle = || anyhow::Ok(rustix::fs::syncfs(&root).map(|()| file.metadata())??.modified()?);
        for _ in 0..3 {
            let last_write = settle()?;
            // A file's time moves in ticks, and a later write must show.
            std::thread::sleep(Duration::from_millis(11));
            disk::copy(&file, &dir.join(DISK), file.metadata()?.len())?;
            if settle()? == last_write {
                return Ok(self.footprint.share(IMAGE_HOLD, dir)?);
            }
            std::fs::remove_file(dir.join(DISK))?;
        }
        Err(Error::new(Reason::RunBusy, "its disk keeps changing; try again").into())
    }
}

#[async_trait]
impl Sandbox for Jail {
    async fn connect(&self) -> io::Result<UnixStream> {
        let dir = File::open(&self.0.footprint.dir)?;
        UnixStream::connect(path_of(&dir).join(SOCKET)).await
    }

    fn process(&self) -> BorrowedFd<'_> {
        self.0.agent.pidfd()
    }

    async fn exited(&self) -> &'static str {
        self.0.agent.exited().await;
        "its agent died"
    }

    fn last_words(&self) -> Option<String> {
        self.0.agent.last_words()
    }

    fn usage(&self, told: &Measures) -> RunUsage {
        let seen = self.0.footprint.cgroup.child("workload").usage();
        RunUsage { oom_kills: seen.oom_kills.saturating_add(told.forgotten_oom_kills), ..seen }
    }

    fn host_memory(&self) -> u64 {
        self.0.footprint.cgroup.usage().memory
    }

    fn call_is_gone(&self, cgroup: u64) -> bool {
        self.0.footprint.cgroup.child(&format!("workload/call-{cgroup}")).is_empty()
    }

    async fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        let (workload, began) = (self.0.footprint.cgroup.child("workload"), Instant::now());
        workload.set_frozen(is_frozen)?;
        while is_frozen && !workload.is_frozen() {
            ensure!(began.elapsed() < FREEZE_PATIENCE, "some of its processes do not stop");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }

    async fn save(&self, _: &Caps, dir: &Path) -> Result<()> {
        let (parts, dir) = (self.0.clone(), dir.to_owned());
        blocking(move || parts.save(&dir)).await
    }

    async fn destroy(&self) -> Result<()> {
        let parts = self.0.clone();
        let kill = move || {
            // The kill first, so that no program sees its disk fail.
            parts.footprint.kill();
            lock(&parts.disk).iter().for_each(MountedDisk::discard_writes);
            parts.agent.await_exit();
            parts.footprint.confirm_death().map(|()| parts)
        };
        let (parts, footprint) = (blocking(kill).await?, &self.0.footprint);
        let release = move || {
            parts.agent.kill_and_reap();
            // This last reference unmounts the disk.
            let disk = lock(&parts.disk).take();
            drop(disk);
        };
        footprint.teardown.begin(footprint.clone(), release).await;
        Ok(())
    }
}
