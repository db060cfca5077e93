//! Tests that stored formats stay readable. Each test opens a state directory that release 0.1.0 wrote, and
//! uses some of the items in it. The script `make-state` shows what the directory holds.
//!
//! The Runs are jails whichever backend is under test, because a microVM's snapshot fits only one model of
//! CPU.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;

use crate::mcp::{cli, status_and_output};

const ALICE: u32 = 1001;

/// Starts a daemon on the saved state. Its clock is set back to when the state was written, so nothing has
/// expired.
fn open_saved_state() -> Daemon {
    let mut daemon = Daemon::stopped();
    fs::write(daemon.path("state.tar.zst"), include_bytes!("state-0.1.0.tar.zst")).unwrap();
    fs::write(daemon.path("policy.cedar"), include_str!("policy.cedar")).unwrap();
    fs::write(daemon.path("clock.c"), include_str!("clock.c")).unwrap();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let script = format!(
        "tar -xf state.tar.zst && gcc -shared -fPIC -DSECONDS=\"({now}L - $(cat written-at))\" clock.c -o clock.so"
    );
    assert!(
        Command::new("sh").args(["-c", &script]).current_dir(daemon.path("")).status().unwrap().success()
    );
    daemon.set_variable("LD_PRELOAD", daemon.path("clock.so"));
    daemon.configure(&format!(
        "policy.file = {:?}\n{}",
        daemon.path("policy.cedar"),
        include_str!("config.toml")
    ));
    daemon.restart();
    daemon
}

/// Runs the CLI as `uid` with exactly the arguments in `line`. Unlike `Daemon::cli`, it adds no `--backend`,
/// because a saved key or approval matches only an identical request.
fn cli_as(daemon: &Daemon, uid: u32, line: &str) -> (i32, String) {
    // The program is copied, because another user may not be able to reach the build folder.
    let program = daemon.path("sandboxd");
    if !program.exists() {
        assert!(Command::new("cp").arg(sandboxd()).arg(&program).status().unwrap().success());
    }
    let mut command = Command::new(program);
    command.args(line.split(' ')).env("SANDBOXD_ADDRESS", daemon.path("socket")).uid(uid).gid(SOCKET_GID);
    status_and_output(command.output().unwrap())
}

/// Reads a file that `make-state` saved beside the state directory.
fn read_saved(daemon: &Daemon, name: &str) -> String {
    fs::read_to_string(daemon.path(name)).unwrap()
}

async fn create(daemon: &Daemon, request: CreateRunRequest) -> TestRun {
    daemon.client().create(CreateRunRequest { backend: Backend::Jail.into(), ..request }).await.unwrap()
}

#[tokio::test]
async fn saved_keys_replay_and_the_saved_audit_log_continues() {
    let daemon = open_saved_state();
    // The command printed the hostname of its Run, so a second execution would print something different.
    assert_eq!(cli_as(&daemon, 0, "run --key whole -- hostname"), (0, read_saved(&daemon, "whole-answer")));
    let (status, text) = cli_as(&daemon, 0, "run --key cut -- seq 100000");
    assert!(status == 0 && text.starts_with("1\n2\n") && text.contains("\n100000\n"), "{text}");
    assert!(!text.contains("\n50000\n"));

    let run = TestRun { client: daemon.client(), id: read_saved(&daemon, "running-run") };
    cli_as(&daemon, 0, &format!("exec --detach --key running {} -- sleep 60", run.id));
    let calls = run.calls().await;
    assert_eq!(
        Vec::from_iter(calls.iter().map(|call| call.result.as_ref().unwrap().ending())),
        [Ending::Lost]
    );
    let mut records = daemon.client().audit_records("exec").await;
    records.retain(|record| record["run"] == run.id);
    let outcomes = Vec::from_iter(records.iter().map(|record| &record["outcome"]));
    assert_eq!(outcomes, ["started", "lost", "replayed"]);

    assert!(cli(&daemon, &["ls", "--all", "--label", "is=expired"]).1.contains("expired"));
    assert_eq!(daemon.client().audit_records("audit").await[0]["outcome"], "mended");
    let (status, text) = cli(&daemon, &["audit", "verify"]);
    assert!(status == 0 && text.contains("holds"), "{text}");
}

#[tokio::test]
async fn saved_approvals_and_budgets_still_apply() {
    let daemon = open_saved_state();
    let create = |state: &str| cli_as(&daemon, ALICE, &format!("create --label review={state}"));
    assert!(create("denied").1.contains("Not today"));
    let listing = cli(&daemon, &["approvals", "ls"]).1;
    let pending = listing.lines().nth(1).unwrap().split(' ').next().unwrap();
    assert!(create("pending").1.contains(pending));
    assert_eq!(cli(&daemon, &["approvals", "approve", pending]).0, 0);
    assert_eq!(create("pending").0, 0);

    let (status, text) = create("approved");
    assert_eq!(status, 0, "{text}");
    let exec = format!("exec {} -- true", text.lines().find(|line| !line.starts_with("sandboxd:")).unwrap());
    assert_eq!(cli_as(&daemon, ALICE, &exec), (0, String::new()));
    assert!(cli_as(&daemon, ALICE, &exec).1.contains("per_day.calls"));
}

