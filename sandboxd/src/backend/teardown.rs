//! Removes what dead Runs have on the host, while nobody waits for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::blocking;
use super::footprint::Footprint;

/// Each holds a range of uids, of which the host has this many to spare beyond the most Runs.
const BACKLOG: u32 = 64;
const RETRY_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Teardown(Arc<Semaphore>);

impl Default for Teardown {
    fn default() -> Self {
        Self(Semaphore::new(BACKLOG as usize).into())
    }
}

impl Teardown {
    /// For a Run whose processes are dead. `release` lets go of what the daemon has open of it. While the backlog is
    /// full this waits, so Runs cannot be made faster than they are removed.
    pub async fn begin(&self, footprint: Footprint, release: impl FnOnce() + Send + 'static) {
        let place = self.0.clone().acquire_owned().await;
        tokio::spawn(async move {
            let first = footprint.clone();
            let mut removed = blocking(move || {
                release();
                first.remove_killed()
            })
            .await;
            while let Err(error) = removed {
                tracing::error!("cannot remove what a Run has left: {error:#}");
                tokio::time::sleep(RETRY_PAUSE).await;
                let again = footprint.clone();
                removed = blocking(move || again.remove_killed()).await;
            }
            drop(place);
        });
    }

    /// Completes once all that was begun is done.
    pub async fn finished(&self) {
        drop(self.0.acquire_many(BACKLOG).await);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};

    use futures_util::FutureExt;

    use super::*;
    use crate::host::cgroup::Cgroup;

    #[tokio::test]
    async fn only_a_full_backlog_makes_a_caller_wait() {
        let (teardown, root) = (Teardown::default(), tempfile::tempdir().unwrap());
        let footprint = |number: u32| {
            let cgroup = Cgroup { unified: root.path().join("gone"), legacy: Default::default() };
            let dir = root.path().join(number.to_string());
            std::fs::create_dir(&dir).unwrap();
            Footprint { dir, cgroup, lease: None, teardown: teardown.clone() }
        };
        let (all_held, released) = (Arc::new(Barrier::new(BACKLOG as usize + 1)), Arc::new(Mutex::new(0)));
        for number in 0..BACKLOG {
            let (all_held, released) = (all_held.clone(), released.clone());
            let release = move || {
                all_held.wait();
                *released.lock().unwrap() += 1;
            };
            teardown.begin(footprint(number), release).await;
        }
        let mut one_more = Box::pin(teardown.begin(footprint(BACKLOG), || ()));
        tokio::task::yield_now().await;
        assert!(one_more.as_mut().now_or_never().is_none());

        tokio::task::spawn_blocking(move || all_held.wait()).await.unwrap();
        one_more.await;
        teardown.finished().await;
        assert_eq!((*released.lock().unwrap(), root.path().read_dir().unwrap().count()), (BACKLOG, 0));
    }
}
