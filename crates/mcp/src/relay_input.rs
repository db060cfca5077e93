//! Reads a relayed client's input and forwards it in order: tool calls through the gate, and other messages
//! straight to the session. `relay` runs this as one task for each session.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::outcome::{NotSent, Outcome};
use super::queue;
use super::reader::take_server_request;
use super::responder::Responder;
use super::session::Session;
use super::tool_call::ToolCall;
use sandboxd_model::{AuditEntry, Error, Reason, Result, lock};
use sandboxd_parsers::jsonrpc::{
    CALL_TOOL, CANCELLED, INITIALIZED, Id, InvalidMessage, Kind, LISTEN, Line, LineSplitter, Message, PING,
};

/// How long to wait for outstanding answers after the client's input has ended.
const LAST_ANSWERS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the server then has to exit by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

/// The part of the gate that a relay uses. No relayed tool call reaches the server in any other way.
#[async_trait]
pub trait ToolCallGate: Send + Sync {
    /// Fails if the client is no longer allowed to have its server restarted.
    fn check_may_restart(&self) -> Result<()>;

    /// Checks a tool call, sends it and waits for its outcome. The client's later messages are held back
    /// until `order_guard` is dropped, so that the server gets them in order.
    async fn call_tool(
        &self,
        session: Arc<Session>,
        call: Result<ToolCall>,
        order_guard: oneshot::Sender<()>,
    ) -> Result<Outcome, NotSent>;

    /// Applies marks and argument filters to any other request. Returns the request to send, and its audit
    /// entry if it has one.
    async fn check_request(
        &self,
        session: &Session,
        request: Message,
    ) -> Result<(Message, Option<AuditEntry>)>;

    /// Audits the outcome of a tool call that an earlier daemon admitted and audited as `start`.
    fn audit_resumed_call(&self, start: AuditEntry, outcome: &Outcome);
}

/// Forwards the client's input until it ends or the session is stopped. Returns once the server has ended.
pub async fn forward_input(
    session: Arc<Session>,
    gate: Arc<dyn ToolCallGate>,
    input: impl Stream<Item = Result<Bytes>>,
) -> Result<()> {
    let (sender, queued) = queue::new();
    let read_and_forward = async {
        let mut forwarding = pin!(forward_in_order(&session, &gate, queued));
        let read = tokio::select! {
            read = read_input(&session, input, sender) => read,
            () = &mut forwarding => return Ok(()),
        };
        if read.is_ok() {
            let _ = timeout(LAST_ANSWERS_TIMEOUT, forwarding).await;
        }
        session.keep_open.wait().await;
        read?;
        if let Some(server) = session.latest() {
            let _ = timeout(EXIT_TIMEOUT, server.ended()).await;
        }
        Ok(())
    };
    let stopped = || Err(Error::new(Reason::SessionNotFound, "the session was stopped"));
    let outcome =
        session.shared.unless_suspended(session.closing.run_until_cancelled(read_and_forward)).await;
    let outcome = outcome.unwrap_or_else(stopped);
    session.closing.cancel();
    session.shut_down().await;
    if let Some(server) = session.latest().filter(|server| !server.has_answered())
        && server.ended().await.is_failure
    {
        return Err(Error::new(Reason::ServerFailed, "the server failed before it had answered anything"));
    }
    outcome
}

async fn read_input(
    session: &Session,
    input: impl Stream<Item = Result<Bytes>>,
    sender: queue::Sender<Message>,
) -> Result<()> {
    let (mut input, mut lines) = (pin!(input), LineSplitter::default());
    while let Some(mut data) = input.next().await.transpose()? {
        while let Some(line) = lines.next(&mut data) {
            route_line(session, line, &sender).await;
        }
    }
    route_line(session, lines.take_rest(), &sender).await;
    Ok(())
}

/// Parses one line from the client. Requests and notifications are queued, an answer goes straight to the
/// server, and an invalid line is refused.
async fn route_line(session: &Session, line: Line, sender: &queue::Sender<Message>) {
    let parsed = (!line.is_blank()).then(|| Message::parse(&line));
    drop(line);
    match parsed {
        None => {}
        Some(Ok(message)) => match &message.kind {
            // An answer skips the queue, which may be blocked on a server that is waiting for this answer.
            Kind::Result(id) | Kind::Error(id) => {
                let filtered =
                    |id| session.filter().check_client_answer(message.with_id(id), &session.shared.log);
                answer_server(session, id, filtered).await
            }
            Kind::Request(_) | Kind::Notification => sender.send(message.size(), message).await,
        },
        Some(Err(InvalidMessage { code, why, requests, responses })) => {
            let error = json!({"code": code, "message": format!("sandboxd refused the message: {why}")});
            session.shared.log.note(format_args!("refused a message of the client's: {why}"));
            for id in &responses {
                answer_server(session, id, |id| Message::error(Some(&id), &error)).await;
            }
            let null_id = (requests.is_empty() && responses.is_empty()).then_some(None);
            for id in requests.iter().map(Some).chain(null_id) {
                session.shared.send_to_client(Message::error(id, &error)).await;
            }
        }
    }
}

