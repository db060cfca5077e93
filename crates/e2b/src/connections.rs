//! The limits on connections.
//!
//! A new connection is anonymous. It is closed unless one of its requests is admitted soon, and earlier if
//! too many newer anonymous connections arrive. An admitted connection takes one of its key's slots, so
//! neither a stranger nor another key can use those up.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use http::StatusCode;
use sandboxd_model::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

/// The time for the TLS handshake and the headers of the first request.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANONYMOUS: usize = 1024;
const MAX_PER_KEY: usize = 4096;
const MAX_PUBLIC_PER_KEY: usize = 512;

/// The connections that one key may have.
pub struct Slots {
    pub authenticated: Arc<Semaphore>,
    /// The slots for requests without a token to the key's public ports.
    pub public: Arc<Semaphore>,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            authenticated: Semaphore::new(MAX_PER_KEY).into(),
            public: Semaphore::new(MAX_PUBLIC_PER_KEY).into(),
        }
    }
}

/// The anonymous connections, by the order of their arrival.
pub type Anonymous = Arc<Mutex<BTreeMap<u64, CancellationToken>>>;

pub struct Connection {
    number: u64,
    anonymous: Anonymous,
    evicted: CancellationToken,
    slot: OnceLock<OwnedSemaphorePermit>,
}

impl Connection {
    pub fn new(number: u64, anonymous: &Anonymous) -> Arc<Self> {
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

    pub fn admit(&self, slots: &Arc<Semaphore>) -> Result<()> {
        if !self.is_admitted() {
            let full = |_| Error::new(StatusCode::TOO_MANY_REQUESTS, "the key has too many open connections");
            _ = self.slot.set(slots.clone().try_acquire_owned().map_err(full)?);
            lock(&self.anonymous).remove(&self.number);
        }
        Ok(())
    }

    pub fn is_admitted(&self) -> bool {
        self.slot.get().is_some()
    }

    /// Returns when the connection must be closed, which is never if it has been admitted in time.
    pub async fn wait_for_eviction(&self) {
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
