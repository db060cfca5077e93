//! Tests of the gate on MCP tool calls: idempotency keys, retries, the circuit breaker and dry runs.

use futures_util::future::join_all;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

use super::*;

#[tokio::test]
async fn one_key_gives_one_call_by_rpc_or_relay_however_its_arguments_are_formatted() {
    let kit = McpKit::create();
    let daemon =
        Daemon::with_config(&(payments_config(&kit, "") + &kit.config_entry("other", "handshake", "")));
    let session = daemon.session("payments").await;
    let spellings = [r#"{"amount":5,"to":"é"}"#, r#"{ "to": "\u00e9", "amount": 5 }"#];
    let answers =
        join_all((0..100).map(|number| session.send("refund", spellings[number % 2], request_with_key("k"))))
            .await;
    assert!(answers.iter().all(|answer| answer.as_ref().unwrap().json.contains("refund 1")));
    assert_eq!(answers.iter().flatten().map(|answer| answer.attempts).sum::<i32>(), 1);
    assert_eq!(session.text("count", "").await, "1");
    assert_refused(
        session.send("refund", r#"{"amount":6,"to":"é"}"#, request_with_key("k")).await,
        Code::InvalidArgument,
        "KEY_REUSED",
    );
    assert_refused(
        daemon.session("other").await.send("refund", spellings[0], request_with_key("k")).await,
        Code::InvalidArgument,
        "KEY_REUSED",
    );

    let mut relay = daemon.relay("payments").await;
    let repeat = json!({"name": "refund", "arguments": {"amount": 5, "to": "é"}, "_meta": {"sandboxd/idempotency-key": "k"}});
    assert_eq!(result_text(&relay.ask("tools/call", repeat).await["result"]), "refund 1");
    assert_eq!(relay.text("count", json!({})).await, "0");
    let malformed =
        relay.ask("tools/call", json!({"name": "count", "_meta": {"sandboxd/idempotency-key": 7}})).await;
    assert_eq!(malformed["error"]["data"]["sandboxd/reason"], "INVALID_FIELD");
}

#[tokio::test]
async fn the_server_is_told_the_key_and_a_caller_that_no_client_can_forge() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&payments_config(&kit, ""));
    let response = daemon.session("payments").await.send("meta", "", request_with_key("k")).await.unwrap();
    let meta = |result: &Value| serde_json::from_str::<Value>(&result_text(result)).unwrap();
    assert_eq!(
        meta(&response.json.parse().unwrap()),
        json!({"sandboxd/idempotency-key": "k", "sandboxd/caller": "uid:0"})
    );
    let forged = json!({"name": "meta", "_meta": {"sandboxd/caller": "acme/boss", "progressToken": 1}});
    let response = daemon.relay("payments").await.ask("tools/call", forged).await;
    assert_eq!(meta(&response["result"]), json!({"sandboxd/caller": "uid:0", "progressToken": 1}));
}

#[tokio::test]
async fn an_answer_too_large_to_keep_is_not_asked_for_again() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&format!("keys.output = '64K'\n{}", payments_config(&kit, "")));
    let (session, arguments) = (daemon.session("payments").await, json!({"text": "x".repeat(65_536)}));
    assert!(session.send("echo", &arguments, request_with_key("k")).await.unwrap().json.len() > 65_536);
    let again = session.send("echo", &arguments, request_with_key("k")).await.unwrap();
    assert_eq!((again.ending(), again.is_error, again.attempts), (ToolEnding::NotKept, false, 0));
}

#[tokio::test]
async fn only_what_the_operator_calls_safe_is_retried_when_the_server_dies() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&payments_config(&kit, "keeps_state = false"));
    let session = daemon.session("payments").await;
    for (tool, expected) in [
        ("fragile_read", (ToolEnding::Result, 2)),
        ("fragile_put", (ToolEnding::Result, 2)),
        ("fragile_write", (ToolEnding::Lost, 1)),
    ] {
        let response = session.call(tool, json!({"crash_in": session.sh("hostname").await})).await.unwrap();
        assert_eq!((response.ending(), response.attempts), expected, "{tool}");
    }
    let failed = session.call("reply", json!({"isError": true})).await.unwrap();
    assert_eq!((failed.is_error, failed.attempts), (true, 1));

    // The retry budget starts at five, and the calls above have used two. There have been too few calls to
    // earn another retry, so three are left.
    let mut attempts = Vec::new();
    for _ in 0..2 {
        attempts.push(session.call("crash", "").await.unwrap().attempts);
        session.text("count", "").await;
    }
    assert_eq!(attempts, [3, 2]);
    assert_eq!(
        outcomes(&daemon.client().audit_records("call_tool").await)
            .iter()
            .filter(|outcome| **outcome == "retried")
            .count(),
        5
    );
}

