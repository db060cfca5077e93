//! Records what a client has set up in its server: the handshake, the log level and the subscriptions.
//! `session` replays these to each new instance of the server, so that a restart needs nothing from the
//! client.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use sandboxd_model::{Error, Reason, Result};
use sandboxd_parsers::jsonrpc::{
    DISCOVER, INITIALIZE, Id, LISTEN, Line, Message, SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE,
};

/// The most settings and open `subscriptions/listen` requests that a session may have together.
const MAX_RECORDED_REQUESTS: usize = 1024;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_OPENING_BYTES: usize = 64 << 10;

/// The requests that must be repeated to a restarted server.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "StoredSetup", try_from = "StoredSetup")]
pub struct ClientSetup {
    /// The `initialize` or `server/discover` request that succeeded. For `initialize`, it comes with the
    /// protocol version that was agreed.
    pub opening: Option<(Message, Option<String>)>,
    /// Whether the client has sent `notifications/initialized`.
    pub is_initialized: bool,
    /// The requests that set the log level or subscribed to a resource. The key is the resource's URI, or is
    /// empty for the log level.
    pub settings: BTreeMap<String, Message>,
    /// The `subscriptions/listen` requests that are open.
    pub listens: BTreeMap<Id, Message>,
}

/// A [`ClientSetup`] as it is stored, with the text of each request.
#[derive(Serialize, Deserialize)]
struct StoredSetup {
    opening: Option<(String, Option<String>)>,
    is_initialized: bool,
    settings: BTreeMap<String, String>,
    listens: Vec<(Id, String)>,
}

impl From<ClientSetup> for StoredSetup {
    fn from(ClientSetup { opening, is_initialized, settings, listens }: ClientSetup) -> Self {
        let text = |request: Message| request.text().to_owned();
        Self {
            opening: opening.map(|(request, version)| (text(request), version)),
            is_initialized,
            settings: settings.into_iter().map(|(key, request)| (key, text(request))).collect(),
            listens: listens.into_iter().map(|(id, request)| (id, text(request))).collect(),
        }
    }
}

impl TryFrom<StoredSetup> for ClientSetup {
    type Error = String;

    fn try_from(stored: StoredSetup) -> Result<Self, String> {
        let parse = |text: String| Message::parse(&Line::Whole(text.into())).map_err(|invalid| invalid.why);
        let mut setup = Self { is_initialized: stored.is_initialized, ..Self::default() };
        if let Some((text, version)) = stored.opening {
            setup.opening = Some((parse(text)?, version));
        }
        for (key, text) in stored.settings {
            setup.settings.insert(key, parse(text)?);
        }
        for (id, text) in stored.listens {
            setup.listens.insert(id, parse(text)?);
        }
        Ok(setup)
    }
}

impl ClientSetup {
    /// Returns whether `request` must be recorded if it succeeds. Fails if it is too large to record, or if
    /// too many are recorded already.
    pub fn must_record(&self, request: &Message) -> Result<bool> {
        let is_full = self.settings.len() + self.listens.len() >= MAX_RECORDED_REQUESTS;
        let max_bytes = match &request.method[..] {
            SET_LEVEL | SUBSCRIBE | LISTEN if is_full => {
                return Err(Error::new(
                    Reason::ServerBusy,
                    format!("a session can have {MAX_RECORDED_REQUESTS} subscriptions; end some"),
                ));
            }
            SET_LEVEL | SUBSCRIBE | UNSUBSCRIBE | LISTEN => MAX_REQUEST_BYTES,
            INITIALIZE | DISCOVER => MAX_OPENING_BYTES,
            _ => return Ok(false),
        };
        let too_long = || Error::invalid("params", format!("{} can have {max_bytes} bytes", request.method));
        (request.size() <= max_bytes).then_some(true).ok_or_else(too_long)
    }

    /// Records a request that has succeeded with `result`.
    pub fn record(&mut self, request: Message, result: &Message) {
        let uri = request.get("uri").unwrap_or_default().to_owned();
        let has_handshake = self.opening.as_ref().is_some_and(|(opening, _)| opening.method == INITIALIZE);
        match &request.method[..] {
            INITIALIZE => self.opening = Some((request, result.get("protocolVersion").map(Into::into))),
            DISCOVER if !has_handshake => self.opening = Some((request, None)),
            SET_LEVEL | SUBSCRIBE => _ = self.settings.insert(uri, request),
            UNSUBSCRIBE => _ = self.settings.remove(&uri),
            _ => {}
        }
    }
}
