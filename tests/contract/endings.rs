//! Tests of the ways in which a call can end, and of the processes and the result that it leaves.

mod caps;
mod hints;
mod host_ports;
mod scripts;

use std::time::Duration;

use sandboxd_tests::*;

/// Returns the number of processes with this name in the Run, as text.
async fn count_processes(run: &TestRun, program: &str) -> String {
    run.exec(argv(&["pgrep", "-c", "-x", program])).await.text()
}

#[tokio::test]
async fn a_call_ends_with_its_first_process_and_counts_what_it_left() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let outcome = run.exec(shell("sleep 3000 & echo hi")).await;
    assert_eq!((&outcome.success()[..], outcome.result.background_processes), ("hi", 1));

    let with_cleanup =
        run.exec(Command { kill_background: true, ..shell("setsid tail -f /dev/null & echo hi") }).await;
    assert_eq!((&with_cleanup.success()[..], with_cleanup.result.background_processes), ("hi", 0));
    assert_eq!([count_processes(&run, "sleep").await, count_processes(&run, "tail").await], ["1", "0"]);
}

#[tokio::test]
async fn wait_for_output_keeps_a_call_running_until_its_children_have_closed_its_output() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let waiting = |script: &str| Command { wait_for_output: true, ..shell(script) };
    let after_exit = "while kill -0 $$ 2>/dev/null; do sleep 0.05; done";
    let script = format!("({after_exit}; sleep 0.2; echo late; exec sleep 3000 >&- 2>&-) &");
    let outcome = run.exec(waiting(&script)).await;
    assert_eq!((&outcome.success()[..], outcome.result.background_processes), ("late", 1));

    let call =
        run.start(waiting(&format!("({after_exit}; touch alone; exec tail -f /dev/null) & exit 3"))).await;
    eventually("its first process exits", async || run.read("alone").await.is_ok()).await;
    assert_eq!(run.cancel(&call).await.exit_code, Some(3));
    assert_eq!([count_processes(&run, "sleep").await, count_processes(&run, "tail").await], ["1", "0"]);
}

#[tokio::test]
async fn a_timeout_kills_the_whole_tree_but_no_other_calls_and_keeps_the_output() {
    let _lock = lock_for_short_timeouts().await;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("tail -f /dev/null &").await;
    let script = "trap '' TERM; echo so-far; setsid sleep 3000 & (sleep 3000 &); sleep 3000";
    let outcome = run.exec(Command { timeout: proto_duration(scaled_secs(2)), ..shell(script) }).await;
    assert_eq!((outcome.result.ending(), &outcome.text()[..]), (Ending::TimedOut, "so-far"));
    assert_eq!([count_processes(&run, "sleep").await, count_processes(&run, "tail").await], ["0", "1"]);
}

#[tokio::test]
async fn a_cancel_gives_a_grace_to_clean_up() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let script = "trap 'sleep 0.2; echo cleaned; exit 0' TERM; echo ready; while :; do sleep 0.1; done";
    let mut events =
        run.stream(Command { kill_grace: proto_duration(Duration::from_secs(60)), ..shell(script) }).await;
    events.read_until("ready").await;
    let id = events.received.call_id.clone();
    let result = run.cancel(&id).await;
    assert_eq!((result.ending(), result.exit_code), (Ending::Canceled, None));
    assert_eq!(events.finish().await.text(), "ready\ncleaned");
    assert_eq!(run.cancel(&id).await, result);
}

#[tokio::test]
async fn a_waiting_exec_is_canceled_when_its_caller_leaves_but_a_stream_is_not() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let streamed =
        run.with_client(daemon.client()).stream(argv(&["tail", "-f", "/dev/null"])).await.received.call_id;
    let leaving_caller = run.with_client(daemon.client());
    let waiting = tokio::spawn(async move { leaving_caller.exec(argv(&["sleep", "3000"])).await });
    eventually("it runs", async || count_processes(&run, "sleep").await == "1").await;
    waiting.abort();

    let calls = run.calls().await;
    let id = &calls.iter().find(|call| call.argv[0] == "sleep").unwrap().id;
    assert_eq!(run.wait(id).await.result.ending(), Ending::Canceled);
    assert_eq!(count_processes(&run, "sleep").await, "0");
    assert_eq!(run.calls().await.iter().find(|call| call.id == streamed).unwrap().result, None);
}

