//! Tests of rate limits, quotas and budgets.

mod reserves;

use std::time::Duration;

use futures_util::future::join_all;
use sandboxd_tests::internet::*;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::{Code, Status};

use super::*;

/// Asserts that a request was refused because of this limit. Returns the retry delay, if the error has one.
#[track_caller]
fn assert_over_limit<T>(outcome: Result<T, Status>, reason: &str, limit: &str) -> Option<Duration> {
    let status = assert_refused(outcome, Code::ResourceExhausted, reason);
    assert_eq!(error_detail(&status, "limit"), limit, "{}", status.message());
    retry_delay(&status)
}

/// Sleeps until after midnight UTC if that is near, because a daily budget is reset then.
async fn avoid_midnight() {
    let left = Duration::from_secs(86_400 - sandboxd_tests::remote::now() % 86_400);
    if left < scaled_secs(60) {
        tokio::time::sleep(left).await;
    }
}

#[tokio::test]
async fn a_rate_is_shared_by_a_tenant_and_is_for_one_tool() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(
        &[USERS, "limits.rates = { 'payments/refund' = '3/h', exec = '1/s' }\n", &payments_config(&kit, "")]
            .concat(),
    );
    let sessions = join_all(
        [ALICE, BOB, CAROL]
            .map(async |uid| daemon.client_as(uid).start_session(launch_by_name("payments")).await.unwrap()),
    )
    .await;
    let refunds =
        join_all((0..10).map(|number| sessions[number % 2].call("refund", json!({"amount": 1})))).await;
    assert_eq!(refunds.iter().flatten().count(), 3);
    let wait = assert_over_limit(
        sessions[0].call("refund", json!({"amount": 1})).await,
        "RATE_LIMITED",
        "rates.payments/refund",
    )
    .unwrap();
    assert!((600..=1200).contains(&wait.as_secs()), "{wait:?}");
    sessions[0].text("count", "").await;
    sessions[2].text("refund", json!({"amount": 1})).await;

    let run = daemon.run().await;
    let refusal = join_all((0..10).map(|_| run.try_exec(shell("true"))))
        .await
        .into_iter()
        .rfind(Result::is_err)
        .unwrap();
    tokio::time::sleep(
        assert_over_limit(refusal, "RATE_LIMITED", "rates.exec").unwrap().max(Duration::from_secs(1)),
    )
    .await;
    run.sh("true").await;
}

#[tokio::test]
async fn quotas_hold_for_requests_at_once_and_through_a_restart() {
    let mut daemon = Daemon::with_config(&format!("{USERS}limits.runs = 2\ntenants.acme.memory = '1280M'"));
    let alice = daemon.client_as(ALICE);
    let runs: Vec<_> =
        join_all((0..6).map(|_| alice.create(Default::default()))).await.into_iter().flatten().collect();
    assert_eq!(runs.len(), 2);
    daemon.kill();
    daemon.restart();
    let bob = daemon.client_as(BOB);
    assert!(assert_over_limit(bob.create(Default::default()).await, "QUOTA_EXCEEDED", "runs").is_some());
    daemon.client_as(CAROL).create(Default::default()).await.unwrap();

    runs[0].with_client(daemon.client()).destroy().await.unwrap();
    let with_memory = |bytes| CreateRunRequest {
        caps: Some(Caps { memory_bytes: Some(bytes), ..Default::default() }),
        ..Default::default()
    };
    assert!(
        assert_over_limit(bob.create(with_memory(768 * MIB + 1)).await, "QUOTA_EXCEEDED", "memory").is_some()
    );
    assert!(
        assert_over_limit(bob.create(with_memory(1281 * MIB)).await, "QUOTA_EXCEEDED", "memory").is_none()
    );
    bob.create(with_memory(768 * MIB)).await.unwrap();
}

