//! Finds or creates the daemon's root cgroup, which is the parent of its Runs' cgroups. This runs once, at
//! startup.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{CONTROLLERS, Cgroup, children, read};
use crate::fingerprint;
use crate::state_dir::StateDir;

/// The file in the state directory that records where the root cgroup is.
const ROOT_RECORD_FILE: &str = "cgroups.json";
const UNIFIED_MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

impl Cgroup {
    /// Opens the daemon's root cgroup. A new root is made under `parent`, which is a path within the cgroup
    /// trees, or by default under the daemon's own cgroup. On v2, an ancestor is used if the daemon's own
    /// cgroup cannot give its children the controllers.
    pub fn open_root(state: &StateDir, parent: Option<&Path>) -> Result<Self> {
        // A restarted daemon may be in a different cgroup, but its Runs are still under the recorded root.
        let record = state.path().join(ROOT_RECORD_FILE);
        if let Some(earlier) =
            fs::read(&record).ok().and_then(|json| serde_json::from_slice::<Self>(&json).ok())
        {
            if earlier.dirs().any(|dir| !children(dir).is_empty()) {
                return Ok(earlier);
            }
            earlier.remove_if_unused();
        }

        let (mut base, unified_mount) = locate(parent)?;
        if base.is_v2() {
            base.unified = delegating_parent(&base.unified, &unified_mount, parent.is_some())?;
        }
        let root = base.child(&format!("sandboxd-{}", fingerprint(state.path())));
        fs::write(&record, serde_json::to_vec(&root)?)
            .with_context(|| format!("write {}", record.display()))?;
        root.create()?;
        if root.is_v2() {
            enable_controllers(&root.unified)?;
        }
        Ok(root)
    }

    pub fn remove_if_unused(&self) {
        for dir in self.dirs() {
            // The kernel refuses to remove the cgroup while it has a Run's cgroup in it.
            let _ = fs::remove_dir(dir);
        }
    }
}

/// Describes which kind of cgroups this host has, or fails with what it lacks.
pub fn describe_host() -> Result<&'static str> {
    Ok(if locate(None)?.0.is_v2() { "v2" } else { "hybrid: v1 controllers beside a v2 tree" })
}

/// Returns the cgroup at `path`, or by default this process's own cgroup, and the mount point of the v2 tree.
fn locate(path: Option<&Path>) -> Result<(Cgroup, PathBuf)> {
    let memberships = fs::read_to_string("/proc/self/cgroup")?;
    // Each line is ID:CONTROLLERS:PATH. In the line for the v2 tree, CONTROLLERS is empty.
    let dir_in = |mount_point: &Path, mount_root: &Path, controller: &str| {
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
        });
        Some(mount_point.join(path.or(own)?.strip_prefix(mount_root).ok()?))
    };

    let is_v2 =
        |mount: &&Path| rustix::fs::statfs(*mount).is_ok_and(|fs| fs.f_type == libc::CGROUP2_SUPER_MAGIC);
    let unified_mount = UNIFIED_MOUNTS.map(Path::new).into_iter().find(is_v2);
    let unified_mount = unified_mount
        .context("no cgroup v2 tree is mounted; boot with systemd.unified_cgroup_hierarchy=1")?;
    let unified =
        dir_in(unified_mount, "/".as_ref(), "").context("this process is in no cgroup of the v2 tree")?;
    let mut cgroup = Cgroup { unified, legacy: Default::default() };
    if !lists_controllers(unified_mount, "cgroup.controllers") {
        let mountinfo = fs::read("/proc/self/mountinfo").context("read /proc/self/mountinfo")?;
        let mountinfo = String::from_utf8_lossy(&mountinfo);
        for controller in CONTROLLERS {
            let dir = mountinfo
                .lines()
                .filter_map(|line| legacy_mount(line, controller))
                .find_map(|(mount_point, mount_root)| dir_in(mount_point, mount_root, controller))
                .context("the cpu, memory and pids controllers must all be v2 or all be v1; enable or delegate them")?;
            cgroup.legacy.insert(controller.into(), dir);
        }
    }
    Ok((cgroup, unified_mount.into()))
}

/// If a line of /proc/self/mountinfo describes the v1 tree of `controller`, returns the mount point and the
/// path of the cgroup that is mounted there.
fn legacy_mount<'a>(line: &'a str, controller: &str) -> Option<(&'a Path, &'a Path)> {
    // The line is `ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS [TAGS] - TYPE SOURCE FILESYSTEM_OPTIONS`.
    let (mount, filesystem) = line.split_once(" - ")?;
    let [_, _, _, root, mount_point, ..] = Vec::from_iter(mount.split(' '))[..] else { return None };
    let ["cgroup", _, options, ..] = Vec::from_iter(filesystem.split(' '))[..] else { return None };
    options.split(',').any(|name| name == controller).then_some((Path::new(mount_point), Path::new(root)))
}

/// Returns a cgroup, at `wanted` or above it, whose children can use the controllers. A v2 cgroup can enable
/// controllers for its children only while it has no processes of its own. So if the daemon is alone in its
/// cgroup and no other was `configured`, this moves the daemon into a child cgroup.
fn delegating_parent(wanted: &Path, mount: &Path, configured: bool) -> Result<PathBuf> {
    let is_alone = read(wanted, "cgroup.procs").trim() == std::process::id().to_string();
    let parent = if configured {
        wanted
    } else if is_alone && lists_controllers(wanted, "cgroup.controllers") {
        let leaf = wanted.join("daemon");
        fs::create_dir_all(&leaf)
            .and_then(|()| fs::write(leaf.join("cgroup.procs"), "0"))
            .context("move to a leaf cgroup")?;
        wanted
    } else {
        // `wanted` lacks the controllers, or has other processes that the daemon must not move, as when it
        // was started from a shell. Use the nearest cgroup that has the controllers enabled for its children.
        let mut ancestors = wanted.ancestors().take_while(|dir| dir.starts_with(mount));
        ancestors.find(|dir| lists_controllers(dir, "cgroup.subtree_control")).unwrap_or(mount)
    };
    enable_controllers(parent)
        .context("set cgroup_root to an empty cgroup that has the cpu, memory and pids controllers")?;
    Ok(parent.into())
}

fn lists_controllers(dir: &Path, file: &str) -> bool {
    let listed = read(dir, file);
    CONTROLLERS.iter().all(|controller| listed.split_whitespace().any(|name| name == *controller))
}

fn enable_controllers(dir: &Path) -> Result<()> {
    if lists_controllers(dir, "cgroup.subtree_control") {
        return Ok(());
    }
    fs::write(dir.join("cgroup.subtree_control"), CONTROLLERS.map(|name| format!("+{name}")).join(" "))
        .with_context(|| format!("enable controllers in {}", dir.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_v1_tree_is_recognized_by_its_type_and_its_exact_controller() {
        let line =
            "35 26 0:30 /box /sys/fs/cgroup/cpu,cpuacct rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct";
        assert_eq!(
            legacy_mount(line, "cpu"),
            Some((Path::new("/sys/fs/cgroup/cpu,cpuacct"), Path::new("/box")))
        );
        for other in [
            "36 26 0:31 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset",
            "37 26 0:32 / /sys/fs/cgroup/cpu rw - tmpfs cgroup rw,cpu",
            "",
        ] {
            assert_eq!(legacy_mount(other, "cpu"), None, "{other}");
        }
    }
}
