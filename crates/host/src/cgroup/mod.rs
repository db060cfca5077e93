//! Creates, measures, freezes and removes the cgroups of Runs, for the backends.
//!
//! `root` finds the place for the daemon's root cgroup, `caps` writes the limits, and `file_locks` counts the
//! locks that a cgroup holds. The tree looks like this:
//!
//! ```text
//! sandboxd-HASH/            the root of one daemon
//!   RUN/                    a jail's outer cgroup, limited to the Run's caps plus room for the agent
//!     agent/                the agent
//!     workload/             limited to exactly the Run's caps
//!       call-N/             one call; the agent makes these
//!   RUN/                    a microVM, limited to the Run's caps plus room for its kernel and VMM
//!     agent/                the VMM supervisor
//!     vmm/                  Firecracker
//! ```
//!
//! Every supported host has the cgroup v2 tree, which is used to kill a Run, to see that it is empty, and to
//! measure CPU time. A hybrid host has its controllers in v1 trees, so there each cap is set on a cgroup of
//! the same name in that controller's v1 tree.

mod caps;
pub mod file_locks;
mod root;

use std::collections::BTreeMap;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use self::root::describe_host;
use super::ignore_missing;
use sandboxd_model::RunUsage;

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// One cgroup, represented by its folder in each cgroup tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup {
    /// The folder in the v2 tree.
    pub unified: PathBuf,
    /// The folder in each controller's v1 tree. This is empty on a host that has only v2.
    pub legacy: BTreeMap<String, PathBuf>,
}

impl Cgroup {
    pub fn child(&self, name: &str) -> Self {
        let legacy =
            self.legacy.iter().map(|(controller, dir)| (controller.clone(), dir.join(name))).collect();
        Self { unified: self.unified.join(name), legacy }
    }

    pub fn is_v2(&self) -> bool {
        self.legacy.is_empty()
    }

    fn dirs(&self) -> impl Iterator<Item = &PathBuf> {
        self.legacy.values().chain([&self.unified])
    }

    /// Returns the folder that has the files of `controller`.
    fn dir(&self, controller: &str) -> &Path {
        self.legacy.get(controller).unwrap_or(&self.unified)
    }

    pub fn create(&self) -> Result<()> {
        // Controllers may share a tree, so a folder may exist already.
        self.dirs()
            .try_for_each(|dir| fs::create_dir_all(dir).with_context(|| format!("make {}", dir.display())))
    }

    /// Makes a jail's cgroup with its children `agent` and `workload`.
    ///
    /// The agent's uid is allowed to make cgroups in `workload` and to start processes in them. The files
    /// that hold the Run's caps still belong to the host's root, so even the agent cannot raise them.
    pub fn create_for_agent(&self, agent_uid: u32) -> Result<()> {
        let workload = self.child("workload");
        workload.create()?;
        fs::create_dir(self.unified.join("agent"))?;
        // To start a process in another cgroup, the kernel requires write access to `cgroup.procs` in the
        // common ancestor of the two cgroups.
        let mut delegated = vec![self.unified.join("cgroup.procs"), workload.unified.clone()];
        if !self.is_v2() {
            delegated.push(workload.dir("memory").into());
            delegated.extend(CONTROLLERS.map(|controller| workload.dir(controller).join("tasks")));
        }
        let delegate = |path: &PathBuf| {
            chown(path, Some(agent_uid), None).with_context(|| format!("chown {}", path.display()))
        };
        delegated.iter().try_for_each(delegate)
    }

    /// Makes a microVM's cgroup with its children `agent` and `vmm`, which share its caps.
    pub fn create_for_vmm(&self) -> Result<()> {
        self.create()?;
        Ok(["agent", "vmm"].iter().try_for_each(|name| fs::create_dir(self.unified.join(name)))?)
    }

