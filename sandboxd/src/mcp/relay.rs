//! The face for an MCP client: carries its own session, and adds nothing to it but refusals.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::TaskTracker;

use super::asker::Asker;
use super::outcome::Outcome;
use super::reader::take_question;
use super::session::{NotSent, Session};
use super::tool_call::ToolCall;
use super::wire::{
    CALL_TOOL, CANCELLED, INITIALIZED, Id, Kind, LISTEN, Line, Lines, Message, PING, Unusable,
};
use super::{Launch, Servers, queue};
use crate::model::{Error, Reason, Result, lock};

/// Once the client's input has ended: for the answers that are due, and then for the server to exit by itself.
const LAST_ANSWERS: Duration = Duration::from_secs(10);
const EXIT: Duration = Duration::from_secs(1);
/// Between two pieces of the log, so that a flood is cut and not carried.
const LOG_PAUSE: Duration = Duration::from_millis(50);
const CHUNK_BYTES: usize = 256 << 10;

/// The gate, as a relay needs it. No tool call reaches the server in any other way.
#[async_trait]
pub trait Warden: Send + Sync {
    /// Whether the client may still have its server started again.
    fn confirm(&self) -> Result<()>;

    /// The client's later messages wait until `in_order` is dropped.
    async fn call(
        &self,
        session: Arc<Session>,
        call: Result<ToolCall>,
        in_order: oneshot::Sender<()>,
    ) -> Result<Outcome, NotSent>;
}

pub enum Output {
    Data(Bytes),
    Log(String),
}

/// Dropping it ends the session, once no call holds that open.
pub struct Relay {
    session: Arc<Session>,
    lines: queue::Receiver<Bytes>,
    unsent: Bytes,
    log_position: usize,
    log_due: Instant,
    progress: Progress,
}

enum Progress {
    Carrying(JoinHandle<Result<()>>),
    Done(Result<()>),
}

