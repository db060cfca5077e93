//! The answers that sandboxd gives a client in its server's place.

use bytes::Bytes;
use serde_json::{Value, json};

use super::session::{NotSent, Outcome, Session};
use super::wire::{CALL_TOOL, Id, Message, code};
use crate::model::Reason;

pub struct Asker {
    pub id: Id,
    /// It expects a tool's result. Clients show a model that, and often not a JSON-RPC error.
    takes_tool_result: bool,
    is_stateless: bool,
}

impl Asker {
    pub fn of(id: Id, request: &Message) -> Self {
        let takes_tool_result = request.method == CALL_TOOL && request.get("task").is_none();
        Self { id, takes_tool_result, is_stateless: takes_tool_result && request.envelope().is_some() }
    }

    pub async fn report(&self, session: &Session, outcome: Outcome) {
        let (line, _turn) = match outcome {
            Outcome::Answer(answer) => (answer.message.into_line(), Some(answer.turn)),
            Outcome::TimedOut(why) => (self.failure(code::INTERNAL_ERROR, "TIMED_OUT".into(), &why), None),
            Outcome::Lost(why) => (self.failure(code::INTERNAL_ERROR, "LOST".into(), &why), None),
            Outcome::Withdrawn => return,
        };
        session.shared.tell(line).await;
    }

    pub fn refusal(&self, not_sent: NotSent) -> Bytes {
        let error = match not_sent {
            NotSent::Unlisted(error) => return Message::error(Some(&self.id), error),
            NotSent::Refused(error) => error,
        };
        let reason = json!(error.reason);
        match error.reason {
            Reason::InvalidField | Reason::ToolNotFound | Reason::ToolWithheld => {
                self.error(code::INVALID_PARAMS, reason, &error.message)
            }
            Reason::InvalidArguments => self.failure(code::INVALID_PARAMS, reason, &error.message),
            _ => self.failure(code::INTERNAL_ERROR, reason, &error.message),
        }
    }

    fn failure(&self, code: i32, reason: Value, text: &str) -> Bytes {
        if !self.takes_tool_result {
            return self.error(code, reason, text);
        }
        let content = json!([{"type": "text", "text": text}]);
        let mut result = json!({"content": content, "isError": true, "_meta": {"sandboxd/reason": reason}});
        if self.is_stateless {
            result["resultType"] = "complete".into();
        }
        Message::result(&self.id, result)
    }

    fn error(&self, code: i32, reason: Value, text: &str) -> Bytes {
        Message::error(
            Some(&self.id),
            json!({"code": code, "message": text, "data": {"sandboxd/reason": reason}}),
        )
    }
}
