//! One live jail, and the one way in which a jail is removed.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use rustix::process::Pid;
use tokio::net::UnixStream;

use super::launch::AgentProcess;
use crate::backend::Sandbox;
use crate::host::cgroup::Cgroup;
use crate::host::disk::MountedDisk;
use crate::host::ignore_missing;
use crate::host::uids::UidLease;
use crate::model::RunUsage;

const KILL_PATIENCE: Duration = Duration::from_secs(30);

/// All that a jail has on the host, whether it is whole, half-made or dead. Its mounts and its loop device
/// are not listed, because they go with its last process.
#[derive(Clone)]
pub struct Footprint {
    pub dir: PathBuf,
    pub cgroup: Cgroup,
    pub lease: Option<UidLease>,
}

impl Footprint {
    /// A socket's address holds only 107 bytes, so the folder is named by a descriptor.
    fn socket_path(&self) -> io::Result<(File, PathBuf)> {
        let dir = File::open(&self.dir)?;
        let path = format!("/proc/self/fd/{}/agent.sock", dir.as_raw_fd());
        Ok((dir, path.into()))
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        let (_dir, path) = self.socket_path()?;
        UnixListener::bind(path)
    }

    pub fn remove(&self) -> Result<()> {
        self.kill();
        self.cgroup.destroy(KILL_PATIENCE)?;
        // Only now: the next Run to get these uids must not meet a process that still has them.
        if let Some(lease) = self.lease {
            lease.release(&self.dir).context("release the Run's uids")?;
        }
        ignore_missing(fs::remove_dir_all(&self.dir))
            .with_context(|| format!("remove {}", self.dir.display()))
    }

    /// Only sends the signal. `remove` repeats it, and reports if it does not work.
    fn kill(&self) {
        let _ = self.cgroup.kill();
        self.cgroup.lift_cpu_cap();
        self.cgroup.child("workload").lift_cpu_cap();
    }
}

pub struct Jail(Arc<Parts>);

struct Parts {
    footprint: Footprint,
    agent: AgentProcess,
    /// Lost when the daemon restarts, which only makes teardown slower.
    disk: Mutex<Option<MountedDisk>>,
}

impl Jail {
    pub fn new(footprint: Footprint, agent: AgentProcess, disk: Option<MountedDisk>) -> Self {
        Self(Arc::new(Parts { footprint, agent, disk: Mutex::new(disk) }))
    }

    /// Finds the agent of an earlier daemon's jail, if it still lives.
    pub fn adopt(footprint: &Footprint) -> io::Result<Option<Self>> {
        let cgroup = footprint.cgroup.child("agent");
        let Some(pid) = cgroup.processes().pop().and_then(Pid::from_raw) else { return Ok(None) };
        let agent = match AgentProcess::open(pid) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(None),
            agent => agent?,
        };
        // The number could have passed to another process before it was opened.
        let is_ours = cgroup.processes() == [pid.as_raw_pid()];
        Ok(is_ours.then(|| Self::new(footprint.clone(), agent, None)))
    }
}

#[async_trait]
impl Sandbox for Jail {
    async fn connect(&self) -> io::Result<UnixStream> {
        let (_dir, path) = self.0.footprint.socket_path()?;
        UnixStream::connect(path).await
    }

    async fn exited(&self) -> String {
        self.0.agent.exited().await
    }

    fn usage(&self) -> RunUsage {
        self.0.footprint.cgroup.child("workload").usage()
    }

    fn call_is_gone(&self, cgroup: u64) -> bool {
        self.0.footprint.cgroup.child(&format!("workload/call-{cgroup}")).is_empty()
    }

    async fn destroy(&self) -> Result<()> {
        let parts = self.0.clone();
        let destroy = move || {
            // The kill first, so that no program sees its disk fail.
            parts.footprint.kill();
            let disk = parts.disk.lock().unwrap_or_else(PoisonError::into_inner).take();
            disk.iter().for_each(MountedDisk::discard_writes);
            parts.footprint.remove()?;
            parts.agent.kill_and_reap();
            // This last reference unmounts the disk and frees its blocks, for which nobody needs to wait.
            tokio::task::spawn_blocking(move || drop(disk));
            Ok(())
        };
        tokio::task::spawn_blocking(destroy).await?
    }
}
