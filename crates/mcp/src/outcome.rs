//! The ways in which a request to a server can end: it has an [`Outcome`], or it is [`NotSent`]. An outcome
//! also has forms for the audit log and for storage under an idempotency key. A session produces these
//! values, and the gate, the API and `responder` consume them.

use bytes::Bytes;
use tokio::sync::oneshot;

use sandboxd_model::{Digest, Error, Reason, StoredToolEnding, clip};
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
    /// The server answered, and a content filter has blocked the answer, or holds it for an approval.
    Withheld(Error),
    /// A remote server has refused the request without carrying it out, or could not be reached.
    NotRun(Error),
}

/// The server's JSON-RPC response to a request: a result or an error.
pub struct Answer {
    pub message: Message,
    /// Nothing more is read from the server until this is dropped, so that its messages stay in order.
    pub order_guard: oneshot::Sender<()>,
}

/// Why a request never reached the server.
#[derive(Clone)]
pub enum NotSent {
    /// sandboxd refused the request, or could not start the server.
    Refused(Error),
    /// The server answered a request for its `list`, which is "tools" or "prompts", with the JSON-RPC
    /// `error`.
    ListFailed { list: &'static str, error: String },
}

/// Returns the message for a tool call that may or may not have taken effect.
fn unknown_outcome_message(why: &str) -> String {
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
    /// Returns the outcome for an answer that does not come straight from the server.
    pub fn answered(message: Message) -> Self {
        Self::Answer(Answer { message, order_guard: oneshot::channel().0 })
    }

    /// Returns the outcome of a tool call whose answer was lost.
    pub fn lost(why: &str) -> Self {
        Self::Lost(unknown_outcome_message(why))
    }

    /// Returns the outcome of a tool call that was not answered in time.
    pub(super) fn timed_out(why: &str) -> Self {
        Self::TimedOut(unknown_outcome_message(why))
    }

    /// Returns the outcome's name in the audit log, and the hash of the answer if there is one.
    pub fn audit_summary(&self) -> (&'static str, Option<Digest>) {
        match self {
            Self::Answer(answer) => {
                (if answer.is_error() { "error" } else { "result" }, Some(Digest::sha256(answer.json())))
            }
            Self::TimedOut(_) => ("timed_out", None),
            Self::Canceled => ("canceled", None),
            Self::Withheld(_) => ("withheld", None),
            Self::NotRun(_) => ("failed", None),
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
            Self::NotRun(error) => (StoredToolEnding::Lost(error.message.clone()), Bytes::new()),
            Self::Withheld(error) if error.reason == Reason::ContentBlocked => {
                (StoredToolEnding::Blocked(error.message.clone()), Bytes::new())
            }
            // A held answer is stored only once it has been approved.
            Self::Withheld(_) => (StoredToolEnding::Answered { is_error: false }, Bytes::new()),
            Self::Canceled | Self::DryRun | Self::NotKept { .. } => (StoredToolEnding::Unknown, Bytes::new()),
        }
    }

    /// Rebuilds an outcome from what [`Self::to_stored`] returned.
    pub fn from_stored(ending: StoredToolEnding, answer: Bytes) -> Self {
        match ending {
            StoredToolEnding::Blocked(why) => Self::Withheld(Error::new(Reason::ContentBlocked, why)),
            StoredToolEnding::Answered { is_error } | StoredToolEnding::Released { is_error } => {
                match Message::parse(&Line::Whole(answer.into())) {
                    Ok(message) => Self::answered(message),
                    Err(_) => Self::NotKept { is_error },
                }
            }
            StoredToolEnding::TimedOut(why) => Self::TimedOut(why),
            StoredToolEnding::Lost(why) => Self::Lost(why),
            StoredToolEnding::Unknown => Self::lost("the daemon stopped before it had the server's answer"),
        }
    }
}

impl From<Error> for NotSent {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<NotSent> for Error {
    fn from(not_sent: NotSent) -> Self {
        match not_sent {
            NotSent::Refused(error) => error,
            NotSent::ListFailed { list, error } => Self::new(
                Reason::ServerFailed,
                format!("the server would not list its {list}: {}", clip(&error, 400)),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_for_a_failed_list_names_that_list() {
        let error = Error::from(NotSent::ListFailed { list: "prompts", error: "{}".into() });
        assert_eq!(error.message, "the server would not list its prompts: {}");
    }
}
