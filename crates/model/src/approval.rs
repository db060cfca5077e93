//! Approvals. The gate creates one when the policy says that a person must approve a request first.
//!
//! ```text
//! Pending ─▶ Approved ─▶ Used
//!    └───────────┴─────▶ Denied
//! ```
//!
//! An approval that is still `Pending` or `Approved` at its `expire_time` counts as `Expired`. A `Used`
//! approval becomes `Approved` again if its request is rolled back.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Action, Digest};

/// A request that needs a person's approval, and the decision on it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Approval {
    pub id: String,
    /// The state as it was last stored. [`Approval::current_state`] also takes the deadline into account.
    pub state: ApprovalState,
    pub requester: String,
    pub tenant: String,
    /// The SHA-256 of the whole request. The approval is valid only for a request with the same hash.
    pub fingerprint: Digest,
    pub action: Action,
    pub target: String,
    pub run_id: String,
    /// The request as JSON, which is shown to the approver.
    pub request: String,
    pub reason: String,
    /// Whether the request has already run, and the approval releases a result that a content filter holds.
    #[serde(default)]
    pub is_for_result: bool,
    pub create_time: SystemTime,
    pub expire_time: SystemTime,
    pub decider: String,
    pub comment: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalState {
    Pending,
    Approved,
    Denied,
    Used,
    Expired,
}

impl Approval {
    /// Returns the stored state, or `Expired` if the deadline passed before the approval was used or denied.
    pub fn current_state(&self) -> ApprovalState {
        match self.state {
            ApprovalState::Pending | ApprovalState::Approved if self.expire_time <= SystemTime::now() => {
                ApprovalState::Expired
            }
            state => state,
        }
    }
}
