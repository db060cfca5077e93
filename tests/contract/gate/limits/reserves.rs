//! Tests of the capacity reserves, which keep one ordinary user from taking the whole host.

use std::process::Command as Process;

use sandboxd_tests::*;
use tonic::Code;

use super::*;

/// Creates Runs until the host is full, and returns them. Panics if 12 Runs have not filled it.
async fn fill_host(client: &Client, caps: Caps) -> Vec<TestRun> {
    let mut runs = Vec::new();
    loop {
        match client.create(CreateRunRequest { caps: Some(caps), ..Default::default() }).await {
            Ok(run) => runs.push(run),
            full => {
                assert_refused(full, Code::ResourceExhausted, "HOST_FULL");
                return runs;
            }
        }
        assert!(runs.len() < 12, "the host never filled up");
    }
}

async fn assert_another_user_and_root_get_a_run(daemon: &Daemon) {
    daemon.run().await;
    daemon.client_as(BOB).create(Default::default()).await.unwrap();
}

#[tokio::test]
async fn one_user_leaves_a_run_for_another_user_and_one_for_an_admin_through_a_restart() {
    let mut daemon = Daemon::with_config("capacity.max_runs = 8\nprofiles.default.disk = '32M'");
    assert_eq!(fill_host(&daemon.client_as(ALICE), Caps::default()).await.len(), 6);
    daemon.kill();
    daemon.restart();
    let one_more = daemon.client_as(ALICE).create(Default::default()).await;
    let status = assert_refused(one_more, Code::ResourceExhausted, "HOST_FULL");
    assert!(error_detail(&status, "limit") == "reserve" && retry_delay(&status).is_some(), "{status}");

    assert_eq!(fill_host(&daemon.client_as(BOB), Caps::default()).await.len(), 1);
    assert_eq!(fill_host(&daemon.client_as(CAROL), Caps::default()).await.len(), 0);
    daemon.run().await;
}

#[tokio::test]
async fn a_warm_pool_gives_nobody_the_reserve() {
    let pool = format!("profiles.default = {{ disk = '32M', warm = 2, backend = '{}' }}", backend());
    let daemon = Daemon::with_config(&format!("capacity.max_runs = 3\n{pool}"));
    eventually("the pool has a sandbox", async || daemon.log().contains("ready")).await;
    assert_eq!(fill_host(&daemon.client_as(ALICE), Caps::default()).await.len(), 2);
    daemon.client_as(BOB).create(Default::default()).await.unwrap();
}

#[tokio::test]
async fn large_memory_caps_do_not_take_the_reserve() {
    // The overcommit factor is chosen so that the host has room for eight Runs of the default profile.
    let host_mib = (rustix::system::sysinfo().totalram >> 20) as f64;
    let overcommit = (if on_microvm() { 912.0 } else { 512.0 } * 8.25) / host_mib;
    let profile = format!("profiles.default = {{ disk = '32M', backend = '{}' }}", backend());
    let daemon = Daemon::with_config(&format!("capacity.memory_overcommit = {overcommit}\n{profile}"));
    let alice = daemon.client_as(ALICE);
    for mib in [1024, 512] {
        fill_host(&alice, Caps { memory_bytes: Some(mib * MIB), ..Default::default() }).await;
    }
    assert_another_user_and_root_get_a_run(&daemon).await;
}

#[tokio::test]
async fn neither_disk_caps_nor_snapshots_take_the_reserve() {
    // A microVM's snapshot needs room for twice its RAM, which this disk does not have.
    let snapshots = if on_microvm() { 0 } else { 12 };
    isolate_mounts();
    let mut daemon = Daemon::with_config("profiles.default.disk = '32M'");
    let on_host = |daemon: &Daemon, script: &str| {
        let status = Process::new("sh").args(["-c", script]).current_dir(daemon.path("")).status();
        assert!(status.unwrap().success(), "{script}");
    };
    daemon.stop();
    on_host(&daemon, "truncate -s 640M small && mke2fs -qt ext4 -m 0 small && mount -o loop small state");
    daemon.restart();

    let alice = daemon.client_as(ALICE);
    let run = alice.create(Default::default()).await.unwrap();
    run.sh("head -c 16M /dev/urandom >data").await;
    for number in 0..snapshots {
        if let full @ Err(_) = run.snapshot(&format!("copy-{number}")).await {
            assert_refused(full, Code::ResourceExhausted, "HOST_FULL");
            break;
        }
    }
    for mib in [64, 32, 8] {
        fill_host(&alice, Caps { disk_bytes: Some(mib * MIB), ..Default::default() }).await;
    }
    assert_another_user_and_root_get_a_run(&daemon).await;

    for run in daemon.client().list().await {
        TestRun { client: daemon.client(), id: run.id }.destroy().await.unwrap();
    }
    daemon.stop();
    on_host(&daemon, "umount -l state");
}

/// Moves this thread, and every process that it starts, into a private mount namespace.
fn isolate_mounts() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    assert!(Process::new("mount").args(["--make-rprivate", "/"]).status().unwrap().success());
}