#[tokio::test]
async fn out_of_memory_exit_137_sigkill_and_timeout_are_four_results() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { memory_bytes: Some(64 * MIB), ..Default::default() }).await;
    let hog = "python3 -c 'x = b\"x\" * (256 << 20)'";
    let cases = [
        (shell(&format!("exec {hog}")), Ending::OutOfMemory, None),
        (shell(&format!("{hog}; exit $?")), Ending::OutOfMemory, None),
        (shell(&format!("{hog}; exit 0")), Ending::Exited, Some(0)),
        (shell("exit 137"), Ending::Exited, Some(137)),
        (shell("kill -9 $$"), Ending::Signaled, None),
        (
            Command { timeout: proto_duration(Duration::from_millis(50)), ..shell("sleep 3000") },
            Ending::TimedOut,
            None,
        ),
    ];
    for (command, ending, exit_code) in cases {
        let result = run.exec(command.clone()).await.result;
        assert_eq!((result.ending(), result.exit_code), (ending, exit_code), "{:?}", command.argv);
        assert_eq!(run.sh("echo next").await, "next");
    }
    assert!(run.get().await.unwrap().usage.unwrap().oom_kills >= 3);
}

#[tokio::test]
async fn another_calls_oom_kill_is_not_this_calls_ending() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { memory_bytes: Some(64 * MIB), ..Default::default() }).await;
    let bystander = run.start(Command { open_stdin: true, ..shell("read line; exit 1") }).await;
    assert_eq!(
        run.exec(argv(&["python3", "-c", "x = b'x' * (256 << 20)"])).await.result.ending(),
        Ending::OutOfMemory
    );
    run.write_stdin(&bystander, "\n", None, true).await.unwrap();
    assert_eq!(run.wait(&bystander).await.result.exit_code, Some(1));
}

#[tokio::test]
async fn a_call_that_cannot_start_says_why() {
    let daemon = Daemon::with_config("[profiles.default]\nallow_root = false");
    let run = daemon.run().await;
    run.sh("echo echo >plain; cp plain no-shebang; chmod +x no-shebang; mkdir -m 0 closed").await;
    let cases = [
        (argv(&["no-such-program"]), StartFailure::NotFound, "no-such-program"),
        (argv(&["ls -l"]), StartFailure::NotFound, "\"sh\", \"-c\""),
        (argv(&["./plain"]), StartFailure::NotExecutable, "./plain"),
        (argv(&["./no-shebang"]), StartFailure::NotExecutable, "#!"),
        (argv(&["/tmp"]), StartFailure::NotExecutable, "/tmp"),
        (Command { workdir: "/nowhere".into(), ..argv(&["true"]) }, StartFailure::BadWorkdir, "/nowhere"),
        (
            Command { workdir: "closed".into(), ..argv(&["true"]) },
            StartFailure::BadWorkdir,
            "Permission denied",
        ),
        (Command { user: "stranger".into(), ..argv(&["true"]) }, StartFailure::UnknownUser, "stranger"),
        (Command { user: "root".into(), ..argv(&["true"]) }, StartFailure::RootForbidden, "root"),
        (Command { user: "0:1000".into(), ..argv(&["true"]) }, StartFailure::RootForbidden, "root"),
    ];
    for (command, failure, expected_text) in cases {
        let result = run.exec(command).await.result;
        assert_eq!(
            (result.ending(), result.start_failure()),
            (Ending::FailedToStart, failure),
            "{}",
            result.message
        );
        assert!(result.message.contains(expected_text), "{}", result.message);
    }
}

