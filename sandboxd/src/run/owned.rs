//! A Run that the daemon has made for its own use.

use std::ops::Deref;
use std::sync::Arc;

use super::{Order, Run, Runs, SecretValues};
use crate::model::{EndCause, Result, RunSpec};

/// Dropping it destroys the Run.
pub struct OwnedRun(Arc<Run>);

impl Runs {
    pub async fn create_owned(self: &Arc<Self>, owner: String, spec: RunSpec) -> Result<OwnedRun> {
        self.create(Order {
            id: self.new_id(),
            owner,
            spec,
            secret_values: SecretValues::new(),
            key: None,
            snapshot: None,
            spare: None,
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
