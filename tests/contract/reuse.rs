//! Tests of what several sandboxes share or use in turn: the fork server, disk files and loop devices. The
//! corpus has the attempts to reach them from inside a Run.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, Signal, kill_process};
use sandboxd_tests::*;

const NO_SPARES: &str = "the disk of /var/tmp is too full, or is neither ext4 nor XFS";

async fn jail(daemon: &Daemon, hostname: &str) -> TestRun {
    let request =
        CreateRunRequest { backend: Backend::Jail.into(), hostname: hostname.into(), ..Default::default() };
    daemon.client().create(request).await.unwrap()
}

fn memory_map(pid: Pid) -> String {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap()
}

/// Returns whether `text` is anywhere in the writable memory of a process.
fn has_in_memory(pid: Pid, text: &str) -> bool {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    memory_map(pid).lines().filter(|line| line.contains(" rw")).any(|line| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).is_ok() && String::from_utf8_lossy(&bytes).contains(text)
    })
}

fn sockets(pid: Pid) -> HashSet<String> {
    let targets = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let targets = targets.filter_map(|entry| Some(fs::read_link(entry.path()).ok()?.to_str()?.to_owned()));
    targets.filter(|target| target.starts_with("socket:")).collect()
}

async fn destroy_and_remove(daemon: &Daemon, run: TestRun) {
    run.destroy().await.unwrap();
    let folder = daemon.path("state/runs").join(&run.id);
    eventually("the Run is removed", async || !folder.exists()).await;
}

/// Destroys jails until one has left a spare. Other tests can take much of the free space for a moment.
async fn make_spare(daemon: &Daemon) {
    let attempt = async || {
        destroy_and_remove(daemon, jail(daemon, "").await).await;
        spare_disks(daemon) == 1
    };
    eventually("a disk is kept", attempt).await;
}

fn spare_disks(daemon: &Daemon) -> usize {
    daemon.path("state/spare-disks").read_dir().unwrap().count()
}

#[tokio::test]
async fn an_agent_inherits_neither_an_earlier_plan_nor_the_fork_servers_socket() {
    let daemon = Daemon::start();
    let (earlier, later) = (jail(&daemon, "earlier-canary").await, jail(&daemon, "later").await);
    let (server, agent) = (daemon.fork_server_pid(), daemon.agent_or_vmm_pid(&later));
    for text in ["earlier-canary", &earlier.id] {
        assert!(has_in_memory(daemon.agent_or_vmm_pid(&earlier), text));
        assert!(!has_in_memory(server, text) && !has_in_memory(agent, text));
    }
    assert_eq!(sockets(server).len(), 1);
    assert!(sockets(server).is_disjoint(&sockets(agent)));
}

#[tokio::test]
async fn the_fork_server_is_replaced_when_it_dies_and_after_32_sandboxes() {
    let daemon = Daemon::start();
    let (first, killed) = (daemon.run().await, daemon.fork_server_pid());
    kill_process(killed, Signal::KILL).unwrap();
    assert_eq!(daemon.run().await.sh("echo second").await, "second");

    let replacement = daemon.fork_server_pid();
    for _ in 1..32 {
        jail(&daemon, "").await.destroy().await.unwrap();
    }
    assert_eq!(daemon.fork_server_pid(), replacement);
    jail(&daemon, "").await;
    assert!(![killed, replacement].contains(&daemon.fork_server_pid()));
    assert_eq!(first.sh("echo first").await, "first");
}

#[tokio::test]
async fn the_fork_server_exits_when_the_daemon_is_killed() {
    let mut daemon = Daemon::start();
    jail(&daemon, "").await;
    let status = format!("/proc/{}/status", daemon.fork_server_pid());
    daemon.kill();
    let is_alive = || fs::read_to_string(&status).is_ok_and(|status| !status.contains("\nState:\tZ"));
    eventually("the fork server exits", async || !is_alive()).await;
}

#[tokio::test]
async fn a_spare_disk_expires_and_is_removed_after_a_crash() {
    let mut daemon = Daemon::start();
    if !daemon.keeps_spare_disks() {
        return eprintln!("skipped: {NO_SPARES}");
    }
    make_spare(&daemon).await;
    eventually("the disk expires", async || spare_disks(&daemon) == 0).await;

    make_spare(&daemon).await;
    daemon.kill();
    daemon.restart();
    assert_eq!(spare_disks(&daemon), 0);
}

#[tokio::test]
async fn a_disk_that_is_still_mounted_is_not_given_to_another_jail() {
    let daemon = Daemon::start();
    if !daemon.keeps_spare_disks() {
        return eprintln!("skipped: {NO_SPARES}");
    }
    make_spare(&daemon).await;
    let earlier = jail(&daemon, "").await;
    let _mounted = File::open(format!("/proc/{}/root/workspace", daemon.agent_or_vmm_pid(&earlier))).unwrap();
    destroy_and_remove(&daemon, earlier).await;
    assert_eq!(spare_disks(&daemon), 0);
}

#[tokio::test]
async fn a_jail_does_not_see_the_io_counters_of_its_loop_device() {
    let daemon = Daemon::start();
    let script = "echo data >file; sync file; cat /sys/block/*/stat /sys/dev/block/*/stat";
    let counters = jail(&daemon, "").await.sh(script).await;
    assert_eq!(Vec::from_iter(counters.split_whitespace()), ["0"; 2 * 17]);
}
