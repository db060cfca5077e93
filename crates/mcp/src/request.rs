//! Follows one request of a client from the moment when `session` has checked it until it has an outcome. The
//! server's answer passes through `tools`, `prompts` or `instructions`, which remove what the client may not
//! see.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::activity::BusyGuard;
use super::outcome::{Answer, Outcome};
use super::prompts::{self, PinnedText};
use super::sandbox::explain_denial;
use super::server::{PendingRequest, ServerInstance, WaitResult};
use super::shared_state::SharedState;
use super::state_loss::StateTracker;
use super::tool_call::ToolCall;
use super::{instructions, methods, tools};
use sandboxd_egress::DenialWatch;
use sandboxd_model::{Denials, Result, RunId, lock};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, DISCOVER, INITIALIZE, LIST_PROMPTS, LIST_TOOLS, Message};

/// Shows that a tool call has passed the session's checks, and holds the instance that it may be sent to.
pub struct PreparedCall {
    server: Arc<ServerInstance>,
    busy: BusyGuard,
    may_leave_state: bool,
}

/// A request that has been sent. Pass it to [`Session::wait_for_outcome`](crate::Session::wait_for_outcome).
pub struct SentRequest {
    pending_request: PendingRequest,
    method: String,
    /// A copy of the request, if it must be recorded in the client's setup when it succeeds.
    to_record: Option<Message>,
    denials: DenialWatch,
    busy: Option<BusyGuard>,
    may_leave_state: bool,
    /// The text that the answer must match, if the request is for a prompt whose text is pinned.
    pinned_text: Option<PinnedText>,
}

impl PreparedCall {
    pub(super) fn new(server: Arc<ServerInstance>, busy: BusyGuard, may_leave_state: bool) -> Self {
        Self { server, busy, may_leave_state }
    }

    pub fn run_id(&self) -> RunId {
        self.server.sandbox.run.id.clone()
    }

    pub async fn send(self, call: ToolCall) -> Result<SentRequest> {
        let sent = SentRequest::send(&self.server, call.message, None, Some(self.busy), None).await?;
        Ok(SentRequest { may_leave_state: self.may_leave_state, ..sent })
    }
}

impl SentRequest {
    pub(super) async fn send(
        server: &Arc<ServerInstance>,
        request: Message,
        to_record: Option<Message>,
        busy: Option<BusyGuard>,
        pinned_text: Option<PinnedText>,
    ) -> Result<Self> {
        let (method, denials) = (request.method.clone(), server.sandbox.run.watch_denials());
        let (pending_request, may_leave_state) =
            (server.request(request).await?, methods::may_leave_state(&method));
        Ok(Self { pending_request, method, to_record, denials, busy, may_leave_state, pinned_text })
    }

    /// Implements [`Session::wait_for_outcome`](crate::Session::wait_for_outcome), which explains `limit`.
    pub(super) async fn wait_for_outcome(
        self,
        shared: &SharedState,
        state: &StateTracker,
        limit: Duration,
    ) -> (Outcome, Denials) {
        let Self { mut pending_request, method, to_record, denials, busy, may_leave_state, pinned_text } =
            self;
        let (server, is_call) = (pending_request.server.clone(), method == CALL_TOOL);
        let start_timeout = shared.launch.entry.start_timeout;
        let limit = match (is_call, server.has_answered()) {
            (true, _) => limit,
            (false, true) => limit.max(start_timeout),
            (false, false) => start_timeout,
        };
        let result = match timeout(limit, pending_request.wait()).await {
            Ok(result) => Some(result),
            Err(_) if is_call => None,
            Err(_) => {
                server.stop_if_never_answered(limit);
                drop(busy);
                Some(pending_request.wait().await)
            }
        };
        drop(pending_request);

        if may_leave_state && shared.launch.entry.keeps_state && matches!(result, Some(WaitResult::Answer(_)))
        {
            state.record(&server);
        }
        let outcome = match result {
            Some(WaitResult::Answer(answer)) if !answer.message.is_result() => Outcome::Answer(answer),
            Some(WaitResult::Answer(Answer { message, order_guard })) => {
                let allowed = match (&method[..], pinned_text) {
                    (LIST_TOOLS, _) => tools::filter(shared, &server, message).await,
                    (LIST_PROMPTS, _) => prompts::filter(shared, message).await,
                    (INITIALIZE | DISCOVER, _) => instructions::filter(shared, message).await,
                    (_, Some(pinned)) => pinned.check(&message).map(|()| message),
                    (_, None) => Ok(message),
                };
                match allowed {
                    Ok(message) => {
                        if let Some(request) = to_record {
                            lock(&shared.setup).record(request, &message);
                        }
                        Outcome::Answer(Answer { message, order_guard })
                    }
                    Err(why) => Outcome::Lost(why),
                }
            }
            Some(WaitResult::Lost(why)) if is_call => Outcome::lost(&why),
            Some(WaitResult::Lost(why)) => Outcome::Lost(why),
            Some(WaitResult::Canceled) => Outcome::Canceled,
            None => {
                Outcome::timed_out(&server.handle_timeout(&shared.launch.entry, "a tool call", limit).await)
            }
        };
        let denials = denials.collected();
        denials.listed.iter().for_each(|denial| shared.log.note(explain_denial(denial)));
        (outcome, denials)
    }
}
