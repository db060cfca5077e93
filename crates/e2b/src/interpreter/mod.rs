//! Serves the API of E2B's code interpreter, which its SDKs expect on port 49999 of a sandbox. Each request
//! becomes a request to the daemon's `CodeService`. [`result`] translates the values that code displays.

mod contexts;
mod result;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::CONTENT_TYPE;
use sandboxd_proto::v1::run_code_response::Event;
use sandboxd_proto::v1::{CodeFinished, Location, RunCodeRequest, StatFileRequest};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

use crate::advice;
use crate::envd::{self, with_keepalives};
use crate::error::{Error, Result};
use crate::sandbox::Sandbox;

/// The daemon takes no larger request.
const MAX_REQUEST_MIB: usize = 4;
/// The longest silence in a response. A client that has vanished is noticed only when it is written to.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);

pub fn router() -> Router {
    Router::new()
        .route("/health", get(|sandbox| async { envd::health(sandbox).await.map(|_| Json("OK")) }))
        .route("/execute", post(execute))
        .merge(contexts::router())
}

#[derive(Deserialize)]
struct ExecuteRequest {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

/// Runs code, and responds with one line of JSON for each thing that happens. The SDKs enforce their timeout
/// by disconnecting, upon which the daemon interrupts the code.
async fn execute(sandbox: Sandbox, body: Body) -> Result<Response> {
    let (request, reservation): (ExecuteRequest, _) = sandbox.budget.read_body(body, MAX_REQUEST_MIB).await?;
    let request = RunCodeRequest {
        run_id: sandbox.id.clone(),
        code: request.code,
        context_id: request.context_id.unwrap_or_default(),
        language: request.language.unwrap_or_default(),
        env: request.env_vars.unwrap_or_default(),
        no_default_timeout: true,
        ..Default::default()
    };
    let mut code = sandbox.client.code();
    let responses = stream::once(async move {
        let _reservation = reservation;
        code.run_code(request).await.map(tonic::Response::into_inner)
    });
    let events = responses.try_flatten().map_err(to_error).map_ok(|response| response.event);
    let mut events = with_keepalives(events.boxed(), KEEPALIVE_INTERVAL, None);
    // An error that comes at once, such as a missing context, gets an HTTP status. The exception is a kernel
    // that failed to start because its sandbox was killed meanwhile.
    let first = events.next().await;
    if let Some(Err(error)) = &first
        && (error.is_not_running() || fail_if_ended(&sandbox).await.is_ok())
    {
        return Err(error.clone());
    }
    let body = stream::iter(first).chain(events).then(move |event| translate(event, sandbox.clone()));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(body)).into_response())
}

/// Returns the lines for an event or an error. It fails if the sandbox has ended. That breaks the connection,
/// which is how the SDKs recognize it.
async fn translate(event: Result<Option<Event>>, sandbox: Sandbox) -> Result<String> {
    if matches!(event, Err(_) | Ok(Some(Event::Finished(CodeFinished { state_lost: true, .. })))) {
        fail_if_ended(&sandbox).await?;
    }
    Ok(event.map_or_else(|error| error_line("UnexpectedEndOfExecution", &error.message, ""), lines))
}

async fn fail_if_ended(sandbox: &Sandbox) -> Result<()> {
    // A Run that is being destroyed refuses any work, while it is still reported as running.
    let location = Some(Location { run_id: sandbox.id.clone(), path: "/".into(), ..Default::default() });
    match sandbox.client.files().stat_file(StatFileRequest { location, follow_symlink: false }).await {
        Err(status) if Error::from(status.clone()).is_not_running() => {
            // The SDKs next ask whether the sandbox is running, and must be told that it is not.
            let reported = async {
                while envd::health(sandbox.clone()).await.is_ok() {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            let _ = tokio::time::timeout(KEEPALIVE_INTERVAL, reported).await;
            Err(status.into())
        }
        _ => Ok(()),
    }
}

fn lines(event: Option<Event>) -> String {
    match event {
        Some(Event::Stdout(text)) => output_line("stdout", &text),
        Some(Event::Stderr(text)) => output_line("stderr", &text),
        Some(Event::Result(result)) => result::to_line(result),
        Some(Event::Error(error)) => error_line(&error.name, &error.value, &error.traceback),
        Some(Event::Finished(finished)) => last_lines(&finished),
        None => line(json!({"type": "keepalive"})),
    }
}

fn last_lines(CodeFinished { execution_count, timed_out, state_lost, hint }: &CodeFinished) -> String {
    let mut lines = String::new();
    if !hint.is_empty() {
        lines += &output_line("stderr", &format!("sandboxd: {}\n", advice::reword(hint)));
    }
    if *timed_out {
        lines += &error_line("TimeoutError", "The sandbox reached its timeout while the code ran.", "");
    } else if *state_lost {
        lines += &error_line("ContextRestarting", "The kernel died, and its variables are lost.", "");
    }
    lines += &line(json!({"type": "number_of_executions", "execution_count": execution_count}));
    lines + &line(json!({"type": "end_of_execution"}))
}

fn output_line(stream: &str, text: &str) -> String {
    let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    line(json!({"type": stream, "text": text, "timestamp": timestamp}))
}

fn error_line(name: &str, value: &str, traceback: &str) -> String {
    line(json!({"type": "error", "name": name, "value": value, "traceback": traceback}))
}

fn line(message: Value) -> String {
    format!("{message}\n")
}

fn to_error(status: Status) -> Error {
    Error::from(status).inside_sandbox()
}
