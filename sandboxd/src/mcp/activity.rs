//! Whether a session is in use.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::model::lock;

#[derive(Clone)]
pub struct Activity(Arc<Mutex<State>>);

struct State {
    busy: usize,
    last: Instant,
}

/// The session is in use while one of these lives.
pub struct Busy(Activity);

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { busy: 0, last: Instant::now() })))
    }

    pub fn begin(&self) -> Busy {
        lock(&self.0).busy += 1;
        Busy(self.clone())
    }

    /// Waits until the session has been idle for `span`. No use can begin between that and the end of `act`.
    pub async fn when_idle_for(&self, span: Duration, act: impl FnOnce()) {
        loop {
            let left = {
                let state = lock(&self.0);
                let left = if state.busy > 0 { span } else { span.saturating_sub(state.last.elapsed()) };
                if left.is_zero() {
                    return act();
                }
                left
            };
            sleep(left).await;
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = lock(&self.0.0);
        *state = State { busy: state.busy - 1, last: Instant::now() };
    }
}
