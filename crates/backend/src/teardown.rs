//! Removes the resources of dead Runs in the background, so that destroying a Run does not have to wait for
//! that.
//!
//! `RunResources::destroy` queues a removal here. A removal that fails is retried until it succeeds.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Semaphore;

use super::blocking;

/// The most removals that can be pending. Each still holds a range of uids, and the host has at least this
/// many ranges beyond those for the maximum number of Runs.
pub const MAX_PENDING: u32 = 64;
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// A bounded queue of background removals. Clones share the same queue.
#[derive(Clone)]
pub struct Teardown(Arc<Semaphore>);

impl Default for Teardown {
    fn default() -> Self {
        Self(Semaphore::new(MAX_PENDING as usize).into())
    }
}

impl Teardown {
    /// Starts to remove a Run whose processes are dead. `release` runs first, and closes whatever the daemon
    /// has open for the Run. `remove` then runs until it succeeds. This waits while the backlog is full, so
    /// Runs cannot be made faster than they are removed.
    pub async fn begin(
        &self,
        release: impl FnOnce() + Send + 'static,
        remove: impl FnOnce() -> Result<()> + Clone + Send + 'static,
    ) {
        let permit = self.0.clone().acquire_owned().await;
        tokio::spawn(async move {
            let first = remove.clone();
            let mut removed = blocking(move || {
                release();
                first()
            })
            .await;
            while let Err(error) = removed {
                tracing::error!("cannot remove the resources of a dead Run: {error:#}");
                tokio::time::sleep(RETRY_INTERVAL).await;
                let again = remove.clone();
                removed = blocking(again).await;
            }
            drop(permit);
        });
    }

    /// Completes once all pending removals are done.
    pub async fn finished(&self) {
        drop(self.0.acquire_many(MAX_PENDING).await);
    }
}
