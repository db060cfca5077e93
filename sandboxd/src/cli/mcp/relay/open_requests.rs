//! Tracks the requests that a relayed client has sent and that have no answer yet, so that none is left
//! unanswered when the connection to the daemon breaks.

use std::collections::HashMap;

use bytes::Bytes;

use sandboxd_mcp::{Responder, methods};
use sandboxd_parsers::jsonrpc::{CANCELLED, Id, LISTEN, Line, Message, json};

/// A request that is longer than this is not kept, and so is not sent again.
const MAX_KEPT_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct OpenRequests {
    requests: HashMap<Id, OpenRequest>,
    sent_count: u64,
}

struct OpenRequest {
    /// The request's place in the order in which the client sent its requests.
    index: u64,
    responder: Responder,
    /// The request's line, if the server can safely get it twice.
    repeatable: Option<Bytes>,
}

/// What to do about a request whose answer the daemon will not deliver.
pub enum Remedy {
    SendAgain(Bytes),
    /// Gives the client this error response.
    Fail(Bytes),
}

impl OpenRequests {
    /// Notes a line that the client has sent. The daemon answers an invalid line at once, so that is ignored.
    pub fn note_sent(&mut self, line: &Bytes) {
        let Ok(message) = Message::parse(&Line::Whole(line.to_vec())) else { return };
        match message.id() {
            Some(id) if !message.method.is_empty() => {
                let is_harmless = message.method == LISTEN || !methods::may_leave_state(&message.method);
                let request = OpenRequest {
                    index: self.sent_count,
                    responder: Responder::new(id.clone(), &message),
                    repeatable: (is_harmless && line.len() <= MAX_KEPT_BYTES).then(|| line.clone()),
                };
                self.sent_count += 1;
                self.requests.entry(id.clone()).or_insert(request);
            }
            None if message.method == CANCELLED => self.close(message.get("requestId")),
            _ => {}
        }
    }

    /// Notes a line that the client has received.
    pub fn note_received(&mut self, line: &[u8]) {
        let members = str::from_utf8(line).ok().and_then(|text| json::members(text, ["id", "method"]).ok());
        if let Some([id, None]) = members {
            self.close(id);
        }
    }

    fn close(&mut self, id: Option<&str>) {
        id.and_then(Id::parse).iter().for_each(|id| _ = self.requests.remove(id));
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn ids(&self) -> Vec<String> {
        self.requests.keys().map(ToString::to_string).collect()
    }

    /// Forgets every request whose id is not in `continued`, and returns a remedy for each, oldest first.
    pub fn take_all_except(&mut self, continued: &[String], why: &str) -> Vec<Remedy> {
        let remedy = |request: OpenRequest| match request.repeatable {
            Some(line) => Remedy::SendAgain(line),
            None => Remedy::Fail(request.responder.lost(why)),
        };
        self.take(continued).map(remedy).collect()
    }

    /// Forgets every request, and returns an error response for each, oldest first.
    pub fn fail_all(&mut self, why: &str) -> Vec<Bytes> {
        self.take(&[]).map(|request| request.responder.lost(why)).collect()
    }

    fn take(&mut self, except: &[String]) -> impl Iterator<Item = OpenRequest> + use<> {
        let taken = self.requests.extract_if(|id, _| !except.iter().any(|kept| kept == id.as_json()));
        let mut taken = Vec::from_iter(taken.map(|(_, request)| request));
        taken.sort_by_key(|request| request.index);
        taken.into_iter()
    }
}