#[tokio::test]
async fn runs_can_be_created_from_the_saved_image_and_snapshots() {
    let daemon = open_saved_state();
    let run =
        create(&daemon, CreateRunRequest { image: "example.com/notes:1".into(), ..Default::default() }).await;
    assert_eq!(run.read("/app/note").await.unwrap(), b"from the image\n");

    let copy = create(&daemon, CreateRunRequest { snapshot: "on-image".into(), ..Default::default() }).await;
    assert_eq!(copy.read("/app/note").await.unwrap(), b"from the image\n");
    assert_eq!(copy.read("saved").await.unwrap(), b"from the snapshot\n");
    let described = copy.get().await.unwrap();
    assert_eq!((&described.labels["kept"][..], described.caps.unwrap().disk_bytes), ("yes", Some(8 * MIB)));

    let copy = create(&daemon, CreateRunRequest { snapshot: "on-host".into(), ..Default::default() }).await;
    assert_eq!(copy.sh("cat answer").await, "42");
}

#[tokio::test]
async fn a_saved_snapshot_is_converted_once_for_concurrent_copies_and_survives_a_restart() {
    let mut daemon = open_saved_state();
    let copy_of = |name: &str| CreateRunRequest { snapshot: name.into(), ..Default::default() };
    let (first, second) =
        tokio::join!(create(&daemon, copy_of("on-host")), create(&daemon, copy_of("on-host")));
    assert_eq!(first.sh("mv answer /tmp; stat -c %a /tmp /var /var/tmp").await, "1777\n755\n1777");
    assert_eq!(second.sh("cat answer").await, "42");
    first.snapshot("child").await.unwrap();
    daemon.kill();
    daemon.restart();
    assert_eq!(create(&daemon, copy_of("on-host")).await.sh("cat answer").await, "42");
    assert_eq!(create(&daemon, copy_of("child")).await.sh("cat /tmp/answer").await, "42");
}

#[tokio::test]
async fn a_saved_snapshot_opens_although_its_run_made_a_whiteout() {
    let daemon = open_saved_state();
    // The release's /workspace was not in the overlay, so any user could make one there.
    fs::write(daemon.path("commands"), "cd workspace\nmknod whiteout c 0 0\n").unwrap();
    for snapshot in fs::read_dir(daemon.path("state/snapshots")).unwrap() {
        let mut debugfs = Command::new("/sbin/debugfs");
        debugfs.arg("-wf").arg(daemon.path("commands")).arg(snapshot.unwrap().path().join("disk"));
        assert!(debugfs.output().unwrap().status.success());
    }
    let copy = create(&daemon, CreateRunRequest { snapshot: "on-host".into(), ..Default::default() }).await;
    assert_eq!(copy.sh("test ! -e whiteout && cat answer").await, "42");
}

#[tokio::test]
async fn the_saved_image_keeps_its_file_while_a_snapshot_needs_it_and_is_then_resealed() {
    let mut daemon = open_saved_state();
    let layers = daemon.path("state/library/layers");
    let sizes = || {
        Vec::from_iter(
            fs::read_dir(&layers).unwrap().flatten().flat_map(|file| Some(file.metadata().ok()?.len())),
        )
    };
    assert_eq!(cli(&daemon, &["image", "prune"]).0, 0);
    assert_eq!(sizes(), [52_958_330_880]);

    assert_eq!(cli(&daemon, &["snapshot", "rm", "on-image"]).0, 0);
    daemon.stop();
    daemon.restart();
    eventually("the image is resealed", async || matches!(sizes()[..], [size] if size < 1 << 20)).await;
    let run =
        create(&daemon, CreateRunRequest { image: "example.com/notes:1".into(), ..Default::default() }).await;
    assert_eq!(run.read("/app/note").await.unwrap(), b"from the image\n");
}

#[tokio::test]
async fn the_saved_mcp_server_starts_as_installed_and_its_pin_still_applies() {
    let daemon = open_saved_state();
    let session = daemon.session("tiny").await;
    let key = CallToolRequest { idempotency_key: "tool".into(), ..Default::default() };
    let repeat = session.send("shell", json!({"line": "hostname"}), key).await.unwrap();
    assert!(repeat.replayed);
    assert_eq!(result_text(&serde_json::from_str(&repeat.json).unwrap()), read_saved(&daemon, "tool-answer"));
    assert!(session.sh("ls /opt/mcp/_npx/*/node_modules").await.contains("tiny"));

    // A pin covers the names of an entry's environment variables, so adding a variable withholds every tool.
    daemon.reload(&format!("{}env.ADDED = '1'", include_str!("config.toml")));
    assert_eq!(daemon.session("tiny").await.tools().await.unwrap(), [""; 0]);
}
