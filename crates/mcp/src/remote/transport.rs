//! The [`Transport`] of a remote server. To the session, the helper's data socket is the server's stdin and
//! stdout. An instance is one helper, with at most one session at the server.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use sandboxd_proto::v1::{OutputChunk, Stream};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::access::Access;
use super::helper::{Helper, Questions};
use crate::launch::Launch;
use crate::position::Position;
use crate::queue;
use crate::server::WaitResult;
use crate::shared_state::SharedState;
use crate::transport::{Connected, EndInfo, Transport};
use sandboxd_egress::DenialWatch;
use sandboxd_mcp_remote::protocol::{EVENT_MARK, Event, Failure, Job, Order, Question, RemoteSession};
use sandboxd_model::{Result, RunId, lock};
use sandboxd_parsers::jsonrpc::{Id, Line, LineSplitter, Message, code};

/// How long a helper has to end its session at the server.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_EVENT_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 64 << 10;

pub struct Remote {
    access: Arc<Access>,
    helper: Helper,
    input: Mutex<Option<OwnedWriteHalf>>,
    /// The `subscriptions/listen` requests that an earlier daemon's helper had open.
    listens: Vec<Bytes>,
    reports: Arc<Mutex<Reports>>,
    /// Whether the session at the server must outlive the helper.
    is_detached: AtomicBool,
}

/// What the helper's events have said so far.
#[derive(Default)]
struct Reports {
    session: RemoteSession,
    /// The failure for which the last line of output stands.
    failure: Option<(Id, WaitResult)>,
    /// Whether the server had lost the session, if the helper has ended properly.
    was_session_lost: Option<bool>,
}

/// Turns the helper's lines into the output of a stdio server.
struct Output {
    access: Arc<Access>,
    reports: Arc<Mutex<Reports>>,
    source: ReaderStream<OwnedReadHalf>,
    unread: Bytes,
    lines: LineSplitter,
    offset: u64,
}

impl Remote {
    pub async fn start(shared: &SharedState) -> Result<Connected> {
        Self::connect(shared, RemoteSession::default(), None).await
    }

    /// Continues the session that an earlier daemon had at the server. `handle` is from
    /// [`Transport::handle`].
    pub async fn reconnect(shared: &SharedState, handle: &str, position: Position) -> Result<Connected> {
        Self::connect(shared, serde_json::from_str(handle).map_err(anyhow::Error::from)?, Some(position))
            .await
    }

    async fn connect(
        shared: &SharedState,
        session: RemoteSession,
        resumed_at: Option<Position>,
    ) -> Result<Connected> {
        let access = Access::open(&shared.services, &shared.launch, false).await?;
        let job = Job::Relay { endpoint: access.endpoint_settings(), session: session.clone() };
        let (helper, questions, data) = match Helper::start(&access, job).await {
            Ok(started) => started,
            Err(error) => {
                access.close().await;
                return Err(error);
            }
        };
        shared.log.note(format_args!("connecting to {}", access.server.display_url()));
        tokio::spawn(answer_questions(access.clone(), questions));

        let ((reader, input), reports) = (data.into_split(), Reports { session, ..Reports::default() });
        let reports = Arc::new(Mutex::new(reports));
        // The answers to the requests that were open went with the earlier helper. The gap in the offsets
        // tells the session so.
        let offset = resumed_at.map_or(0, |position| position.stdout + 1);
        let gap = resumed_at.map(|_| chunk(Stream::Stdout, offset, Bytes::new()));
        let source = ReaderStream::with_capacity(reader, READ_BYTES);
        let (unread, lines) = Default::default();
        let output =
            Output { access: access.clone(), reports: reports.clone(), source, unread, lines, offset };
        let output = stream::unfold(output, async |mut output: Output| Some((output.next().await?, output)));
        let listens = match resumed_at {
            Some(_) => lock(&shared.setup).listens.values().cloned().map(Message::into_line).collect(),
            None => Vec::new(),
        };
        let remote = Self {
            access,
            helper,
            input: Mutex::new(Some(input)),
            listens,
            reports,
            is_detached: false.into(),
        };
        Ok(Connected { transport: Box::new(remote), output: stream::iter(gap).chain(output).boxed() })
    }
}

/// Answers the helper's questions about credentials until it exits.
async fn answer_questions(access: Arc<Access>, mut questions: Questions) {
    while let Some((question, replier)) = questions.recv().await {
        // The questions are answered one at a time, so that a session's requests share one refresh.
        match question {
            Question::Credentials => {
                replier.send(access.credentials().await.map_err(|error| Failure::NotRun(error.message)))
            }
            Question::Challenged(challenge) => replier.send(access.handle_challenge(challenge).await),
            _ => return,
        }
    }
}

