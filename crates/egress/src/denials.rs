//! Collects one Run's egress denials. The gateway records each denial here, which adds it to the Run's recent
//! denials, to the watch of every running call, and to the daemon's log.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use sandboxd_model::{Denial, Denials, RunId, lock};

/// The number of one Run's denials that are logged. The limit keeps a Run from filling the log.
const MAX_LOGGED: usize = 100;

/// Collects the denials that occur while it exists. A call holds one in order to report them in its result.
#[derive(Default)]
pub struct DenialWatch(Arc<Mutex<Denials>>);

impl DenialWatch {
    pub fn collected(&self) -> Denials {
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
    /// The last denial of each of the most recent destinations, with its time. The newest comes first.
    recent: VecDeque<(Instant, Denial)>,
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

    /// Returns the last denial of each destination that was denied after `start`, the newest first.
    pub fn since(&self, start: Instant) -> Vec<Denial> {
        let recent = &lock(&self.state).recent;
        recent.iter().take_while(|(time, _)| *time >= start).map(|(_, denial)| denial.clone()).collect()
    }

    pub fn record(&self, denial: &Denial) {
        let mut state = lock(&self.state);
        state.watches.iter().filter_map(Weak::upgrade).for_each(|watch| _ = lock(&watch).add(denial));
        state.recent.retain(|(_, old)| (&old.host, old.port) != (&denial.host, denial.port));
        state.recent.push_front((Instant::now(), denial.clone()));
        state.recent.truncate(Denials::MAX_LISTED);
        if state.latest.add(denial) && state.logged < MAX_LOGGED {
            state.logged += 1;
            tracing::info!(run = %self.run, to = denial.destination(), why = denial.why, "denied");
        }
    }
}
