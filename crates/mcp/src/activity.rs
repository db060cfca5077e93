//! Tracks whether a session is in use, so that an idle server can be stopped and an idle session closed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use sandboxd_model::lock;

/// Counts the uses of a session that are in progress, and remembers when the last one ended.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<State>>);

struct State {
    active_uses: usize,
    last_used: Instant,
}

/// The session counts as in use until this guard is dropped.
pub struct BusyGuard(Activity);

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { active_uses: 0, last_used: Instant::now() })))
    }

    pub fn begin(&self) -> BusyGuard {
        lock(&self.0).active_uses += 1;
        BusyGuard(self.clone())
    }

    /// Waits until the session has been idle for `duration`, and then calls `on_idle`. No use can begin
    /// between the check and the return of `on_idle`.
    pub async fn when_idle_for(&self, duration: Duration, on_idle: impl FnOnce()) {
        loop {
            let remaining = {
                let state = lock(&self.0);
                let remaining = if state.active_uses > 0 {
                    duration
                } else {
                    duration.saturating_sub(state.last_used.elapsed())
                };
                if remaining.is_zero() {
                    return on_idle();
                }
                remaining
            };
            sleep(remaining).await;
        }
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        *state = State { active_uses: state.active_uses - 1, last_used: Instant::now() };
    }
}
