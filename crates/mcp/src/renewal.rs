//! Repeats a request that a remote server has refused because it no longer knows its session. Servers end
//! idle sessions, and lose all of them when they restart.
//!
//! Such a refusal ends the instance. The repeated request therefore starts a new one, and passes all the
//! checks again. If the client relies on the old session's state, `state_loss` refuses it.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::outcome::{NotSent, Outcome};
use super::remote::is_lost_session;
use super::request::{PreparedCall, SentRequest};
use super::server::ServerInstance;
use super::session::Session;
use super::tool_call::ToolCall;
use sandboxd_model::{Denials, Error, Result};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, Message};

/// A copy of each open request is kept, so only small ones are repeated.
pub const MAX_REPEATED_BYTES: usize = 64 << 10;

/// How long the instance may take to end. Its helper first lets the other open requests fail.
const END_TIMEOUT: Duration = Duration::from_secs(5);

impl ServerInstance {
    /// Returns the error of a request that the server has not carried out. If the server has lost its
    /// session, this first waits until the instance has ended, so that the next request starts a new one.
    pub async fn finish_refusal(&self, error: Error) -> Error {
        if is_lost_session(&error) {
            let _ = timeout(END_TIMEOUT, self.ended()).await;
        }
        error
    }
}

impl Session {
    /// Starts the server if necessary, and checks the call against the server's tools.
    pub async fn prepare(&self, call: &ToolCall) -> Result<PreparedCall, NotSent> {
        match self.prepare_once(call).await {
            Err(NotSent::Refused(error)) if is_lost_session(&error) => self.prepare_once(call).await,
            prepared => prepared,
        }
    }

    /// Waits for the answer to a request, and removes from it whatever the client may not see. Also returns
    /// the egress denials that occurred meanwhile.
    ///
    /// Only a tool call times out after `limit`. Once the server has answered something, any other request
    /// may take as long as the server runs, but in time it stops counting as a use of the session.
    pub async fn wait_for_outcome(&self, mut sent: SentRequest, limit: Duration) -> (Outcome, Denials) {
        let repeat = sent.copy.take().map(|request| (request, sent.audit_entry.clone(), Instant::now()));
        match (sent.wait_for_outcome(&self.shared, &self.state, limit).await, repeat) {
            ((Outcome::NotRun(error), denials), Some((request, entry, start))) if is_lost_session(&error) => {
                let mut sent = match self.send_again(request).await {
                    Ok(sent) => sent,
                    Err(not_sent) => {
                        return (Outcome::NotRun(self.filter().redact_refusal(not_sent).into()), denials);
                    }
                };
                sent.audit_entry = entry;
                // The call gets some time even if the new instance was slow to start, since it has been sent.
                let remaining = limit.saturating_sub(start.elapsed()).max(limit / 2);
                sent.wait_for_outcome(&self.shared, &self.state, remaining).await
            }
            (result, _) => result,
        }
    }

    async fn send_again(&self, request: Message) -> Result<SentRequest, NotSent> {
        if request.method != CALL_TOOL {
            return Ok(self.send(request).await?);
        }
        let call = ToolCall::read(request)?;
        Ok(self.prepare_once(&call).await?.send(call).await?)
    }
}
