//! Reads the stdout and stderr of one server instance, in the task that `supervisor` runs for it.
//!
//! An answer goes to the request that awaits it. The server's own requests and notifications go to the
//! relayed client. Everything else is called noise here, and goes to the session's log.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use sandboxd_proto::v1::{OutputChunk, Stream};
use serde_json::json;
use tokio::sync::oneshot;

use super::log::{LINE_OVERHEAD_BYTES, MAX_LINE_BYTES};
use super::outcome::Answer;
use super::server::{ServerInstance, WaitResult};
use super::shared_state::SharedState;
use sandboxd_model::{limits, lock};
use sandboxd_parsers::jsonrpc::{
    CANCELLED, Id, InvalidMessage, Kind, Line, LineSplitter, Message, PING, TOOLS_CHANGED, code, json,
};

/// The reader pauses after this many bytes of noise, so that a flood costs the daemon little.
const NOISE_BYTES_PER_PAUSE: usize = 32 << 10;
const NOISE_PAUSE: Duration = Duration::from_millis(1);
/// How many of the last bytes of stderr are kept, to explain why the server ended.
const STDERR_TAIL_BYTES: usize = 500;

pub struct Reader<'a> {
    server: &'a ServerInstance,
    shared: &'a SharedState,
    stdout: LineSplitter,
    stderr_line: Vec<u8>,
    stderr_tail: Vec<u8>,
    noise_bytes: usize,
}

impl<'a> Reader<'a> {
    pub fn new(server: &'a ServerInstance, shared: &'a SharedState) -> Self {
        Self {
            server,
            shared,
            stdout: LineSplitter::default(),
            stderr_line: vec![],
            stderr_tail: vec![],
            noise_bytes: 0,
        }
    }

    /// Reads and routes the output until it ends.
    pub async fn read(&mut self, mut output: BoxStream<'static, OutputChunk>) {
        let mut next_offset = lock(&self.shared.position).stdout;
        while let Some(mut chunk) = output.next().await {
            let end = (chunk.offset as u64).saturating_add(chunk.data.len() as u64);
            if chunk.stream() == Stream::Stderr {
                self.log_stderr(&chunk.data).await;
                lock(&self.shared.position).stderr = end;
                continue;
            }
            if std::mem::replace(&mut next_offset, end) != chunk.offset as u64 {
                // A remote server has no output while the daemon is down. Its transport marks the gap with no
                // data.
                if !chunk.data.is_empty() {
                    self.shared.log.note("some of the server's output was lost while the daemon was down");
                }
                self.stdout.take_rest();
                self.server.output_was_lost.cancel();
            }
            while let Some(line) = self.stdout.next(&mut chunk.data) {
                lock(&self.shared.position).stdout = end - chunk.data.len() as u64;
                self.route(line).await;
                self.shared.filter.wait_for_scan_limit().await;
            }
        }
        let last = self.stdout.take_rest();
        self.route(last).await;
    }

    /// Logs any unfinished line of stderr, and returns the last bytes of stderr.
    pub fn finish(self) -> String {
        if !self.stderr_line.is_empty() {
            self.shared.log.add("stderr", &self.stderr_line);
        }
        self.shared.log.finish_stderr(String::from_utf8_lossy(&self.stderr_tail).trim())
    }

    async fn log_stderr(&mut self, data: &[u8]) {
        self.stderr_tail.extend(&data[data.len().saturating_sub(STDERR_TAIL_BYTES)..]);
        self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
        for piece in data.split_inclusive(|byte| *byte == b'\n').flat_map(|line| line.chunks(MAX_LINE_BYTES))
        {
            if self.stderr_line.len() + piece.len() > MAX_LINE_BYTES {
                self.shared.log.add("stderr", &std::mem::take(&mut self.stderr_line));
            }
            self.stderr_line.extend(piece);
            if piece.ends_with(b"\n") {
                self.shared.log.add("stderr", &std::mem::take(&mut self.stderr_line));
            }
            self.count_noise(piece.len()).await;
            self.shared.filter.wait_for_scan_limit().await;
        }
    }

    /// Passes one line of stdout to its recipient. Each handler returns whether the line was delivered, and a
    /// line that was not is logged.
    async fn route(&mut self, line: Line) {
        let was_delivered = match (!line.is_blank()).then(|| Message::parse(&line)) {
            None => return self.count_noise(0).await,
            Some(Err(invalid)) => self.reject_invalid(invalid),
            Some(Ok(message)) => match message.kind.clone() {
                Kind::Result(id) | Kind::Error(id) => self.deliver_answer(&id, message).await,
                Kind::Request(id) => self.forward_request(id, message).await,
                Kind::Notification => self.forward_notification(message).await,
            },
        };
        if !was_delivered {
            let text = if let Line::Whole(text) = &line { &text[..] } else { b"(a line that is too long)" };
            self.shared.log.add("stdout", text);
            self.count_noise(text.len()).await;
        }
    }

