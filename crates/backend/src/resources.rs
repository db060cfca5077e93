//! The resources that a Run holds on the host, and the code that removes them.
//!
//! A failed build, a normal teardown and the sweep after a restart all remove a Run through this code.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use sandboxd_proto::agent::OuterCgroup;

use super::teardown::Teardown;
use super::writable_mounts::quarantine_git_files;
use sandboxd_host::cgroup::Cgroup;
use sandboxd_host::ignore_missing;
use sandboxd_host::state_dir::IMAGE_HOLD;
use sandboxd_host::uids::UidLease;

/// How long the processes of a killed Run may take to die.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// The host resources of one Run, whether the Run is live, half-built or dead. Its mounts and its loop device
/// are not listed, because the kernel frees them when the Run's last process exits.
#[derive(Clone)]
pub struct RunResources {
    /// The Run's folder in the state directory.
    pub dir: PathBuf,
    /// The Run's outer cgroup, which holds all of its processes.
    pub cgroup: Cgroup,
    /// The Run's range of host uids, once it has one.
    pub lease: Option<UidLease>,
    /// The daemon's queue of background removals.
    pub teardown: Teardown,
}

impl RunResources {
    /// Kills the Run and removes all of its resources. This blocks.
    pub fn remove(&self) -> Result<()> {
        self.kill();
        self.remove_killed()
    }

    /// Sends SIGKILL to all of the Run's processes, and does not wait for them to die.
    pub fn kill(&self) {
        let _ = self.cgroup.kill();
        self.cgroup.lift_cpu_cap();
        self.cgroup.child("workload").lift_cpu_cap();
    }

    /// Waits until the Run's processes are dead, and quarantines the unsafe git files in its mounts. It then
    /// releases the Run's image, so that a prune can follow at once.
    pub fn confirm_death(&self) -> Result<()> {
        self.cgroup.kill_and_wait(KILL_TIMEOUT)?;
        quarantine_git_files(&self.dir).context("check its writable mounts")?;
        Ok(ignore_missing(fs::remove_file(self.dir.join(IMAGE_HOLD)))?)
    }

    /// Removes the resources of a Run that has been killed. Repeats the kill until the cgroup is empty, and
    /// fails if that takes too long.
    pub fn remove_killed(&self) -> Result<()> {
        self.cgroup.destroy(KILL_TIMEOUT)?;
        // `confirm_death` has not done this if the Run died while no daemon was running.
        quarantine_git_files(&self.dir).context("check its writable mounts")?;
        // The uids are released only after the cgroup is gone, so that the next Run to lease them cannot meet
        // a process that still has them.
        if let Some(lease) = self.lease {
            lease.release(&self.dir).context("release the Run's uids")?;
        }
        ignore_missing(fs::remove_dir_all(&self.dir))
            .with_context(|| format!("remove {}", self.dir.display()))
    }

    /// Hard-links the file `name` from the Run's folder into `dir`. Does nothing if the Run has no such file.
    pub fn link_file(&self, name: &str, dir: &Path) -> std::io::Result<()> {
        ignore_missing(fs::hard_link(self.dir.join(name), dir.join(name)))
    }

    /// Describes the Run's cgroup for the plan that is sent to the agent.
    pub fn outer_cgroup(&self) -> OuterCgroup {
        let v1_dirs =
            self.cgroup.legacy.iter().map(|(name, dir)| (name.clone(), path_to_string(dir))).collect();
        OuterCgroup { dir: path_to_string(&self.cgroup.unified), v1_dirs }
    }
}

/// Converts a path to a string for a message to the agent. Nothing is lost, because each such path was
/// originally given as UTF-8 text.
pub fn path_to_string(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
