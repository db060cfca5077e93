//! A paused microVM is frozen as a whole, by the host, whenever the daemon needs nothing of its agent.

use std::sync::{Arc, Mutex};

use crate::backend::Sandbox;
use crate::model::{RunRecord, lock};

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

impl Sleep {
    pub fn new(sandbox: Arc<dyn Sandbox>, record: &RunRecord) -> Arc<Self> {
        let is_asleep = (!record.is_paused && !record.is_held).then_some(false);
        Arc::new(Self { sandbox, state: Drowsiness { is_asleep, ..Default::default() }.into() })
    }

    pub fn wake(self: &Arc<Self>) -> Awake {
        self.change(|state| state.wakers += 1);
        Awake(self.clone())
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.change(|state| state.is_paused = is_paused);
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
