//! The content of one record of the audit log. The gate fills in entries, and the `audit` crate writes them.
//! The fields are a public format that docs/audit.md describes, so none of them may change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Digest, Error, variant_name};

/// The kinds of request that a policy decides on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    CreateRun,
    PullImage,
    BuildImage,
    CommitImage,
    ExportImage,
    ExtendRun,
    PauseRun,
    ResumeRun,
    CreateSnapshot,
    UpdateEgress,
    UpdateSecret,
    Exec,
    /// Not a request of its own. The policy is asked about it for each new Run and each command.
    UseSetuid,
    ReadFile,
    WriteFile,
    Forward,
    StartServer,
    CallTool,
}

impl Action {
    /// Returns whether the action counts against a budget of calls.
    pub fn is_call(self) -> bool {
        matches!(self, Self::Exec | Self::CallTool)
    }
}

/// The actions of the policy, and those of the daemon's own events. Any other record has the name of its RPC
/// as its `action`.
#[rustfmt::skip]
pub const AUDIT_ACTIONS: &[&str] = &[
    "approval", "audit", "build_image", "call_tool", "commit_image", "connect", "create_run",
    "create_snapshot", "daemon", "end_run", "exec", "export_image", "extend_run", "filter", "forward",
    "lookup", "pause_run", "pull_image", "read_file", "resume_run", "server_run", "start_server",
    "update_egress", "update_secret", "use_secret", "write_file",
];

/// Every `outcome` that a record can have. A query for any other outcome is refused.
#[rustfmt::skip]
pub const AUDIT_OUTCOMES: &[&str] = &[
    "abandoned", "allowed", "approved", "blocked", "canceled", "counted", "denied", "destroyed", "dropped",
    "dry_run", "error", "exited", "expired", "exposed", "failed", "failed_to_start", "held", "interrupted",
    "lost", "mended", "never_started", "out_of_memory", "redacted", "refused", "released", "replayed",
    "requested", "result", "resumed", "retried", "revoked", "signaled", "started", "stopped", "succeeded",
    "timed_out", "withheld",
];

/// One event in the audit log. Empty fields other than `action` and `outcome` are omitted from the JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AuditEntry {
    pub action: String,
    pub outcome: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub caller: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub tenant: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub run: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub session: String,
    /// All records of one request have the same id. For a command, it is the call's id.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub step: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub trace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub target: String,
    /// The request's fingerprint, which is a hash of its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arguments: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Digest>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub detail: BTreeMap<String, Value>,
}

impl AuditEntry {
    pub fn new(action: &str, outcome: &str) -> Self {
        Self { action: action.into(), ..Self::default() }.with_outcome(outcome)
    }

    pub fn with_outcome(self, outcome: &str) -> Self {
        debug_assert!(
            outcome.is_empty() || AUDIT_OUTCOMES.contains(&outcome),
            "add {outcome} to AUDIT_OUTCOMES"
        );
        Self { outcome: outcome.into(), ..self }
    }

    /// Adds a field to `detail`.
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.detail.insert(name.into(), value.into());
        self
    }

    /// Adds the error's reason and metadata. The message is left out, because it may quote the request's
    /// arguments.
    pub fn with_error(mut self, error: &Error) -> Self {
        self.detail
            .extend(error.metadata.iter().map(|(name, value)| (name.to_string(), value.clone().into())));
        self.with("reason", variant_name(error.reason))
    }
}
