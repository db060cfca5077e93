//! The handle through which a handler reaches the sandbox that its request was authenticated for.

use axum::extract::FromRequestParts;
use http::request::Parts;
use sandboxd_proto::v1::{GetRunRequest, Run, RunState};

use crate::client::Client;
use crate::error::{Error, Result};
use crate::messages::Budget;

/// The version of E2B's `envd` whose features the endpoint has. The SDKs refuse newer features by themselves.
pub const ENVD_VERSION: &str = "0.6.4";

/// A sandbox that the request may use. It may have ended or been paused since, which the next RPC reports.
#[derive(Clone)]
pub struct Sandbox {
    /// The Run's id, which is also the sandbox's id in E2B's protocol.
    pub id: String,
    /// The client of the key that owns the sandbox.
    pub client: Client,
    /// The memory for the messages of that key.
    pub budget: Budget,
    /// Whether calls and file operations may act as root.
    pub root_allowed: bool,
}

impl Sandbox {
    /// Returns the Run with its variables and its current usage. It fails if the Run has ended.
    pub async fn run(&self) -> Result<Run> {
        live_run(&self.client, &self.id).await
    }
}

pub fn is_live(run: &Run) -> bool {
    matches!(run.state(), RunState::Running | RunState::Paused)
}

/// Returns a Run that is running or paused.
pub async fn live_run(client: &Client, id: &str) -> Result<Run> {
    let run = client.runs().get_run(GetRunRequest { run_id: id.into() }).await?.into_inner().run;
    // The daemon also accepts a name or a prefix, which is not a sandbox's id.
    run.filter(|run| run.id == id && is_live(run)).ok_or_else(Error::no_sandbox)
}

impl<S: Sync> FromRequestParts<S> for Sandbox {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(Error::no_sandbox)
    }
}
