//! Tests of requests that the policy holds for an approval. Some use the example in deploy/policy.cedar.

mod own;

use futures_util::future::join_all;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

use super::*;

const ASK_FOR_COMMANDS: &str =
    r#"permit(principal, action, resource); @ask forbid(principal, action == Action::"exec", resource);"#;

#[tokio::test]
async fn a_refund_over_100_passes_once_when_someone_else_has_approved_that_very_refund() {
    let kit = McpKit::create();
    let mut daemon = Daemon::with_config(
        &[USERS, &policy_config(&kit, EXAMPLE_POLICY), &payments_config(&kit, "")].concat(),
    );
    let session = daemon.client_as(ALICE).start_session(launch_by_name("payments")).await.unwrap();
    let mut watch = daemon
        .client_as(BOB)
        .approvals()
        .watch_approvals(WatchApprovalsRequest {})
        .await
        .unwrap()
        .into_inner();
    assert_eq!(session.text("refund", r#"{"amount":100.00}"#).await, "refund 1");
    let large = r#"{"amount":100.01}"#;
    let id = assert_needs_approval(session.call("refund", large).await);
    assert_eq!(assert_needs_approval(session.call("refund", large).await), id);
    let asked = watch.message().await.unwrap().unwrap().approval.unwrap();
    assert_eq!(
        [asked.id, asked.target, asked.request_json, asked.reason],
        [&id[..], "payments/refund", large, "Refunds over 100 need approval"]
    );
    assert_eq!(session.text("count", "").await, "1");

    daemon.kill();
    daemon.restart();
    let [alice, bob, carol] = [ALICE, BOB, CAROL].map(|uid| daemon.client_as(uid));
    assert_refused(
        decide(&alice, &id, ApprovalState::Approved).await,
        Code::PermissionDenied,
        "MAY_NOT_APPROVE",
    );
    assert_refused(decide(&carol, &id, ApprovalState::Approved).await, Code::NotFound, "APPROVAL_NOT_FOUND");
    assert_eq!(decide(&bob, &id, ApprovalState::Approved).await.unwrap().decider, format!("uid:{BOB}"));

    daemon.kill();
    daemon.restart();
    let [own, bobs] = [ALICE, BOB].map(|uid| daemon.client_as(uid));
    let (session, bobs) = (
        own.start_session(launch_by_name("payments")).await.unwrap(),
        bobs.start_session(launch_by_name("payments")).await.unwrap(),
    );
    assert_ne!(assert_needs_approval(session.call("refund", r#"{"amount":100.02}"#).await), id);
    let bobs_approval_id = assert_needs_approval(bobs.call("refund", large).await);
    assert_refused(
        decide(&bobs.client, &bobs_approval_id, ApprovalState::Approved).await,
        Code::PermissionDenied,
        "MAY_NOT_APPROVE",
    );
    assert_eq!(session.send("refund", large, request_with_key("k")).await.unwrap().attempts, 1);
    assert!(session.send("refund", large, request_with_key("k")).await.unwrap().replayed);
    assert_ne!(assert_needs_approval(session.call("refund", large).await), id);
    assert_eq!(session.text("count", "").await, "1");
    assert_refused(
        decide(&bobs.client, &id, ApprovalState::Denied).await,
        Code::FailedPrecondition,
        "APPROVAL_CLOSED",
    );
}

#[tokio::test]
async fn a_write_repeated_in_one_session_needs_approval_and_the_model_is_told() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(
        &[USERS, &policy_config(&kit, EXAMPLE_POLICY), &payments_config(&kit, "")].concat(),
    );
    let (mut relay, refund) =
        (daemon.relay("payments").await, json!({"name": "refund", "arguments": {"amount": 5}}));
    assert_eq!(relay.text("refund", json!({"amount": 5})).await, "refund 1");
    let result = relay.ask("tools/call", refund).await["result"].take();
    assert!(result["isError"] == true && result_text(&result).contains("repeats an earlier one"), "{result}");
    assert_eq!([relay.text("count", json!({})).await, relay.text("count", json!({})).await], ["1", "1"]);
    assert_eq!(daemon.session("payments").await.text("refund", json!({"amount": 5})).await, "refund 1");
    let id = result["_meta"]["sandboxd/approval-id"].as_str().unwrap();
    assert!(result_text(&result).contains(&format!("`sandboxd approvals approve {id}`")), "{result}");
    assert!(cli(&daemon, &["approvals", "approve", id]).1.contains("nobody can decide their own"));
}

#[tokio::test]
async fn one_approval_lets_one_of_many_requests_through_and_a_denial_stands() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&policy_config(&kit, ASK_FOR_COMMANDS));
    let run = daemon.client_as(ALICE).create(Default::default()).await.unwrap();
    let (wanted, unwanted) = (shell("echo once >>log"), shell("echo \x1b[2J\nnever >>log"));
    let (first, second) = (
        assert_needs_approval(run.try_exec(wanted.clone()).await),
        assert_needs_approval(run.try_exec(unwanted.clone()).await),
    );
    let (_, listing) = cli(&daemon, &["approvals", "ls"]);
    assert!(
        listing.lines().count() == 3 && listing.contains(&first) && !listing.contains('\x1b'),
        "{listing}"
    );
    let listed = cli(&daemon, &["approvals", "ls", "--json"]).1;
    let shown = [&first, &second].map(|id| cli(&daemon, &["approvals", "show", "--json", id]).1);
    assert_eq!(listed, shown.concat());
    assert_eq!(shown[0].parse::<Value>().unwrap()["id"], first);
    assert_eq!(
        [
            cli(&daemon, &["approvals", "approve", &first]).0,
            cli(&daemon, &["approvals", "deny", &second, "-m", "not today"]).0
        ],
        [0, 0]
    );

    let results = join_all((0..20).map(|_| run.try_exec(wanted.clone()))).await;
    assert_eq!((results.iter().flatten().count(), run.read("log").await.unwrap()), (1, b"once\n".into()));
    assert!(
        assert_refused(run.try_exec(unwanted).await, Code::PermissionDenied, "APPROVAL_DENIED")
            .message()
            .contains("not today")
    );
    assert_eq!(
        outcomes(&daemon.client().audit_records("approval").await),
        ["requested", "requested", "approved", "denied", "requested"]
    );
    assert!(
        daemon
            .client()
            .audit_records("exec")
            .await
            .iter()
            .any(|record| record["outcome"] == "started" && record["detail"]["approval_id"] == first)
    );
}

#[tokio::test]
async fn an_approval_expires() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&format!(
        "policy.approval_ttl = {}\n{}",
        scaled_secs(3).as_secs(),
        policy_config(&kit, ASK_FOR_COMMANDS)
    ));
    let (run, root) = (daemon.client_as(ALICE).create(Default::default()).await.unwrap(), daemon.client());
    let (approved, pending) = (
        assert_needs_approval(run.try_exec(shell("true")).await),
        assert_needs_approval(run.try_exec(shell("false")).await),
    );
    decide(&root, &approved, ApprovalState::Approved).await.unwrap();
    tokio::time::sleep(scaled_secs(3)).await;
    assert_ne!(assert_needs_approval(run.try_exec(shell("true")).await), approved);
    assert!(
        assert_refused(
            decide(&root, &pending, ApprovalState::Approved).await,
            Code::FailedPrecondition,
            "APPROVAL_CLOSED"
        )
        .message()
        .contains("expired")
    );
}

#[tokio::test]
async fn a_keyed_run_waits_for_the_approval_of_its_command() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&format!("admins = [{BOB}]\n{}", policy_config(&kit, ASK_FOR_COMMANDS)));
    let arguments = ["run", "--key", "k", "--", "echo", "done"];
    assert_eq!(cli(&daemon, &arguments).0, 125);
    decide(
        &daemon.client_as(BOB),
        cli(&daemon, &["approvals", "ls", "-q"]).1.trim(),
        ApprovalState::Approved,
    )
    .await
    .unwrap();
    assert_eq!(cli(&daemon, &arguments), (0, "done\n".into()));
    assert!(daemon.client().list().await.is_empty());
}
