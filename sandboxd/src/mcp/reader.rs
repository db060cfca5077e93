//! Reads all that a server writes, and takes each line to whom it is for.

use std::time::Duration;

use sandboxd_proto::v1::Stream;
use serde_json::json;
use tokio::sync::oneshot;

use super::log::{LINE_OVERHEAD_BYTES, MAX_LINE_BYTES};
use super::server::{Answer, Heard, Server};
use super::session::Shared;
use super::wire::{CANCELLED, Id, Kind, Line, Lines, Message, PING, TOOLS_CHANGED, Unusable, code, json};
use crate::model::{limits, lock};
use crate::run::{Attachment, Event};

/// After this much that no client takes, the reader pauses, so that a flood costs the daemon little.
const NOISE_PER_PAUSE: usize = 32 << 10;
const NOISE_PAUSE: Duration = Duration::from_millis(1);
/// Of the end of stderr, for an error.
const TAIL_BYTES: usize = 500;

pub struct Reader<'a> {
    server: &'a Server,
    shared: &'a Shared,
    stdout: Lines,
    stderr_line: Vec<u8>,
    stderr_tail: Vec<u8>,
    noise: usize,
}

impl<'a> Reader<'a> {
    pub fn new(server: &'a Server, shared: &'a Shared) -> Self {
        Self { server, shared, stdout: Lines::default(), stderr_line: vec![], stderr_tail: vec![], noise: 0 }
    }

    /// Returns at the end of the output.
    pub async fn read(&mut self, mut output: Attachment) {
        while let Ok(Some(Event::Output(mut chunk))) = output.next().await {
            if chunk.stream() == Stream::Stderr {
                self.log_stderr(&chunk.data).await;
                continue;
            }
            while let Some(line) = self.stdout.next(&mut chunk.data) {
                self.route(line).await;
            }
        }
        let last = self.stdout.rest();
        self.route(last).await;
    }

    /// Returns the end of stderr.
    pub fn finish(self) -> String {
        if !self.stderr_line.is_empty() {
            self.shared.log.add("stderr", &self.stderr_line);
        }
        String::from_utf8_lossy(&self.stderr_tail).trim().into()
    }

    async fn log_stderr(&mut self, data: &[u8]) {
        self.stderr_tail.extend(&data[data.len().saturating_sub(TAIL_BYTES)..]);
        self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(TAIL_BYTES));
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
        }
    }

    async fn route(&mut self, line: Line) {
        let was_taken = match (!line.is_blank()).then(|| Message::parse(&line)) {
            None => return self.count_noise(0).await,
            Some(Err(unusable)) => self.refuse(unusable),
            Some(Ok(message)) => match message.kind.clone() {
                Kind::Result(id) | Kind::Error(id) => self.deliver(&id, message).await,
                Kind::Request(id) => self.ask(id, message).await,
                Kind::Notification => self.notify(message).await,
            },
        };
        if !was_taken {
            let text = if let Line::Whole(text) = &line { &text[..] } else { b"(a line that is too long)" };
            self.shared.log.add("stdout", text);
            self.count_noise(text.len()).await;
        }
    }

    fn refuse(&self, Unusable { code, why, requests, responses }: Unusable) -> bool {
        for waiter in responses.iter().filter_map(|id| lock(&self.server.traffic).waiting.remove(id)) {
            let _ = waiter.send(Heard::Lost(format!("the server's answer was refused: {why}")));
        }
        let error = || json!({"code": code, "message": format!("sandboxd refused the request: {why}")});
        requests.iter().for_each(|id| self.server.write_if_room(Message::error(Some(id), error())));
        false
    }

    /// Only an exact id counts. Clients take "1" for 1, and would take a list of tools that nobody had sifted.
    async fn deliver(&self, id: &Id, message: Message) -> bool {
        let waiter = {
            let mut traffic = lock(&self.server.traffic);
            traffic.answers += 1;
            traffic.waiting.remove(id)
        };
        match waiter {
            Some(waiter) => {
                let (turn, turn_over) = oneshot::channel();
                drop(waiter.send(Heard::Answer(Answer { message, turn })));
                let _ = turn_over.await;
                true
            }
            None => self.end_listen(id, message).await,
        }
    }

    /// A server that is being stopped may end its subscriptions, but its successor takes them over.
    async fn end_listen(&self, id: &Id, message: Message) -> bool {
        let has_ended = self.server.is_running() && lock(&self.shared.memory).listens.remove(id).is_some();
        has_ended && self.shared.tell(message.into_line()).await
    }

    async fn ask(&self, id: Id, request: Message) -> bool {
        let known_as = clients_id(self.server, &id);
        let can_ask = {
            let questions = &mut lock(&self.server.traffic).questions;
            self.shared.has_client()
                && questions.len() < limits::MCP_OPEN_REQUESTS
                && questions.insert(known_as.clone())
        };
        if can_ask {
            return self.shared.tell(request.with_id(known_as).into_line()).await;
        }
        let refusal = json!({"code": code::METHOD_NOT_FOUND, "message": "no client can take this request"});
        self.server.write_if_room(match request.method == PING {
            true => Message::result(&id, json!({})),
            false => Message::error(Some(&id), refusal),
        });
        false
    }

    async fn notify(&self, mut message: Message) -> bool {
        if message.method == TOOLS_CHANGED {
            self.server.catalog.forget();
        } else if message.method == CANCELLED
            && let Some(text) = message.get("requestId")
            && let Some(id) = Id::parse(text)
        {
            let known_as = clients_id(self.server, &id);
            if lock(&self.server.traffic).questions.remove(&known_as) {
                message = message.replace(text, known_as.as_json());
            } else if lock(&self.shared.memory).listens.contains_key(&id) {
                return self.end_listen(&id, message).await;
            }
        }
        self.shared.tell(message.into_line()).await
    }

    async fn count_noise(&mut self, bytes: usize) {
        self.noise += bytes + LINE_OVERHEAD_BYTES;
        if self.noise > NOISE_PER_PAUSE {
            let pauses = std::mem::take(&mut self.noise) / NOISE_PER_PAUSE;
            tokio::time::sleep(NOISE_PAUSE * pauses as u32).await;
        }
    }
}

/// A restarted server counts its ids from the start again, and must not get an answer that was for the last one.
fn clients_id(server: &Server, id: &Id) -> Id {
    match server.generation {
        0 => id.clone(),
        generation => Id::from_text(&format!("restart-{generation}:{id}")),
    }
}

/// The id under which the server waits for an answer that the client has given, if it does.
pub fn take_question(server: &Server, known_as: &Id) -> Option<Id> {
    lock(&server.traffic).questions.take(known_as)?;
    match server.generation {
        0 => Some(known_as.clone()),
        _ => Id::parse(json::string(known_as.as_json())?.split_once(':')?.1),
    }
}
