//! Shows a Run its cgroups in /sys/fs/cgroup, read-only, so that programs can size their heaps and thread
//! pools.
//!
//! The top of the view is the Run's outer cgroup, which is also the root of its cgroup namespace. Programs
//! find the caps in one of two ways:
//!
//! - Java, Go, Node and .NET look up their own cgroup in /proc/self/cgroup, and read its files. That cgroup
//!   is the call's, in which `process::cgroups` repeats the caps.
//! - Scripts and older runtimes read the files at the top, as they would in a container. The outer cgroup's
//!   own limits include room for the agent, so symlinks to the files of `workload` are mounted over them.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use sandboxd_proto::agent::OuterCgroup;

use super::sysfs;
use super::trees::read_only_clone;

const TOP: &str = "/sys/fs/cgroup";

/// The files that hold the caps, as (controller, name in v1, name in v2).
const CAP_FILES: [(&str, &str, &str); 3] = [
    ("cpu", "cpu.cfs_quota_us", "cpu.max"),
    ("memory", "memory.limit_in_bytes", "memory.max"),
    ("pids", "pids.max", "pids.max"),
];

/// Java ignores all v1 cgroups unless it finds these controllers in the mount table too.
const NEEDED_BY_JAVA: [&str; 2] = ["cpuacct", "cpuset"];

/// The /proc/cgroups of a host with only v2. From Linux 6.12, the real file omits a controller whose v1 code
/// is not built in, and a Java that relies on the file then ignores the caps.
const V2_CONTROLLERS: &str = "#subsys_name\thierarchy\tnum_cgroups\tenabled\ncpuset\t0\t1\t1\ncpu\t0\t1\t1\n\
                              cpuacct\t0\t1\t1\nblkio\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n";

/// The detached mounts of a Run's cgroups.
pub struct CgroupView {
    unified: OwnedFd,
    /// The v1 hierarchies. There are none on a host with only v2.
    legacy: Vec<Hierarchy>,
}

/// One v1 hierarchy.
struct Hierarchy {
    /// Its controllers, with commas between them.
    controllers: String,
    tree: OwnedFd,
    /// Whether the cgroup is the Run's own. Otherwise it is the daemon's, and its contents must be hidden.
    is_own: bool,
}

impl CgroupView {
    /// Clones the cgroups' folders. This must happen before the pivot.
    pub fn open(cgroup: &OuterCgroup) -> Result<Self> {
        let clone = |dir: &str| read_only_clone(dir).with_context(|| format!("bind {dir}"));
        let mut legacy = Vec::new();
        if !cgroup.legacy_dirs.is_empty() {
            // Each line is ID:CONTROLLERS:PATH.
            let memberships = fs::read_to_string("/proc/self/cgroup")?;
            for (controllers, path) in
                memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
            {
                let own = controllers.split(',').find_map(|name| cgroup.legacy_dirs.get(name));
                let needed = controllers.split(',').find(|name| NEEDED_BY_JAVA.contains(name));
                let tree = match (own, needed) {
                    (Some(dir), _) => Some(clone(dir)?),
                    // In a container, the daemon's cgroup may be the top of the mount. On some hosts the
                    // hierarchy is not mounted at all.
                    (None, Some(name)) => clone(&format!("{TOP}/{name}{path}"))
                        .or_else(|_| clone(&format!("{TOP}/{name}")))
                        .ok(),
                    (None, None) => None,
                };
                let (controllers, is_own) = (controllers.into(), own.is_some());
                legacy.extend(tree.map(|tree| Hierarchy { controllers, tree, is_own }));
            }
        }
        Ok(Self { unified: clone(&cgroup.dir)?, legacy })
    }

    /// Mounts the view. /proc must be mounted, and /sys must still be writable.
    pub fn mount(&self) -> Result<()> {
        if self.legacy.is_empty() {
            sysfs::attach(&self.unified, TOP)?;
            if Path::new("/proc/cgroups").exists() {
                sysfs::cover_file("/proc/cgroups", |new| fs::write(new, V2_CONTROLLERS))?;
            }
            return CAP_FILES.into_iter().try_for_each(|(_, _, file)| show_workloads_file(TOP, file));
        }

        sysfs::attach(&self.unified, &format!("{TOP}/unified"))?;
        for Hierarchy { controllers, tree, is_own } in &self.legacy {
            let folder = format!("{TOP}/{controllers}");
            sysfs::attach(tree, &folder)?;
            if !is_own {
                sysfs::hide_folder(folder.as_ref()).with_context(|| format!("hide {folder}"))?;
            }
            for name in controllers.split(',').filter(|name| name != controllers) {
                symlink(controllers, format!("{TOP}/{name}"))?;
            }
        }
        CAP_FILES
            .into_iter()
            .try_for_each(|(controller, file, _)| show_workloads_file(&format!("{TOP}/{controller}"), file))
    }
}

/// Covers a file of the outer cgroup with a symlink to the same file in `workload`. A bind mount of that file
/// would add a cgroup mount to the mount table, which runtimes would mistake for the whole hierarchy.
fn show_workloads_file(folder: &str, file: &str) -> Result<()> {
    sysfs::cover_file(&format!("{folder}/{file}"), |new| symlink(format!("workload/{file}"), new))
}
