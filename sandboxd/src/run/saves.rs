//! While a microVM is saved its agent cannot answer, and afterwards its connections are gone.

use std::time::Duration;

use tokio::sync::watch;

/// Counts the beginnings and the ends of a Run's saves, so it is odd during one.
#[derive(Default)]
pub struct Saves(watch::Sender<u64>);

impl Saves {
    /// Waits until none is under way. Returns a mark for [`Self::any_since`].
    pub async fn none_under_way(&self) -> u64 {
        self.0.subscribe().wait_for(|count| count % 2 == 0).await.map_or(0, |count| *count)
    }

    pub fn any_since(&self, mark: u64) -> bool {
        *self.0.borrow() != mark
    }

    /// Gives `work` that much time in one stretch with no save in it, because an agent may not answer during one.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let late = async {
            loop {
                let mark = self.none_under_way().await;
                tokio::time::sleep(limit).await;
                if !self.any_since(mark) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            () = late => None,
        }
    }

    pub async fn count<T>(&self, save: impl Future<Output = T>) -> T {
        self.0.send_modify(|count| *count += 1);
        let outcome = save.await;
        self.0.send_modify(|count| *count += 1);
        outcome
    }
}
