//! A Run's caps on connections and bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{Refusal, Witness};
use crate::model::units::format_size;
use crate::model::{DenialReason, EgressRules};

pub struct Meter {
    max_connections: u64,
    slots: Arc<Semaphore>,
    /// As many again, for requests in the broker. One HTTP/2 connection can have many.
    request_slots: Arc<Semaphore>,
    max_bytes: u64,
    /// Past the cap once something has been refused.
    bytes: AtomicU64,
    changed: Notify,
    witness: Arc<dyn Witness>,
}

impl Meter {
    pub fn new(rules: &EgressRules, witness: Arc<dyn Witness>) -> Self {
        Self {
            max_connections: rules.connections,
            slots: Arc::new(Semaphore::new(rules.connections as usize)),
            request_slots: Arc::new(Semaphore::new(rules.connections as usize)),
            max_bytes: rules.transfer,
            bytes: AtomicU64::new(0),
            changed: Notify::new(),
            witness,
        }
    }

    pub fn resume_at(&self, transferred: u64) {
        self.bytes.store(transferred, Ordering::Relaxed);
    }

    pub fn admit_connection(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        self.within_cap(self.bytes.load(Ordering::Relaxed).saturating_add(1))?;
        self.take(&self.slots, "connections")
    }

    pub fn admit_request(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        self.take(&self.request_slots, "brokered requests")
    }

    /// Comes before the bytes are passed on, so none goes beyond the cap.
    pub fn charge(&self, bytes: u64) -> Result<(), Refusal> {
        let total = self.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if bytes > 0 {
            self.changed.notify_one();
        }
        self.within_cap(total)?;
        Ok(self.witness.charge(bytes)?)
    }

    pub fn connections(&self) -> u64 {
        self.max_connections - self.slots.available_permits() as u64
    }

    pub async fn all_closed(&self) {
        let _ = self.slots.acquire_many(self.max_connections as u32).await;
    }

    pub fn transferred(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed).min(self.max_bytes)
    }

    /// Completes if there has been a charge since it last did.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    fn take(&self, slots: &Arc<Semaphore>, what: &str) -> Result<OwnedSemaphorePermit, Refusal> {
        let full = |_| {
            Refusal::new(
                DenialReason::Limit,
                format!("the Run has its {} {what} open already", self.max_connections),
            )
        };
        slots.clone().try_acquire_owned().map_err(full)
    }

    fn within_cap(&self, total: u64) -> Result<(), Refusal> {
        let spent = || format!("the Run has transferred the {} that it may", format_size(self.max_bytes));
        if total <= self.max_bytes { Ok(()) } else { Err(Refusal::new(DenialReason::Limit, spent())) }
    }
}
