//! The types that describe a call, which is one command that is executed in a Run: the request, the stored
//! record and the result. `run/src/call.rs` starts calls.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{AuditEntry, Denials, Environment, IdempotencyKey, Labels, RunId, random_id};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// What a call executes. An empty `user`, `workdir` or `session` means that the caller did not name one.
#[derive(Clone, Debug, Default)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: Environment,
    pub user: String,
    pub workdir: String,
    pub session: String,
    pub stdin: Bytes,
    pub open_stdin: bool,
    pub merge_stderr: bool,
    pub terminal: Option<TerminalSize>,
    pub kill_background: bool,
    /// Whether the call lasts until all of its processes have closed its output.
    pub wait_for_output: bool,
    pub labels: Labels,
    /// Whether the start waits until the program is running, and so learns its pid. A detached call always
    /// waits.
    pub waits_for_start: bool,
    /// Whether a call that sets no timeout gets none, instead of its profile's.
    pub no_default_timeout: bool,
}

/// How the caller follows a call that it starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallMode {
    /// The caller waits for the result (`Exec`).
    Waiting,
    /// The caller reads the output while it is produced (`StreamExec`).
    Streaming,
    /// The caller gets the call's id and does not wait for the result (`StartCall`).
    Detached,
}

/// A call that the gate has validated, with the defaults filled in.
#[derive(Debug)]
pub struct CallSpec {
    pub command: Command,
    pub mode: CallMode,
    pub timeout: Option<Duration>,
    /// The time between SIGTERM and SIGKILL when the call's processes are killed.
    pub kill_grace: Duration,
    /// How many bytes of each output stream the agent keeps.
    pub kept_output_bytes: u64,
    /// Whether setuid bits and file capabilities take effect. Otherwise the call gets `no_new_privs`.
    pub allow_setuid: bool,
}

/// The audit entry and the idempotency key that the gate attached to a call when it admitted the call. The
/// key is absent if the request had none. Both are absent for a call that runs or installs an MCP server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallAdmission {
    /// The audit entry of the call's start. The entry of its ending is derived from this one.
    pub entry: Option<AuditEntry>,
    pub key: Option<IdempotencyKey>,
}

impl CallAdmission {
    /// Returns the id for the call: the id of the audit entry, or a new random id if there is no entry.
    pub fn call_id(&self) -> String {
        self.entry.as_ref().map_or_else(random_id, |entry| entry.id.clone())
    }
}

/// A call as it is stored in the database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallRecord {
    pub id: String,
    pub run_id: RunId,
    /// The beginning of the command line. A long command line is truncated.
    pub argv: Vec<String>,
    pub start_time: SystemTime,
    pub timeout: Option<Duration>,
    pub kill_grace: Duration,
    pub terminal: bool,
    #[serde(default)]
    pub allow_setuid: bool,
    /// The id of the first process in the Run, if the start has waited for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Absent while the call is running.
    pub result: Option<CallResult>,
    // Existing records store this field under the name "papers".
    #[serde(default, rename = "papers")]
    pub admission: CallAdmission,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallResult {
    pub ending: Ending,
    /// The signal that ended the call's first process, if any. It is set not only for `Signaled`, but also if
    /// the call timed out, was canceled or ran out of memory.
    pub signal: Option<i32>,
    /// A description of the ending that tells a language model what it can do next.
    pub message: String,
    pub usage: CallUsage,
    pub end_time: SystemTime,
    #[serde(default)]
    pub denials: Denials,
    /// Names a cause that the ending does not show, such as a cap that the call reached, and says what to do
    /// about it. `message` ends with this text.
    #[serde(default)]
    pub hint: String,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exited(i32),
    Signaled,
    TimedOut,
    OutOfMemory,
    Canceled,
    FailedToStart(StartFailure),
    /// The outcome is unknown, for example because the Run died during the call.
    Lost,
}

impl Ending {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited(_) => "exited",
            Self::Signaled => "signaled",
            Self::TimedOut => "timed_out",
            Self::OutOfMemory => "out_of_memory",
            Self::Canceled => "canceled",
            Self::FailedToStart(_) => "failed_to_start",
            Self::Lost => "lost",
        }
    }
}

/// Why a call's command could not be started.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartFailure {
    NotFound,
    NotExecutable,
    BadWorkdir,
    SessionOutdated,
    UnknownUser,
    RootForbidden,
    NoResources,
    Other,
}

/// The resources that a call used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CallUsage {
    pub wall_time: Duration,
    pub cpu_time: Duration,
    pub max_rss: u64,
    /// How many processes the call left running when it ended.
    pub background_processes: u32,
    /// How many bytes the call wrote to stdout and to stderr, in that order.
    pub output_bytes: [u64; 2],
    pub truncated: bool,
}
