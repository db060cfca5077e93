//! Tests that an idle MCP server keeps its state, and that the client is told whenever the state is lost.

use std::time::Duration;

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

use super::notes_server;

#[tokio::test]
async fn a_server_that_has_been_used_keeps_its_state_however_long_it_is_idle() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(
        &kit,
        json!({}),
        &format!("idle_timeout = {}", scaled_secs(2).as_secs()),
    ));
    let mut used = daemon.relay("notes").await;
    used.text("store", json!({"note": "a"})).await;

    // The unused server becomes idle later, so once it has stopped, the used server's idle timeout has passed
    // too.
    let unused = daemon.session("notes").await;
    unused.tools().await.unwrap();
    let source = Some(read_mcp_log_request::Source::SessionId(unused.session.id.clone()));
    eventually("the unused server has stopped", async || {
        let log = daemon.client().mcp().read_mcp_log(ReadMcpLogRequest { source: source.clone() }).await;
        log.unwrap().into_inner().text.contains("it was idle")
    })
    .await;
    assert_eq!(used.text("notes", json!({})).await, r#"["a"]"#);
    assert_eq!(unused.text("notes", "").await, "[]");
}

#[tokio::test]
async fn after_a_crash_a_timeout_or_a_kill_the_next_call_says_that_state_is_lost() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, json!({}), ""));
    let session = daemon.session("notes").await;
    for cause in ["status 3", "timed out", "destroyed"] {
        session.text("store", json!({"note": "a"})).await;
        match cause {
            "status 3" => drop(session.call("crash", "").await.unwrap()),
            "timed out" => {
                drop(session.call_with_timeout("hang", "", Some(Duration::from_millis(100))).await.unwrap())
            }
            _ => {
                let id = daemon.client().list().await.remove(0).id;
                TestRun { client: daemon.client(), id }.destroy().await.unwrap();
                let has_ended = async || super::cli(&daemon, &["mcp", "logs", "notes"]).1.contains(cause);
                eventually("the session has noticed", has_ended).await;
            }
        }
        // Listing the tools restarts the server, but the next call must still report the loss.
        session.tools().await.unwrap();
        let status = assert_refused(session.call("notes", "").await, Code::FailedPrecondition, "STATE_LOST");
        assert!(status.message().contains(cause), "{status}");
        assert_eq!(session.text("notes", "").await, "[]");
    }
}

#[tokio::test]
async fn neither_a_retry_nor_a_read_of_a_resource_hides_the_loss_from_the_model() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, json!({}), "side_effects.shell = 'read_only'"));
    let mut client = daemon.relay("notes").await;
    client.text("store", json!({"note": "a"})).await;
    let first_host = client.text("shell", json!({"line": "hostname"})).await;
    let crash_once = json!({"line": format!("test $(hostname) != {first_host} || kill -9 $PPID")});
    assert!(client.text("shell", crash_once).await.contains("outcome is unknown"));

    let read = client.ask("resources/read", json!({"uri": "notes:"})).await;
    assert_eq!(read["error"]["data"]["sandboxd/reason"], "STATE_LOST", "{read}");
    let result = client.ask("tools/call", json!({"name": "notes"})).await["result"].take();
    assert_eq!(
        (&result["isError"], &result["_meta"]["sandboxd/reason"]),
        (&true.into(), &"STATE_LOST".into())
    );
    assert_eq!(client.text("notes", json!({})).await, "[]");
}

#[tokio::test]
async fn every_call_sent_before_the_loss_of_state_was_reported_is_refused() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, json!({}), ""));
    let mut client = daemon.relay("notes").await;
    client.text("store", json!({"note": "a"})).await;
    client.text("crash", json!({})).await;

    let call = |id| json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "notes"}});
    client.write(format!("{}\n{}\n{}", call("a"), call("b"), call("c"))).await;
    for _ in 0..3 {
        let answer = client.read().await;
        assert_eq!(answer["result"]["_meta"]["sandboxd/reason"], "STATE_LOST", "{answer}");
    }
    assert_eq!(client.text("notes", json!({})).await, "[]");
}
