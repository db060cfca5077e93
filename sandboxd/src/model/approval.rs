//! A request that waits for a person's word.
//!
//! ```text
//! Pending ─▶ Approved ─▶ Used
//!    └───────────┴─────▶ Denied
//! ```
//!
//! One that is pending or approved at its deadline is Expired.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Action, Digest};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Approval {
    pub id: String,
    /// As it was last changed. See [`Approval::state_now`].
    pub state: ApprovalState,
    pub requester: String,
    pub tenant: String,
    /// Of all of the request.
    pub fingerprint: Digest,
    pub action: Action,
    pub target: String,
    pub run_id: String,
    /// As JSON.
    pub request: String,
    pub reason: String,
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
    pub fn state_now(&self) -> ApprovalState {
        match self.state {
            ApprovalState::Pending | ApprovalState::Approved if self.expire_time <= SystemTime::now() => {
                ApprovalState::Expired
            }
            state => state,
        }
    }
}
