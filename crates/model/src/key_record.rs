//! The results that are stored under idempotency keys. When a request is repeated with the same key, the gate
//! returns the stored result instead of doing the work again.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{CallRecord, Denials, Digest, RunRecord};

/// What the first request with a key did.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyedWork {
    Run(Box<RunRecord>),
    /// `cut_positions` holds [`Excerpt::cut_at`](super::Excerpt::cut_at) for the stored stdout and stderr.
    Call {
        record: Box<CallRecord>,
        #[serde(rename = "cuts")]
        cut_positions: [Option<usize>; 2],
    },
    Tool(ToolRecord),
}

/// Everything that is stored under one key.
pub struct KeyRecord {
    pub fingerprint: Digest,
    pub work: KeyedWork,
    /// For a command, its stdout and stderr. For a tool call, the server's answer and an empty second
    /// element.
    pub output: [Bytes; 2],
}

/// An MCP tool call as it is stored under a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToolRecord {
    /// The id of the tool call in the audit log.
    pub id: String,
    pub server: String,
    /// The SHA-256 of the environment variables that the caller gave to the server.
    pub variables: Digest,
    pub ending: StoredToolEnding,
    pub denials: Denials,
}

/// How a tool call that has a key ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredToolEnding {
    /// The tool call is still in progress, or the daemon died during it.
    Unknown,
    /// The server answered. The answer itself may have been too large to store.
    Answered { is_error: bool },
    /// The server answered, a content filter held the answer, and a person approved it.
    Released { is_error: bool },
    /// A content filter blocked the answer. The string explains that to a language model.
    Blocked(String),
    /// The tool call timed out. The string explains that to a language model.
    TimedOut(String),
    /// The outcome of the tool call cannot be known. The string explains that to a language model.
    Lost(String),
}
