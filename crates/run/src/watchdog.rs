//! Detects an agent that has stopped answering, so that the Run's supervisor task can end the Run. Without
//! this check, a call with no timeout would wait until the Run's deadline.

use std::time::Duration;

use sandboxd_proto::agent::Empty;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use tokio::time::sleep;

use super::lifecycle::Run;
use sandboxd_model::Reason;

const INTERVAL: Duration = Duration::from_secs(5);
const UNRESPONSIVE_TIMEOUT: Duration = Duration::from_secs(45);

impl Run {
    /// Completes once the agent has given no valid answer for [`UNRESPONSIVE_TIMEOUT`]. The agent is not
    /// checked while the Run is paused or has no calls.
    pub(super) async fn wait_until_unresponsive(&self) {
        let mut calls = self.calls.subscribe();
        loop {
            drop(calls.wait_for(|calls| !calls.is_empty()).await);
            sleep(INTERVAL).await;
            let is_idle = calls.borrow().is_empty() || self.is_paused();
            if !is_idle
                && self
                    .snapshotting
                    .timeout_unless_saving(UNRESPONSIVE_TIMEOUT, self.wait_for_valid_answer())
                    .await
                    .is_none()
            {
                return;
            }
        }
    }

    async fn wait_for_valid_answer(&self) {
        loop {
            match self.query_agent(AgentRequest::GetUsage(Empty {})).await {
                Ok(Kind::Usage(_)) => return,
                // The daemon lacked the resources to ask, which is not the agent's fault.
                Err(error) if error.reason == Reason::RunBusy => return,
                _ => sleep(Duration::from_secs(1)).await,
            }
        }
    }
}
