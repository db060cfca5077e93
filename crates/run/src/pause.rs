//! Freezes a Run's workload, either because its owner pauses the Run or because the daemon needs it to stand
//! still, as for a snapshot. The agent is not part of the workload, so timeouts and cancels still work.
//! `suspend` also freezes a paused microVM as a whole, but only while its agent is not needed.
//!
//! Each change is enclosed by `begin_freezer_change` and `finish_freezer_change`, which set and clear
//! `is_frozen_by_daemon` in the stored record. So after a crash, the next daemon knows what to repair.

use std::path::Path;
use std::sync::Arc;

use super::agent::run_busy;
use super::deadline::DeadlineChange;
use super::lifecycle::Run;
use sandboxd_model::{EndCause, Error, Reason, Result, RunRecord, lock};

impl Run {
    pub fn is_paused(&self) -> bool {
        lock(&self.record).is_paused
    }

    /// Fails if the Run has ended or is paused. Every request that would start a process calls this first.
    pub(super) fn ensure_not_ended_or_paused(&self) -> Result<()> {
        self.ensure_not_ended()?;
        let paused = || Error::new(Reason::RunPaused, format!("Run {} is paused; resume it first", self.id));
        if self.is_paused() { Err(paused()) } else { Ok(()) }
    }

    /// Freezes the workload. With `stop_deadline`, the pause does not count against the Run's deadline.
    pub async fn pause(self: Arc<Self>, stop_deadline: bool) -> Result<()> {
        // This runs in its own task, so that canceling the request cannot leave the sandbox and the store in
        // different states.
        let pause = async move {
            let _guard = self.freezer_lock.lock().await;
            self.freeze_or_thaw(true).await?;
            if stop_deadline { self.change_deadline(DeadlineChange::Stop).await } else { Ok(()) }
        };
        tokio::spawn(pause).await.map_err(anyhow::Error::from)?
    }

    pub async fn resume(self: Arc<Self>) -> Result<()> {
        // The deadline comes first, so that no failure leaves the workload running with a stopped one.
        let resume = async move {
            let _guard = self.freezer_lock.lock().await;
            self.change_deadline(DeadlineChange::Restart).await?;
            self.freeze_or_thaw(false).await
        };
        tokio::spawn(resume).await.map_err(anyhow::Error::from)?
    }

    /// `freezer_lock` must be held, and this future must not be canceled.
    pub(super) async fn freeze_or_thaw(&self, is_paused: bool) -> Result<()> {
        let (was_paused, _awake) = (self.is_paused(), self.suspender.keep_awake());
        if was_paused == is_paused {
            return self.ensure_not_ended();
        }
        self.begin_freezer_change().await?;
        let frozen = self.sandbox.set_frozen(is_paused).await;
        self.finish_freezer_change(if frozen.is_ok() { is_paused } else { was_paused }).await?;
        frozen.map_err(|error| self.explain_failure(error))
    }

    /// Saves the Run into the folder `dir`. This future must not be canceled.
    pub(super) async fn save(&self, dir: &Path) -> Result<()> {
        let protocol_version = self.record().enforcement.protocol_version;
        self.while_saving(self.sandbox.save(&self.spec.granted.caps, protocol_version, dir)).await
    }

    /// Freezes the workload while `work` makes a snapshot or a commit. This future must not be canceled. A
    /// concurrent request fails instead of waiting, because each request has reserved space on the host's
    /// disk.
    pub(super) async fn while_saving<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> Result<T> {
        let _guard = self
            .freezer_lock
            .try_lock()
            .map_err(|_| run_busy("it is being saved or paused already".into()))?;
        let _awake = self.suspender.keep_awake();
        self.begin_freezer_change().await?;
        let save = async {
            self.sandbox.set_frozen(true).await?;
            work.await
        };
        let (saved, released) = self
            .snapshotting
            .track(async { (save.await, self.finish_freezer_change(self.is_paused()).await) })
            .await;
        saved.map_err(|error| self.explain_failure(error)).and_then(|value| released.map(|()| value))
    }

    /// Runs `work` while the workload is frozen. Returns `None` if the Run has ended or is being paused or
    /// saved, or if its record cannot be stored. This future must not be canceled.
    pub(super) async fn while_frozen<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let _guard = self.freezer_lock.try_lock().ok()?;
        self.begin_freezer_change().await.ok()?;
        // A failure is ignored, because freezing some of the processes is better than freezing none.
        let _ = self.sandbox.set_frozen(true).await;
        let outcome = work.await;
        self.finish_freezer_change(self.is_paused()).await.ok().map(|()| outcome)
    }

    /// Brings an adopted Run into the state that its record says. The earlier daemon may have paused the Run,
    /// or may have died while it was pausing or saving it.
    pub(super) async fn restore_freezer_state(self: Arc<Self>) {
        let (_guard, _awake) = (self.freezer_lock.lock().await, self.suspender.keep_awake());
        let RunRecord { is_paused, is_frozen_by_daemon, .. } = self.record();
        if !is_frozen_by_daemon {
            return self.suspender.set_paused(is_paused);
        }
        let recover = async {
            match self.sandbox.recover_interrupted_save(&self.spec.granted.caps).await {
                Ok(()) => drop(self.finish_freezer_change(is_paused).await),
                Err(error) => self.end_as_lost(&error),
            }
        };
        self.snapshotting.track(recover).await;
    }

    /// Records that the daemon is about to freeze or thaw the workload.
    async fn begin_freezer_change(&self) -> Result<()> {
        let _guard = self.record_lock.lock().await;
        self.ensure_not_ended()?;
        self.store.put_run(&RunRecord { is_frozen_by_daemon: true, ..self.record() }).await?;
        lock(&self.record).is_frozen_by_daemon = true;
        Ok(())
    }

    /// Leaves the workload frozen or running, according to `is_paused`, and stores that in the record.
    /// `freezer_lock` must be held.
    pub(super) async fn finish_freezer_change(&self, is_paused: bool) -> Result<()> {
        self.sandbox.set_frozen(is_paused).await.unwrap_or_else(|error| self.end_as_lost(&error));
        let _guard = self.record_lock.lock().await;
        self.ensure_not_ended()?;
        self.suspender.set_paused(is_paused);
        let record = RunRecord { is_paused, is_frozen_by_daemon: false, ..self.record() };
        *lock(&self.record) = record.clone();
        Ok(self.store.put_run(&record).await?)
    }

    /// Ends a Run whose workload could not be brought back into a known state.
    fn end_as_lost(&self, error: &anyhow::Error) {
        self.end(EndCause::Lost(format!("it could not be resumed: {error:#}")));
    }

    /// Returns the "Run has ended" error if the Run has ended, since that is then the likely cause of
    /// `error`.
    fn explain_failure(&self, error: anyhow::Error) -> Error {
        self.ensure_not_ended().err().unwrap_or(error.into())
    }
}
