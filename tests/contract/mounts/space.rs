//! Tests that a Run cannot fill the filesystem behind a writable mount. Each test makes a small filesystem.

use std::path::PathBuf;
use std::process::Command as Process;

use sandboxd_tests::*;
use tempfile::TempDir;

use super::writable;

/// An ext4 filesystem of 256 MiB with 8,192 inodes. Only this thread and its child processes see the mount.
struct SmallDisk(TempDir);

impl SmallDisk {
    /// Makes and mounts the filesystem. Call this before starting the daemon, which must inherit the mount.
    fn mount() -> Self {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
        let disk = Self(scratch_dir());
        disk.sh(
            "mount --make-rprivate / && truncate -s 256M image && mke2fs -qt ext4 -m 0 -b 4096 -N 8192 image",
        );
        disk.sh("mkdir disk && mount -o loop image disk");
        disk
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("disk")
    }

    #[track_caller]
    fn sh(&self, script: &str) {
        let status = Process::new("sh").args(["-c", script]).current_dir(self.0.path()).status().unwrap();
        assert!(status.success(), "{script}");
    }

    /// Creates a Run with this filesystem as its workspace. It is a jail, because a microVM has no writable
    /// mounts.
    async fn run(&self, daemon: &Daemon) -> TestRun {
        let mounts = vec![writable(&self.path(), "/workspace")];
        let request = CreateRunRequest { backend: Backend::Jail.into(), mounts, ..Default::default() };
        daemon.client().create(request).await.unwrap()
    }

    fn free_bytes(&self) -> i64 {
        let space = rustix::fs::statvfs(self.path()).unwrap();
        (space.f_bavail * space.f_frsize) as i64
    }

    #[track_caller]
    fn assert_has_room(&self) {
        let (bytes, inodes) = (self.free_bytes(), rustix::fs::statvfs(self.path()).unwrap().f_ffree);
        assert!(bytes > MIB && inodes > 10, "{bytes} bytes and {inodes} inodes are free");
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Process::new("umount").arg("--lazy").arg(self.path()).status();
    }
}

/// Returns a Python program that runs `setup` and then repeats `step` to fill the disk. It pauses between
/// steps, so that the outcome does not depend on how busy the machine is. It stops when the disk is full.
fn fill_command(setup: &str, step: &str) -> Command {
    let program = format!(
        "import mmap, os, time\nM = 1 << 20\nfile = os.open('file', os.O_RDWR | os.O_CREAT)\n{setup}\n\
         for n in range(300):\n    {step}\n    time.sleep(0.005)"
    );
    argv(&["python3", "-c", &program])
}

const WRITE: &str = "os.write(file, bytes(M))";

async fn assert_ended_for_its_mount(run: &TestRun) {
    eventually("the Run has ended", async || run.get().await.unwrap().state() != RunState::Running).await;
    let ended = run.get().await.unwrap();
    assert!(ended.end_cause() == EndCause::MountFull && ended.end_reason.contains("/workspace"), "{ended:?}");
}

#[tokio::test]
async fn a_run_is_ended_before_it_fills_the_filesystem_in_any_way() {
    let _lock = lock_for_heavy_load().await;
    let (disk, daemon) = (SmallDisk::mount(), Daemon::start());
    for (setup, step) in [
        ("", WRITE),
        ("os.unlink('file')", WRITE),
        ("", "os.posix_fallocate(file, n * M, M)"),
        ("os.truncate(file, 300 * M); view = mmap.mmap(file, 0)", "view[n * M:n * M + M] = bytes(M)"),
        ("", "[open(f'{n}-{k}', 'w').close() for k in range(30)]"),
        ("", "[os.symlink('a', f'{n}-{k}') for k in range(30)]"),
    ] {
        let run = disk.run(&daemon).await;
        let outcome = run.exec(fill_command(setup, step)).await;
        assert_eq!(outcome.result.ending(), Ending::Lost, "{step}: {outcome:?}");
        assert!(outcome.result.message.contains("/workspace"), "{outcome:?}");
        assert_ended_for_its_mount(&run).await;
        disk.assert_has_room();
        run.destroy().await.unwrap();
        disk.sh("find disk -mindepth 1 -delete");
        eventually("the space is free again", async || disk.free_bytes() > 200 * MIB).await;
    }
}

#[tokio::test]
async fn one_fallocate_cannot_take_the_reserve() {
    let (disk, daemon) = (SmallDisk::mount(), Daemon::start());
    let run = disk.run(&daemon).await;
    run.sh("fallocate -l 100M fits && fallocate -l 20M /tmp/own && fallocate -p -l 1G fits && fallocate -l 100M fits")
        .await;
    run.sh("! fallocate -l 1G large && touch kept && ! fallocate -n -l 1G kept").await;
    let reserve_by_ioctl = "import fcntl, struct
try: fcntl.ioctl(open('kept', 'w'), 0x4030582a, struct.pack('hhqq24x', 0, 0, 0, 1 << 30))
except OSError as error: print(error.errno)";
    assert_eq!(run.python(reserve_by_ioctl).await, "95");
    assert!(disk.free_bytes() > 100 * MIB);
    // The agent itself calls `fallocate` to discard output that it does not keep, and that must still work.
    run.sh("head -c 30M /dev/zero").await;
}