    /// Whether this cgroup and its descendants have no processes. A cgroup that has been removed counts as
    /// empty.
    pub fn is_empty(&self) -> bool {
        match fs::read_to_string(self.unified.join("cgroup.events")) {
            Ok(events) => counter(&events, "populated") == Some(0),
            Err(error) => {
                error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV)
            }
        }
    }

    pub fn processes(&self) -> Vec<i32> {
        read(&self.unified, "cgroup.procs").lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Lists the threads in this cgroup's direct children.
    pub fn threads(&self) -> Vec<i32> {
        let lists = children(&self.unified).into_iter().map(|child| read(&child, "cgroup.threads"));
        lists
            .flat_map(|list| Vec::from_iter(list.lines().filter_map(|thread| thread.parse::<i32>().ok())))
            .collect()
    }

    /// Returns the cgroup's usage. A cgroup does not measure disk space, so that field is zero.
    pub fn usage(&self) -> RunUsage {
        let number = |controller, file| read(self.dir(controller), file).trim().parse().unwrap_or(0);
        let oom_kills = if self.is_v2() {
            counter(&read(&self.unified, "memory.events"), "oom_kill").unwrap_or(0)
        } else {
            // Cgroup v1 counts an OOM kill only in the victim's own cgroup, so add those of the children.
            let kills = |dir: PathBuf| counter(&read(&dir, "memory.oom_control"), "oom_kill");
            children(self.dir("memory"))
                .into_iter()
                .chain([self.dir("memory").into()])
                .filter_map(kills)
                .sum()
        };
        RunUsage {
            cpu_time: self.cpu_time(),
            memory: number("memory", if self.is_v2() { "memory.current" } else { "memory.usage_in_bytes" }),
            pids: number("pids", "pids.current"),
            oom_kills,
            ..RunUsage::default()
        }
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_micros(counter(&read(&self.unified, "cpu.stat"), "usage_usec").unwrap_or(0))
    }

    /// Asks the kernel to freeze or thaw the cgroup, and does not wait. A frozen process can still be killed.
    pub fn set_frozen(&self, is_frozen: bool) -> io::Result<()> {
        fs::write(self.unified.join("cgroup.freeze"), if is_frozen { "1" } else { "0" })
    }

    pub fn is_frozen(&self) -> bool {
        counter(&read(&self.unified, "cgroup.events"), "frozen") == Some(1)
    }

    /// Sends SIGKILL to every process in this cgroup and its descendants.
    pub fn kill(&self) -> io::Result<()> {
        ignore_missing(fs::write(self.unified.join("cgroup.kill"), "1"))
    }

    /// Kills the cgroup's processes, and blocks until they are gone.
    pub fn kill_and_wait(&self, timeout: Duration) -> Result<()> {
        retry(timeout, || self.kill_unless_empty())
            .with_context(|| format!("empty {}", self.unified.display()))
    }

    /// Kills the cgroup's processes, blocks until they are gone, and removes the cgroup and its descendants.
    pub fn destroy(&self, timeout: Duration) -> Result<()> {
        // Each attempt checks for processes again, because a launcher that outlived its daemon may still add
        // one.
        retry(timeout, || {
            self.kill_unless_empty().and_then(|()| self.dirs().try_for_each(|dir| remove_tree(dir)))
        })
        .with_context(|| format!("remove {}", self.unified.display()))
    }

    /// Succeeds if the cgroup is empty. Otherwise it kills the processes and fails, so that the caller
    /// retries.
    fn kill_unless_empty(&self) -> io::Result<()> {
        match self.is_empty() {
            true => Ok(()),
            false => self.kill().and(Err(io::Error::other("its processes outlived SIGKILL"))),
        }
    }
}

/// Repeats `attempt`, with growing pauses, until it succeeds or `timeout` has passed.
fn retry(timeout: Duration, attempt: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let (started, mut pause) = (Instant::now(), Duration::from_micros(200));
    loop {
        match attempt() {
            Err(_) if started.elapsed() <= timeout => thread::sleep(pause),
            outcome => return outcome,
        }
        pause = (pause * 5 / 4).min(Duration::from_millis(50));
    }
}

/// Reads a cgroup file. Returns an empty string if the file cannot be read.
fn read(dir: &Path, file: &str) -> String {
    fs::read_to_string(dir.join(file)).unwrap_or_default()
}

/// Returns the value of `key` in a table whose lines have the form `KEY VALUE`.
fn counter(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn children(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect()
}

fn remove_tree(dir: &Path) -> io::Result<()> {
    if ignore_missing(fs::remove_dir(dir)).is_ok() {
        return Ok(());
    }
    children(dir).iter().try_for_each(|child| remove_tree(child))?;
    ignore_missing(fs::remove_dir(dir))
}
