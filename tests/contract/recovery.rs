//! Tests of recovery: what survives when the daemon or an agent dies, and that nothing is left on the host.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::{Signal, kill_process};
use sandboxd_tests::*;
use tonic::Code;

#[tokio::test]
async fn runs_and_calls_survive_a_kill_and_a_stop_of_the_daemon() {
    for end in [Daemon::kill, Daemon::stop] {
        let mut daemon = Daemon::start();
        let run = daemon.client_as(1001).create(Default::default()).await.unwrap();
        let before = run
            .exec(Command { session: "s".into(), ..shell("echo kept >/tmp/file; cd /tmp; echo done") })
            .await;
        let script = "echo one; read line; echo $line";
        let running = run.start(Command { open_stdin: true, ..shell(script) }).await;
        let waiter = run.clone();
        let waiting = tokio::spawn(async move {
            waiter.try_exec(shell("touch began; until test -e go; do sleep 0.05; done")).await
        });
        eventually("it has begun", async || run.read("began").await.is_ok()).await;
        let record = Run { usage: None, ..run.get().await.unwrap() };

        end(&mut daemon);
        assert!(waiting.await.unwrap().is_err());
        daemon.restart();
        let run = run.with_client(daemon.client_as(1001));

        assert_eq!(Run { usage: None, ..run.get().await.unwrap() }, record);
        assert_refused(run.with_client(daemon.client_as(1002)).get().await, Code::NotFound, "RUN_NOT_FOUND");
        assert_eq!(run.wait(&before.call_id).await.success(), "done");
        assert_eq!(
            run.exec(Command { session: "s".into(), ..argv(&["cat", "file"]) }).await.success(),
            "kept"
        );
        run.write_stdin(&running, "two\n", None, false).await.unwrap();
        assert_eq!(run.attach(&running, 0).await.finish().await.success(), "one\ntwo");
        run.write("go", "").await.unwrap();
        run.wait(&run.calls().await[2].id).await.success();
    }
}

#[tokio::test]
async fn timeouts_and_deadlines_hold_while_the_daemon_is_down() {
    let _lock = lock_for_short_timeouts().await;
    let mut daemon = Daemon::start();
    let (long_lived, short_lived) = (daemon.run().await, daemon.run().await);
    let began = Instant::now();
    let call = long_lived
        .start(Command { timeout: proto_duration(scaled_secs(2)), ..shell("echo so-far; sleep 3000") })
        .await;
    short_lived.sh("sleep 3000 &").await;
    short_lived.extend(scaled_secs(4)).await.unwrap();
    daemon.kill();

    eventually("the call is killed", async || daemon.host_pids(&long_lived, "workload/call-1").is_empty())
        .await;
    eventually("the Run is gone", async || daemon.host_pids(&short_lived, "agent").is_empty()).await;
    assert!(
        daemon.host_pids(&short_lived, "workload/call-1").is_empty()
            && daemon.host_pids(&short_lived, "vmm").is_empty()
    );
    let down_until = began.elapsed();
    daemon.restart();
    let outcome = long_lived.with_client(daemon.client()).wait(&call).await;
    assert_eq!((outcome.result.ending(), &outcome.text()[..]), (Ending::TimedOut, "so-far"));
    // The host cannot see a guest's processes. For a microVM, only the wall time shows that the call was
    // killed while the daemon was down.
    assert!(Duration::try_from(outcome.result.usage.unwrap().wall_time.unwrap()).unwrap() < down_until);
    assert_eq!(short_lived.with_client(daemon.client()).get().await.unwrap().state(), RunState::Expired);
}

#[tokio::test]
async fn a_run_whose_agent_dies_is_lost_with_its_calls() {
    for daemon_is_down in [false, true] {
        let mut daemon = Daemon::start();
        let run = daemon.run().await;
        let call = run.start(argv(&["sleep", "3000"])).await;
        if daemon_is_down {
            daemon.kill();
        }
        kill_process(daemon.agent_or_vmm_pid(&run), Signal::KILL).unwrap();
        if daemon_is_down {
            daemon.restart();
        }
        let run = run.with_client(daemon.client());
        assert_eq!(run.wait(&call).await.result.ending(), Ending::Lost);
        eventually("it is lost", async || run.get().await.unwrap().state() == RunState::Lost).await;
        assert_refused(run.try_exec(argv(&["true"])).await, Code::FailedPrecondition, "RUN_ENDED");
        daemon.assert_no_leftovers();
    }
}