#[tokio::test]
async fn the_process_cap_is_exact_and_a_cancel_makes_room() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { pids: Some(3), ..Default::default() }).await;
    let mut held = Vec::new();
    for _ in 0..3 {
        let mut events = run.stream(shell("echo ready; exec sleep 3000")).await;
        events.read_until("ready").await;
        held.push(events);
    }
    assert_eq!(run.exec(argv(&["true"])).await.result.start_failure(), StartFailure::NoResources);
    run.cancel(&held[0].received.call_id).await;
    run.exec(argv(&["true"])).await.success();
}

#[tokio::test]
async fn a_thousand_orphans_leave_no_zombies() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("for i in $(seq 1000); do (true &); done").await;
    eventually("all are reaped", async || run.get().await.unwrap().usage.unwrap().pids == 0).await;
    assert_eq!(run.exec(shell("ps -e -o stat= | grep -c Z")).await.text(), "0");
}

#[tokio::test]
async fn a_result_has_the_calls_own_usage() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let work = "import time\nx = b'x' * (100 << 20)\nwhile time.process_time() < 1: pass";
    let busy = run.exec(argv(&["python3", "-c", work])).await.result.usage.unwrap();
    let idle = run.exec(argv(&["true"])).await.result.usage.unwrap();
    assert!(busy.cpu_time.unwrap().seconds >= 1 && busy.wall_time.unwrap().seconds >= 1, "{busy:?}");
    assert!(busy.max_rss_bytes > 100 * MIB, "{busy:?}");
    assert!(idle.cpu_time.unwrap().seconds == 0 && idle.max_rss_bytes < 20 * MIB, "{idle:?}");
}

#[tokio::test]
async fn concurrent_timeouts_never_destroy_the_run() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let keep_timing_out = async |_| {
        for _ in 0..40 {
            let brief =
                Command { timeout: proto_duration(Duration::from_millis(5)), ..argv(&["sleep", "3000"]) };
            let result = run.exec(brief).await.result;
            assert_eq!(result.ending(), Ending::TimedOut, "{}", result.message);
        }
    };
    futures_util::future::join_all((0..8).map(keep_timing_out)).await;
}

#[tokio::test]
async fn canceling_an_ended_call_frees_a_run_that_its_leftovers_have_filled() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { pids: Some(4), ..Default::default() }).await;
    let greedy = "import os, time\nif os.fork(): os._exit(0)\nend = time.time() + 300\nwhile time.time() < end:\n    \
                  try: os.fork()\n    except OSError: time.sleep(0.01)";
    let parent = run.exec(argv(&["python3", "-c", greedy])).await;
    let is_full =
        async || run.exec(argv(&["true"])).await.result.start_failure() == StartFailure::NoResources;
    eventually("the Run is full", is_full).await;
    assert_eq!(run.cancel(&parent.call_id).await, parent.result);
    assert_eq!(count_processes(&run, "python3").await, "0");
}

#[tokio::test]
async fn a_process_that_asks_to_be_traced_runs_to_its_end() {
    let daemon = Daemon::start();
    let program =
        "import ctypes, os; ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.execlp('echo', 'echo', 'went on')";
    assert_eq!(daemon.run().await.python(program).await, "went on");
}

#[tokio::test]
async fn a_call_is_remembered_by_when_it_ended_and_not_by_when_it_began() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let server = run.start(argv(&["sleep", "3000"])).await;
    let first = run.exec(argv(&["true"])).await.call_id;
    for _ in 0..999 {
        run.exec(argv(&["true"])).await.success();
    }
    run.cancel(&server).await;
    run.exec(argv(&["true"])).await.success();
    let get = async |id: &str| {
        run.client.calls().get_call(GetCallRequest { run_id: run.id.clone(), call_id: id.into() }).await
    };
    eventually("the first to end is forgotten", async || get(&first).await.is_err()).await;
    get(&server).await.unwrap();
}
