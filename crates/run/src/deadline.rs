//! Moves a Run's deadline, stops it for the length of a pause, and pauses a Run that reaches it.
//!
//! The agent knows only the time at which it must end the Run. While the deadline is stopped, that time is the
//! end of the longest pause. For a Run with `pause_at_deadline`, it is that long after the deadline.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use tokio::time::timeout;

use super::agent::unexpected_reply;
use super::lifecycle::Run;
use sandboxd_model::{EndCause, Result, RunRecord, lock};

/// A change of a Run's deadline.
#[derive(Clone, Copy)]
pub(super) enum DeadlineChange {
    Extend(Duration),
    Stop,
    Restart,
}

impl Run {
    /// Moves the Run's deadline to `ttl` from now. If the deadline is stopped, the Run gets `ttl` when it is
    /// resumed.
    pub async fn extend(self: Arc<Self>, ttl: Duration) -> Result<()> {
        // This runs in its own task, so that canceling the request cannot leave the agent and the store with
        // different deadlines.
        let extend = async move { self.change_deadline(DeadlineChange::Extend(ttl)).await };
        tokio::spawn(extend).await.map_err(anyhow::Error::from)?
    }

    /// This future must not be canceled.
    pub(super) async fn change_deadline(&self, change: DeadlineChange) -> Result<()> {
        // The wait comes before `record_lock` is taken, so that it does not block a change of the egress rules.
        self.snapshotting.wait_until_done().await;
        let _guard = self.record_lock.lock().await;
        self.ensure_not_ended()?;
        let (old, now) = (self.record(), SystemTime::now());
        let (expire_time, remaining_ttl) = match (change, old.remaining_ttl) {
            (DeadlineChange::Extend(ttl), None) | (DeadlineChange::Restart, Some(ttl)) => (now + ttl, None),
            (DeadlineChange::Extend(ttl), Some(_)) => (old.expire_time, Some(ttl)),
            (DeadlineChange::Stop, None) => {
                // A Run that is paused at its deadline starts over with its first ttl.
                let when_due =
                    if self.spec.pause_at_deadline { self.spec.granted.ttl } else { Duration::ZERO };
                let left = old.expire_time.duration_since(now).unwrap_or(when_due);
                (now + self.spec.max_pause, Some(left))
            }
            (DeadlineChange::Stop, Some(_)) | (DeadlineChange::Restart, None) => return Ok(()),
        };
        let new = RunRecord { expire_time, remaining_ttl, ..old };
        if let DeadlineChange::Restart = change {
            // After a crash, the record must not promise a pause that the agent would cut short.
            self.store.put_run(&new).await?;
        }
        let millis = new.destroy_time().duration_since(now).unwrap_or_default().as_millis() as u64;
        let Kind::Done(_) = self.query_agent(AgentRequest::SetTtlMillis(millis)).await? else {
            return Err(unexpected_reply());
        };
        {
            let mut record = lock(&self.record);
            (record.expire_time, record.remaining_ttl) = (expire_time, remaining_ttl);
        }
        // This wakes `pause_at_each_deadline`, which reads the record, so it comes after the record's change.
        self.destroy_time.send_replace(new.destroy_time());
        Ok(self.store.put_run(&self.record()).await?)
    }

    /// Pauses the Run each time that it reaches its deadline, and returns when the Run has ended. A Run that
    /// cannot be paused expires.
    pub(super) async fn pause_at_each_deadline(self: Arc<Self>) {
        let mut changes = self.destroy_time.subscribe();
        while self.ensure_not_ended().is_ok() {
            let left = self.time_until_deadline();
            if !left.is_zero() {
                tokio::select! {
                    _ = timeout(left, changes.changed()) => {}
                    _ = self.wait_until_dead() => return,
                }
            } else if let Err(error) = self.pause_if_due().await {
                tracing::warn!(run = %self.id, "cannot pause it at its deadline: {error}");
                self.end(EndCause::Expired);
            }
        }
    }

    async fn pause_if_due(&self) -> Result<()> {
        let _guard = self.freezer_lock.lock().await;
        if self.time_until_deadline().is_zero() {
            self.freeze_or_thaw(true).await?;
            self.change_deadline(DeadlineChange::Stop).await?;
            tracing::info!(run = %self.id, "paused at its deadline");
        }
        Ok(())
    }

    fn time_until_deadline(&self) -> Duration {
        let record = lock(&self.record);
        match record.remaining_ttl {
            Some(_) => Duration::MAX,
            None => record.expire_time.duration_since(SystemTime::now()).unwrap_or_default(),
        }
    }
}