#[tokio::test]
async fn budgets_of_calls_survive_a_crash_and_a_repeat_costs_nothing() {
    avoid_midnight().await;
    let kit = McpKit::create();
    let mut daemon = Daemon::with_config(&format!(
        "limits = {{ per_run.calls = 2, per_day.calls = 5 }}\n{}",
        payments_config(&kit, "")
    ));
    let (run, other, session) = (daemon.run().await, daemon.run().await, daemon.session("payments").await);
    session.call("shell", json!({"line": "kill -9 $PPID"})).await.unwrap();
    session.text("count", "").await;
    assert_over_limit(session.call("count", "").await, "BUDGET_SPENT", "per_run.calls");
    run.exec_with_key("k", shell("true")).await.unwrap();
    run.sh("true").await;
    daemon.kill();
    daemon.restart();

    let (run, other) = (run.with_client(daemon.client()), other.with_client(daemon.client()));
    assert_eq!(assert_over_limit(run.try_exec(shell("true")).await, "BUDGET_SPENT", "per_run.calls"), None);
    run.exec_with_key("k", shell("true")).await.unwrap();
    other.sh("true").await;
    assert!(
        assert_over_limit(other.try_exec(shell("true")).await, "BUDGET_SPENT", "per_day.calls")
            .unwrap()
            .as_secs()
            <= 86_400
    );
}

#[tokio::test]
async fn a_spent_cpu_budget_kills_what_runs_and_leaves_the_files() {
    avoid_midnight().await;
    let budget = scaled_secs(if on_microvm() { 6 } else { 1 }).as_secs();
    let mut daemon = Daemon::with_config(&format!("limits.per_day.cpu = {budget}"));
    let run = daemon.run().await;
    run.sh("echo kept >file; timeout 300 sh -c 'while :; do :; done' >/dev/null 2>&1 &").await;
    let killed = run
        .exec(Command {
            kill_grace: proto_duration(Duration::from_secs(60)),
            ..shell(&format!(
                "trap '' TERM; timeout -s KILL {} sh -c 'trap : TERM; while :; do :; done'; echo survived",
                40 + 6 * budget
            ))
        })
        .await;
    assert_eq!(killed.text(), "");
    let killed = killed.result;
    assert!(killed.ending() == Ending::Canceled && killed.message.contains("per_day.cpu"), "{killed:?}");
    eventually("the background has gone too", async || run.get().await.unwrap().usage.unwrap().pids == 0)
        .await;
    assert_eq!(run.read("file").await.unwrap(), b"kept\n");
    run.destroy().await.unwrap();
    daemon.stop();
    daemon.restart();
    assert_over_limit(daemon.run().await.try_exec(shell("true")).await, "BUDGET_SPENT", "per_day.cpu");
}

#[tokio::test]
async fn budgets_of_egress_cut_a_transfer_and_survive_a_restart() {
    avoid_midnight().await;
    let internet = Internet::start();
    let mut daemon = internet.daemon("limits = { per_run.egress = '4M', per_day.egress = '6M' }");
    // The daemon relays up to 1 MiB at a time, so the two budgets differ by more than that.
    let mut received = 0;
    for (limit, max_bytes) in
        [("per_run.egress", 4 * MIB), ("per_day.egress", 6 * MIB), ("per_day.egress", 0)]
    {
        let run = internet.run(daemon.client(), request_allowing(&[&format!("{SERVER}:19")])).await;
        let outcome = run.exec_net_program("peer = socket.create_connection((SERVER, 19)); peer.send(b'.')\nwhile data := peer.recv(65536): print(len(data))").await;
        let bytes = outcome.text().lines().map(|line| line.parse::<i64>().unwrap()).sum::<i64>();
        received += bytes;
        assert!(bytes <= max_bytes && received <= 6 * MIB, "{bytes} of {received}");
        assert!(outcome.result.denials[0].message.contains(limit), "{:?}", outcome.result);
        daemon.stop();
        daemon.restart();
    }
}
