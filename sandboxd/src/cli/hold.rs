//! Keeps a `HoldRun` stream open for the Run of `sandboxd run` or `sandboxd mcp serve`.
//!
//! If this process dies without destroying its Run, the stream closes, and the daemon destroys the Run.

use std::time::Duration;

use sandboxd_proto::v1;
use tokio::task::JoinHandle;
use tonic::{Code, Status};

use super::client::Client;

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A guard that holds a Run until it is dropped. It reopens the stream if the daemon restarts.
pub struct Hold(JoinHandle<()>);

impl Hold {
    pub fn acquire(client: &Client, run_id: &str) -> Self {
        let (client, run_id) = (client.clone(), run_id.to_owned());
        let is_final = |status: Status| {
            [Code::NotFound, Code::FailedPrecondition, Code::Unimplemented].contains(&status.code())
        };
        Self(tokio::spawn(async move {
            while !hold_until_broken(&client, &run_id).await.is_err_and(is_final) {
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn hold_until_broken(client: &Client, run_id: &str) -> Result<(), Status> {
    let mut stream = client.runs().hold_run(v1::HoldRunRequest { run_id: run_id.into() }).await?.into_inner();
    while stream.message().await?.is_some() {}
    Ok(())
}
