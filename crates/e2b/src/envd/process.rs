//! The service `process.Process`. Each of its processes is a call in the Run, and is found again by its pid
//! or its labels, so the endpoint remembers nothing about it. `process_events` streams its output.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Router;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::TryStreamExt;
use sandboxd_proto::v1::{
    Call, Command, ListCallsRequest, ResizeTerminalRequest, SignalCallRequest, StreamExecRequest,
    TerminalSize, WaitCallRequest, WriteStdinRequest,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tonic::Status;

use super::connect::{Messages, Rpc, client_stream, server_stream, unary};
use super::files::native_path;
use super::process_events;
use crate::error::{Error, Result};
use crate::pages;
use crate::sandbox::Sandbox;

/// Marks the calls that this service started. The service does not see other calls, such as kernels.
const PROCESS_LABEL: &str = "e2b.process";
const TAG_LABEL: &str = "e2b.tag";
const CWD_LABEL: &str = "e2b.cwd";
const MAX_LABEL_BYTES: usize = 256;
const STDIN_CHUNK_BYTES: usize = 1 << 20;
/// How long the stream of `Start` waits after its timeout for the daemon to report that the process is dead.
const KILL_REPORT_TIME: Duration = Duration::from_secs(10);
const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;

pub fn router() -> Router {
    let keepalive = json!({"event": {"keepalive": {}}});
    Router::new()
        .route("/process.Process/Start", server_stream(start, keepalive.clone(), KILL_REPORT_TIME))
        .route("/process.Process/Connect", server_stream(connect, keepalive, Duration::ZERO))
        .route("/process.Process/List", unary(list))
        .route("/process.Process/Update", unary(update))
        .route("/process.Process/SendInput", unary(send_input))
        .route("/process.Process/StreamInput", client_stream(stream_input))
        .route("/process.Process/CloseStdin", unary(close_stdin))
        .route("/process.Process/SendSignal", unary(send_signal))
}

#[derive(Deserialize)]
struct StartRequest {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Config {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Pty {
    size: PtySize,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PtySize {
    cols: i32,
    rows: i32,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

/// A request about one process. Each RPC has at most one of the optional fields.
#[derive(Deserialize)]
struct ProcessRequest {
    process: Selector,
    pty: Option<Pty>,
    input: Option<Input>,
    /// The signal's name or its number.
    signal: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(i64),
    Tag(String),
}

/// Bytes for a process, in base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum StreamInputRequest {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

async fn start(rpc: Rpc, StartRequest { process, pty, tag, stdin }: StartRequest) -> Result<Messages> {
    let workdir = process.cwd.as_deref().filter(|cwd| !cwd.is_empty()).map(native_path).transpose()?;
    let mut labels = BTreeMap::from([(PROCESS_LABEL.into(), "true".into())]);
    labels.extend(tag.map(|tag| (TAG_LABEL.into(), tag)));
    labels.extend(process.cwd.filter(|cwd| cwd.len() <= MAX_LABEL_BYTES).map(|cwd| (CWD_LABEL.into(), cwd)));
    let command = Command {
        argv: [process.cmd].into_iter().chain(process.args).collect(),
        env: process.envs,
        user: rpc.user,
        workdir: workdir.unwrap_or_default(),
        // At E2B, the timeout of this RPC is also the lifetime of the process, even if the client has gone.
        // The process is then killed without a warning.
        timeout: rpc.timeout.map(|timeout| timeout.try_into()).transpose().map_err(|_| too_long())?,
        kill_grace: Some(prost_types::Duration::default()),
        open_stdin: stdin.unwrap_or(true),
        terminal: pty.map(Into::into),
        // At E2B, a process ends only once its children have closed its output too.
        wait_for_output: true,
        labels,
        ..Default::default()
    };
    let request = StreamExecRequest {
        run_id: rpc.sandbox.id.clone(),
        command: Some(command),
        wait_for_start: true,
        no_default_timeout: true,
        ..Default::default()
    };
    process_events::start(rpc.sandbox, request).await
}

fn too_long() -> Error {
    Error::invalid("the timeout is too long")
}

async fn connect(Rpc { sandbox, .. }: Rpc, request: ProcessRequest) -> Result<Messages> {
    let call = find(&sandbox, &request.process).await?;
    process_events::connect(sandbox, call).await
}

async fn list(rpc: Rpc, _: IgnoredAny) -> Result<Value> {
    let describe = |call: Call| {
        let (cmd, args) = call.argv.split_first().unzip();
        let config = json!({"cmd": cmd, "args": args, "cwd": call.labels.get(CWD_LABEL)});
        json!({"pid": call.pid, "tag": call.labels.get(TAG_LABEL), "config": config})
    };
    Ok(json!({"processes": running(&rpc.sandbox).await?.into_iter().map(describe).collect::<Value>()}))
}

async fn update(Rpc { sandbox, .. }: Rpc, request: ProcessRequest) -> Result<Value> {
    let Call { run_id, id: call_id, .. } = find(&sandbox, &request.process).await?;
    if let Some(pty) = request.pty {
        let request = ResizeTerminalRequest { run_id, call_id, size: Some(pty.into()) };
        sandbox.client.calls().resize_terminal(request).await.map_err(ended_as_not_found)?;
    }
    Ok(json!({}))
}

async fn send_input(Rpc { sandbox, .. }: Rpc, request: ProcessRequest) -> Result<Value> {
    let input = request.input.ok_or_else(|| Error::invalid("the request has no input"))?;
    write(&sandbox, &find(&sandbox, &request.process).await?, input).await?;
    Ok(json!({}))
}

async fn stream_input(Rpc { sandbox, .. }: Rpc, mut requests: Messages<StreamInputRequest>) -> Result<Value> {
    let mut call = None;
    while let Some(request) = requests.try_next().await? {
        match (request, &call) {
            (StreamInputRequest::Start { process }, _) => call = Some(find(&sandbox, &process).await?),
            (StreamInputRequest::Data { input }, Some(call)) => write(&sandbox, call, input).await?,
            (StreamInputRequest::Data { .. }, None) => return Err(Error::invalid("send `start` first")),
            (StreamInputRequest::Keepalive {}, _) => {}
        }
    }
    Ok(json!({}))
}

async fn write(sandbox: &Sandbox, call: &Call, input: Input) -> Result<()> {
    let encoded = match (input, call.terminal) {
        (Input::Stdin(encoded), false) | (Input::Pty(encoded), true) => encoded,
        (Input::Stdin(_), true) => return Err(Error::invalid("the process has a terminal; write to that")),
        (Input::Pty(_), false) => return Err(Error::invalid("the process has no terminal; write to stdin")),
    };
    let data = BASE64_STANDARD.decode(encoded).map_err(|_| Error::invalid("the input is not in base64"))?;
    let mut rest = Bytes::from(data);
    while !rest.is_empty() {
        let data = rest.split_to(rest.len().min(STDIN_CHUNK_BYTES));
        let request = WriteStdinRequest { data, ..stdin_of(call) };
        sandbox.client.calls().write_stdin(request).await.map_err(ended_as_not_found)?;
    }
    Ok(())
}

async fn close_stdin(Rpc { sandbox, .. }: Rpc, request: ProcessRequest) -> Result<Value> {
    let call = find(&sandbox, &request.process).await?;
    if call.terminal {
        return Err(Error::invalid("a terminal has no stdin to close; send Ctrl-D (0x04) instead"));
    }
    let request = WriteStdinRequest { close: true, ..stdin_of(&call) };
    sandbox.client.calls().write_stdin(request).await.map_err(ended_as_not_found)?;
    Ok(json!({}))
}

fn stdin_of(call: &Call) -> WriteStdinRequest {
    WriteStdinRequest { run_id: call.run_id.clone(), call_id: call.id.clone(), ..Default::default() }
}

async fn send_signal(Rpc { sandbox, .. }: Rpc, request: ProcessRequest) -> Result<Value> {
    let signal = match request.signal.as_deref().map(RawValue::get) {
        Some(r#""SIGNAL_SIGKILL""# | "9") => SIGKILL,
        Some(r#""SIGNAL_SIGTERM""# | "15") => SIGTERM,
        _ => return Err(Error::invalid("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
    };
    let Call { run_id, id: call_id, .. } = find(&sandbox, &request.process).await?;
    let mut calls = sandbox.client.calls();
    let request = SignalCallRequest { run_id: run_id.clone(), call_id: call_id.clone(), signal };
    calls.signal_call(request).await.map_err(ended_as_not_found)?;
    if signal == SIGKILL {
        // The process is then gone by the time that the SDK's `kill` returns.
        calls.wait_call(WaitCallRequest { run_id, call_id, inline_output_bytes: Some(0) }).await?;
    }
    Ok(json!({}))
}

/// Returns the running calls that this service started.
async fn running(sandbox: &Sandbox) -> Result<Vec<Call>> {
    let calls = pages::read_all(|page_token| async move {
        let run_id = sandbox.id.clone();
        let request = ListCallsRequest { run_id, running_only: true, page_token, ..Default::default() };
        let page = sandbox.client.calls().list_calls(request).await?.into_inner();
        Ok((page.calls, page.next_page_token))
    });
    let is_process = |call: &Call| call.pid != 0 && call.labels.contains_key(PROCESS_LABEL);
    Ok(calls.await?.into_iter().filter(is_process).collect())
}

async fn find(sandbox: &Sandbox, selector: &Selector) -> Result<Call> {
    let mut calls = running(sandbox).await?.into_iter();
    match selector {
        Selector::Pid(pid) => calls
            .find(|call| i64::from(call.pid) == *pid)
            .ok_or_else(|| Error::not_found(format!("no running process has the pid {pid}"))),
        Selector::Tag(tag) => calls
            .find(|call| call.labels.get(TAG_LABEL) == Some(tag))
            .ok_or_else(|| Error::not_found(format!("no running process has the tag {tag:?}"))),
    }
}

/// Gives a process that ended just after it was found the same error as one that had ended before.
fn ended_as_not_found(status: Status) -> Error {
    match Error::from(status) {
        error if error.reason == "CALL_ENDED" => Error::not_found("the process has ended"),
        error => error,
    }
}