#[tokio::test]
async fn a_kill_that_the_agent_does_not_confirm_destroys_the_run() {
    let daemon = Daemon::start();
    let (run, neighbour) = (daemon.run().await, daemon.run().await);
    let mut events = run
        .stream(Command { kill_grace: proto_duration(Duration::ZERO), ..shell("echo ready; sleep 3000") })
        .await;
    events.read_until("ready").await;
    kill_process(daemon.agent_or_vmm_pid(&run), Signal::STOP).unwrap();
    let (result, answer) = tokio::join!(run.cancel(&events.received.call_id), neighbour.sh("echo here"));
    assert_eq!((result.ending(), &answer[..]), (Ending::Lost, "here"));
    assert!(daemon.is_dead(&run));
}

#[tokio::test]
async fn a_sandbox_with_no_record_is_swept_and_other_files_are_not() {
    let mut daemon = Daemon::start();
    let log = daemon.path("state/sandboxd.db-wal");
    let synced = std::fs::read(&log).unwrap();
    let run = daemon.run().await;
    run.sh("sleep 3000 &").await;
    daemon.kill();
    // A Run without an idempotency key is recorded without a sync, so a power cut can lose its record like
    // this.
    std::fs::write(&log, synced).unwrap();
    let foreign = daemon.path("state/runs/someones-notes");
    std::fs::write(&foreign, "").unwrap();
    daemon.restart();
    std::fs::remove_file(foreign).unwrap();
    daemon.assert_no_leftovers();
    assert!(daemon.log().lines().any(|line| line.contains("swept") && line.contains(&run.id)));
}

#[tokio::test]
async fn a_kill_in_the_middle_of_creating_leaves_nothing_unowned() {
    let _lock = lock_for_heavy_load().await;
    let mut daemon = Daemon::start();
    let mut partly_created = 0;
    // The first create fills the caches, and the second is timed. The kills are then spread over the time
    // that four concurrent creates take.
    daemon.run().await.destroy().await.unwrap();
    let began = Instant::now();
    daemon.run().await.destroy().await.unwrap();
    let step = began.elapsed() / 7;
    daemon.assert_no_leftovers();
    for round in 0..20 {
        let keep_creating = async |client: Client| while client.create(Default::default()).await.is_ok() {};
        let creators = tokio::spawn(join_all([(); 4].map(|()| keep_creating(daemon.client()))));
        let folders = |daemon: &Daemon| std::fs::read_dir(daemon.path("state/runs")).unwrap().count();
        while folders(&daemon) == 0 {
            assert!(!creators.is_finished(), "every create was refused");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        tokio::time::sleep(step * round).await;
        daemon.kill();
        creators.await.unwrap();
        let begun = folders(&daemon);

        daemon.restart();
        let client = daemon.client();
        let survivors = client.list().await;
        partly_created += begun - survivors.len();
        for survivor in survivors {
            let run = TestRun { client: client.clone(), id: survivor.id };
            run.sh("true").await;
            run.destroy().await.unwrap();
        }
        daemon.assert_no_leftovers();
    }
    assert!(partly_created > 0, "no kill hit a create");
}

#[tokio::test]
async fn a_caller_that_leaves_during_a_create_leaves_no_half_made_run() {
    let daemon = Daemon::start();
    let client = daemon.client();
    for micros in (0..20).map(|step| step * 500) {
        let _ = tokio::time::timeout(Duration::from_micros(micros), client.create(Default::default())).await;
    }
    let folders = || std::fs::read_dir(daemon.path("state/runs")).unwrap().count();
    eventually("nothing is left", async || {
        // A Run that was completed just as its caller left is a valid Run, which the caller must destroy.
        for run in client.list().await {
            let _ = TestRun { client: client.clone(), id: run.id }.destroy().await;
        }
        tokio::time::sleep(scaled_secs(1)).await;
        folders() == 0
    })
    .await;
}

#[tokio::test]
async fn a_thousand_runs_leave_nothing_on_the_host_or_in_the_daemon() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::start();
    let client = daemon.client();
    let cycle = async |count: u64| {
        for _ in 0..count {
            let run = client.create(Default::default()).await.unwrap();
            assert_eq!(run.sh("echo x >file; sleep 3000 & cat file").await, "x");
            run.destroy().await.unwrap();
        }
    };
    cycle(1).await;
    let descriptors = daemon.open_descriptors();
    join_all([scaled_count(250); 4].map(cycle)).await;
    daemon.assert_no_leftovers();
    eventually("the daemon has closed all that it opened", async || daemon.open_descriptors() <= descriptors)
        .await;
}

#[tokio::test]
async fn a_second_daemon_cannot_take_the_state_directory_or_the_socket() {
    let daemon = Daemon::start();
    for (state, socket, expected_error) in
        [("state", "other", "another sandboxd is using"), ("other", "socket", "another daemon is listening")]
    {
        let output = daemon
            .cli(&["serve", "--config=/dev/null"])
            .arg("--state-dir")
            .arg(daemon.path(state))
            .arg("--socket")
            .arg(daemon.path(socket))
            .output()
            .unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(expected_error),
            "{output:?}"
        );
    }
    daemon.run().await.sh("true").await;
}
