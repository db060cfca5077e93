//! Tests of the relay, which carries an MCP client's own session through `sandboxd mcp run`.

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::{Value, json};

use super::cli;

/// Returns the `_meta` that each request carries in the stateless revision of the protocol.
fn envelope() -> Value {
    json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}})
}

#[tokio::test]
async fn versions_unknown_fields_progress_and_server_requests_pass() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let mut client = StdioClient::start(daemon.cli(&["mcp", "run", "kit"]));
    assert_eq!(client.ask("server/discover", json!({"_meta": envelope()})).await["error"]["code"], -32601);
    assert_eq!(client.initialize().await["protocolVersion"], "2025-06-18");

    let unknown = r#"{"jsonrpc": "2.0", "id": "x", "method": "made/up", "extra": [1.0, 123456789012345678901234567890]}"#;
    client.write(unknown).await;
    assert!(client.read_line().await.unwrap().contains(unknown));

    let id = client.begin_call("converse").await;
    assert_eq!(client.read().await["method"], "notifications/progress");
    let reply = json!({"jsonrpc": "2.0", "id": client.read().await["id"], "result": {"action": "accept"}});
    client.write(&reply).await;
    let answer = client.read().await;
    assert_eq!(
        (&answer["id"], result_text(&answer["result"]).parse::<Value>().unwrap()),
        (&id.into(), reply)
    );
}

#[tokio::test]
async fn a_stateless_client_needs_no_handshake_and_gets_refusals_in_the_stateless_format() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&kit.config_entry("kit", "stateless", ""));
    let mut client = StdioClient::start(daemon.cli(&["mcp", "run", "kit"]));
    let call = |text: Value| json!({"name": "echo", "arguments": {"text": text}, "_meta": envelope()});
    assert_eq!(client.ask("tools/call", json!({"name": "echo"})).await["error"]["code"], -32600);
    assert_eq!(result_text(&client.ask("tools/call", call("hi".into())).await["result"]), "hi");
    let refusal = client.ask("tools/call", call(5.into())).await["result"].take();
    assert_eq!((&refusal["resultType"], &refusal["isError"]), (&"complete".into(), &true.into()));
    assert!(result_text(&refusal).contains("text: 5 is not of type \"string\""), "{refusal}");
}

#[tokio::test]
async fn a_client_can_fall_back_from_a_probe_that_is_ignored_or_fatal() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(
        &(kit.config_entry("deaf", "deaf", "") + &kit.config_entry("brittle", "brittle", "")),
    );
    for server in ["deaf", "brittle"] {
        let mut client = StdioClient::start(daemon.cli(&["mcp", "run", server]));
        client.send("server/discover", json!({"_meta": envelope()})).await;
        if server == "brittle" {
            assert!(client.read().await["error"].is_object());
        }
        client.initialize().await;
        assert_eq!(client.text("echo", json!({"text": "hi"})).await, "hi");
    }
}

#[tokio::test]
async fn a_timeout_kills_the_server_fails_the_calls_beside_it_and_restores_the_session() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let daemon = kit.daemon(&format!("timeout = {}", scaled_secs(4).as_secs()));
    let mut client = daemon.relay("kit").await;
    for (method, uri) in [("subscribe", "a"), ("subscribe", "b"), ("unsubscribe", "a")] {
        client.ask(&format!("resources/{method}"), json!({"uri": uri})).await;
    }
    client.ask("logging/setLevel", json!({"level": "debug"})).await;
    client.send("subscriptions/listen", json!({})).await;
    client
        .text("shell", json!({"line": "touch planted; trap '' TERM; setsid sleep 300 >/dev/null 2>&1 &"}))
        .await;

    client.begin_call("hang").await;
    client.read().await;
    client.begin_call("converse").await;
    let (_progress, question) = (client.read().await, client.read().await);
    assert_eq!(client.read().await["params"]["requestId"], question["id"]);
    for _ in 0..2 {
        let text = result_text(&client.read().await["result"]);
        assert!(text.contains("outcome is unknown") && text.contains("timed out"), "{text}");
        assert!(daemon.client().list().await.is_empty());
    }
    daemon.assert_no_leftovers();

    assert!(client.text("seen", json!({})).await.contains("The server was restarted"));
    let restored = [
        "initialize",
        "notifications/initialized",
        "logging/setLevel",
        "resources/subscribe b",
        "subscriptions/listen",
    ];
    assert_eq!(client.seen().await[..5], restored);
    assert_eq!(client.text("shell", json!({"line": "ls"})).await, "");
    // An answer to the previous server's question must not reach the new server as the answer to its
    // question.
    client.begin_call("converse").await;
    let (_progress, second) = (client.read().await, client.read().await);
    for (id, action) in [(&question["id"], "accept"), (&second["id"], "decline")] {
        client.write(json!({"jsonrpc": "2.0", "id": id, "result": {"action": action}})).await;
    }
    let received: Value = result_text(&client.read().await["result"]).parse().unwrap();
    assert_eq!((&received["id"], &received["result"]["action"]), (&0.into(), &"decline".into()));
}

#[tokio::test]
async fn a_crash_fails_the_open_calls_with_the_end_of_stderr() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    client.begin_call("hang").await;
    client.read().await;
    client.begin_call("crash").await;
    for _ in 0..2 {
        let text = result_text(&client.read().await["result"]);
        assert!(text.contains("status 3") && text.ends_with("the last words"), "{text}");
    }
    assert_eq!(client.text("echo", json!({"text": "back"})).await, "back");
    assert!(client.process.wait().await.unwrap().success());
    assert!(cli(&daemon, &["mcp", "logs", "kit"]).1.contains("stderr: the last words\n"));
}

