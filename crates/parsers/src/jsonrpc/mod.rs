//! The wire format of MCP over stdio: one JSON-RPC message on each line. Nothing here does I/O.
//!
//! A message is forwarded as the text that it arrived as. It is never parsed into a tree, which would change
//! numbers and keys and take many times the memory. The recipient therefore parses the text itself, so any
//! message that two parsers could read differently is refused.
//!
//! `lines` splits a stream, `message` parses one line with the help of `json`, and `outline` recovers the ids
//! from a line that is refused.

mod id;
pub mod json;
mod lines;
mod message;
mod outline;
#[cfg(test)]
mod tests;

pub use self::id::Id;
pub use self::lines::{Line, LineSplitter};
pub use self::message::{InvalidMessage, Kind, Message};
pub use self::outline::Outline;

pub const CALL_TOOL: &str = "tools/call";
pub const LIST_TOOLS: &str = "tools/list";
pub const GET_PROMPT: &str = "prompts/get";
pub const LIST_PROMPTS: &str = "prompts/list";
pub const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
pub const CANCELLED: &str = "notifications/cancelled";
pub const INITIALIZE: &str = "initialize";
pub const INITIALIZED: &str = "notifications/initialized";
pub const DISCOVER: &str = "server/discover";
pub const LISTEN: &str = "subscriptions/listen";
pub const PING: &str = "ping";
pub const SET_LEVEL: &str = "logging/setLevel";
pub const SUBSCRIBE: &str = "resources/subscribe";
pub const UNSUBSCRIBE: &str = "resources/unsubscribe";

pub const STATELESS_REVISION: &str = "2026-07-28";
/// The supported revisions that use the `initialize` handshake, newest first.
pub const HANDSHAKE_REVISIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];

/// The keys of the envelope. A stateless revision has no handshake, so every request describes its client
/// with these members of its `_meta`.
pub const ENVELOPE: [&str; 3] = [
    "io.modelcontextprotocol/protocolVersion",
    "io.modelcontextprotocol/clientCapabilities",
    "io.modelcontextprotocol/clientInfo",
];

/// JSON-RPC error codes.
pub mod code {
    pub const PARSE_ERROR: i32 = -32700;
    pub const INVALID_REQUEST: i32 = -32600;
    pub const METHOD_NOT_FOUND: i32 = -32601;
    pub const INVALID_PARAMS: i32 = -32602;
    pub const INTERNAL_ERROR: i32 = -32603;
    /// The HTTP headers of a request do not match its body.
    pub const HEADER_MISMATCH: i32 = -32020;
    pub const MISSING_CAPABILITY: i32 = -32021;
    pub const UNSUPPORTED_VERSION: i32 = -32022;
}
