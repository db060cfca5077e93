//! Asks the daemon for the Runs, images and snapshots that completion offers.
//!
//! The user is waiting at the prompt, so no daemon is started, and any failure or delay gives an empty list.

use std::ffi::OsStr;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use clap_complete::engine::ValueCompleter;
use clap_complete::{CompletionCandidate, PathCompleter};
use sandboxd_proto::v1;

use crate::cli::client::Client;
use crate::cli::{images, runs, snapshots};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
enum Listing {
    Runs,
    Images,
    Snapshots,
}

pub fn runs() -> Vec<CompletionCandidate> {
    ask(Listing::Runs)
}

pub fn images() -> Vec<CompletionCandidate> {
    ask(Listing::Images)
}

pub fn images_and_host() -> Vec<CompletionCandidate> {
    images().into_iter().chain(["host".into()]).collect()
}

pub fn snapshots() -> Vec<CompletionCandidate> {
    ask(Listing::Snapshots)
}

/// Returns the candidates for an argument of `cp`, which are `RUN:` and the local paths.
pub fn paths(typed: &OsStr) -> Vec<CompletionCandidate> {
    let (start, mut candidates) = (typed.to_string_lossy(), PathCompleter::any().complete(typed));
    for run in if start.contains(['/', ':']) { Vec::new() } else { runs() } {
        let value = format!("{}:", run.get_value().display());
        if value.starts_with(&*start) {
            candidates.push(CompletionCandidate::new(value).hide(run.is_hide_set()));
        }
    }
    candidates
}

fn ask(listing: Listing) -> Vec<CompletionCandidate> {
    let (sender, receiver) = mpsc::channel();
    // The request has its own thread, because an async timeout cannot stop a blocking read of a token file.
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
        sender.send(runtime.block_on(fetch(listing)).ok()?).ok()
    });
    receiver.recv_timeout(TIMEOUT).unwrap_or_default()
}

async fn fetch(listing: Listing) -> Result<Vec<CompletionCandidate>> {
    let client = Client::connect().await?;
    Ok(match listing {
        Listing::Runs => {
            runs::list_all(&client, Default::default()).await?.into_iter().flat_map(name_and_id).collect()
        }
        Listing::Images => images::list_all(&client).await?.into_iter().map(|one| one.name.into()).collect(),
        Listing::Snapshots => {
            snapshots::list_all(&client).await?.into_iter().map(|one| one.name.into()).collect()
        }
    })
}

/// Returns the candidates for one Run. The id of a Run that has a name is offered only if no name matches.
fn name_and_id(run: v1::Run) -> Vec<CompletionCandidate> {
    match run.name.is_empty() {
        true => vec![run.id.into()],
        false => vec![run.name.into(), CompletionCandidate::new(run.id).hide(true)],
    }
}
