//! Tests that a Run on a small state disk either keeps the space that it was promised, or ends with a typed
//! reason.

use std::os::unix::fs::MetadataExt;

use sandboxd_tests::images::{ImageWorkspace, request_for_image};

use super::full_disk::{FILL_DISK, on_host};
use super::kept_output::exec_as_sdk;
use super::*;

/// A script that removes the files that [`FILL_DISK`] made.
const FREE_DISK: &str = "rm state/filler state/rest; sync -f state";
/// A script that writes a file, drops it from the page cache, and checks what really reached the disk.
const WRITE_AND_READ_BACK: &str = "yes | head -c 20M >file; sync file; dd if=file iflag=nocache count=0 status=none; \
                                   yes | head -c 20M | cmp - file && echo same; true";

/// A daemon whose state directory is a filesystem of its own, which is mounted in a private mount namespace.
/// It has 400 MiB by default.
struct SmallDiskDaemon(Daemon);

impl SmallDiskDaemon {
    fn start(config: &str) -> Self {
        Self::with_size("400M", config)
    }

    /// The filesystem is in a sparse file, so a larger `size` takes little more of this machine's disk.
    fn with_size(size: &str, config: &str) -> Self {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
        let mut daemon = Daemon::with_config(&format!("profiles.default.disk = '32M'\n{config}"));
        daemon.stop();
        on_host(&daemon, &format!("mount --make-rprivate / && truncate -s {size} small"));
        on_host(
            &daemon,
            "mke2fs -qt ext4 -b 4096 -m 0 -J size=16 small && mount -o loop,noinit_itable small state",
        );
        daemon.restart();
        Self(daemon)
    }
}

impl Drop for SmallDiskDaemon {
    fn drop(&mut self) {
        let listed = String::from_utf8(self.0.cli(&["ls", "-q"]).output().unwrap().stdout).unwrap();
        self.0.cli(&["rm"]).args(listed.lines()).output().unwrap();
        self.0.stop();
        on_host(&self.0, "umount -l state");
    }
}

/// Starts a call that waits for a line on stdin before it writes. It must be started early, because no call
/// can start on a full disk.
async fn start_writer(run: &TestRun) -> String {
    run.start(Command { open_stdin: true, ..shell(&format!("read line; {WRITE_AND_READ_BACK}")) }).await
}

#[tokio::test]
async fn a_pulled_image_is_evicted_when_a_run_needs_its_space_but_not_by_a_dry_run() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry("image(layer(file('data', b'x' * (40 << 20))))");
    let daemon = &SmallDiskDaemon::with_size("1G", "").0;
    let pulled = daemon.client().create(request_for_image("127.0.0.1:5000/a:latest")).await.unwrap();
    pulled.destroy().await.unwrap();
    eventually("its disk is gone", async || daemon.path("state/runs").read_dir().unwrap().count() == 0).await;
    // The daemon keeps 256 MiB free, so this leaves too little for a disk of 32 MiB.
    on_host(
        daemon,
        "sync -f state; fallocate -l $(($(df -BM --output=avail state | tr -dc 0-9) - 264))M state/filler",
    );
    let dry_run = daemon.cli(&["create", "--dry-run"]).output().unwrap();
    assert!(dry_run.status.success(), "{dry_run:?}");
    assert_eq!(daemon.image(&["ls", "-q"]), "127.0.0.1:5000/a:latest");
    daemon.run().await;
    assert_eq!(daemon.image(&["ls", "-q"]), "");
}

#[tokio::test]
async fn a_run_can_use_its_disk_while_something_else_has_filled_the_state_disk() {
    let _lock = lock_for_heavy_load().await;
    // In the second round the Run's disk begins sparse, like one from an older release. The daemon allocates
    // it when it adopts the Run.
    for first_config in ["", "capacity.disk_overcommit = 100"] {
        let SmallDiskDaemon(daemon) = &mut SmallDiskDaemon::start(first_config);
        let mut run = daemon.run().await;
        if !first_config.is_empty() {
            daemon.stop();
            daemon.configure("");
            daemon.restart();
            run = run.with_client(daemon.client());
            run.sh("true").await;
        }
        let call = start_writer(&run).await;
        on_host(daemon, FILL_DISK);
        run.write_stdin(&call, "\n", None, true).await.unwrap();
        assert_eq!(run.wait(&call).await.success(), "same");
        on_host(daemon, FREE_DISK);
        assert_eq!(run.get().await.unwrap().state(), RunState::Running);
    }
}

#[tokio::test]
async fn an_overcommitted_run_that_loses_writes_ends_with_a_typed_reason_and_an_idle_run_survives() {
    let _lock = lock_for_heavy_load().await;
    for is_adopted in [false, true] {
        let SmallDiskDaemon(daemon) = &mut SmallDiskDaemon::start("capacity.disk_overcommit = 100");
        let (mut run, mut idle) = (daemon.run().await, daemon.run().await);
        let call = start_writer(&run).await;
        idle.sh("echo kept >file; sync -f file").await;
        if is_adopted {
            daemon.kill();
            daemon.restart();
            (run, idle) = (run.with_client(daemon.client()), idle.with_client(daemon.client()));
        }
        on_host(daemon, FILL_DISK);
        run.write_stdin(&call, "\n", None, true).await.unwrap();
        let result = run.wait(&call).await.result;
        assert!(result.ending() == Ending::Lost && result.message.contains("state disk"), "{result:?}");

        on_host(daemon, FREE_DISK);
        eventually("it is lost", async || run.get().await.unwrap().state() == RunState::Lost).await;
        assert_eq!(run.get().await.unwrap().end_cause(), EndCause::StateDiskFull);
        let status = assert_refused(run.try_exec(shell("true")).await, Code::FailedPrecondition, "RUN_ENDED");
        assert_eq!(error_detail(&status, "cause"), "STATE_DISK_FULL");
        assert_eq!(idle.sh("cat file").await, "kept");
    }
}

