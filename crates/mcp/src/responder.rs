//! Builds the response to one request of a relayed client. The response is the server's answer if there is
//! one, or else an error from sandboxd in the form that the client expects.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::outcome::{DRY_RUN_MESSAGE, NOT_KEPT_MESSAGE, NotSent, Outcome};
use super::shared_state::SharedState;
use sandboxd_model::Reason;
use sandboxd_parsers::jsonrpc::{CALL_TOOL, Id, Message, code};

/// The key in an error's metadata that holds sandboxd's machine-readable reason.
const REASON_KEY: &str = "sandboxd/reason";

/// What must be remembered of a client's request in order to respond to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Responder {
    pub id: Id,
    /// Whether a failure is reported as a tool result with `isError`. Clients show such a result to the
    /// model, but often hide a JSON-RPC error from it.
    takes_tool_result: bool,
    /// Whether the request is a tool call in the stateless revision, whose results need a `resultType`.
    is_stateless: bool,
}

impl Responder {
    pub fn new(id: Id, request: &Message) -> Self {
        let takes_tool_result = request.method == CALL_TOOL && request.get("task").is_none();
        Self { id, takes_tool_result, is_stateless: takes_tool_result && request.envelope().is_some() }
    }

    /// Sends the outcome to the client. A canceled request gets no response.
    pub async fn send_outcome(&self, shared: &SharedState, outcome: Outcome) {
        let failure_for =
            |reason: &str, text: &str| self.failure(code::INTERNAL_ERROR, json!({REASON_KEY: reason}), text);
        let (line, _order_guard) = match outcome {
            Outcome::Answer(answer) if answer.message.id() == Some(&self.id) => {
                (answer.message.into_line(), Some(answer.order_guard))
            }
            Outcome::Answer(answer) => {
                (answer.message.with_id(self.id.clone()).into_line(), Some(answer.order_guard))
            }
            Outcome::TimedOut(why) => (failure_for("TIMED_OUT", &why), None),
            Outcome::Lost(why) => (self.lost(&why), None),
            // These are sent as errors, because a client checks a successful result against the tool's output
            // schema.
            Outcome::DryRun => (failure_for("DRY_RUN", DRY_RUN_MESSAGE), None),
            Outcome::NotKept { .. } => (failure_for("NOT_KEPT", NOT_KEPT_MESSAGE), None),
            Outcome::Withheld(error) | Outcome::NotRun(error) => (self.refusal(error.into()), None),
            Outcome::Canceled => return,
        };
        shared.send_to_client(line).await;
    }

    /// Returns the response to a request whose answer was lost.
    pub fn lost(&self, why: &str) -> Bytes {
        self.failure(code::INTERNAL_ERROR, json!({REASON_KEY: "LOST"}), why)
    }

    /// Returns the response to a request that was not sent to the server.
    pub fn refusal(&self, not_sent: NotSent) -> Bytes {
        let error = match not_sent {
            NotSent::ListFailed { error, .. } => return Message::error(Some(&self.id), error),
            NotSent::Refused(error) => error,
        };
        let mut meta = json!({REASON_KEY: error.reason});
        let retry_after = error.retry_after.map(|delay| ("retry_after_ms", delay.as_millis().to_string()));
        for (name, value) in error.metadata.into_iter().chain(retry_after) {
            meta[format!("sandboxd/{}", name.replace('_', "-"))] = value.into();
        }
        match error.reason {
            Reason::InvalidField | Reason::ToolNotFound | Reason::ToolWithheld | Reason::PromptWithheld => {
                self.error(code::INVALID_PARAMS, meta, &error.message)
            }
            Reason::InvalidArguments => self.failure(code::INVALID_PARAMS, meta, &error.message),
            _ => self.failure(code::INTERNAL_ERROR, meta, &error.message),
        }
    }

    /// Returns a tool result with `isError` if the client expects one, and otherwise a JSON-RPC error.
    fn failure(&self, code: i32, meta: Value, text: &str) -> Bytes {
        if !self.takes_tool_result {
            return self.error(code, meta, text);
        }
        let content = json!([{"type": "text", "text": text}]);
        let mut result = json!({"content": content, "isError": true, "_meta": meta});
        if self.is_stateless {
            result["resultType"] = "complete".into();
        }
        Message::result(&self.id, result)
    }

    fn error(&self, code: i32, meta: Value, text: &str) -> Bytes {
        Message::error(Some(&self.id), json!({"code": code, "message": text, "data": meta}))
    }
}
