//! Tests that idempotency keys hold when the daemon is killed with SIGKILL. Set `SANDBOXD_TEST_SEED` to
//! change the random times of the kills.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use tonic::Status;
use tonic_types::StatusExt;

use super::*;

const KILLS: u64 = 200;
const CLIENTS: usize = 4;

/// Repeats a request until the daemon answers it, with either a result or a refusal.
async fn retry_until_answered<T, F: Future<Output = Result<T, Status>>>(
    request: impl Fn() -> F,
) -> Result<T, Status> {
    loop {
        match request().await {
            Err(status) if status.get_details_error_info().is_none() => {
                tokio::time::sleep(Duration::from_millis(5)).await
            }
            outcome => return outcome,
        }
    }
}

/// Returns a command that appends `key` to a log and prints a random UUID, so that a second execution shows.
fn append_to_log(key: &str) -> Command {
    shell(&format!("echo {key} >>log; cat /proc/sys/kernel/random/uuid"))
}

/// Runs commands with new keys until `is_over` is set. Returns each key with its outcome, and whether that
/// outcome was replayed.
async fn keep_calling(run: TestRun, name: usize, is_over: Arc<AtomicBool>) -> Vec<(String, Outcome, bool)> {
    let mut results = Vec::new();
    while !is_over.load(Relaxed) {
        let key = format!("{name}-{}", results.len());
        let (outcome, is_repeat) =
            retry_until_answered(|| run.exec_with_key(&key, append_to_log(&key))).await.unwrap();
        results.push((key, outcome, is_repeat));
    }
    results
}

/// Creates and destroys Runs until `is_over` is set, and returns their number. The Runs are jails, because a
/// microVM could not boot between two kills.
async fn keep_creating(client: Client, is_over: Arc<AtomicBool>) -> usize {
    let mut count = 0;
    while !is_over.load(Relaxed) {
        count += 1;
        let request = CreateRunRequest {
            idempotency_key: format!("run-{count}"),
            backend: Backend::Jail.into(),
            ..Default::default()
        };
        let run = retry_until_answered(|| client.create(request.clone())).await.unwrap();
        assert_eq!(retry_until_answered(|| client.create(request.clone())).await.unwrap().id, run.id);
        // The Run is not found if an earlier attempt has already destroyed it.
        let _ = retry_until_answered(|| run.destroy()).await;
    }
    count
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_call_runs_twice_and_no_result_is_lost_whenever_the_daemon_is_killed() {
    let _lock = lock_for_heavy_load().await;
    let seed = std::env::var("SANDBOXD_TEST_SEED").map_or(6, |seed| seed.parse().unwrap());
    let (mut random, mut daemon, is_over) =
        (StdRng::seed_from_u64(seed), Daemon::start(), Arc::new(AtomicBool::new(false)));
    let run = daemon.run().await;
    let callers: Vec<_> = (0..CLIENTS)
        .map(|name| tokio::spawn(keep_calling(run.with_client(daemon.client()), name, is_over.clone())))
        .collect();
    let creator = tokio::spawn(keep_creating(daemon.client(), is_over.clone()));
    for _ in 0..scaled_count(KILLS) {
        std::thread::sleep(scaled_secs(1).mul_f64(random.random_range(0.0..0.08)));
        daemon.kill();
        // One time in five the test does not wait for the start, so that the next kill can hit the recovery.
        if random.random_ratio(1, 5) { daemon.spawn() } else { daemon.restart() }
    }
    is_over.store(true, Relaxed);
    let results: Vec<_> =
        futures_util::future::join_all(callers).await.into_iter().flat_map(Result::unwrap).collect();
    let (runs, repeats) =
        (creator.await.unwrap(), results.iter().filter(|(_, _, is_repeat)| *is_repeat).count());
    println!(
        "seed {seed}: {} kills, {} calls, {repeats} of them answered as repeats, {runs} Runs",
        scaled_count(KILLS),
        results.len()
    );
    assert!(repeats > 0, "no kill has hit a call");

    let run = run.with_client(daemon.client());
    let log = run.sh("cat log").await;
    let (mut ran, mut asked): (Vec<_>, Vec<_>) =
        (log.lines().collect(), results.iter().map(|(key, ..)| &key[..]).collect());
    ran.sort();
    asked.sort();
    assert_eq!(ran, asked);
    run.destroy().await.unwrap();
    assert!(run.client.list().await.is_empty(), "a keyed create has made a second Run");

    let records = run.client.audit_records("exec").await;
    let ids = |outcome: &str| {
        BTreeSet::from_iter(
            records
                .iter()
                .filter(|record| record["outcome"] == outcome)
                .map(|record| record["id"].as_str().unwrap()),
        )
    };
    let (started, exited) = (ids("started"), ids("exited"));
    for (key, first, _) in &results {
        let (again, is_repeat) = run.exec_with_key(key, append_to_log(key)).await.unwrap();
        assert_eq!(
            (is_repeat, &again.call_id, again.success().len(), &again.stdout),
            (true, &first.call_id, 36, &first.stdout)
        );
        assert!(
            started.contains(&first.call_id[..]) && exited.contains(&first.call_id[..]),
            "{key} is not on record"
        );
    }
    assert_audit_chain_intact(&daemon);
}

#[tokio::test]
async fn a_command_whose_run_died_with_the_daemon_keeps_an_unknown_outcome() {
    let mut daemon = Daemon::start();
    let (run, command) = (daemon.run().await, shell("touch began; sleep 3000"));
    tokio::select! {
        _ = run.exec_with_key("k", command.clone()) => panic!("it did not wait"),
        () = eventually("it has begun", async || run.read("began").await.is_ok()) => {}
    }
    let server = daemon.agent_or_vmm_pid(&run);
    daemon.kill();
    rustix::process::kill_process(server, rustix::process::Signal::KILL).unwrap();
    daemon.restart();
    let (outcome, is_repeat) = run.with_client(daemon.client()).exec_with_key("k", command).await.unwrap();
    assert!(
        is_repeat
            && outcome.result.ending() == Ending::Lost
            && outcome.result.message.contains("outcome is unknown"),
        "{outcome:?}"
    );
}

#[tokio::test]
async fn a_tool_call_that_was_under_way_has_an_unknown_outcome_and_is_not_sent_again() {
    let kit = McpKit::create();
    let mut daemon = Daemon::with_config(&payments_config(&kit, ""));
    let old = daemon.session("payments").await;
    let answered = old.send("refund", r#"{"amount":1}"#, request_with_key("done")).await.unwrap();
    tokio::select! {
        _ = old.send("hang", "", request_with_key("open")) => panic!("it did not wait"),
        () = eventually("it has been sent", async || old.text("seen", "").await.contains("hang")) => {}
    }
    daemon.kill();
    daemon.restart();

    let (old, new) = (TypedSession { client: daemon.client(), ..old }, daemon.session("payments").await);
    for session in [&old, &new] {
        let unknown = session.send("hang", "", request_with_key("open")).await.unwrap();
        assert!(
            unknown.replayed
                && unknown.ending() == ToolEnding::Lost
                && unknown.message.contains("outcome is unknown"),
            "{unknown:?}"
        );
        assert_eq!(
            session.send("refund", r#"{"amount":1}"#, request_with_key("done")).await.unwrap().json,
            answered.json
        );
    }
    let seen = new.text("seen", "").await;
    assert!(!seen.contains("hang") && !seen.contains("refund"), "{seen}");
}
