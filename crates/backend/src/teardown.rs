//! Removes the resources of dead Runs in the background, so that destroying a Run does not have to wait for
//! that.
//!
//! Each backend's `Sandbox::destroy` queues a removal here. A removal that fails is retried until it
//! succeeds.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::blocking;
use super::resources::RunResources;

/// The most removals that can be pending. Each still holds a range of uids, and the host has this many ranges
/// beyond those for the maximum number of Runs.
const MAX_PENDING: u32 = 64;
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
    /// has open for the Run. This waits while the backlog is full, so Runs cannot be made faster than they
    /// are removed.
    pub async fn begin(&self, resources: RunResources, release: impl FnOnce() + Send + 'static) {
        let permit = self.0.clone().acquire_owned().await;
        tokio::spawn(async move {
            let first = resources.clone();
            let mut removed = blocking(move || {
                release();
                first.remove_killed()
            })
            .await;
            while let Err(error) = removed {
                tracing::error!("cannot remove the resources of a dead Run: {error:#}");
                tokio::time::sleep(RETRY_INTERVAL).await;
                let again = resources.clone();
                removed = blocking(move || again.remove_killed()).await;
            }
            drop(permit);
        });
    }

    /// Completes once all pending removals are done.
    pub async fn finished(&self) {
        drop(self.0.acquire_many(MAX_PENDING).await);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};

    use futures_util::FutureExt;

    use super::*;
    use sandboxd_host::cgroup::Cgroup;

    #[tokio::test]
    async fn only_a_full_backlog_makes_a_caller_wait() {
        let (teardown, root) = (Teardown::default(), tempfile::tempdir().unwrap());
        let resources = |number: u32| {
            let cgroup = Cgroup { unified: root.path().join("gone"), legacy: Default::default() };
            let dir = root.path().join(number.to_string());
            std::fs::create_dir(&dir).unwrap();
            RunResources { dir, cgroup, lease: None, teardown: teardown.clone() }
        };
        let (all_held, released) =
            (Arc::new(Barrier::new(MAX_PENDING as usize + 1)), Arc::new(Mutex::new(0)));
        for number in 0..MAX_PENDING {
            let (all_held, released) = (all_held.clone(), released.clone());
            let release = move || {
                all_held.wait();
                *released.lock().unwrap() += 1;
            };
            teardown.begin(resources(number), release).await;
        }
        let mut one_more = Box::pin(teardown.begin(resources(MAX_PENDING), || ()));
        tokio::task::yield_now().await;
        assert!(one_more.as_mut().now_or_never().is_none());

        tokio::task::spawn_blocking(move || all_held.wait()).await.unwrap();
        one_more.await;
        teardown.finished().await;
        assert_eq!((*released.lock().unwrap(), root.path().read_dir().unwrap().count()), (MAX_PENDING, 0));
    }
}
