//! Notices an agent that has fallen silent. A call with no timeout would otherwise wait for the Run's deadline.

use std::time::Duration;

use sandboxd_proto::agent::Empty;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use tokio::time::sleep;

use super::live::Run;
use crate::model::Reason;

const INTERVAL: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(45);

impl Run {
    /// Completes once the agent has given no sound answer for too long. One that is paused or has no calls is left in peace.
    pub(super) async fn fallen_silent(&self) {
        let mut calls = self.calls.subscribe();
        loop {
            drop(calls.wait_for(|calls| !calls.is_empty()).await);
            sleep(INTERVAL).await;
            let is_idle = calls.borrow().is_empty() || self.is_paused();
            if !is_idle && self.saves.timeout(SILENCE, self.sound_answer()).await.is_none() {
                return;
            }
        }
    }

    async fn sound_answer(&self) {
        loop {
            match self.ask(Operation::Measure(Empty {})).await {
                Ok(Kind::Measures(_)) => return,
                // The daemon could not ask, for which the agent is not to blame.
                Err(error) if error.reason == Reason::RunBusy => return,
                _ => sleep(Duration::from_secs(1)).await,
            }
        }
    }
}
