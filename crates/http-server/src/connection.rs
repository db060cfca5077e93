//! The limits on connections.
//!
//! A new connection is anonymous. It is closed unless one of its requests is admitted soon, and earlier if
//! too many newer anonymous connections arrive. An admitted connection takes one of its caller's slots, so
//! neither a stranger nor another caller can use those up.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use sandboxd_model::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

/// The time for the TLS handshake and the headers of the first request.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANONYMOUS: usize = 1024;

/// The anonymous connections, by the order of their arrival.
pub(crate) type Anonymous = Arc<Mutex<BTreeMap<u64, CancellationToken>>>;

/// The error for a caller who has too many open connections.
pub struct NoFreeSlot;

pub struct Connection {
    number: u64,
    anonymous: Anonymous,
    evicted: CancellationToken,
    slot: OnceLock<OwnedSemaphorePermit>,
}

impl Connection {
    pub(crate) fn new(number: u64, anonymous: &Anonymous) -> Arc<Self> {
        let evicted = CancellationToken::new();
        let mut waiting = lock(anonymous);
        waiting.insert(number, evicted.clone());
        if waiting.len() > MAX_ANONYMOUS
            && let Some((_, oldest)) = waiting.pop_first()
        {
            oldest.cancel();
        }
        Arc::new(Self { number, anonymous: anonymous.clone(), evicted, slot: OnceLock::new() })
    }

    pub fn admit(&self, slots: &Arc<Semaphore>) -> Result<(), NoFreeSlot> {
        if !self.is_admitted() {
            _ = self.slot.set(slots.clone().try_acquire_owned().map_err(|_| NoFreeSlot)?);
            lock(&self.anonymous).remove(&self.number);
        }
        Ok(())
    }

    pub fn is_admitted(&self) -> bool {
        self.slot.get().is_some()
    }

    /// Returns when the connection must be closed, which is never if it has been admitted in time.
    pub(crate) async fn wait_for_eviction(&self) {
        _ = tokio::time::timeout(ADMISSION_TIMEOUT, self.evicted.cancelled()).await;
        if self.is_admitted() {
            std::future::pending().await
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        lock(&self.anonymous).remove(&self.number);
    }
}
