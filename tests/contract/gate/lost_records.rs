//! Tests that a daemon whose database has lost synced records refuses to start, and destroys nothing.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command as Process, Stdio};

use super::*;

const DATABASE: &str = "state/sandboxd.db";
const WAL: &str = "state/sandboxd.db-wal";
/// A script that prints one line for each time that it has run.
const COUNT_EXECUTIONS: &str = "echo once >>count; cat count";

/// The contents of the database's files, by path. A file that does not exist has no entry.
type Files = BTreeMap<PathBuf, Vec<u8>>;

fn read_files(daemon: &Daemon) -> Files {
    let read = |path: PathBuf| fs::read(&path).ok().map(|bytes| (path, bytes));
    [DATABASE, WAL].map(|name| daemon.path(name)).into_iter().filter_map(read).collect()
}

fn write_files(daemon: &Daemon, files: &Files) {
    for name in [DATABASE, WAL] {
        let _ = fs::remove_file(daemon.path(name));
    }
    files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Asserts that the daemon refuses to start, and that it changes neither the database nor the Run. Its error
/// must contain `expected_error`, and must say how to accept the loss.
async fn assert_refuses_to_start(daemon: &Daemon, run: &TestRun, expected_error: &str) {
    let before = read_files(daemon);
    let mut command = Process::new(sandboxd());
    command.args(["serve", "--config=config.toml", "--state-dir=state", "--socket=socket"]);
    let mut process = command.current_dir(daemon.path("")).stderr(Stdio::piped()).spawn().unwrap();
    let serves = || daemon.cli(&["ls"]).output().unwrap().status.success();
    eventually("it exits or serves", async || process.try_wait().unwrap().is_some() || serves()).await;
    process.kill().unwrap();
    let output = process.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        stderr.contains(expected_error) && stderr.contains("state/accept-lost-records"),
        "{expected_error}: {stderr}"
    );
    assert_eq!(output.status.code(), Some(1));
    assert!(!daemon.is_dead(run));
    let after = read_files(daemon);
    assert!(before.iter().all(|(path, bytes)| after.get(path) == Some(bytes)), "{expected_error}");
}

/// Asserts that the command with the key `k` is replayed, and has run only once.
async fn assert_replayed(daemon: &Daemon, run: &TestRun) {
    let (outcome, is_repeat) =
        run.with_client(daemon.client()).exec_with_key("k", shell(COUNT_EXECUTIONS)).await.unwrap();
    assert_eq!((&outcome.success()[..], is_repeat), ("once", true));
}

#[tokio::test]
async fn a_stop_leaves_every_record_in_the_database_file() {
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    run.exec_with_key("k", shell(COUNT_EXECUTIONS)).await.unwrap();
    daemon.stop();
    fs::remove_file(daemon.path(WAL)).unwrap();
    daemon.restart();
    assert_replayed(&daemon, &run).await;
}

#[tokio::test]
async fn a_missing_damaged_or_older_database_is_refused_until_it_is_put_back() {
    let (mut daemon, mut other) = (Daemon::start(), Daemon::start());
    other.stop();
    daemon.stop();
    let (database, older) = (daemon.path(DATABASE), read_files(&daemon));
    daemon.restart();
    let run = daemon.run().await;
    run.exec_with_key("k", shell(COUNT_EXECUTIONS)).await.unwrap();
    daemon.stop();
    let intact = read_files(&daemon);

    let damages: [(&str, &dyn Fn()); 8] = [
        ("is missing", &|| write_files(&daemon, &Files::new())),
        ("is empty", &|| edit(&database, Vec::clear)),
        ("damaged", &|| edit(&database, |bytes| bytes.truncate(8192))),
        ("damaged", &|| edit(&database, |bytes| bytes.truncate(bytes.len() - 100))),
        ("damaged", &|| edit(&database, |bytes| bytes.fill(0))),
        ("damaged", &|| edit(&database, |bytes| bytes[16384..].fill(0))),
        ("is an older copy", &|| write_files(&daemon, &older)),
        ("is not the one", &|| _ = fs::copy(other.path(DATABASE), &database).unwrap()),
    ];
    for (expected_error, damage) in damages {
        damage();
        assert_refuses_to_start(&daemon, &run, expected_error).await;
        write_files(&daemon, &intact);
    }
    daemon.restart();
    assert_replayed(&daemon, &run).await;
}

#[tokio::test]
async fn a_log_that_is_damaged_after_a_crash_is_refused_until_it_is_put_back() {
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    run.exec_with_key("k", shell(COUNT_EXECUTIONS)).await.unwrap();
    daemon.kill();
    let (log, intact) = (daemon.path(WAL), read_files(&daemon));

    let flip_bit = || edit(&log, |bytes| bytes[100] ^= 1);
    // The state directory of an older release has no `sync-mark` file.
    let remove_sync_mark = || fs::remove_file(daemon.path("state/sync-mark")).unwrap();
    let damages: [(&str, &dyn Fn()); 5] = [
        ("write-ahead log", &flip_bit),
        ("write-ahead log", &|| edit(&log, |bytes| bytes.truncate(5000))),
        ("write-ahead log", &|| fs::remove_file(&log).unwrap()),
        ("write-ahead log", &|| _ = (remove_sync_mark(), flip_bit())),
        ("is missing", &|| fs::remove_file(daemon.path(DATABASE)).unwrap()),
    ];
    for (expected_error, damage) in damages {
        damage();
        assert_refuses_to_start(&daemon, &run, expected_error).await;
        write_files(&daemon, &intact);
    }
    daemon.restart();
    assert_replayed(&daemon, &run).await;
}

#[tokio::test]
async fn the_operator_can_accept_a_loss_for_one_start() {
    let mut daemon = Daemon::start();
    let kept = daemon.run().await;
    kept.exec_with_key("k", shell(COUNT_EXECUTIONS)).await.unwrap();
    daemon.stop();
    let backup = read_files(&daemon);
    daemon.restart();
    let unrecorded = daemon.run().await;
    daemon.stop();

    write_files(&daemon, &backup);
    assert_refuses_to_start(&daemon, &unrecorded, "is an older copy").await;
    fs::write(daemon.path("state/accept-lost-records"), "").unwrap();
    daemon.restart();
    assert_replayed(&daemon, &kept).await;
    assert!(daemon.is_dead(&unrecorded));
    daemon.stop();

    fs::write(daemon.path(DATABASE), "not a database").unwrap();
    assert_refuses_to_start(&daemon, &kept, "damaged").await;
    fs::write(daemon.path("state/accept-lost-records"), "").unwrap();
    daemon.restart();
    daemon.assert_no_leftovers();
    let mut entries = fs::read_dir(daemon.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let is_set_aside =
        |dir: PathBuf| fs::read(dir.join("sandboxd.db")).is_ok_and(|kept| kept == b"not a database");
    assert!(entries.any(is_set_aside));
    daemon.run().await.sh("true").await;
}

#[tokio::test]
async fn a_backup_opens_in_a_new_state_directory() {
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    run.exec_with_key("k", shell(COUNT_EXECUTIONS)).await.unwrap();
    run.destroy().await.unwrap();
    daemon.stop();
    let restore = "mv state old && mkdir -m 700 state && cp -a old/audit old/sandboxd.db* state";
    assert!(
        Process::new("sh").args(["-c", restore]).current_dir(daemon.path("")).status().unwrap().success()
    );
    daemon.restart();
    assert_replayed(&daemon, &run).await;
}
