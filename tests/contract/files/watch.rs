//! Tests of watching a folder for changes.

use sandboxd_tests::*;
use tonic::{Code, Status, Streaming};

/// A script that prints the pids of the file helpers in the Run.
const HELPER_PIDS: &str = "grep -la '^guest-agent.files' /proc/[0-9]*/cmdline 2>/dev/null | cut -d/ -f3";

pub struct Watch(Streaming<WatchDirectoryResponse>);

pub async fn watch(run: &TestRun, path: &str, recursive: bool) -> Result<Watch, Status> {
    let request = WatchDirectoryRequest { location: run.location(path), recursive };
    let mut messages = run.client.files().watch_directory(request).await?.into_inner();
    assert_eq!(messages.message().await?.unwrap().events, []);
    Ok(Watch(messages))
}

impl Watch {
    /// Reads until the stream ends or has the event `last`. Returns each event as its type and its path.
    async fn read_until(&mut self, last: &str) -> Result<Vec<String>, Status> {
        let mut events = Vec::new();
        while !events.iter().any(|event| event == last)
            && let Some(batch) = tokio::time::timeout(scaled_secs(60), self.0.message()).await.unwrap()?
        {
            events.extend(batch.events.iter().map(|event| format!("{:?} {}", event.r#type(), event.path)));
        }
        Ok(events)
    }

    async fn read_all(mut self) -> Result<Vec<String>, Status> {
        self.read_until("").await
    }
}

#[tokio::test]
async fn a_watch_reports_each_change_in_order_across_a_pause_until_its_folder_is_removed() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("mkdir -p d/inner; touch file; mkdir -m 0 closed").await;
    assert_refused(watch(&run, "absent", false).await, Code::NotFound, "FILE_NOT_FOUND");
    assert_refused(watch(&run, "file", false).await, Code::FailedPrecondition, "NOT_A_DIRECTORY");
    assert_refused(watch(&run, "closed", false).await, Code::PermissionDenied, "FILE_PERMISSION_DENIED");

    let changes = watch(&run, "d", false).await.unwrap();
    run.write("d/a", "text").await.unwrap();
    run.set_paused(true).await.and(run.set_paused(false).await).unwrap();
    run.sh("echo more >>d/a; chmod 600 d/a; mv d/a d/b; rm d/b; touch d/inner/unseen; rm -r d").await;
    assert_eq!(
        changes.read_all().await.unwrap().join(", "),
        "Created a, Written a, AttributesChanged a, Written a, AttributesChanged a, Renamed a, Created b, \
         Removed b, Removed inner"
    );

    // The kernel does not report that a parent has moved.
    run.sh("mkdir -p parent/d").await;
    let (orphaned, abandoned) =
        (watch(&run, "parent/d", true).await.unwrap(), watch(&run, ".", true).await.unwrap());
    run.sh("mv parent elsewhere").await;
    assert!(orphaned.read_all().await.unwrap().is_empty());
    assert_ne!(run.sh(HELPER_PIDS).await, "");
    drop(abandoned);
    eventually("the helpers have ended", async || run.sh(HELPER_PIDS).await.is_empty()).await;

    let changes = watch(&run, ".", false).await.unwrap();
    run.destroy().await.unwrap();
    assert_refused(changes.read_all().await, Code::FailedPrecondition, "RUN_ENDED");
}

#[tokio::test]
async fn a_recursive_watch_that_falls_behind_reports_early_contents_or_fails() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("mkdir -p d/old/deep d/leaving outside; ln -s ../outside d/link").await;
    let mut changes = watch(&run, "d", true).await.unwrap();
    let pid = run.sh(HELPER_PIDS).await;
    let while_stopped = async |script: &str| {
        let wait = format!("until grep -q stopped /proc/{pid}/status; do sleep 0.01; done");
        run.sh(&format!("cd d; kill -STOP {pid}; {wait}; {script}; kill -CONT {pid}")).await
    };

    while_stopped("mkdir -p new/deep; echo x >new/deep/early; mv old renamed; mv leaving ..; mkdir one")
        .await;
    assert_eq!(
        changes.read_until("Created one").await.unwrap().join(", "),
        "Created new, Created new/deep, Created new/deep/early, Written new/deep/early, Renamed old, \
         Created renamed, Created renamed/deep, Renamed leaving, Created one"
    );
    run.sh("mkdir leaving/a outside/a d/renamed/deep/a d/new/deep/a").await;
    assert_eq!(
        changes.read_until("Created new/deep/a").await.unwrap(),
        ["Created renamed/deep/a", "Created new/deep/a"]
    );

    // The kernel merges equal events that follow each other, so two files take turns.
    while_stopped(
        "n=$(cat /proc/sys/fs/inotify/max_queued_events); exec 3>a 4>b; \
         while [ $((n -= 2)) -gt -4 ]; do echo >&3; echo >&4; done",
    )
    .await;
    let overflow = assert_refused(changes.read_all().await, Code::ResourceExhausted, "RUN_BUSY");
    assert!(overflow.message().contains("changes were lost"), "{overflow}");
}

#[tokio::test]
async fn a_watch_outlasts_a_snapshot_of_a_jail_and_fails_at_that_of_a_microvm() {
    let daemon = Daemon::with_config("profiles.default.memory = '128M'");
    let run = daemon.run().await;
    let mut changes = watch(&run, ".", false).await.unwrap();
    run.snapshot("saved").await.unwrap();
    run.sh("mkdir after").await;
    let events = changes.read_until("Created after").await;
    if on_microvm() {
        assert!(
            assert_refused(events, Code::Unavailable, "RUN_UNRESPONSIVE")
                .message()
                .contains("watch it again")
        );
        eventually("the helper has ended", async || run.sh(HELPER_PIDS).await.is_empty()).await;
    } else {
        assert_eq!(events.unwrap(), ["Created after"]);
    }
}
