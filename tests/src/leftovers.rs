//! Searches the host for anything that a daemon's Runs left behind: files, cgroups, uid leases, loop devices,
//! mounts and processes. It asks the kernel and not the daemon. `Daemon` runs this check after every test.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::scaled_secs;

/// Returns the daemon's root cgroup in each hierarchy, as its state directory records them. The cgroup v2
/// root comes first.
pub fn cgroup_roots(state_dir: &Path) -> Vec<PathBuf> {
    let record: serde_json::Value =
        serde_json::from_slice(&fs::read(state_dir.join("cgroups.json")).unwrap()).unwrap();
    let dirs = [&record["unified"]].into_iter().chain(record["legacy"].as_object().unwrap().values());
    dirs.map(|dir| dir.as_str().unwrap().into()).collect()
}

/// Asserts that nothing is left. It retries for a while, because the kernel frees a loop device in the
/// background.
pub fn assert_none(state_dir: &Path, daemon_pid: u32) {
    let started_at = Instant::now();
    loop {
        let found = find(state_dir, daemon_pid);
        if found.is_empty() {
            return;
        }
        assert!(started_at.elapsed() < scaled_secs(30), "left on the host: {found:#?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn find(state_dir: &Path, daemon_pid: u32) -> Vec<PathBuf> {
    let roots = cgroup_roots(state_dir);
    let state = state_dir.to_str().unwrap();
    let root_name = roots[0].file_name().unwrap().to_str().unwrap();
    let contains =
        |path: PathBuf, text: &str| fs::read_to_string(path).is_ok_and(|content| content.contains(text));

    let files =
        ["runs", "snapshots", "volumes", "library/trees", "library/layers", "library/steps", "library/work"]
            .into_iter()
            .flat_map(|dir| list(&state_dir.join(dir)));
    let cgroups = roots.iter().flat_map(|root| list(root)).filter(|path| path.is_dir());
    let leases = list("/run/sandboxd/uids".as_ref())
        .filter(|link| fs::read_link(link).is_ok_and(|to| to.starts_with(state)));
    let loop_devices =
        list("/sys/block".as_ref()).filter(|device| contains(device.join("loop/backing_file"), state));
    let mounts = [PathBuf::from(format!("/proc/{daemon_pid}/mountinfo"))]
        .into_iter()
        .filter(|table| contains(table.clone(), state));
    // Apart from its one fork server, a child of the daemon is a leftover even as a zombie. Other zombies are not:
    // an agent that outlived an earlier daemon is a child of init, which has to reap it.
    let fork_server = fork_server(daemon_pid);
    let processes = list("/proc".as_ref()).filter(|process| {
        (contains(process.join("status"), &format!("\nPPid:\t{daemon_pid}\n"))
            && Some(process) != fork_server.as_ref())
            || (contains(process.join("cgroup"), root_name)
                && !contains(process.join("status"), "\nState:\tZ"))
    });
    files.chain(cgroups).chain(leases).chain(loop_devices).chain(mounts).chain(processes).collect()
}

/// Returns the folder in /proc of the daemon's fork server, if that is alive.
pub fn fork_server(daemon_pid: u32) -> Option<PathBuf> {
    list("/proc".as_ref()).find(|process| {
        let status = fs::read_to_string(process.join("status")).unwrap_or_default();
        status.starts_with("Name:\tfork-server\n")
            && status.contains(&format!("\nPPid:\t{daemon_pid}\n"))
            && !status.contains("\nState:\tZ")
    })
}

fn list(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