impl Servers {
    pub async fn relay(
        self: &Arc<Self>,
        owner: &str,
        launch: Launch,
        warden: Arc<dyn Warden>,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Relay> {
        let (client, lines) = queue::new();
        let (session, closer) = self.open(owner, launch, Some(client))?;
        session.server().await?;
        closer.disarm();
        let progress = Progress::Carrying(tokio::spawn(carry(session.clone(), warden, input)));
        Ok(Relay { session, lines, unsent: Bytes::new(), log_position: 0, log_due: Instant::now(), progress })
    }
}

impl Relay {
    pub async fn next(&mut self) -> Result<Option<Output>> {
        let log = &self.session.shared.log;
        while self.unsent.is_empty() {
            let carrying = match &mut self.progress {
                Progress::Carrying(task) => task,
                Progress::Done(outcome) => {
                    let rest = log.read(&mut self.log_position);
                    return if rest.is_empty() {
                        outcome.clone().map(|()| None)
                    } else {
                        Ok(Some(Output::Log(rest)))
                    };
                }
            };
            let (position, due) = (self.log_position, self.log_due);
            tokio::select! {
                biased;
                Some(line) = self.lines.next() => self.unsent = line,
                () = async { log.grown_past(position).await; sleep_until(due).await } => {
                    self.log_due = Instant::now() + LOG_PAUSE;
                    return Ok(Some(Output::Log(log.read(&mut self.log_position))));
                }
                outcome = carrying => self.progress = Progress::Done(outcome.map_err(anyhow::Error::from)?),
            }
        }
        Ok(Some(Output::Data(self.unsent.split_to(self.unsent.len().min(CHUNK_BYTES)))))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let session = self.session.clone();
        tokio::spawn(async move {
            session.holds.wait().await;
            session.closing.cancel();
        });
    }
}

/// Returns once the server is gone.
async fn carry(
    session: Arc<Session>,
    warden: Arc<dyn Warden>,
    input: impl Stream<Item = Result<Bytes>>,
) -> Result<()> {
    let (in_order, queued) = queue::new();
    let both = async {
        let mut passing = pin!(pass_in_order(&session, &warden, queued));
        let read = tokio::select! {
            read = read(&session, input, in_order) => read,
            () = &mut passing => return Ok(()),
        };
        if read.is_ok() {
            let _ = timeout(LAST_ANSWERS, passing).await;
        }
        session.holds.wait().await;
        read?;
        if let Some(server) = session.latest() {
            let _ = timeout(EXIT, server.ended()).await;
        }
        Ok(())
    };
    let stopped = || Err(Error::new(Reason::SessionNotFound, "the session was stopped"));
    let outcome = session.closing.run_until_cancelled(both).await.unwrap_or_else(stopped);
    session.closing.cancel();
    session.wind_up().await;
    if let Some(server) = session.latest().filter(|server| !server.has_answered())
        && server.ended().await.is_failure
    {
        return Err(Error::new(Reason::ServerFailed, "the server failed before it had answered anything"));
    }
    outcome
}

async fn read(
    session: &Session,
    input: impl Stream<Item = Result<Bytes>>,
    in_order: queue::Sender<Message>,
) -> Result<()> {
    let (mut input, mut lines) = (pin!(input), Lines::default());
    while let Some(mut data) = input.next().await.transpose()? {
        while let Some(line) = lines.next(&mut data) {
            sort(session, line, &in_order).await;
        }
    }
    sort(session, lines.rest(), &in_order).await;
    Ok(())
}

async fn sort(session: &Session, line: Line, in_order: &queue::Sender<Message>) {
    let parsed = (!line.is_blank()).then(|| Message::parse(&line));
    drop(line);
    match parsed {
        None => {}
        Some(Ok(message)) => match &message.kind {
            // Ahead of the queue, which may be waiting for a server that waits for this.
            Kind::Result(id) | Kind::Error(id) => {
                answer_server(session, id, |id| message.with_id(id).into_line()).await
            }
            Kind::Request(_) | Kind::Notification => in_order.send(message.size(), message).await,
        },
        Some(Err(Unusable { code, why, requests, responses })) => {
            let error = json!({"code": code, "message": format!("sandboxd refused the message: {why}")});
            session.shared.log.note(format_args!("refused a message of the client's: {why}"));
            for id in &responses {
                answer_server(session, id, |id| Message::error(Some(&id), &error)).await;
            }
            let nobody = (requests.is_empty() && responses.is_empty()).then_some(None);
            for id in requests.iter().map(Some).chain(nobody) {
                session.shared.tell(Message::error(id, &error)).await;
            }
        }
    }
}

async fn answer_server(session: &Session, known_as: &Id, answer: impl FnOnce(Id) -> Bytes) {
    if let Some(server) = session.running()
        && let Some(id) = take_question(&server, known_as)
    {
        server.write(answer(id)).await;
    }
}

/// Returns once the queue has ended, and all in it has been answered.
async fn pass_in_order(
    session: &Arc<Session>,
    warden: &Arc<dyn Warden>,
    mut queued: queue::Receiver<Message>,
) {
    let answers = TaskTracker::new();
    while let Some(message) = queued.next().await {
        match message.id().cloned() {
            Some(id) => request(session, warden, id, message, &answers).await,
            None => notify(session, message).await,
        }
    }
    // Most servers exit at the end of their input, whatever they are doing.
    session.holds.wait().await;
    if let Some(server) = session.running() {
        server.close_input().await;
    }
    answers.close();
    answers.wait().await;
}

async fn notify(session: &Session, message: Message) {
    let withdrawn = (message.method == CANCELLED).then(|| Id::parse(message.get("requestId")?)).flatten();
    {
        let mut memory = lock(&session.shared.memory);
        memory.is_initialized |= message.method == INITIALIZED;
        withdrawn.iter().for_each(|id| _ = memory.listens.remove(id));
    }
    // No notification is worth starting a server for.
    if let Some(server) = session.running() {
        withdrawn.iter().for_each(|id| server.withdraw(id));
        server.write(message.into_line()).await;
    }
}

async fn request(
    session: &Arc<Session>,
    warden: &Arc<dyn Warden>,
    id: Id,
    message: Message,
    answers: &TaskTracker,
) {
    let shared = &session.shared;
    // Or answers would pile up for a client that only writes.
    shared.client_has_caught_up().await;
    let asker = Asker::of(id, &message);
    let refusal = if lock(&shared.memory).listens.contains_key(&asker.id) {
        asker.refusal(Error::invalid("id", "a request with that id is still open; use another").into())
    } else if message.method == PING && session.running().is_none() && lock(&shared.memory).is_initialized {
        // Or a client that pings would keep starting a server that has nothing to do.
        Message::result(&asker.id, json!({}))
    } else if message.method != CALL_TOOL
        && session.running().is_none()
        && let Err(error) = warden.confirm()
    {
        asker.refusal(error.into())
    } else if message.method == LISTEN {
        match listen(session, &asker.id, message).await {
            Ok(()) => return,
            Err(error) => asker.refusal(error.into()),
        }
    } else if message.method == CALL_TOOL {
        let (session, warden, (in_order, passed)) = (session.clone(), warden.clone(), oneshot::channel());
        answers.spawn(async move {
            match warden.call(session.clone(), ToolCall::read(message), in_order).await {
                Ok(outcome) => asker.report(&session, outcome).await,
                Err(not_sent) => _ = session.shared.tell(asker.refusal(not_sent)).await,
            }
        });
        return drop(passed.await);
    } else {
        match session.send(message).await {
            Ok(sent) => {
                let session = session.clone();
                answers.spawn(async move {
                    let (outcome, _) = session.finish(sent, session.shared.launch.entry.timeout()).await;
                    asker.report(&session, outcome).await;
                });
                return;
            }
            Err(error) => asker.refusal(error.into()),
        }
    };
    shared.tell(refusal).await;
}

/// Such a request stays open through restarts, so it is the session that waits for its end.
async fn listen(session: &Session, id: &Id, message: Message) -> Result<()> {
    lock(&session.shared.memory).wants(&message)?;
    let server = session.server().await?;
    lock(&session.shared.memory).listens.insert(id.clone(), message.clone());
    server.write(message.into_line()).await;
    Ok(())
}