    /// Fails the requests that an invalid line was meant to answer, and refuses the requests that it
    /// contains.
    fn reject_invalid(&self, InvalidMessage { code, why, requests, responses }: InvalidMessage) -> bool {
        for waiter in responses.iter().filter_map(|id| lock(&self.server.traffic).waiting.remove(id)) {
            let _ = waiter.send(WaitResult::Lost(format!("the server's answer was refused: {why}")));
        }
        let error = || json!({"code": code, "message": format!("sandboxd refused the request: {why}")});
        requests.iter().for_each(|id| self.server.try_write(Message::error(Some(id), error())));
        false
    }

    /// Passes an answer to the request that has exactly its id. Any other answer must not reach the client:
    /// clients treat the id "1" as 1, and so could be given a list of tools that was never filtered.
    async fn deliver_answer(&self, id: &Id, message: Message) -> bool {
        let waiter = {
            let mut traffic = lock(&self.server.traffic);
            traffic.answer_count += 1;
            traffic.waiting.remove(id)
        };
        match (waiter, self.server.transport.take_failure(id)) {
            (Some(waiter), Some(failure)) => {
                drop(waiter.send(failure));
                true
            }
            (Some(waiter), None) => {
                let (order_guard, guard_dropped) = oneshot::channel();
                drop(waiter.send(WaitResult::Answer(Answer { message, order_guard })));
                let _ = guard_dropped.await;
                true
            }
            (None, _) => self.end_listen(id, message).await,
        }
    }

    /// Forwards a message that ends a `subscriptions/listen` request. It is ignored if the server is being
    /// stopped, because the next instance takes the subscription over.
    async fn end_listen(&self, id: &Id, message: Message) -> bool {
        let has_ended = self.server.is_running() && lock(&self.shared.setup).listens.remove(id).is_some();
        self.shared.changed.notify_one();
        has_ended && self.send_filtered(message).await
    }

    /// Forwards a request from the server to the client. If no client can take it, sandboxd answers it.
    async fn forward_request(&self, id: Id, request: Message) -> bool {
        let request = match self.shared.filter.check_server_request(request) {
            Ok(request) => request,
            Err(refusal) => {
                self.server.try_write(Message::error(Some(&id), refusal));
                return false;
            }
        };
        let relayed_id = to_relayed_id(self.server, &id);
        let can_forward = {
            let server_requests = &mut lock(&self.server.traffic).server_requests;
            self.shared.has_client()
                && server_requests.len() < limits::MCP_OPEN_REQUESTS
                && server_requests.insert(relayed_id.clone())
        };
        if can_forward {
            self.shared.changed.notify_one();
            return self.shared.send_to_client(request.with_id(relayed_id).into_line()).await;
        }
        let refusal = json!({"code": code::METHOD_NOT_FOUND, "message": "no client can take this request"});
        self.server.try_write(match request.method == PING {
            true => Message::result(&id, json!({})),
            false => Message::error(Some(&id), refusal),
        });
        false
    }

    async fn forward_notification(&self, mut message: Message) -> bool {
        if message.method == TOOLS_CHANGED {
            self.server.verdict_cache.invalidate();
        } else if message.method == CANCELLED
            && let Some(text) = message.get("requestId")
            && let Some(id) = Id::parse(text)
        {
            let relayed_id = to_relayed_id(self.server, &id);
            if lock(&self.server.traffic).server_requests.remove(&relayed_id) {
                message = message.replace(text, relayed_id.as_json());
            } else if lock(&self.shared.setup).listens.contains_key(&id) {
                return self.end_listen(&id, message).await;
            }
        }
        self.send_filtered(message).await
    }

    async fn send_filtered(&self, message: Message) -> bool {
        let Some(message) = self.shared.filter.check_notification(message) else { return false };
        self.shared.send_to_client(message.into_line()).await
    }

    async fn count_noise(&mut self, bytes: usize) {
        self.noise_bytes += bytes + LINE_OVERHEAD_BYTES;
        if self.noise_bytes > NOISE_BYTES_PER_PAUSE {
            let pauses = std::mem::take(&mut self.noise_bytes) / NOISE_BYTES_PER_PAUSE;
            tokio::time::sleep(NOISE_PAUSE * pauses as u32).await;
        }
    }
}

/// Returns the id that the client sees for a request from the server. A restarted server reuses its ids, so
/// the generation is added to keep it from getting an answer that was meant for an earlier instance.
fn to_relayed_id(server: &ServerInstance, id: &Id) -> Id {
    match server.generation {
        0 => id.clone(),
        generation => Id::from_text(&format!("restart-{generation}:{id}")),
    }
}

/// Marks the server's request that the client knows as `relayed_id` as answered, and returns the server's own
/// id for it. Returns `None` if no such request is open.
pub fn take_server_request(server: &ServerInstance, relayed_id: &Id) -> Option<Id> {
    lock(&server.traffic).server_requests.take(relayed_id)?;
    match server.generation {
        0 => Some(relayed_id.clone()),
        _ => Id::parse(json::string(relayed_id.as_json())?.split_once(':')?.1),
    }
}
