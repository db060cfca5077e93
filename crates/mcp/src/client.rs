//! sandboxd's own MCP client. It serves the typed RPCs, whose callers have no MCP client, and `inspection`.
//!
//! MCP has two ways to open a session. Older revisions use the `initialize` handshake. The stateless revision
//! has `server/discover`, which is called the probe here. [`Client::connect`] finds out which the server
//! speaks.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::list::ListItem;
use super::outcome::Outcome;
use super::session::Session;
use super::tool_call::ToolCall;
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason, Result, clip, lock};
use sandboxd_parsers::jsonrpc::{
    DISCOVER, ENVELOPE, HANDSHAKE_REVISIONS, INITIALIZE, INITIALIZED, Message, STATELESS_REVISION, code, json,
};

/// How long to wait for an answer to the probe before `initialize` is sent as well. Some servers never answer
/// the probe.
const PROBE_HEAD_START: Duration = Duration::from_secs(2);

/// A session in which sandboxd is the MCP client.
pub struct Client {
    pub session: Arc<Session>,
    /// The revision of MCP that was agreed with the server.
    pub revision: String,
    /// The JSON of the server's result for `initialize` or `server/discover`.
    pub greeting: String,
    /// The `_meta` object that each request must carry. It is `None` unless the revision is the stateless
    /// one.
    pub(super) envelope: Option<String>,
}

/// How the client introduces itself to a server.
pub struct ClientOptions {
    /// The client capabilities to announce.
    pub capabilities: Value,
    /// Whether to try the stateless revision first.
    pub tries_stateless: bool,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self { capabilities: json!({}), tries_stateless: true }
    }
}

impl Client {
    pub(super) async fn connect(session: Arc<Session>, options: &ClientOptions) -> Result<Self> {
        // The server is started before the timeout begins, because a microVM may have to boot first.
        session.server().await?;
        let limit = session.shared.launch.entry.start_timeout;
        let timeout_message =
            format!("the server did not answer within its start_timeout of {}", format_duration(limit));
        timeout(limit, Self::negotiate(&session, options)).await.map_err(|_| failed(timeout_message))?
    }

    async fn negotiate(session: &Arc<Session>, options: &ClientOptions) -> Result<Self> {
        if !options.tries_stateless {
            return Self::initialize(session, options).await;
        }
        let mut probe = pin!(Self::discover(session, options).fuse());
        if let Ok(probed) = timeout(PROBE_HEAD_START, &mut probe).await {
            return match probed? {
                Some(client) => Ok(client),
                None => Self::initialize(session, options).await,
            };
        }
        // The server is either slow to start or ignores the probe, so race the probe against `initialize`.
        let probed_server = session.latest();
        let stateless = async {
            match probe.await.transpose() {
                Some(outcome) => outcome,
                None => pending().await,
            }
        };
        let handshake = async {
            match Self::initialize(session, options).await {
                // The probe made the server exit before it read `initialize`, so try again with a new
                // instance.
                Err(_) if probed_server.is_some_and(|server| !server.is_running()) => {
                    Self::initialize(session, options).await
                }
                // The server may have refused because it has just accepted the probe, so give the probe's
                // answer time to arrive.
                Err(error) => tokio::time::sleep(PROBE_HEAD_START).map(|()| Err(error)).await,
                client => client,
            }
        };
        tokio::select! {
            biased;
            client = stateless => client,
            client = handshake => client,
        }
    }