async fn answer_server(session: &Session, relayed_id: &Id, answer: impl FnOnce(Id) -> Bytes) {
    if let Some(server) = session.running()
        && let Some(id) = take_server_request(&server, relayed_id)
    {
        server.write(answer(id)).await;
    }
}

/// Forwards the queued messages in order. Returns once the queue has ended and every request has been
/// answered.
async fn forward_in_order(
    session: &Arc<Session>,
    gate: &Arc<dyn ToolCallGate>,
    mut queued: queue::Receiver<Message>,
) {
    while let Some(message) = queued.next().await {
        match message.id().cloned() {
            Some(id) => forward_request(session, gate, id, message).await,
            None => forward_notification(session, message).await,
        }
    }
    // Most servers exit as soon as their stdin closes, so first wait for the calls that must finish.
    session.keep_open.wait().await;
    if let Some(server) = session.running() {
        server.close_input().await;
    }
    session.answers.close();
    session.answers.wait().await;
}

async fn forward_notification(session: &Session, message: Message) {
    let canceled_id = (message.method == CANCELLED).then(|| Id::parse(message.get("requestId")?)).flatten();
    {
        let mut setup = lock(&session.shared.setup);
        setup.is_initialized |= message.method == INITIALIZED;
        canceled_id.iter().for_each(|id| _ = setup.listens.remove(id));
    }
    session.shared.changed.notify_one();
    // A notification never starts a server. It is dropped if none is running.
    if let Some(server) = session.running() {
        canceled_id.iter().for_each(|id| server.mark_canceled(id));
        server.write(message.into_line()).await;
    }
}

async fn forward_request(session: &Arc<Session>, gate: &Arc<dyn ToolCallGate>, id: Id, message: Message) {
    let (shared, answers) = (&session.shared, &session.answers);
    // Wait for the client to read, or answers would pile up for a client that only writes.
    shared.wait_for_client_capacity().await;
    let responder = Responder::new(id, &message);
    let refusal = if lock(&shared.setup).listens.contains_key(&responder.id) {
        responder.refusal(Error::invalid("id", "a request with that id is still open; use another").into())
    } else if message.method == PING && session.running().is_none() && lock(&shared.setup).is_initialized {
        // sandboxd answers the ping itself, or a client that pings would keep restarting an idle server.
        Message::result(&responder.id, json!({}))
    } else if message.method != CALL_TOOL
        && session.running().is_none()
        && let Err(error) = gate.check_may_restart()
    {
        responder.refusal(error.into())
    } else if message.method == LISTEN {
        match forward_listen(session, &responder.id, message).await {
            Ok(()) => return,
            Err(error) => responder.refusal(shared.filter.redact_refusal(error.into())),
        }
    } else if message.method == CALL_TOOL {
        let (session, gate, (order_guard, guard_dropped)) =
            (session.clone(), gate.clone(), oneshot::channel());
        answers.spawn(async move {
            match gate.call_tool(session.clone(), ToolCall::read(message), order_guard).await {
                Ok(outcome) => responder.send_outcome(&session.shared, outcome).await,
                Err(not_sent) => _ = session.shared.send_to_client(responder.refusal(not_sent)).await,
            }
        });
        return drop(guard_dropped.await);
    } else {
        let send = async {
            let (message, audit_entry) = gate.check_request(session, message).await?;
            let mut sent = session.send(message).await?;
            sent.audit_entry = audit_entry;
            Ok::<_, Error>(sent)
        };
        match send.await {
            Ok(sent) => {
                let session = session.clone();
                answers.spawn(async move {
                    let (outcome, _) =
                        session.wait_for_outcome(sent, session.shared.launch.entry.timeout()).await;
                    responder.send_outcome(&session.shared, outcome).await;
                });
                return;
            }
            Err(error) => responder.refusal(shared.filter.redact_refusal(error.into())),
        }
    };
    shared.send_to_client(refusal).await;
}

/// Forwards a `subscriptions/listen` request. It stays open across restarts, so the session tracks it, and
/// not the server instance.
async fn forward_listen(session: &Session, id: &Id, message: Message) -> Result<()> {
    lock(&session.shared.setup).must_record(&message)?;
    let server = session.server().await?;
    lock(&session.shared.setup).listens.insert(id.clone(), message.clone());
    session.shared.changed.notify_one();
    server.write(message.into_line()).await;
    Ok(())
}
