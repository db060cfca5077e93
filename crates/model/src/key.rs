//! Idempotency keys, and the side effects that say whether a tool call may be retried. `key_record` has the
//! results that are stored under keys.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Digest;

/// The idempotency key of one request, with the operator's limits as they were when the request arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IdempotencyKey {
    /// The SHA-256 of the caller's name, the key's text and, for a tool call that has several round trips,
    /// which round trip this is.
    pub id: Digest,
    /// The SHA-256 of the request, which is used to detect a key that is reused for a different request.
    pub fingerprint: Digest,
    pub tenant: String,
    /// How long the result is stored.
    pub retention: Duration,
    /// The most bytes that are stored of each output stream, or of a tool's answer.
    pub max_output: u64,
    /// The most bytes of output that are stored under all of the tenant's keys together.
    pub max_tenant_output: u64,
    /// Whether the SDK or `sandboxd mcp serve` generated the key in order to retry one request. The output
    /// that is stored under an automatic key is erased when its Run or MCP session ends.
    #[serde(default)]
    pub is_automatic: bool,
}

/// The side effect that the operator has declared for a tool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SideEffect {
    ReadOnly,
    IdempotentWrite,
    #[default]
    NonIdempotentWrite,
}
