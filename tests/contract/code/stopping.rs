//! Tests that code really stops at a timeout or a disconnect, and that a lost kernel is reported.

use super::*;

/// Starts code that prints once it is running, and returns its stream after that.
async fn start_sleeping(run: &TestRun) -> Streaming<RunCodeResponse> {
    let mut events =
        start(run, code("print('asleep', flush=True); time.sleep(600); x = 'woke'")).await.unwrap();
    assert!(matches!(events.message().await.unwrap().unwrap().event, Some(Event::Stdout(_))));
    events
}

async fn execute_briefly(run: &TestRun, source: &str) -> Execution {
    try_execute(run, RunCodeRequest { timeout: proto_duration(scaled_secs(3)), ..code(source) })
        .await
        .unwrap()
}

#[tokio::test]
async fn a_timeout_or_a_disconnect_interrupts_the_code_and_kills_a_kernel_that_ignores_that() {
    let _lock = lock_for_short_timeouts().await;
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    // The first traceback is slow, because IPython imports modules for it.
    execute(&run, "import os, signal, time; x = 'kept'; 1 / 0").await;

    let events = start_sleeping(&run).await;
    let queued = execute_briefly(&run, "x = 'queued'").await.finished;
    assert!(queued.timed_out && queued.execution_count == 0 && !queued.state_lost, "{queued:?}");
    drop(events);
    assert_eq!(execute(&run, "x").await.value(), "'kept'");

    let interrupted = execute_briefly(&run, "time.sleep(600)").await;
    assert!(interrupted.finished.timed_out && !interrupted.finished.state_lost, "{interrupted:?}");
    assert_eq!(interrupted.error.unwrap().name, "KeyboardInterrupt");

    let pid = execute(&run, "os.getpid()").await;
    let killed = execute_briefly(&run, "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)").await;
    assert!(killed.finished.timed_out && killed.finished.state_lost, "{killed:?}");
    run.sh(&format!("! test -e /proc/{}", pid.value())).await;
    let after = execute(&run, "'x' in dir()").await;
    assert_eq!((after.value(), &after.finished.hint[..]), ("False", ""));
}

#[tokio::test]
async fn a_kernel_that_runs_out_of_memory_is_reported_and_replaced() {
    let daemon = Daemon::with_config("profiles.default.memory = '192M'");
    let run = daemon.run_with_tools().await;
    let finished = execute(&run, "data = b'x' * (400 << 20)").await.finished;
    assert!(finished.state_lost && finished.hint.contains("lack of memory"), "{finished:?}");
    assert_eq!(execute(&run, "1 + 1").await.value(), "2");
}
