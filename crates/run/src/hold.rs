//! The methods of [`Run`] for a Run that was created with `needs_hold`. The gate counts the clients that hold
//! such a Run, and ends it once it has had none for a grace period.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::lifecycle::Run;
use sandboxd_model::{EndCause, Result, lock};

impl Run {
    /// Whether the Run is destroyed once no client holds it.
    pub fn needs_hold(&self) -> bool {
        lock(&self.record).spec.needs_hold
    }

    /// Whether this daemon has started or adopted a call with an idempotency key in the Run.
    pub fn has_had_keyed_call(&self) -> bool {
        self.has_had_keyed_call.load(SeqCst)
    }

    /// Lets the Run live without a hold, and stores that change. It does nothing if the Run is already ending.
    pub async fn clear_needs_hold(self: Arc<Self>) -> Result<()> {
        // This runs in its own task, so that canceling the request cannot leave the record and the store with
        // different values.
        let clear = async move {
            let _guard = self.record_lock.lock().await;
            // The record changes first, so that the Run is not ended while the store is being written.
            let needed_hold = std::mem::take(&mut lock(&self.record).spec.needs_hold);
            if !needed_hold || self.ensure_not_ended().is_err() {
                return Ok(());
            }
            let stored = self.store.put_run(&self.record()).await;
            lock(&self.record).spec.needs_hold = stored.is_err();
            Ok(stored?)
        };
        tokio::spawn(clear).await.map_err(anyhow::Error::from)?
    }

    /// Destroys the Run if it is running and still needs a hold. Returns whether it did so.
    pub fn end_as_abandoned(&self) -> bool {
        // The record stays locked, so that `clear_needs_hold` cannot come between the check and the end.
        let record = lock(&self.record);
        let is_abandoned = record.spec.needs_hold && self.ensure_not_ended().is_ok();
        if is_abandoned {
            self.end(EndCause::Destroyed);
        }
        is_abandoned
    }
}