#[tokio::test]
async fn a_run_is_not_ended_for_what_others_write() {
    let _lock = lock_for_heavy_load().await;
    let (disk, daemon) = (SmallDisk::mount(), Daemon::start());
    let (idle, modest, greedy) = (disk.run(&daemon).await, disk.run(&daemon).await, disk.run(&daemon).await);
    let logger = modest.start(shell("while echo a >>log; do sleep 0.02; done")).await;
    greedy.exec(fill_command("", WRITE)).await;
    assert_ended_for_its_mount(&greedy).await;
    assert_eq!(modest.cancel(&logger).await.ending(), Ending::Canceled);
    modest.sh("echo a >>log").await;

    disk.sh("! head -c 300M /dev/zero >disk/hosts 2>/dev/null");
    // This gives the agent time to see the full disk several times.
    tokio::time::sleep(scaled_secs(1)).await;
    idle.sh("rm hosts file && head -c 10M /dev/zero >own").await;
}

#[tokio::test]
async fn the_configured_reserve_is_kept_while_the_daemon_is_down() {
    let _lock = lock_for_heavy_load().await;
    let (disk, mut daemon) = (SmallDisk::mount(), Daemon::with_config("capacity.mount_reserve = '32M'"));
    let run = disk.run(&daemon).await;
    run.start(fill_command("while not os.path.exists('go'): time.sleep(0.01)", WRITE)).await;
    daemon.kill();
    disk.sh("touch disk/go");
    eventually("the Run is dead", async || daemon.is_dead(&run)).await;
    disk.assert_has_room();
    assert!(disk.free_bytes() < 32 * MIB);
    daemon.restart();
    assert_ended_for_its_mount(&run.with_client(daemon.client())).await;
}

#[tokio::test]
async fn one_run_after_another_cannot_fill_the_filesystem() {
    let _lock = lock_for_heavy_load().await;
    let (disk, daemon) = (SmallDisk::mount(), Daemon::start());
    // The smallest reserve is about 12 MiB, so with 20 MiB free the disk is nearly full but can still be
    // mounted.
    disk.sh(&format!("fallocate -l {} disk/hosts", disk.free_bytes() - 20 * MIB));
    let run = disk.run(&daemon).await;
    run.sh("head -c 4M /dev/zero >modest").await;
    run.exec(fill_command("", WRITE)).await;
    assert_ended_for_its_mount(&run).await;
    disk.assert_has_room();

    let mounts = vec![writable(&disk.path(), "/workspace")];
    let request = CreateRunRequest { backend: Backend::Jail.into(), mounts, ..Default::default() };
    let status =
        assert_refused(daemon.client().create(request).await, tonic::Code::ResourceExhausted, "HOST_FULL");
    assert!(status.message().contains("capacity.mount_reserve"), "{status}");
}

#[tokio::test]
async fn a_dry_run_is_refused_like_the_real_request_when_the_reserve_is_not_free() {
    let (disk, daemon) = (SmallDisk::mount(), Daemon::start());
    let mut runs = daemon.client().runs();
    let request = |dry_run| CreateRunRequest {
        backend: Backend::Jail.into(),
        mounts: vec![writable(&disk.path(), "/workspace")],
        dry_run,
        ..Default::default()
    };
    runs.create_run(request(true)).await.unwrap();

    // The smallest reserve is about 12 MiB.
    disk.sh(&format!("fallocate -l {} disk/hosts", disk.free_bytes() - 6 * MIB));
    for dry_run in [true, false] {
        let outcome = runs.create_run(request(dry_run)).await;
        let status = assert_refused(outcome, tonic::Code::ResourceExhausted, "HOST_FULL");
        assert!(status.message().contains("capacity.mount_reserve"), "{status}");
    }
}

#[tokio::test]
async fn writes_to_a_mount_are_not_blamed_on_the_runs_own_disk() {
    let disk = SmallDisk::mount();
    let daemon = Daemon::start();
    let request = CreateRunRequest {
        backend: Backend::Jail.into(),
        mounts: vec![writable(&disk.path(), "/workspace")],
        caps: Some(Caps { disk_bytes: Some(16 * MIB), ..Default::default() }),
        ..Default::default()
    };
    let run = daemon.client().create(request).await.unwrap();
    let outcome =
        run.exec(shell("head -c 20M /dev/zero >big || exit 2; head -c 1 /dev/zero >/dev/full")).await;
    assert_eq!((outcome.result.exit_code, &outcome.result.hint[..]), (Some(1), ""));
}