#[tokio::test]
async fn a_server_that_keeps_dying_fails_fast_for_its_tenant_and_then_is_tried_again() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&payments_config(&kit, ""));
    let (session, others) = (
        daemon.session("payments").await,
        daemon.client_as(CAROL).start_session(launch_by_name("payments")).await.unwrap(),
    );
    for _ in 0..5 {
        assert_eq!(
            session.call("shell", json!({"line": "kill -9 $PPID"})).await.unwrap().ending(),
            ToolEnding::Lost
        );
    }
    let down = assert_refused(session.call("count", "").await, Code::Unavailable, "SERVER_DOWN");
    assert_eq!(others.text("count", "").await, "0");
    tokio::time::sleep(retry_delay(&down).unwrap()).await;
    assert_eq!([session.text("count", "").await, session.text("count", "").await], ["0", "0"]);
}

#[tokio::test]
async fn a_dry_run_is_checked_and_sends_only_read_only_calls() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&(policy_config(&kit, EXAMPLE_POLICY) + &payments_config(&kit, "")));
    let (session, dry) =
        (daemon.session("payments").await, || CallToolRequest { dry_run: true, ..request_with_key("k") });
    for _ in 0..2 {
        assert_eq!(
            session.send("refund", r#"{"amount":1}"#, dry()).await.unwrap().ending(),
            ToolEnding::DryRun
        );
    }
    assert_eq!(
        assert_needs_approval(session.send("refund", r#"{"amount":101}"#, dry()).await),
        "",
        "it has asked for an approval"
    );
    assert_refused(
        session.send("echo", r#"{"text":1}"#, dry()).await,
        Code::InvalidArgument,
        "INVALID_ARGUMENTS",
    );
    assert_eq!(result_text(&session.send("count", "", dry()).await.unwrap().json.parse().unwrap()), "0");
    assert!(!session.send("refund", r#"{"amount":1}"#, request_with_key("k")).await.unwrap().replayed);

    let mut relay = StdioClient::start(daemon.cli(&["mcp", "run", "--dry-run", "payments"]));
    relay.initialize().await;
    assert!(relay.text("refund", json!({"amount": 1})).await.contains("dry run"));
    assert_eq!(relay.text("count", json!({})).await, "0");
}

#[tokio::test]
async fn a_keyed_call_goes_on_when_its_relayed_client_dies_or_ends_its_input() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&payments_config(&kit, ""));
    let (session, arguments) = (daemon.session("payments").await, json!({"line": "sleep 2; echo done"}));
    for (count, key) in [(1, "dies"), (2, "ends")] {
        let mut relay = daemon.relay("payments").await;
        relay
            .send(
                "tools/call",
                json!({"name": "shell", "arguments": arguments, "_meta": {"sandboxd/idempotency-key": key}}),
            )
            .await;
        let started = async || {
            outcomes(&daemon.client().audit_records("call_tool").await)
                .iter()
                .filter(|outcome| **outcome == "started")
                .count()
        };
        eventually("it has started", async || started().await == count).await;
        if key == "dies" {
            relay.process.kill().await.unwrap()
        } else {
            drop(relay.process.stdin.take())
        }
        let repeat = session.send("shell", &arguments, request_with_key(key)).await.unwrap();
        assert!(repeat.replayed && repeat.json.contains("done"), "{key}: {repeat:?}");
        eventually("its server is gone", async || daemon.client().list().await.len() == 1).await;
    }
}

#[tokio::test]
async fn a_server_that_runs_and_then_fails_uses_up_its_approval() {
    let kit = McpKit::create();
    let rules = format!(r#"{ALLOW_ALL}@ask forbid(principal, action == Action::"start_server", resource);"#);
    let broken = kit.config_entry("broken", "", "command = ['false']\ncallers = ['*']");
    let daemon = Daemon::with_config(&[USERS, &policy_config(&kit, &rules), &broken].concat());
    let alice = daemon.client_as(ALICE);
    let id = assert_needs_approval(alice.start_session(launch_by_name("broken")).await);
    decide(&daemon.client_as(BOB), &id, ApprovalState::Approved).await.unwrap();
    let outcome = alice.start_session(launch_by_name("broken")).await;
    assert_refused(outcome, Code::FailedPrecondition, "SERVER_FAILED");
    assert_ne!(assert_needs_approval(alice.start_session(launch_by_name("broken")).await), id);
}
