//! Tests of when a microVM template is built, rebuilt and removed.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use sandboxd_tests::*;
use tempfile::TempDir;

use crate::daemon;
use crate::setup::run_in_private_daemon;

fn config(dir: &TempDir, more: &str) -> String {
    format!("[microvm]\ntemplate_dir = '{}/templates'\n{more}", dir.path().display())
}

fn templates(dir: &TempDir) -> Vec<PathBuf> {
    fs::read_dir(dir.path().join("templates"))
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn boots(daemon: &Daemon) -> usize {
    daemon.log().matches("booted").count()
}

#[tokio::test]
async fn runs_that_come_together_and_after_a_restart_share_one_boot_and_a_damaged_template_is_replaced() {
    let dir = scratch_dir();
    let mut daemon = daemon(&config(&dir, ""));
    join_all([(); 3].map(|()| daemon.run())).await;
    daemon.stop();
    daemon.restart();
    daemon.run().await.sh("true").await;
    assert_eq!((boots(&daemon), templates(&dir).len()), (1, 1));

    // Firecracker refuses a zeroed `state` file, but it loads a zeroed `memory` file.
    for (name, expected) in [("state", 2), ("memory", 3)] {
        let path = templates(&dir)[0].join(name);
        let length = path.metadata().unwrap().len();
        fs::remove_file(&path).and_then(|()| File::create(&path)?.set_len(length)).unwrap();
        daemon.run().await.sh("true").await;
        assert_eq!((boots(&daemon), templates(&dir).len()), (expected, 1), "{name}");
    }
}

#[tokio::test]
async fn a_template_is_pruned_when_it_is_one_too_many_or_long_unused_and_its_runs_carry_on() {
    let dir = scratch_dir();
    let mut daemon = daemon(&config(&dir, "max_templates = 1"));
    let first = daemon.run().await;
    let oldest = templates(&dir);
    daemon.run_with(Caps { disk_bytes: Some(16 * MIB), ..Default::default() }).await;
    assert!(templates(&dir).len() == 1 && templates(&dir) != oldest);

    let two_days_ago = SystemTime::now() - Duration::from_secs(2 * 24 * 3600);
    File::open(&templates(&dir)[0]).and_then(|folder| folder.set_modified(two_days_ago)).unwrap();
    let foreign = dir.path().join("templates/someones-notes");
    fs::create_dir(&foreign).unwrap();
    daemon.stop();
    daemon.restart();
    eventually("it is pruned", async || templates(&dir) == [foreign.clone()]).await;
    assert_eq!(first.with_client(daemon.client()).python("print(6 * 7)").await, "42");
}

#[tokio::test]
async fn a_kill_in_the_middle_of_a_boot_leaves_nothing() {
    let dir = scratch_dir();
    let mut daemon = daemon(&config(&dir, ""));
    let client = daemon.client();
    let creating = tokio::spawn(async move { client.create(Default::default()).await.is_err() });
    let events = daemon.cgroups()[0].join("cgroup.events");
    eventually("it boots", async || fs::read_to_string(&events).unwrap().contains("populated 1")).await;
    daemon.kill();
    assert!(creating.await.unwrap() && templates(&dir).len() == 1);
    daemon.restart();
    daemon.assert_no_leftovers();
    eventually("the half-made template is gone", async || templates(&dir).is_empty()).await;
}

/// Each change is made in a private daemon's own mount namespace, so it affects only that daemon.
#[test]
fn a_template_is_made_again_when_anything_that_went_into_it_changes() {
    let dir = scratch_dir();
    let guest = guest_dir();
    let replace = |path: &str| format!("cp --sparse=always {path} copy && mount --bind copy {path}");
    let changes = [
        (String::new(), 1),
        (String::new(), 1),
        (replace(guest.join("images/base.ext4").to_str().unwrap()), 2),
        (replace(guest.join("vmlinux").to_str().unwrap()), 3),
        (replace("$(command -v firecracker)"), 4),
        ("sed 's/^stepping.*/stepping : 99/' /proc/cpuinfo >copy && mount --bind copy /proc/cpuinfo".into(), 5),
        // This changes a message in the agent, which is embedded in the daemon's binary.
        (r#"sed 's/is started by sandboxd/IS started by sandboxd/' "$1" >copy && chmod +x copy && mount --bind copy "$1""#.into(), 6),
    ];
    for (change, expected) in changes {
        let (status, stderr) = run_in_private_daemon(&dir, &config(&dir, ""), &change);
        assert_eq!((status, templates(&dir).len()), (0, expected), "{change}: {stderr}");
        let _ = fs::remove_file(dir.path().join("copy"));
    }
}
