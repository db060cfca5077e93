//! Describes how one session's server is started. The gate builds a [`Launch`], and the session keeps it for
//! every instance of the server.

use std::sync::Arc;

use sandboxd_config::McpEntry;
use sandboxd_model::{Caller, Digest, Environment, Error, Reason, RunSpec, clip};

/// Everything that is needed to start a server for one session, as the gate has approved it.
#[derive(Clone)]
pub struct Launch {
    /// The name of the server's `[mcp.NAME]` entry.
    pub name: String,
    pub entry: Arc<McpEntry>,
    /// The Run that each instance of the server gets.
    pub spec: RunSpec,
    /// The caller, as it was when the session began.
    pub caller: Caller,
    /// The environment variables that the caller has passed.
    pub env: Environment,
    /// The user for whom the caller acts. It is empty if the caller acts for itself.
    pub subject: String,
    /// Whether every tool call of the session is a dry run.
    pub dry_run: bool,
    pub session_id: String,
    /// Whether the session only inspects the server in order to pin it. If so, the existing pin withholds
    /// nothing from it.
    pub is_inspection: bool,
}

impl Launch {
    /// Identifies the caller and the subject together, in a form that can be a file's name.
    pub fn user_key(&self) -> String {
        Self::key_of(&self.caller.name, &self.subject)
    }

    pub(super) fn key_of(caller: &str, subject: &str) -> String {
        Digest::sha256_parts(&[caller.as_bytes(), subject.as_bytes()]).to_string()
    }

    pub fn no_such_tool(&self, tool: &str) -> Error {
        self.refuse_tool(tool, Reason::ToolNotFound, "does not exist; call one that is listed")
    }

    pub(super) fn refuse_tool(&self, tool: &str, reason: Reason, what: &str) -> Error {
        Error::new(reason, format!("the tool \"{}\" of server {} {what}", clip(tool, 128), self.name))
    }
}