    /// Sends the probe. Returns `None` if the server does not speak the stateless revision, or exits when it
    /// is probed.
    async fn discover(session: &Arc<Session>, options: &ClientOptions) -> Result<Option<Self>> {
        let values = [STATELESS_REVISION.into(), options.capabilities.clone(), client_info()];
        let envelope = Value::from_iter(ENVELOPE.into_iter().zip(values));
        let Ok(answer) = send_and_wait(session, DISCOVER, json!({"_meta": envelope})).await? else {
            return Ok(None);
        };
        let contains_revision = |list: Option<&str>, revision: &str| {
            let list = list.and_then(|list| json::elements(list, 100).ok()).unwrap_or_default();
            list.into_iter().any(|name| json::string(name).is_some_and(|name| name == revision))
        };
        if answer.is_result() && contains_revision(answer.get("supportedVersions"), STATELESS_REVISION) {
            return Ok(Some(Self::new(
                session,
                STATELESS_REVISION.into(),
                &answer,
                Some(envelope.to_string()),
            )));
        }
        if answer.get("code") == Some(&code::UNSUPPORTED_VERSION.to_string())
            && let Some(supported) = answer.get("data").and_then(|data| json::member(data, "supported"))
            && !HANDSHAKE_REVISIONS.iter().any(|revision| contains_revision(Some(supported), revision))
        {
            return Err(unknown_revision(supported));
        }
        Ok(None)
    }

    async fn initialize(session: &Arc<Session>, options: &ClientOptions) -> Result<Self> {
        let params = json!({"protocolVersion": HANDSHAKE_REVISIONS[0], "capabilities": options.capabilities, "clientInfo": client_info()});
        let answer = send_and_wait(session, INITIALIZE, params).await?.map_err(failed)?;
        if !answer.is_result() {
            return Err(failed(format!("the server refused to initialize: {}", clip(answer.body(), 400))));
        }
        let offered = answer.get("protocolVersion").unwrap_or("null");
        let revision = json::string(offered).filter(|revision| HANDSHAKE_REVISIONS.contains(&&revision[..]));
        let revision = revision.ok_or_else(|| unknown_revision(offered))?;
        lock(&session.shared.setup).is_initialized = true;
        if let Some(server) = session.running() {
            server.write(Message::notification(INITIALIZED, json!({}))).await;
        }
        Ok(Self::new(session, revision, &answer, None))
    }

    fn new(session: &Arc<Session>, revision: String, greeting: &Message, envelope: Option<String>) -> Self {
        Self { session: session.clone(), revision, greeting: greeting.body().into(), envelope }
    }

    pub(super) fn is_stateless(&self) -> bool {
        self.envelope.is_some()
    }

    pub async fn list_tools(&self) -> Result<Vec<ListItem>> {
        let _busy = self.session.shared.activity.begin();
        let filter = self.session.filter();
        let tools = self.session.list_callable(self.envelope.as_deref()).await;
        let redact = |ListItem { name, definition }| ListItem {
            name: filter.redact_text("result", name),
            definition: filter.redact_json("result", definition),
        };
        Ok(tools.map_err(|error| filter.redact_refusal(error.into()))?.into_iter().map(redact).collect())
    }

    /// Adds the envelope to the call's `_meta`, if the session's revision requires one.
    pub fn add_envelope(&self, call: ToolCall) -> Result<ToolCall> {
        match &self.envelope {
            Some(envelope) => call.with_meta(envelope),
            None => Ok(call),
        }
    }
}

/// Sends a request and waits for its answer. The inner error says why no answer came.
async fn send_and_wait(session: &Session, method: &str, params: Value) -> Result<Result<Message, String>> {
    let sent = session.send(Message::request(method, &params.to_string()).map_err(failed)?).await?;
    Ok(match session.wait_for_outcome(sent, Duration::ZERO).await.0 {
        Outcome::Answer(answer) => Ok(answer.message),
        Outcome::TimedOut(why) | Outcome::Lost(why) => Err(why),
        // A remote server of an earlier revision may refuse the probe with a plain HTTP error.
        Outcome::NotRun(error) if method == DISCOVER && error.reason == Reason::ServerFailed => {
            Err(error.message)
        }
        Outcome::NotRun(error) => return Err(error),
        _ => Err("the request was withdrawn".into()),
    })
}

fn client_info() -> Value {
    json!({"name": "sandboxd", "version": env!("CARGO_PKG_VERSION")})
}

fn failed(why: String) -> Error {
    Error::new(Reason::ServerFailed, why)
}

fn unknown_revision(offered: &str) -> Error {
    failed(format!(
        "the server speaks only {}, which sandboxd does not; relay a client that does",
        clip(offered, 100)
    ))
}