impl Output {
    async fn next(&mut self) -> Option<OutputChunk> {
        loop {
            match self.lines.next(&mut self.unread) {
                None => self.unread = self.source.next().await?.ok()?,
                Some(Line::Whole(line)) if line.first() != Some(&(EVENT_MARK as u8)) => {
                    let mut line = self.access.mask(line);
                    line.push(b'\n');
                    return Some(self.stdout(line.into()));
                }
                Some(Line::Whole(line)) if line.len() <= MAX_EVENT_BYTES => {
                    if let Some(chunk) = self.handle_event(serde_json::from_slice(&line[1..]).ok()?) {
                        return Some(chunk);
                    }
                }
                Some(_) => return None,
            }
        }
    }

    fn handle_event(&mut self, event: Event) -> Option<OutputChunk> {
        match event {
            Event::Initialized(session) => lock(&self.reports).session = session,
            Event::Ended { was_session_lost } => {
                lock(&self.reports).was_session_lost = Some(was_session_lost)
            }
            Event::Log(text) => {
                return Some(chunk(Stream::Stderr, 0, (self.access.quote(&text) + "\n").into()));
            }
            Event::Failed(id, failure) => {
                let (id, result) = (Id::parse(id.as_json())?, self.access.explain(failure));
                // The session gives this error only to a subscription. Any other request gets `result`.
                let error = match &result {
                    WaitResult::NotRun(error) => json!({
                        "code": code::INTERNAL_ERROR,
                        "message": error.message,
                        "data": {"sandboxd/reason": error.reason},
                    }),
                    _ => json!({"code": code::INTERNAL_ERROR, "message": "the server's answer was lost"}),
                };
                let line = Message::error(Some(&id), error);
                lock(&self.reports).failure = Some((id, result));
                return Some(self.stdout(line));
            }
        }
        None
    }

    fn stdout(&mut self, data: Bytes) -> OutputChunk {
        let offset = self.offset;
        self.offset += data.len() as u64;
        chunk(Stream::Stdout, offset, data)
    }
}

fn chunk(stream: Stream, offset: u64, data: Bytes) -> OutputChunk {
    OutputChunk { stream: stream.into(), offset: offset as i64, data }
}

#[async_trait]
impl Transport for Remote {
    fn id(&self) -> &RunId {
        &self.access.group.id
    }

    async fn write_input(&self, mut queued: queue::Receiver<Option<Bytes>>) -> Result<()> {
        let Some(mut input) = lock(&self.input).take() else { return Ok(()) };
        input.write_all(&self.listens.concat()).await.map_err(anyhow::Error::from)?;
        while let Some(Some(line)) = queued.next().await {
            input.write_all(&line).await.map_err(anyhow::Error::from)?;
        }
        Ok(())
    }

    async fn keep_alive(&self) {
        self.access.group.out_of_cpu.cancelled().await;
        self.terminate().await;
    }

    fn watch_denials(&self) -> DenialWatch {
        self.access.tunnels.watch_denials()
    }

    fn may_lose_session(&self) -> bool {
        lock(&self.reports).session.id.is_some()
    }

    fn take_failure(&self, id: &Id) -> Option<WaitResult> {
        lock(&self.reports).failure.take().filter(|(failed, _)| failed == id).map(|(_, result)| result)
    }

    async fn terminate(&self) {
        if !self.is_detached.load(SeqCst) {
            self.helper.order(Order::Stop);
            let _ = timeout(STOP_TIMEOUT, self.helper.exited()).await;
        }
        self.helper.kill().await;
    }

    fn explain_end(&self, cause: Option<String>, _: &Launch, _: &str) -> EndInfo {
        let was_session_lost = lock(&self.reports).was_session_lost;
        let is_out_of_cpu = self.access.group.out_of_cpu.is_cancelled();
        let cause = cause.or_else(|| is_out_of_cpu.then(|| "a CPU budget is spent".into()));
        let (why, is_failure) = match (was_session_lost, cause) {
            (Some(true), _) => ("the server has ended its session, or has been restarted".into(), false),
            (_, Some(cause)) => (
                format!(
                    "the server was disconnected, because {cause}; any work that it was doing may continue"
                ),
                false,
            ),
            (Some(false), None) => ("the server was disconnected".into(), false),
            (None, None) => {
                let why = "the server was disconnected, because the process that talks to it crashed or \
                           ran out of memory; its work may continue";
                (why.into(), true)
            }
        };
        EndInfo { why, is_failure }
    }

    async fn destroy(&self) -> Result<()> {
        self.helper.kill().await;
        self.access.close().await;
        Ok(())
    }

    fn handle(&self) -> String {
        json!(lock(&self.reports).session).to_string()
    }

    fn detach(&self) {
        self.is_detached.store(true, SeqCst);
    }
}
