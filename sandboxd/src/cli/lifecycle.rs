//! Creates and destroys a Run, for `create`, `rm`, `run` and `mcp serve`.

use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use sandboxd_proto::v1;
use tonic::{Code, Status};

use super::client::Client;
use super::errors::{describe_error, error_reason, with_flag};
use super::interrupts::Interrupts;
use super::requests::retry;
use super::{print_notice, renamed_files};
use sandboxd_model::Escaped;

/// Creates a Run, shows a spinner while its image is pulled, and prints any caveats about its confinement.
pub async fn create_run(client: &Client, request: v1::CreateRunRequest) -> Result<v1::CreateRunResponse> {
    let created = with_pull_spinner(&request.image.clone(), client.runs().create_run(request)).await;
    let created = created.map_err(|status| with_flag(status, &["name"], "--name"))?.into_inner();
    let live =
        created.run.iter().filter(|run| [v1::RunState::Running, v1::RunState::Paused].contains(&run.state()));
    for caveat in live.flat_map(|run| &run.enforcement).flat_map(|enforcement| &enforcement.caveats) {
        print_notice(&format!("note: {caveat}"));
    }
    Ok(created)
}

/// Awaits `create`, which creates a Run. If that takes more than a second and `image` is a registry
/// reference, the image is probably being pulled, so a spinner that says so is shown on the terminal.
async fn with_pull_spinner<T>(image: &str, create: impl Future<Output = T>) -> T {
    let show = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let spinner = ProgressBar::new_spinner().with_message(format!("getting {} ready", Escaped(image)));
        spinner.enable_steady_tick(Duration::from_millis(100));
        std::future::pending().await
    };
    tokio::select! {
        created = create => created,
        never = show, if image.contains(['/', ':', '@']) => never,
    }
}

/// Destroys a Run, and retries if the daemon restarts meanwhile. On a retry, `RUN_NOT_FOUND` counts as
/// success, because the first request may already have destroyed the Run.
pub async fn destroy_run(client: &Client, run_id: &str) -> Result<(), Status> {
    let mut attempts = 0;
    let outcome = retry(|| {
        attempts += 1;
        async move { client.runs().destroy_run(v1::DestroyRunRequest { run_id: run_id.into() }).await }
    })
    .await;
    match outcome {
        Err(status) if attempts > 1 && error_reason(&status).as_deref() == Some("RUN_NOT_FOUND") => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Calls [`destroy_run`] for a Run that this process no longer needs. A failure is only printed as a warning,
/// because the Run still ends at its deadline.
pub async fn clean_up_run(client: &Client, run: &v1::Run, interrupts: &mut Interrupts) {
    let run_id = &run.id;
    let destroy = async {
        match destroy_run(client, run_id).await {
            Err(status) if status.code() != Code::NotFound => Err(status.into()),
            _ => Ok(()),
        }
    };
    match interrupts.wait_for(destroy).await {
        Ok(()) if run.mounts.is_empty() => {}
        Ok(()) => report_renamed_files(run.clone(), interrupts).await,
        Err(error) => {
            print_notice(&format!("Run {run_id} may be left until its deadline: {}", describe_error(&error)))
        }
    }
}

/// Searches the Run's mounts on another thread, so that a signal can end the wait for a large folder.
async fn report_renamed_files(run: v1::Run, interrupts: &mut Interrupts) {
    let search = tokio::task::spawn_blocking(move || renamed_files::report(&run));
    if interrupts.wait_for(async { Ok(search.await?) }).await.is_err() {
        print_notice("stopped looking for renamed files in the mounts; their names contain .untrusted-");
    }
}
