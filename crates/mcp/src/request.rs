//! Follows one request of a client from the moment when `session` has checked it until it has an outcome. The
//! server's answer passes through `tools`, `prompts` or `instructions`, which remove what the client may not
//! see.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::timeout;

use super::activity::BusyGuard;
use super::filtering::AnswerSource;
use super::open_call::OpenCall;
use super::outcome::{Answer, Outcome};
use super::prompts::{self, PinnedText};
use super::renewal::MAX_REPEATED_BYTES;
use super::responder::Responder;
use super::sandbox::explain_denial;
use super::server::{PendingRequest, ServerInstance, WaitResult};
use super::shared_state::SharedState;
use super::state_loss::StateTracker;
use super::tool_call::ToolCall;
use super::{instructions, methods, tools};
use sandboxd_egress::DenialWatch;
use sandboxd_model::{AuditEntry, Denials, Result, RunId, lock};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, DISCOVER, INITIALIZE, LIST_PROMPTS, LIST_TOOLS, Message};

/// How long a call still waits if its time ran out while the daemon was down. Its answer may be among the
/// output that has yet to be read.
const MIN_RESUMED_WAIT: Duration = Duration::from_secs(5);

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
    /// The means to answer the client, if the request is a new tool call.
    responder: Option<Responder>,
    /// How long ago an earlier daemon sent the request, if one did.
    resumed_after: Option<Duration>,
    /// The request's audit entry, if it has one. The content filters identify the request by it.
    pub audit_entry: Option<AuditEntry>,
    /// A copy of the request, if `renewal` may have to repeat it.
    pub(super) copy: Option<Message>,
}

impl PreparedCall {
    pub(super) fn new(server: Arc<ServerInstance>, busy: BusyGuard, may_leave_state: bool) -> Self {
        Self { server, busy, may_leave_state }
    }

    pub fn run_id(&self) -> RunId {
        self.server.transport.id().clone()
    }

    pub async fn send(self, call: ToolCall) -> Result<SentRequest> {
        let message = call.message;
        let responder = message.id().map(|id| Responder::new(id.clone(), &message));
        let sent = SentRequest::send(&self.server, message, None, Some(self.busy), None).await?;
        Ok(SentRequest { may_leave_state: self.may_leave_state, responder, ..sent })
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
        let (method, denials) = (request.method.clone(), server.transport.watch_denials());
        let can_repeat = server.transport.may_lose_session() && request.size() <= MAX_REPEATED_BYTES;
        let copy = can_repeat.then(|| request.clone());
        let (pending_request, may_leave_state) =
            (server.request(request).await?, methods::may_leave_state(&method));
        Ok(Self {
            pending_request,
            method,
            to_record,
            denials,
            busy,
            may_leave_state,
            pinned_text,
            responder: None,
            resumed_after: None,
            audit_entry: None,
            copy,
        })
    }

    /// Waits again for a tool call that an earlier daemon sent.
    pub(super) fn resume(server: &Arc<ServerInstance>, call: &OpenCall, busy: BusyGuard) -> Result<Self> {
        let pending_request = server.expect_answer(call.responder.id.clone(), CALL_TOOL)?;
        lock(&server.traffic).open_calls.insert(call.responder.id.clone(), call.clone());
        Ok(Self {
            pending_request,
            method: CALL_TOOL.into(),
            to_record: None,
            denials: server.transport.watch_denials(),
            busy: Some(busy),
            may_leave_state: call.may_leave_state,
            pinned_text: None,
            responder: None,
            audit_entry: Some(call.audit_entry.clone()),
            copy: None,
            resumed_after: Some(call.start_time.elapsed().unwrap_or_default()),
        })
    }

    /// Identifies this tool call to the content filters, and lets the next daemon deliver and audit its
    /// answer. `entry` is that of the call's start.
    pub fn set_audit_entry(&mut self, entry: Option<AuditEntry>) {
        self.audit_entry.clone_from(&entry);
        let Some((responder, audit_entry)) = self.responder.clone().zip(entry) else { return };
        let (start_time, may_leave_state) = (SystemTime::now(), self.may_leave_state);
        let call = OpenCall { responder, audit_entry, start_time, may_leave_state };
        lock(&self.pending_request.server.traffic).open_calls.insert(call.responder.id.clone(), call);
    }

    /// Implements [`Session::wait_for_outcome`](crate::Session::wait_for_outcome), which explains `limit`.
    pub(super) async fn wait_for_outcome(
        self,
        shared: &SharedState,
        state: &StateTracker,
        limit: Duration,
    ) -> (Outcome, Denials) {
        let Self {
            mut pending_request,
            method,
            to_record,
            denials,
            busy,
            may_leave_state,
            pinned_text,
            resumed_after,
            audit_entry,
            ..
        } = self;
        let (server, is_call) = (pending_request.server.clone(), method == CALL_TOOL);
        let start_timeout = shared.launch.entry.start_timeout;
        let limit = match (is_call, server.has_answered()) {
            (true, _) => limit,
            (false, true) => limit.max(start_timeout),
            (false, false) => start_timeout,
        };
        shared.changed.notify_one();
        let answer = async {
            tokio::select! {
                biased;
                result = pending_request.wait() => result,
                () = server.output_was_lost.cancelled(), if resumed_after.is_some() => {
                    WaitResult::Lost("the daemon was restarted, and the server's answer may have been lost".into())
                }
            }
        };
        let remaining =
            resumed_after.map_or(limit, |elapsed| limit.saturating_sub(elapsed).max(MIN_RESUMED_WAIT));
        let result = match timeout(remaining, answer).await {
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
            Some(WaitResult::NotRun(error)) => Outcome::NotRun(server.finish_refusal(error).await),
            Some(WaitResult::Canceled) => Outcome::Canceled,
            None => {
                let why = server.handle_timeout(&shared.launch.entry, "a tool call", limit).await;
                Outcome::timed_out(&super::recent_denials::add_to_timeout(why, &*server.transport, limit))
            }
        };
        shared.changed.notify_one();
        let outcome =
            shared.filter.check_outcome(&method, audit_entry.as_ref(), outcome, AnswerSource::Server).await;
        let denials = denials.collected();
        denials.listed.iter().for_each(|denial| shared.log.note(explain_denial(denial)));
        (outcome, denials)
    }
}
