//! Tells each running call, the Run and the daemon's log what was denied.

use std::sync::{Arc, Mutex, Weak};

use crate::model::{Denial, Denials, RunId, lock};

/// Of one Run's denials, so that it cannot fill the log.
const MAX_LOGGED: usize = 100;

#[derive(Default)]
pub struct DenialWatch(Arc<Mutex<Denials>>);

impl DenialWatch {
    pub fn seen(&self) -> Denials {
        lock(&self.0).clone()
    }
}

pub struct DenialLog {
    run: RunId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    latest: Denials,
    watches: Vec<Weak<Mutex<Denials>>>,
    logged: usize,
}

impl DenialLog {
    pub fn new(run: &RunId) -> Self {
        Self { run: run.clone(), state: Mutex::default() }
    }

    pub fn watch(&self) -> DenialWatch {
        let (watch, mut state) = (DenialWatch::default(), lock(&self.state));
        state.watches.retain(|watch| watch.strong_count() > 0);
        state.watches.push(Arc::downgrade(&watch.0));
        watch
    }

    pub fn latest(&self) -> Denials {
        lock(&self.state).latest.clone()
    }

    pub fn record(&self, denial: &Denial) {
        let mut state = lock(&self.state);
        state.watches.iter().filter_map(Weak::upgrade).for_each(|watch| _ = lock(&watch).add(denial));
        if state.latest.add(denial) && state.logged < MAX_LOGGED {
            state.logged += 1;
            tracing::info!(run = %self.run, to = denial.destination(), why = denial.why, "denied");
        }
    }
}
