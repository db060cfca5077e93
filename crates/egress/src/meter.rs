//! Enforces one Run's caps on open connections, brokered requests and transferred bytes. The relay and the
//! broker charge all of their bytes here.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{EgressAuditor, Refusal};
use sandboxd_model::units::format_size;
use sandboxd_model::{DenialReason, EgressRules};

pub struct Meter {
    max_connections: u64,
    slots: Arc<Semaphore>,
    /// The slots for brokered requests, of which there are as many as for connections. Requests need their
    /// own limit because one HTTP/2 connection can carry many.
    request_slots: Arc<Semaphore>,
    max_bytes: u64,
    /// The total that has been charged. It includes refused charges, so it can exceed `max_bytes`.
    bytes: AtomicU64,
    changed: Notify,
    auditor: Arc<dyn EgressAuditor>,
}

impl Meter {
    pub fn new(rules: &EgressRules, auditor: Arc<dyn EgressAuditor>) -> Self {
        Self {
            max_connections: rules.connections,
            slots: Arc::new(Semaphore::new(rules.connections as usize)),
            request_slots: Arc::new(Semaphore::new(rules.connections as usize)),
            max_bytes: rules.transfer,
            bytes: AtomicU64::new(0),
            changed: Notify::new(),
            auditor,
        }
    }

    pub fn restore_transferred(&self, transferred: u64) {
        self.bytes.store(transferred, Ordering::Relaxed);
    }

    pub fn admit_connection(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        self.check_transfer_cap(self.bytes.load(Ordering::Relaxed).saturating_add(1))?;
        self.acquire_slot(&self.slots, "connections")
    }

    pub fn admit_request(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        self.acquire_slot(&self.request_slots, "brokered requests")
    }

    /// Counts `bytes` against the cap and the budgets. Call it before forwarding them, so that no byte beyond
    /// the cap is forwarded.
    pub fn charge(&self, bytes: u64) -> Result<(), Refusal> {
        let total = self.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        if bytes > 0 {
            self.changed.notify_one();
        }
        self.check_transfer_cap(total)?;
        Ok(self.auditor.charge(bytes)?)
    }

    pub fn connections(&self) -> u64 {
        self.max_connections - self.slots.available_permits() as u64
    }

    pub async fn wait_until_all_closed(&self) {
        let _ = self.slots.acquire_many(self.max_connections as u32).await;
    }

    pub fn transferred(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed).min(self.max_bytes)
    }

    /// Waits until bytes have been charged since this method last returned.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    fn acquire_slot(&self, slots: &Arc<Semaphore>, what: &str) -> Result<OwnedSemaphorePermit, Refusal> {
        let full = |_| {
            Refusal::new(
                DenialReason::Limit,
                format!("the Run has its {} {what} open already", self.max_connections),
            )
        };
        slots.clone().try_acquire_owned().map_err(full)
    }

    fn check_transfer_cap(&self, total: u64) -> Result<(), Refusal> {
        let message = || format!("the Run has transferred the {} that it may", format_size(self.max_bytes));
        if total <= self.max_bytes { Ok(()) } else { Err(Refusal::new(DenialReason::Limit, message())) }
    }
}
