//! Follows one JSON-RPC request from its POST until it has an answer, is canceled or fails.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method, Response, StatusCode};
use hyper::body::Incoming;

use tokio::sync::oneshot;
use tokio::time::sleep;

use super::client::read_body;
use super::event_streams::is_event_stream;
use super::headers::SESSION_ID;
use super::protocol::{Event, Failure, RemoteSession};
use super::relay::{Outgoing, Relay};
use sandboxd_model::{limits, lock};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, INITIALIZE, Id, LIST_TOOLS, LISTEN, PING, code, json};

/// The statuses which say that a request was refused before it was carried out. Others in the 400s, such as
/// 408, 409 and 499, are also sent after the work has begun.
const REFUSALS: [u16; 15] = [400, 402, 403, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 429, 431];
const MAX_ERROR_BODY_BYTES: usize = 16 << 10;
const MAX_SESSION_ID_BYTES: usize = 4 << 10;
const FIRST_LISTEN_PAUSE: Duration = Duration::from_secs(1);
const MAX_LISTEN_PAUSE: Duration = Duration::from_secs(30);

/// The server's answer, or `None` if the request was canceled.
pub type Outcome = Result<Option<String>, Failure>;

impl Relay {
    /// Sends a request of the daemon's, and passes on its answer or its failure.
    pub async fn handle_request(
        self: &Arc<Self>,
        id: &Id,
        request: &Outgoing,
        answer: oneshot::Receiver<String>,
    ) {
        let is_stateless = request.revision.is_some();
        let mut outcome = self.exchange(id, request, answer).await;
        let error = outcome.as_ref().ok().and_then(|answer| error_code(answer.as_deref()?));
        if is_stateless && request.method == CALL_TOOL && error == Some(code::HEADER_MISMATCH) {
            // The server has not run the tool, whose headers are unknown or have changed.
            let answer = self.expect_answer(id);
            self.reload_tools(request).await;
            outcome = self.exchange(id, request, answer).await;
        }
        match outcome {
            Ok(Some(answer)) if is_stateless && request.method == LIST_TOOLS => {
                self.emit(&self.record_tools(answer).await).await
            }
            Ok(Some(answer)) => {
                if request.method == INITIALIZE {
                    self.record_revision(&answer).await;
                }
                self.emit(&answer).await
            }
            Ok(None) => {}
            Err(failure) => self.report(Event::Failed(id.clone(), failure)).await,
        }
    }

    /// Sends a request for which `answer` has been registered, and waits for its outcome.
    pub async fn exchange(
        self: &Arc<Self>,
        id: &Id,
        request: &Outgoing,
        mut answer: oneshot::Receiver<String>,
    ) -> Outcome {
        let transfer = async {
            let mut result = self.transfer(id, request).await;
            // Over stdio a subscription lasts until it is ended, so a broken one is renewed.
            if request.method == LISTEN && matches!(result, Err(Failure::Lost(_))) {
                let mut pause = FIRST_LISTEN_PAUSE;
                while matches!(result, Err(Failure::Lost(_) | Failure::NotRun(_))) {
                    sleep(pause).await;
                    result = self.transfer(id, request).await;
                    pause = (2 * pause).min(MAX_LISTEN_PAUSE);
                }
            }
            result
        };
        let result = tokio::select! {
            biased;
            answer = &mut answer => return Ok(answer.ok()),
            result = transfer => result,
        };
        if let Ok(answer) = answer.try_recv() {
            return Ok(Some(answer));
        }
        drop(answer);
        lock(&self.open).retain(|_, waiter| !waiter.is_closed());
        result
    }

