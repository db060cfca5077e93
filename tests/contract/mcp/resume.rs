//! Tests that a relayed session survives a restart of the daemon, and that nobody else can take it over.

use std::fs;
use std::process::Command;

use futures_util::{StreamExt, stream};
use rustix::process::{Pid, Signal, kill_process};
use sandboxd_proto::v1::*;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::{Value, json};
use tonic::{Code, Status, Streaming};

use super::notes_server;

/// A command that runs until the file `/tmp/go` exists.
const WAIT_FOR_GO: &str = "until test -e /tmp/go; do sleep 0.1; done; echo finished";

/// Waits until the daemon has written `text` to its database, so that a crash cannot lose it.
async fn wait_until_stored(daemon: &Daemon, text: &str) {
    let is_stored = async || {
        String::from_utf8_lossy(&fs::read(daemon.path("state/sandboxd.db-wal")).unwrap()).contains(text)
    };
    eventually("the session's record is stored", is_stored).await;
}

fn reason(answer: &Value) -> &str {
    answer["result"]["_meta"]["sandboxd/reason"].as_str().unwrap_or_else(|| panic!("{answer}"))
}

async fn call(client: &mut StdioClient, tool: &str) -> Value {
    client.ask("tools/call", json!({"name": tool})).await
}

#[tokio::test]
async fn a_server_keeps_its_state_and_an_open_call_gets_its_result() {
    for end in [Daemon::stop, Daemon::kill] {
        let kit = McpKit::create();
        let mut daemon = Daemon::with_config(&notes_server(&kit, json!({}), ""));
        let mut client = daemon.relay("notes").await;
        client.text("store", json!({"note": "a"})).await;
        let open =
            client.send("tools/call", json!({"name": "shell", "arguments": {"line": WAIT_FOR_GO}})).await;
        wait_until_stored(&daemon, r#""target":"notes/shell""#).await;
        end(&mut daemon);
        daemon.restart();

        let is_resumed = async || {
            daemon
                .client()
                .audit_records("start_server")
                .await
                .iter()
                .any(|record| record["outcome"] == "resumed")
        };
        eventually("the client has resumed its session", is_resumed).await;
        assert_eq!(client.text("notes", json!({})).await, r#"["a"]"#);
        client.send("tools/call", json!({"name": "shell", "arguments": {"line": "touch /tmp/go"}})).await;
        let answers = [client.read().await, client.read().await];
        let answer = answers.iter().find(|answer| answer["id"] == open).unwrap();
        assert_eq!(result_text(&answer["result"]), "finished");
        let seen = client.seen().await;
        assert_eq!(seen.iter().filter(|method| *method == "initialize").count(), 1, "{seen:?}");
        let has_every_ending = async || {
            let records = daemon.client().audit_records("call_tool").await;
            let is_shell_result =
                |record: &&Value| record["target"] == "notes/shell" && record["outcome"] == "result";
            records.iter().filter(is_shell_result).count() == 2
        };
        eventually("both calls of the shell have an audited result", has_every_ending).await;

        assert!(client.process.wait().await.unwrap().success());
        daemon.assert_no_leftovers();
    }
}

#[tokio::test]
async fn the_client_gets_each_message_of_the_server_once() {
    let kit = McpKit::create();
    let mut daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    // This child of the server sends 200 notifications, so some are written while the daemon is down.
    let notify =
        r#"echo "{\"jsonrpc\":\"2.0\",\"method\":\"notifications/message\",\"params\":{\"data\":$n}}""#;
    let line = format!("exec >/proc/$PPID/fd/1 2>&1; for n in $(seq 200); do {notify}; sleep 0.01; done");
    client.send("tools/call", json!({"name": "shell", "arguments": {"line": line}})).await;
    let mut expected = 1..=200;
    while !expected.is_empty() {
        let message = client.read().await;
        if message["method"] == "notifications/message" {
            let number = expected.next().unwrap();
            assert_eq!(message["params"]["data"], number);
            if number % 60 == 0 {
                daemon.stop();
                daemon.restart();
            }
        }
    }
}

#[tokio::test]
async fn a_call_that_is_sent_while_the_daemon_stops_waits_for_the_next_daemon() {
    let kit = McpKit::create();
    let mut daemon = kit.daemon("");
    let (mut command, stderr) = (Command::new("sh"), daemon.path("stderr"));
    command.args(["-c", r#"exec "$0" mcp run kit 2>"$1""#]).args([&sandboxd(), &stderr]);
    command.env("SANDBOXD_ADDRESS", daemon.path("socket"));
    let mut client = StdioClient::start(command);
    client.initialize().await;
    client.ask("ping", json!({})).await;
    // This session makes the daemon slow to stop, because one of its processes ignores SIGTERM.
    let slow = daemon.session("kit").await;
    slow.sh("trap '' TERM; sleep 60 >/dev/null 2>&1 &").await;

    kill_process(Pid::from_raw(daemon.pid() as i32).unwrap(), Signal::TERM).unwrap();
    let is_told = async || fs::read_to_string(&stderr).unwrap().contains("the daemon is stopping");
    eventually("the client knows that the daemon is stopping", is_told).await;
    client.send("tools/call", json!({"name": "echo", "arguments": {"text": "hi"}})).await;
    daemon.stop();
    daemon.restart();
    assert_eq!(result_text(&client.read().await["result"]), "hi");
    assert_eq!(client.seen().await.iter().filter(|method| *method == "initialize").count(), 1);
}

#[tokio::test]
async fn a_server_does_not_keep_a_lowered_cap_or_its_old_working_directory() {
    let kit = McpKit::create();
    let mut daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    for keys in ["workdir = '/tmp'", "workdir = '/tmp'\ntransfer = '1M'"] {
        client.text("echo", json!({"text": "hi"})).await;
        daemon.stop();
        daemon.configure(&kit.config_entry("kit", "handshake", keys));
        daemon.restart();
        client.ask("ping", json!({})).await;
        assert_eq!(reason(&call(&mut client, "seen").await), "STATE_LOST", "{keys}");
    }
}

#[tokio::test]
async fn a_question_of_the_server_can_be_answered_after_a_restart() {
    let kit = McpKit::create();
    let mut daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    let id = client.begin_call("converse").await;
    assert_eq!(client.read().await["method"], "notifications/progress");
    assert_eq!(client.read().await["method"], "elicitation/create");
    daemon.stop();
    daemon.restart();
    client.ask("ping", json!({})).await;
    client.write(json!({"jsonrpc": "2.0", "id": 0, "result": {"action": "accept"}})).await;
    let answer = client.read().await;
    assert!(answer["id"] == id && result_text(&answer["result"]).contains("accept"), "{answer}");
}

#[tokio::test]
async fn an_open_call_still_times_out_after_a_restart() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let mut daemon = kit.daemon(&format!("timeout = {}", scaled_secs(5).as_secs()));
    let mut client = daemon.relay("kit").await;
    client.begin_call("hang").await;
    assert_eq!(client.read().await["params"]["data"], "hanging");
    daemon.stop();
    daemon.restart();
    assert_eq!(reason(&client.read().await), "TIMED_OUT");
    daemon.assert_no_leftovers();
    assert_eq!(client.text("echo", json!({"text": "hi"})).await, "hi");
}

#[tokio::test]
async fn a_changed_entry_replaces_the_server_and_the_model_is_told() {
    let kit = McpKit::create();
    let mut daemon = Daemon::with_config(&notes_server(&kit, json!({}), "env.OLD = 'granted'"));
    let mut client = daemon.relay("notes").await;
    client.text("store", json!({"note": "a"})).await;
    client.begin_call("hang").await;
    assert_eq!(client.read().await["params"]["data"], "hanging");
    daemon.stop();
    daemon.configure(&notes_server(&kit, json!({}), ""));
    daemon.restart();

    let lost = client.read().await;
    assert!(reason(&lost) == "LOST" && result_text(&lost["result"]).contains("was restarted"), "{lost}");
    let refused = call(&mut client, "notes").await;
    assert!(reason(&refused) == "STATE_LOST" && result_text(&refused["result"]).contains("entry changed"));
    assert_eq!(client.text("shell", json!({"line": "echo ${OLD:-gone}"})).await, "gone");

    // A server that is no longer listed ends the session.
    daemon.stop();
    daemon.configure("");
    daemon.restart();
    assert_eq!(client.read_line().await, None);
    assert_eq!(client.process.wait().await.unwrap().code(), Some(125));
    daemon.assert_no_leftovers();
}

#[tokio::test]
async fn a_session_keeps_its_budget_and_its_memory_of_writes() {
    let kit = McpKit::create();
    let rules = "permit(principal, action, resource);\n\
                 forbid(principal, action == Action::\"call_tool\", resource) when { context.is_repeat };";
    fs::write(kit.path("policy"), rules).unwrap();
    let mut daemon = Daemon::with_config(&format!(
        "limits.per_run.calls = 2\npolicy.file = {:?}\n{}",
        kit.path("policy"),
        kit.config_entry("kit", "handshake", "")
    ));
    let mut client = daemon.relay("kit").await;
    client.text("environment", json!({})).await;
    daemon.kill();
    daemon.restart();
    client.ask("ping", json!({})).await;
    let repeat = client.ask("tools/call", json!({"name": "environment", "arguments": {}})).await;
    assert_eq!(reason(&repeat), "POLICY_DENIED");
    assert_eq!(client.text("echo", json!({"text": "a"})).await, "a");
    assert_eq!(reason(&call(&mut client, "seen").await), "BUDGET_SPENT");
}

/// Opens a resumable stream, and returns it with the session's id.
async fn open_stream(
    client: Client,
    launch: McpLaunch,
    session_id: &str,
) -> Result<(String, Streaming<RelayMcpResponse>), Status> {
    let first = RelayMcpRequest {
        part: Some(relay_mcp_request::Part::Launch(launch)),
        resume: Some(McpResume { session_id: session_id.into(), ..Default::default() }),
    };
    let mut responses =
        client.mcp().relay_mcp(stream::iter([first]).chain(stream::pending())).await?.into_inner();
    match responses.message().await?.unwrap().part {
        Some(relay_mcp_response::Part::Resumable(resumable)) => Ok((resumable.session_id, responses)),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn only_its_own_client_can_resume_a_session_and_an_abandoned_one_ends() {
    let kit = McpKit::create();
    let entries = ["kit", "other"].map(|name| kit.config_entry(name, "handshake", "callers = ['*']"));
    let mut daemon = Daemon::with_config(&entries.concat());
    let (id, _stream) = open_stream(daemon.client_as(1001), launch_by_name("kit"), "").await.unwrap();
    let mut abandoned = daemon.relay("kit").await;
    abandoned.begin_call("hang").await;
    assert_eq!(abandoned.read().await["params"]["data"], "hanging");
    daemon.stop();
    abandoned.process.kill().await.unwrap();
    daemon.restart();
    assert_eq!(daemon.client().list().await.len(), 2);

    let other_subject = McpLaunch { subject: "someone".into(), ..launch_by_name("kit") };
    for (uid, launch) in [
        (1002, launch_by_name("kit")),
        (0, launch_by_name("kit")),
        (1001, launch_by_name("other")),
        (1001, other_subject),
    ] {
        assert_refused(
            open_stream(daemon.client_as(uid), launch, &id).await,
            Code::NotFound,
            "SESSION_NOT_FOUND",
        );
    }
    let resume = async || open_stream(daemon.client_as(1001), launch_by_name("kit"), &id).await;
    let (resumed_id, _stream) = resume().await.unwrap();
    assert_eq!(resumed_id, id);
    assert_refused(resume().await, Code::NotFound, "SESSION_NOT_FOUND");
    eventually("the abandoned server is gone", async || daemon.client().list().await.len() == 1).await;
    let is_audited = async || {
        daemon.client().audit_records("call_tool").await.iter().any(|record| record["outcome"] == "lost")
    };
    eventually("the abandoned call has an ending", is_audited).await;
}
