//! Tests the daemon on a full state disk. The test makes a small disk, mounts it in a private mount
//! namespace, and fills it.

use std::process::Command as Process;

use sandboxd_tests::internet::*;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use tonic::Code;

use super::*;

/// A script that takes all the free space on the state disk.
pub(super) const FILL_DISK: &str = "sync -f state; fallocate -l 400M state/filler 2>/dev/null; head -c 400M /dev/zero >state/rest 2>/dev/null; true";

/// Runs a script on the host, in the daemon's folder, and asserts that it succeeded.
pub(super) fn on_host(daemon: &Daemon, script: &str) {
    assert!(
        Process::new("sh").args(["-c", script]).current_dir(daemon.path("")).status().unwrap().success(),
        "{script}"
    );
}

#[tokio::test]
async fn nothing_starts_on_a_full_disk_and_all_goes_on_when_there_is_room() {
    let _lock = lock_for_heavy_load().await;
    let (internet, kit) = (Internet::start(), McpKit::create());
    let mut daemon =
        internet.daemon(&format!("profiles.default.disk = '32M'\n{}", payments_config(&kit, "")));
    daemon.stop();
    on_host(&daemon, "truncate -s 400M small && mke2fs -qt ext4 -m 0 small && mount -o loop small state");
    daemon.restart();
    let (run, session) = (
        internet.run(daemon.client(), request_allowing(&["api.test:*"])).await,
        daemon.session("payments").await,
    );
    run.exec_with_key("earlier", shell("echo kept")).await.unwrap();
    let command = Some(Command {
        open_stdin: true,
        ..net_program("input(); print(result_or_error(tcp_exchange, 'api.test'))")
    });
    let start = StartCallRequest {
        run_id: run.id.clone(),
        command,
        idempotency_key: "under way".into(),
        ..Default::default()
    };
    let under_way = run.client.calls().start_call(start.clone()).await.unwrap().into_inner().call.unwrap().id;

    on_host(&daemon, FILL_DISK);
    for outcome in [
        run.try_exec(shell("touch made")).await.map(drop),
        run.exec_with_key("later", shell("echo once >>log")).await.map(drop),
        run.write("made", "").await.map(drop),
        run.client.create(Default::default()).await.map(drop),
        session.call("refund", r#"{"amount":1}"#).await.map(drop),
    ] {
        let status = assert_refused(outcome, Code::ResourceExhausted, "STATE_DISK_FULL");
        assert!(status.message().contains("is full") && retry_delay(&status).is_some(), "{status}");
    }
    assert_eq!(run.exec_with_key("earlier", shell("echo kept")).await.unwrap().0.success(), "kept");
    run.write_stdin(&under_way, "\n", None, true).await.unwrap();
    eventually("its lookup is denied", async || !run.get().await.unwrap().usage.unwrap().denials.is_empty())
        .await;
    assert!(internet.take_observations().is_empty());

    on_host(&daemon, "rm state/filler state/rest; sync -f state");
    assert!(run.wait(&under_way).await.result.denials[0].message.contains("is full"));
    assert!(run.client.calls().start_call(start).await.unwrap().into_inner().replayed);
    run.exec_with_key("later", shell("echo once >>log")).await.unwrap();
    assert_eq!(
        [run.sh("cat log; ls made 2>/dev/null; true").await, session.text("count", "").await],
        ["once", "0"]
    );
    assert_eq!(
        run.client
            .audit_records("")
            .await
            .iter()
            .filter(|record| record["detail"]["reason"] == "STATE_DISK_FULL")
            .count(),
        5
    );
    assert_audit_chain_intact(&daemon);

    // A daemon that starts on a full disk must still let callers destroy Runs, even though it cannot yet
    // record the end of the MCP server's Run.
    on_host(&daemon, FILL_DISK);
    daemon.kill();
    daemon.restart();
    run.with_client(daemon.client()).destroy().await.unwrap();
    daemon.stop();
    on_host(&daemon, "umount -l state");
}
