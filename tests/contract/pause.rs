//! Tests of pausing and resuming a Run.

use std::time::Duration;

use sandboxd_tests::*;
use tonic::Code;

/// A script that keeps a CPU busy for a limited time, and prints the next number for each line on its stdin.
const BUSY_COUNTER: &str =
    "timeout 3000 sh -c 'while :; do :; done' & n=0; while read line; do echo $((n += 1)).; done";

/// Returns the CPU time that the Run has used, as the host measures it.
async fn cpu_micros(run: &TestRun) -> u128 {
    Duration::try_from(run.get().await.unwrap().usage.unwrap().cpu_time.unwrap()).unwrap().as_micros()
}

async fn assert_uses_no_cpu(run: &TestRun) {
    eventually("it uses no CPU for a second", async || {
        let before = cpu_micros(run).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        cpu_micros(run).await == before
    })
    .await;
}

#[tokio::test]
async fn a_paused_run_uses_no_cpu_takes_no_work_and_goes_on_where_it_was() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let mut events = run
        .stream(Command {
            open_stdin: true,
            timeout: proto_duration(scaled_secs(600)),
            ..shell(BUSY_COUNTER)
        })
        .await;
    for round in 1..=3 {
        run.write_stdin(&events.received.call_id, "\n", None, false).await.unwrap();
        events.read_until(&format!("{round}.")).await;
        for _ in 0..2 {
            assert_eq!(run.set_paused(true).await.unwrap().state(), RunState::Paused);
        }
        assert_refused(run.try_exec(argv(&["true"])).await, Code::FailedPrecondition, "RUN_PAUSED");
        assert_refused(run.read("/etc/passwd").await, Code::FailedPrecondition, "RUN_PAUSED");
        assert_uses_no_cpu(&run).await;
        assert_eq!(run.set_paused(false).await.unwrap().state(), RunState::Running);
        assert_eq!(run.sh("echo awake").await, "awake");
        let before = cpu_micros(&run).await;
        eventually("it spins again", async || cpu_micros(&run).await > before + 100_000).await;
    }
    run.set_paused(true).await.unwrap();
    run.destroy().await.unwrap();
}

#[tokio::test]
async fn timeouts_cancels_logs_and_the_deadline_work_while_a_run_is_paused() {
    let _lock = lock_for_short_timeouts().await;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let sleeper = |timeout| Command { timeout, ..shell("echo said; exec sleep 3000") };
    let (timed, untimed) =
        (run.start(sleeper(proto_duration(scaled_secs(4)))).await, run.start(sleeper(None)).await);
    run.attach(&untimed, 0).await.read_until("said").await;
    run.set_paused(true).await.unwrap();

    assert_eq!(run.wait(&timed).await.result.ending(), Ending::TimedOut);
    assert_eq!(daemon.cli(&["logs", &run.id, &untimed]).output().unwrap().stdout, b"said\n");
    assert_eq!(run.cancel(&untimed).await.ending(), Ending::Canceled);
    assert_uses_no_cpu(&run).await;
    run.extend(scaled_secs(1)).await.unwrap();
    eventually("it has expired", async || run.get().await.unwrap().state() == RunState::Expired).await;
}

#[tokio::test]
async fn a_run_stays_paused_through_a_crash_of_the_daemon() {
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    let call = run.start(Command { open_stdin: true, ..shell(BUSY_COUNTER) }).await;
    assert!(daemon.cli(&["pause", &run.id]).status().unwrap().success());
    daemon.kill();
    daemon.restart();
    let run = run.with_client(daemon.client());
    assert_eq!(run.get().await.unwrap().state(), RunState::Paused);
    assert_uses_no_cpu(&run).await;
    assert!(daemon.cli(&["resume", &run.id]).status().unwrap().success());
    run.write_stdin(&call, "\n", None, true).await.unwrap();
    assert_eq!(run.wait(&call).await.success(), "1.");
}
