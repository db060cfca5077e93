//! Tests that a build leaves nothing behind if its daemon or its caller goes away.

use super::*;

fn endless() -> Build {
    Build::new("FROM shell\nCOPY data /\nRUN touch /begun; echo ready; sleep 300").file("data", "data")
}

/// Asserts that no Run, record or work folder is left, and that `shell` is the only image.
async fn assert_only_the_base_is_left(daemon: &Daemon) {
    let client = daemon.client();
    eventually("the build is gone", async || {
        let runs = client.runs().list_runs(ListRunsRequest { show_ended: true, ..Default::default() }).await;
        let folders = fs::read_dir(daemon.path("state/runs")).unwrap().count();
        runs.unwrap().into_inner().runs.is_empty() && folders + daemon.count_library_entries("work") == 0
    })
    .await;
    assert_eq!(daemon.count_library_entries("names"), 1);
}

#[tokio::test]
async fn a_build_whose_daemon_is_killed_or_stopped_leaves_nothing_but_its_finished_steps() {
    let mut daemon = daemon_with_base("").await;
    for end in [Daemon::kill, Daemon::stop] {
        let client = daemon.client();
        let responses = endless().on_backend_under_test().run_until_output(&client).await;
        let run = TestRun { id: client.list().await.remove(0).id, client };
        end(&mut daemon);
        assert!(Built::read(Ok(responses)).await.result.is_err());
        daemon.restart();
        assert!(daemon.is_dead(&run));
        assert_only_the_base_is_left(&daemon).await;
    }
    let built = Build::new("FROM shell\nCOPY data /").file("data", "data").run(&daemon.client()).await;
    assert!(built.steps[1].cached && built.result.is_ok());
}

#[tokio::test]
async fn a_build_whose_caller_leaves_is_canceled_and_audited() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    drop(endless().run_until_output(&client).await);
    assert_only_the_base_is_left(&daemon).await;
    eventually("the build's end is audited", async || {
        client.audit_records("build_image").await.last().unwrap()["outcome"] == "abandoned"
    })
    .await;
}