    /// Posts the request, and reads the response. An answer normally goes to its registered receiver. Only
    /// one that came with an error status is returned.
    async fn transfer(self: &Arc<Self>, id: &Id, request: &Outgoing) -> Outcome {
        if self.session_lost.is_cancelled() {
            return Err(Failure::SessionLost);
        }
        let headers = self.headers_for(request);
        let response = self.endpoint.post(&headers, &request.body).await?;
        let status = response.status();
        if !status.is_success() {
            return self.read_refusal(id, request, &headers, response).await.map(Some);
        } else if request.method == INITIALIZE {
            let id = response.headers().get(SESSION_ID).and_then(|id| id.to_str().ok());
            let id = id.filter(|id| id.len() <= MAX_SESSION_ID_BYTES).map(Into::into);
            *lock(&self.session) = RemoteSession { id, revision: None };
        }
        if is_event_stream(&response) {
            return self.follow_request(id, request.revision.is_none(), response).await.map(|()| None);
        }
        let body = read_body(response.into_body(), limits::MCP_MESSAGE_BYTES).await?;
        let text =
            str::from_utf8(&body).map_err(|_| Failure::Lost("the server's answer is not UTF-8".into()))?;
        self.receive(text).await;
        match lock(&self.open).contains_key(id) {
            true => Err(Failure::Lost(format!("the server answered {status}, but with no JSON-RPC answer"))),
            false => Ok(None),
        }
    }

    /// Returns the JSON-RPC error in a response with an error status, or else the request's failure.
    async fn read_refusal(
        &self,
        id: &Id,
        request: &Outgoing,
        headers: &HeaderMap,
        response: Response<Incoming>,
    ) -> Result<String, Failure> {
        let status = response.status();
        let body = read_body(response.into_body(), MAX_ERROR_BODY_BYTES).await.unwrap_or_default();
        let body = str::from_utf8(&body).unwrap_or_default().trim();
        let error_code = error_code(body).filter(|_| json::check_syntax(body).is_ok());
        let is_lost = headers.contains_key(SESSION_ID)
            && match status {
                StatusCode::NOT_FOUND if error_code != Some(code::METHOD_NOT_FOUND) => true,
                // Many servers answer 400 for an unknown session, so a ping must tell that from a bad
                // request.
                StatusCode::BAD_REQUEST => self.refuses_ping().await,
                _ => false,
            };
        let has_own_id = json::member(body, "id").and_then(Id::parse).as_ref() == Some(id);
        let mut why = format!("the server answered {status}");
        match json::member(body, "error") {
            _ if is_lost => {
                self.session_lost.cancel();
                return Err(Failure::SessionLost);
            }
            // A server that refuses a request before it has read it does not know the id.
            Some(error) if error_code.is_some() && (has_own_id || status.is_client_error()) => {
                return Ok(format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#));
            }
            _ if request.method == INITIALIZE && matches!(status.as_u16(), 404 | 405) => {
                why +=
                    "; check the entry's `url`, which must speak Streamable HTTP and not the older HTTP+SSE";
            }
            _ if !body.is_empty() => why += &format!(": {body}"),
            _ => {}
        }
        Err(if REFUSALS.contains(&status.as_u16()) { Failure::NotRun(why) } else { Failure::Lost(why) })
    }

    async fn refuses_ping(&self) -> bool {
        let response =
            self.endpoint.send(Method::POST, &self.session_headers(), &request_text(PING, "{}").into()).await;
        response.is_ok_and(|(response, _)| matches!(response.status().as_u16(), 400 | 404))
    }

    async fn record_revision(&self, answer: &str) {
        let revision =
            json::member(answer, "result").and_then(|result| json::member(result, "protocolVersion"));
        let session = {
            let mut session = lock(&self.session);
            session.revision = revision.and_then(json::string).or(session.revision.take());
            session.clone()
        };
        self.report(Event::Initialized(session)).await;
    }
}

/// Returns a request of the helper's own, with a random id. `params` is JSON.
pub fn request_text(method: &str, params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{},"method":{},"params":{params}}}"#, Id::random(), json::quote(method))
}

fn error_code(answer: &str) -> Option<i32> {
    json::member(json::member(answer, "error")?, "code")?.parse().ok()
}