#[tokio::test]
async fn an_idle_server_that_keeps_no_state_stops_and_a_ping_does_not_start_it() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let daemon = kit.daemon(&format!("keeps_state = false\nidle_timeout = {}", scaled_secs(2).as_secs()));
    let mut client = daemon.relay("kit").await;
    let longer = json!({"line": format!("sleep {}; echo done", scaled_secs(3).as_secs())});
    assert_eq!(client.text("shell", longer).await, "done");
    eventually("it has stopped", async || daemon.client().list().await.is_empty()).await;
    let starts = daemon.log().matches("created").count();
    assert_eq!(client.ask("ping", json!({})).await["result"], json!({}));
    assert_eq!(daemon.log().matches("created").count(), starts);
    assert_eq!(client.text("echo", json!({"text": "back"})).await, "back");
}

#[tokio::test]
async fn a_run_outlives_its_ttl_but_not_its_client() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let daemon = kit.daemon(&format!("ttl = {}", scaled_secs(3).as_secs()));
    let mut client = daemon.relay("kit").await;
    let longer = json!({"line": format!("sleep {}; echo done", scaled_secs(4).as_secs())});
    assert_eq!(client.text("shell", longer).await, "done");
    client.begin_call("hang").await;
    client.read().await;
    client.process.kill().await.unwrap();
    daemon.assert_no_leftovers();
}

#[tokio::test]
async fn a_canceled_call_gets_no_answer_and_an_open_id_cannot_be_used_again() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    let id = client.begin_call("hang").await;
    client.read().await;
    client.write(json!({"jsonrpc": "2.0", "id": id, "method": "tools/list"})).await;
    assert!(client.read().await["error"]["message"].as_str().unwrap().contains("still open"));
    client.cancel(id).await;
    assert_eq!(client.seen().await.iter().filter(|method| *method == "notifications/cancelled").count(), 1);
    drop(client.process.stdin.take());
    assert_eq!(client.read_line().await, None);
}

#[tokio::test]
async fn seventeen_mebibytes_pass_whole_and_more_than_the_limit_is_refused() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    let large = "x".repeat(17 << 20);
    assert!(client.text("echo", json!({"text": large})).await == large);
    let refusal =
        client.ask("tools/call", json!({"name": "echo", "arguments": {"text": large.repeat(2)}})).await;
    assert!(refusal["error"]["message"].as_str().unwrap().contains("longer than 32MiB"), "{refusal}");
    assert_eq!(client.seen().await.iter().filter(|method| *method == "tools/call echo").count(), 1);
}

#[tokio::test]
async fn a_server_that_is_stuck_in_a_canceled_call_is_killed_and_one_that_answers_is_not() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let daemon = kit.daemon(&format!("timeout = {}", scaled_secs(3).as_secs()));
    let mut client = daemon.relay("kit").await;
    for tool in ["hang", "freeze"] {
        let id = client.begin_call(tool).await;
        client.read().await;
        client.cancel(id).await;
        while tool == "hang" && !client.seen().await.contains(&"ping".into()) {}
    }
    eventually("it is gone", async || daemon.client().list().await.is_empty()).await;
    assert!(client.text("seen", json!({})).await.contains("The server was restarted"));
    assert_eq!(client.text("echo", json!({"text": "back"})).await, "back");
    assert_eq!(cli(&daemon, &["mcp", "logs", "kit"]).1.matches("after a tool call was canceled").count(), 1);
}

#[tokio::test]
async fn a_server_that_never_answers_is_stopped_at_its_start_timeout() {
    let kit = McpKit::create();
    let daemon = kit.daemon("command = ['sleep', '300']\nstart_timeout = 1");
    let mut client = StdioClient::start(daemon.cli(&["mcp", "run", "kit"]));
    let long = client.ask("initialize", json!({"padding": "x".repeat(64 << 10)})).await;
    assert!(long["error"]["message"].as_str().unwrap().contains("65536 bytes"), "{long}");
    for method in ["initialize", "tools/call"] {
        let answer = client.ask(method, json!({"name": "any"})).await;
        assert!(answer.to_string().contains("start_timeout of 1s"), "{answer}");
        assert!(daemon.client().list().await.is_empty());
    }
}

#[tokio::test]
async fn a_session_ends_if_its_restarted_server_speaks_another_revision() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    std::fs::write(kit.path("kit.py"), KIT_PY.replace("2025-06-18", "2025-11-25")).unwrap();
    client.text("crash", json!({})).await;
    assert!(client.text("seen", json!({})).await.contains("connect again"));
    assert_eq!(client.read_line().await, None);
}

#[tokio::test]
async fn a_subscription_that_its_server_has_ended_is_not_restored() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let mut client = daemon.relay("kit").await;
    let listen = client.send("subscriptions/listen", json!({})).await;
    let ending = json!({"method": "notifications/cancelled", "params": {"requestId": listen}});
    client.send("tools/call", json!({"name": "say", "arguments": ending})).await;
    assert_eq!(client.read().await["params"], ending["params"]);
    client.read().await;
    client.text("crash", json!({})).await;
    assert!(client.text("seen", json!({})).await.contains("The server was restarted"));
    assert!(!client.seen().await.contains(&"subscriptions/listen".into()));
}
