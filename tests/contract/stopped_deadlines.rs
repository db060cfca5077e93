//! Tests of pauses that stop a Run's deadline: `PauseRun.stop_deadline` and `pause_at_deadline`.

use std::time::{Duration, SystemTime};

use sandboxd_tests::*;

const HOUR: Duration = Duration::from_secs(3600);

async fn pause_and_stop_deadline(run: &TestRun) -> Run {
    let request = PauseRunRequest { run_id: run.id.clone(), stop_deadline: true };
    run.client.runs().pause_run(request).await.unwrap().into_inner().run.unwrap()
}

async fn wait_for_state(run: &TestRun, state: RunState) {
    eventually(&format!("it is {state:?}"), async || run.get().await.unwrap().state() == state).await;
}

fn remaining_ttl(run: &Run) -> Option<Duration> {
    run.remaining_ttl.map(|ttl| ttl.try_into().unwrap())
}

fn expire_time(run: &Run) -> SystemTime {
    run.expire_time.unwrap().try_into().unwrap()
}

#[track_caller]
fn assert_expires_in(run: &Run, expected: Duration) {
    let left = expire_time(run).duration_since(SystemTime::now()).unwrap();
    assert!(left.abs_diff(expected) < scaled_secs(60), "{left:?}");
}

#[tokio::test]
async fn a_stopped_deadline_does_not_pass_even_while_the_daemon_is_down() {
    let _lock = lock_for_short_timeouts().await;
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    let deadline = expire_time(&run.extend(scaled_secs(3)).await.unwrap());
    let paused = pause_and_stop_deadline(&run).await;
    assert!(paused.state() == RunState::Paused && remaining_ttl(&paused).unwrap() <= scaled_secs(3));
    assert_expires_in(&paused, 24 * HOUR);

    daemon.kill();
    eventually("the old deadline has passed", async || SystemTime::now() > deadline + scaled_secs(1)).await;
    daemon.restart();
    let run = run.with_client(daemon.client());
    // A second pause changes nothing, so repeating it cannot keep a Run for longer than `max.pause`.
    let again = pause_and_stop_deadline(&run).await;
    assert_eq!((again.remaining_ttl, again.expire_time), (paused.remaining_ttl, paused.expire_time));

    let extended = run.extend(HOUR).await.unwrap();
    assert_eq!((remaining_ttl(&extended), extended.expire_time), (Some(HOUR), paused.expire_time));
    let resumed = run.set_paused(false).await.unwrap();
    assert_eq!(remaining_ttl(&resumed), None);
    assert_expires_in(&resumed, HOUR);
    assert_eq!(run.sh("echo awake").await, "awake");
    run.extend(scaled_secs(1)).await.unwrap();
    wait_for_state(&run, RunState::Expired).await;
}

#[tokio::test]
async fn a_run_is_paused_at_its_deadline_also_if_that_passes_while_the_daemon_is_down() {
    let _lock = lock_for_short_timeouts().await;
    let mut daemon = Daemon::start();
    let request =
        CreateRunRequest { pause_at_deadline: true, ttl: proto_duration(HOUR), ..Default::default() };
    let mut run = daemon.client().create(request).await.unwrap();
    let call = run.start(Command { open_stdin: true, ..shell("read line; echo $line") }).await;
    for is_daemon_down in [false, true] {
        let deadline = expire_time(&run.extend(scaled_secs(1)).await.unwrap());
        if is_daemon_down {
            daemon.kill();
            eventually("the deadline has passed", async || SystemTime::now() > deadline + scaled_secs(1))
                .await;
            daemon.restart();
            run = run.with_client(daemon.client());
        }
        wait_for_state(&run, RunState::Paused).await;
        let paused = run.get().await.unwrap();
        assert!(paused.pause_at_deadline && remaining_ttl(&paused) == Some(HOUR), "{paused:?}");
        assert_expires_in(&paused, 24 * HOUR);
        assert_expires_in(&run.set_paused(false).await.unwrap(), HOUR);
    }
    run.write_stdin(&call, "alive\n", None, true).await.unwrap();
    assert_eq!(run.wait(&call).await.success(), "alive");
}

#[tokio::test]
async fn a_run_that_stays_paused_for_longer_than_its_profile_allows_is_destroyed() {
    let daemon = Daemon::with_config("profiles.default.max.pause = '1s'");
    let client = daemon.client_as(1001);
    let by_request = client.create(Default::default()).await.unwrap();
    pause_and_stop_deadline(&by_request).await;
    let ttl = proto_duration(scaled_secs(1));
    let request = CreateRunRequest { pause_at_deadline: true, ttl, ..Default::default() };
    let at_deadline = client.create(request).await.unwrap();
    for run in [by_request, at_deadline] {
        wait_for_state(&run, RunState::Expired).await;
        assert!(daemon.is_dead(&run));
    }
}
