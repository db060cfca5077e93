//! Stopping a Run's workload: for its owner, or while it is saved.
//!
//! The agent is not stopped with it, so deadlines and cancels still hold. A paused microVM is also put to sleep as a
//! whole, by the host, whenever the daemon needs nothing of its agent.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use super::agent::busy;
use super::live::Run;
use crate::backend::Sandbox;
use crate::model::{EndCause, Error, Reason, Result, RunRecord, lock};

/// Puts a sandbox to sleep while it is paused and nobody needs it awake.
pub struct Sleep {
    sandbox: Arc<dyn Sandbox>,
    state: Mutex<Drowsiness>,
}

#[derive(Default)]
struct Drowsiness {
    is_paused: bool,
    wakers: usize,
    /// Unknown at first, because an earlier daemon may have left it either way.
    is_asleep: Option<bool>,
}

/// The agent runs for as long as this lives.
pub struct Awake(Arc<Sleep>);

/// Counts the beginnings and the ends of a Run's saves, so it is odd during one.
#[derive(Default)]
pub struct Saves(watch::Sender<u64>);

impl Sleep {
    pub fn new(sandbox: Arc<dyn Sandbox>, record: &RunRecord) -> Arc<Self> {
        let is_asleep = (!record.is_paused && !record.is_held).then_some(false);
        Arc::new(Self { sandbox, state: Drowsiness { is_asleep, ..Default::default() }.into() })
    }

    pub fn wake(self: &Arc<Self>) -> Awake {
        self.change(|state| state.wakers += 1);
        Awake(self.clone())
    }

    fn change(&self, change: impl FnOnce(&mut Drowsiness)) {
        let mut state = lock(&self.state);
        change(&mut state);
        let is_due = state.is_paused && state.wakers == 0;
        if state.is_asleep != Some(is_due) {
            // It fails only for a sandbox that has gone.
            state.is_asleep = self.sandbox.set_asleep(is_due).ok().map(|()| is_due);
        }
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.change(|state| state.wakers -= 1);
    }
}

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

    async fn count<T>(&self, save: impl Future<Output = T>) -> T {
        self.0.send_modify(|count| *count += 1);
        let outcome = save.await;
        self.0.send_modify(|count| *count += 1);
        outcome
    }
}

impl Run {
    pub fn is_paused(&self) -> bool {
        lock(&self.record).is_paused
    }

    /// For what would start a process.
    pub(super) fn ensure_active(&self) -> Result<()> {
        self.ensure_running()?;
        let paused = || Error::new(Reason::RunPaused, format!("Run {} is paused; resume it first", self.id));
        if self.is_paused() { Err(paused()) } else { Ok(()) }
    }

    pub async fn set_paused(self: Arc<Self>, is_paused: bool) -> Result<()> {
        // In a task of its own, so that the sandbox and the store cannot be left to differ.
        let change = async move {
            let (_turn, _awake) = (self.freezer_turn.lock().await, self.sleep.wake());
            let was_paused = self.is_paused();
            if was_paused == is_paused {
                return self.ensure_running();
            }
            self.hold().await?;
            let frozen = self.sandbox.set_frozen(is_paused).await;
            self.release(if frozen.is_ok() { is_paused } else { was_paused }).await?;
            frozen.map_err(|error| self.explain_failure(error))
        };
        tokio::spawn(change).await.map_err(anyhow::Error::from)?
    }

    /// It must not be canceled. Requests do not queue, because each has borrowed room on the host's disk.
    pub(super) async fn save(&self, dir: &Path) -> Result<()> {
        let _turn =
            self.freezer_turn.try_lock().map_err(|_| busy("it is being saved or paused already".into()))?;
        let _awake = self.sleep.wake();
        self.hold().await?;
        let save = async {
            self.sandbox.set_frozen(true).await?;
            self.sandbox.save(&self.spec.granted.caps, dir).await
        };
        let (saved, released) =
            self.saves.count(async { (save.await, self.release(self.is_paused()).await) }).await;
        saved.map_err(|error| self.explain_failure(error)).and(released)
    }

    /// For one that an earlier daemon had paused, or was pausing or saving.
    pub(super) async fn settle(self: Arc<Self>) {
        let (_turn, _awake) = (self.freezer_turn.lock().await, self.sleep.wake());
        let RunRecord { is_paused, is_held, .. } = self.record();
        if !is_held {
            return self.sleep.change(|state| state.is_paused = is_paused);
        }
        let recover = async {
            match self.sandbox.recover_from_saving(&self.spec.granted.caps).await {
                Ok(()) => drop(self.release(is_paused).await),
                Err(error) => self.give_up(&error),
            }
        };
        self.saves.count(recover).await;
    }

    async fn hold(&self) -> Result<()> {
        let _turn = self.record_turn.lock().await;
        self.ensure_running()?;
        self.store.put_run(&RunRecord { is_held: true, ..self.record() }).await?;
        lock(&self.record).is_held = true;
        Ok(())
    }

    /// Leaves the workload paused or going, and says so in the record. The caller has the freezer's turn.
    pub(super) async fn release(&self, is_paused: bool) -> Result<()> {
        self.sandbox.set_frozen(is_paused).await.unwrap_or_else(|error| self.give_up(&error));
        let _turn = self.record_turn.lock().await;
        self.ensure_running()?;
        self.sleep.change(|state| state.is_paused = is_paused);
        let record = RunRecord { is_paused, is_held: false, ..self.record() };
        *lock(&self.record) = record.clone();
        Ok(self.store.put_run(&record).await?)
    }

    fn give_up(&self, error: &anyhow::Error) {
        self.end(EndCause::Lost(format!("it could not be set going again: {error:#}")));
    }

    fn explain_failure(&self, error: anyhow::Error) -> Error {
        self.ensure_running().err().unwrap_or(error.into())
    }
}
