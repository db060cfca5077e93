//! What the next daemon must know of a tool call in order to finish it. `server` keeps one for each such
//! call, and `session_record` stores them.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::responder::Responder;
use sandboxd_model::AuditEntry;

/// A tool call that has been sent, and whose answer the next daemon can deliver.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenCall {
    pub responder: Responder,
    /// The audit entry of the call's start.
    pub audit_entry: AuditEntry,
    pub start_time: SystemTime,
    pub may_leave_state: bool,
}