#[tokio::test]
async fn a_tool_call_whose_writes_were_lost_does_not_succeed() {
    let _lock = lock_for_heavy_load().await;
    let kit = McpKit::create();
    let SmallDiskDaemon(daemon) =
        &SmallDiskDaemon::start(&format!("capacity.disk_overcommit = 100\n{}", payments_config(&kit, "")));
    let session = daemon.session("payments").await;
    // Otherwise the server's earlier writes could be lost while the disk is being filled, before the call.
    session.call("shell", serde_json::json!({ "line": "sync -f /tmp" })).await.unwrap();
    // The gap is large enough to record the call, but too small for the file that the call writes.
    on_host(daemon, &format!("fallocate -l 18M state/gap; {FILL_DISK}; rm state/gap; sync -f state"));
    let arguments = serde_json::json!({ "line": format!("cd /tmp; {WRITE_AND_READ_BACK}") });
    let response = session.call("shell", arguments).await.unwrap();
    assert_eq!(response.ending(), ToolEnding::Lost, "{response:?}");
    on_host(daemon, FREE_DISK);
}

#[tokio::test]
async fn kept_output_leaves_room_for_runs() {
    let _lock = lock_for_heavy_load().await;
    let SmallDiskDaemon(daemon) =
        &SmallDiskDaemon::start("keys.output = '32M'\nprofiles.default.output = '32M'");
    let run = daemon.run().await;
    for key in 0..6 {
        let response = exec_as_sdk(&run, &key.to_string(), "yes | head -c 30M").await;
        assert_eq!(response.call.unwrap().result.unwrap().exit_code, Some(0));
    }
    assert!(fs::metadata(daemon.path("state/sandboxd.db")).unwrap().len() <= 128 << 20);
    // Each Run needs the space that the previous Run has just freed.
    for _ in 0..3 {
        let second = daemon.run().await;
        assert_eq!(second.sh(WRITE_AND_READ_BACK).await, "same");
        second.destroy().await.unwrap();
    }
}

#[tokio::test]
async fn a_pooled_sandbox_takes_little_space_on_a_small_state_disk() {
    let daemon = SmallDiskDaemon::start("profiles.default.warm = 1");
    let ready_disk = || {
        let (log, runs) = (daemon.0.log(), daemon.0.path("state/runs"));
        let mut ids = std::fs::read_dir(&runs).unwrap().map(|run| run.unwrap().file_name());
        let id = ids.find(|id| log.contains(&format!("ready sandbox={}", id.display())))?;
        runs.join(id).join("disk").metadata().ok()
    };
    eventually("the pool has a sandbox", async || ready_disk().is_some()).await;
    let disk = ready_disk().unwrap();
    assert!(disk.blocks() * 512 < disk.len() / 2, "{disk:?}");
}

#[tokio::test]
async fn a_run_gets_the_space_that_a_pool_has_allocated() {
    let config =
        "profiles.default.max.disk = '32G'\nprofiles.pooled = { backend = 'jail', disk = '1G', warm = 2 }";
    let SmallDiskDaemon(daemon) = &SmallDiskDaemon::with_size("24G", config);
    let free_mib = || {
        let space = rustix::fs::statvfs(daemon.path("state")).unwrap();
        (space.f_bavail * space.f_frsize) as i64 / MIB
    };
    eventually("the pool has allocated both disks", async || free_mib() < 22 * 1024).await;

    let caps = Caps { disk_bytes: Some((free_mib() + 1024) * MIB), ..Default::default() };
    let request = CreateRunRequest { backend: Backend::Jail.into(), caps: Some(caps), ..Default::default() };
    daemon.client().create(request).await.unwrap().sh("true").await;
}

#[tokio::test]
async fn a_volume_counts_once_against_the_hosts_disk_until_its_last_run_ends() {
    let SmallDiskDaemon(daemon) = &SmallDiskDaemon::with_size("1G", "");
    let create = async |name: &str| {
        let (name, target, size_bytes) = (name.into(), "/data".into(), Some(400 * MIB));
        let volumes = vec![Volume { name, target, size_bytes, read_only: false }];
        let request = CreateRunRequest { backend: Backend::Jail.into(), volumes, ..Default::default() };
        daemon.client().create(request).await
    };
    for run in [create("first").await.unwrap(), create("first").await.unwrap()] {
        assert_refused(create("second").await, Code::ResourceExhausted, "HOST_FULL");
        run.destroy().await.unwrap();
    }
    eventually("the space is free again", async || create("second").await.is_ok()).await;
}
