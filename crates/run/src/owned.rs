//! Runs that the daemon creates for its own use, such as those that host or install an MCP server.

use std::ops::Deref;
use std::sync::Arc;

use super::{NewRun, Run, Runs, SecretValues};
use sandboxd_model::{EndCause, Result, RunSpec};

/// A Run that is destroyed when this handle is dropped.
pub struct OwnedRun(Arc<Run>);

impl Runs {
    pub async fn create_owned(self: &Arc<Self>, owner: String, spec: RunSpec) -> Result<OwnedRun> {
        self.create(NewRun {
            id: self.new_id(),
            owner,
            spec,
            secret_values: SecretValues::new(),
            key: None,
            snapshot: None,
            pooled: None,
        })
        .await
        .map(OwnedRun)
    }
}

impl Deref for OwnedRun {
    type Target = Arc<Run>;

    fn deref(&self) -> &Arc<Run> {
        &self.0
    }
}

impl Drop for OwnedRun {
    fn drop(&mut self) {
        self.0.end(EndCause::Destroyed);
    }
}
