//! The outcome of a request to a server, and its forms for the audit log and for storage under an idempotency
//! key. `session` produces outcomes, and the gate, the API and `responder` consume them.

use bytes::Bytes;
use tokio::sync::oneshot;

use super::server::Answer;
use sandboxd_model::{Digest, StoredToolEnding};
use sandboxd_parsers::jsonrpc::{Line, Message, json};

pub const DRY_RUN_MESSAGE: &str =
    "This was a dry run: the call passed every check and was not sent, because the tool may write.";
pub const NOT_KEPT_MESSAGE: &str = "An earlier request with this key made the call, and the answer was too large to keep or has been erased.";

/// How a request to a server has ended.
pub enum Outcome {
    /// The server answered, with a result or an error.
    Answer(Answer),
    /// The server did not answer in time. The text explains this to the model.
    TimedOut(String),
    /// The server ended first, or its answer was refused. The text explains this to the model.
    Lost(String),
    /// The client canceled the request.
    Canceled,
    /// The call passed every check, and was not sent because it is a dry run.
    DryRun,
    /// An earlier request with the same idempotency key made the call, and its answer is not stored.
    NotKept { is_error: bool },
}

/// Returns the message for a tool call that may or may not have taken effect.
pub fn unknown_outcome_message(why: &str) -> String {
    format!("The call's outcome is unknown; check its effects before you repeat it. What happened: {why}")
}

impl Answer {
    /// Returns the JSON of the answer's `result` or `error`.
    pub fn json(&self) -> &str {
        self.message.body()
    }

    pub fn is_result(&self) -> bool {
        self.message.is_result()
    }

    /// Whether the answer is a JSON-RPC error, or a tool result with `isError`.
    pub fn is_error(&self) -> bool {
        !self.is_result() || self.message.get("isError") == Some("true")
    }

    pub fn asks_for_input(&self) -> bool {
        self.message.get("resultType").and_then(json::string).is_some_and(|kind| kind == "input_required")
    }
}

impl Outcome {
    pub fn lost(why: &str) -> Self {
        Self::Lost(unknown_outcome_message(why))
    }

    /// Returns the outcome's name in the audit log, and the hash of the answer if there is one.
    pub fn audit_summary(&self) -> (&'static str, Option<Digest>) {
        match self {
            Self::Answer(answer) => {
                (if answer.is_error() { "error" } else { "result" }, Some(Digest::sha256(answer.json())))
            }
            Self::TimedOut(_) => ("timed_out", None),
            Self::Canceled => ("canceled", None),
            Self::Lost(_) | Self::DryRun | Self::NotKept { .. } => ("lost", None),
        }
    }

    /// Lets the reader go on to the server's later messages before this answer has been delivered.
    pub fn unblock_reader(&mut self) {
        if let Self::Answer(answer) = self {
            answer.order_guard = oneshot::channel().0;
        }
    }

    /// Returns the ending and the answer to store under the call's idempotency key.
    pub fn to_stored(&self) -> (StoredToolEnding, Bytes) {
        match self {
            Self::Answer(answer) => (
                StoredToolEnding::Answered { is_error: answer.is_error() },
                answer.message.clone().into_line(),
            ),
            Self::TimedOut(why) => (StoredToolEnding::TimedOut(why.clone()), Bytes::new()),
            Self::Lost(why) => (StoredToolEnding::Lost(why.clone()), Bytes::new()),
            Self::Canceled | Self::DryRun | Self::NotKept { .. } => (StoredToolEnding::Unknown, Bytes::new()),
        }
    }

    /// Rebuilds an outcome from what [`Self::to_stored`] returned.
    pub fn from_stored(ending: StoredToolEnding, answer: Bytes) -> Self {
        match ending {
            StoredToolEnding::Answered { is_error } => match Message::parse(&Line::Whole(answer.into())) {
                Ok(message) => Self::Answer(Answer { message, order_guard: oneshot::channel().0 }),
                Err(_) => Self::NotKept { is_error },
            },
            StoredToolEnding::TimedOut(why) => Self::TimedOut(why),
            StoredToolEnding::Lost(why) => Self::Lost(why),
            StoredToolEnding::Unknown => {
                Self::Lost(unknown_outcome_message("the daemon stopped before it had the server's answer"))
            }
        }
    }
}
