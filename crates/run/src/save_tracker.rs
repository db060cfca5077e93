//! Tracks when a Run is being saved to a snapshot. While a microVM is being saved its agent cannot answer,
//! and afterwards all connections to the agent are broken. Code that talks to the agent uses this to extend
//! its timeouts and to decide when to reconnect.

use std::time::Duration;

use tokio::sync::watch;

/// A generation counter that goes up at the start and at the end of each save, so it is odd during a save.
#[derive(Default)]
pub struct SaveTracker(watch::Sender<u64>);

impl SaveTracker {
    /// Waits until no save is in progress. Returns the generation, for [`Self::has_changed_since`].
    pub async fn wait_until_done(&self) -> u64 {
        self.0.subscribe().wait_for(|count| count % 2 == 0).await.map_or(0, |count| *count)
    }

    /// Returns whether a save has started since `generation` was read.
    pub fn has_changed_since(&self, generation: u64) -> bool {
        *self.0.borrow() != generation
    }

    /// Runs `work`, and returns `None` if `limit` passes with no save in that time. A save restarts the
    /// timeout, because an agent may not answer during one.
    pub async fn timeout_unless_saving<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let timer = async {
            loop {
                let generation = self.wait_until_done().await;
                tokio::time::sleep(limit).await;
                if !self.has_changed_since(generation) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            () = timer => None,
        }
    }

    /// Runs `save`, and marks a save as being in progress for that time.
    pub async fn track<T>(&self, save: impl Future<Output = T>) -> T {
        self.0.send_modify(|count| *count += 1);
        let outcome = save.await;
        self.0.send_modify(|count| *count += 1);
        outcome
    }
}
