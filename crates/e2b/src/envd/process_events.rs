//! Turns a call's output and result into the events of a process: `start`, any number of `data`, and `end`.
//!
//! The call is read only as fast as the client reads, so no output is lost. If the client goes away, the
//! stream from the daemon is dropped, and the call continues without a reader.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http::StatusCode;
use sandboxd_proto::v1::attach_call_response::Event;
use sandboxd_proto::v1::stream_exec_response::Event as ExecEvent;
use sandboxd_proto::v1::{
    AttachCallRequest, Call, CallResult, Ending, OutputChunk, StartFailure, Stream, StreamExecRequest,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::connect::Messages;
use crate::advice;
use crate::error::{Error, Result};
use crate::sandbox::Sandbox;

/// How long the daemon may take to restart. The Run holds a call's output for its reader for as long.
const REATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const REATTACH_INTERVAL: Duration = Duration::from_millis(200);

type Events = BoxStream<'static, Result<Option<Event>, Status>>;

/// A position in a call's output, and the daemon's stream from there on.
struct Reader {
    sandbox: Sandbox,
    call: Call,
    /// The offsets in stdout and in stderr.
    offsets: [i64; 2],
    events: Events,
}

/// Starts a call, and streams all of its output.
pub async fn start(sandbox: Sandbox, request: StreamExecRequest) -> Result<Messages> {
    let mut responses = sandbox.client.calls().stream_exec(request).await?.into_inner();
    let Some(ExecEvent::Started(call)) = responses.message().await?.and_then(|first| first.event) else {
        return Err(cut_off());
    };
    let events = responses.map_ok(|response| match response.event? {
        ExecEvent::Output(chunk) => Some(Event::Output(chunk)),
        ExecEvent::Ended(call) => Some(Event::Ended(call)),
        ExecEvent::Started(_) => None,
    });
    let mut reader = Reader { sandbox, call, offsets: [0; 2], events: events.boxed() };
    while reader.call.pid == 0 {
        if let Event::Ended(call) = reader.next().await? {
            let result = call.result.unwrap_or_default();
            return Err(reader.error(&result).unwrap_or_else(|| Error::invalid(result.message)));
        }
    }
    Ok(reader.into_messages())
}

/// Streams what a running call writes from now on.
pub async fn connect(sandbox: Sandbox, call: Call) -> Result<Messages> {
    let mut reader = Reader { sandbox, call, offsets: [0; 2], events: stream::empty().boxed() };
    // Only reading the output that exists shows where it ends.
    reader.attach(true).await?;
    while let Some(Some(Event::Output(chunk))) = reader.events.try_next().await? {
        reader.advance(&chunk);
    }
    reader.attach(false).await?;
    Ok(reader.into_messages())
}

impl Reader {
    async fn attach(&mut self, no_follow: bool) -> Result<(), Status> {
        let [stdout_offset, stderr_offset] = self.offsets;
        let (run_id, call_id) = (self.sandbox.id.clone(), self.call.id.clone());
        let request = AttachCallRequest {
            run_id,
            call_id,
            stdout_offset,
            stderr_offset,
            no_follow,
            ..Default::default()
        };
        let responses = self.sandbox.client.calls().attach_call(request).await?.into_inner();
        self.events = responses.map_ok(|response| response.event).boxed();
        Ok(())
    }

    /// Moves past a chunk, and returns how many bytes are missing before it.
    fn advance(&mut self, chunk: &OutputChunk) -> i64 {
        let offset = &mut self.offsets[usize::from(chunk.stream() == Stream::Stderr)];
        let expected = std::mem::replace(offset, chunk.offset.saturating_add(chunk.data.len() as i64));
        chunk.offset.saturating_sub(expected)
    }

    /// Returns the next event. If the daemon restarts, the call is read again from the same position.
    async fn next(&mut self) -> Result<Event> {
        loop {
            let mut status = match self.events.next().await.ok_or_else(cut_off)? {
                Ok(Some(event)) => return Ok(event),
                Ok(None) => continue,
                Err(status) => status,
            };
            let deadline = Instant::now() + REATTACH_TIMEOUT;
            loop {
                if !is_daemon_away(&status) || Instant::now() > deadline {
                    return Err(status.into());
                }
                sleep(REATTACH_INTERVAL).await;
                match self.attach(false).await {
                    Ok(()) => break,
                    Err(again) => status = again,
                }
            }
        }
    }

    fn into_messages(self) -> Messages {
        let start = json!({"event": {"start": {"pid": self.call.pid}}});
        let rest = stream::unfold(Some(self), |reader| async move {
            let mut reader = reader?;
            Some(match reader.next().await {
                Ok(Event::Output(chunk)) => (reader.output(&chunk), Some(reader)),
                Ok(Event::Ended(call)) => (reader.end(call.result.unwrap_or_default()), None),
                Err(error) => (vec![Err(error)], None),
            })
        });
        stream::iter([Ok(start)]).chain(rest.flat_map(stream::iter)).boxed()
    }

    fn output(&mut self, chunk: &OutputChunk) -> Vec<Result<Value>> {
        let missing = self.advance(chunk);
        let gap = (missing > 0).then(|| self.notice(&format!("{missing} bytes of output were not kept")));
        gap.into_iter().chain([self.data(chunk.stream(), &chunk.data)]).map(Ok).collect()
    }

    fn end(&self, result: CallResult) -> Vec<Result<Value>> {
        let last = self.error(&result).map_or_else(|| Ok(end_event(&result)), Err);
        explanations(&result).iter().map(|line| Ok(self.notice(line))).chain([last]).collect()
    }

    /// Returns the error for an ending that E2B does not report as an exit.
    fn error(&self, result: &CallResult) -> Option<Error> {
        let status = match (result.ending(), result.start_failure()) {
            (Ending::Exited | Ending::Signaled | Ending::OutOfMemory, _) => return None,
            (Ending::FailedToStart, StartFailure::UnknownUser) => StatusCode::UNAUTHORIZED,
            (Ending::FailedToStart, StartFailure::RootForbidden) => StatusCode::FORBIDDEN,
            (Ending::FailedToStart, StartFailure::NoResources) => StatusCode::TOO_MANY_REQUESTS,
            (Ending::FailedToStart, _) => StatusCode::BAD_REQUEST,
            (Ending::TimedOut, _) if self.reached_own_timeout(result) => StatusCode::GATEWAY_TIMEOUT,
            // Someone canceled the call through sandboxd's own API. The end of a Run reports no signal.
            (Ending::Canceled, _) if result.signal.is_some() => return None,
            _ => {
                // The SDKs choose the exception's type by the first words.
                let cause = "the sandbox was not found: the sandbox was killed or reached its end of life";
                return Some(Error::new(StatusCode::BAD_GATEWAY, format!("{cause} ({})", result.message)));
            }
        };
        Some(Error::new(status, advice::reword(&result.message)))
    }

    /// Whether a call that timed out did so at its own timeout, and not at the Run's deadline.
    fn reached_own_timeout(&self, result: &CallResult) -> bool {
        let duration = |duration: Option<prost_types::Duration>| Duration::try_from(duration?).ok();
        let wall_time = duration(result.usage.and_then(|usage| usage.wall_time)).unwrap_or_default();
        duration(self.call.timeout).is_some_and(|timeout| wall_time + Duration::from_millis(100) >= timeout)
    }

    /// Returns a line from sandboxd for the command's stderr.
    fn notice(&self, text: &str) -> Value {
        let newline = if self.call.terminal { "\r\n" } else { "\n" };
        self.data(Stream::Stderr, format!("sandboxd: {text}{newline}").as_bytes())
    }

    fn data(&self, stream: Stream, bytes: &[u8]) -> Value {
        let name = match stream {
            _ if self.call.terminal => "pty",
            Stream::Stderr => "stderr",
            _ => "stdout",
        };
        json!({"event": {"data": {name: BASE64_STANDARD.encode(bytes)}}})
    }
}

/// Returns the event for a command that has ended. As at E2B, the exit code after a signal is -1.
fn end_event(result: &CallResult) -> Value {
    let status = match (result.exit_code, result.signal) {
        (Some(code), _) => format!("exit status {code}"),
        (None, Some(9) | None) => "signal: killed".into(),
        (None, Some(15)) => "signal: terminated".into(),
        (None, Some(number)) => format!("signal: {number}"),
    };
    let code = result.exit_code.unwrap_or(-1);
    let mut end = json!({"exitCode": code, "exited": result.exit_code.is_some(), "status": status});
    if code != 0 {
        end["error"] = status.into();
    }
    json!({"event": {"end": end}})
}

/// Returns what the result says about the command that its own output does not show.
fn explanations(result: &CallResult) -> Vec<String> {
    // The message ends with the hint.
    let cause = if result.ending() == Ending::OutOfMemory { &result.message } else { &result.hint };
    let mut lines: Vec<_> = [advice::reword(cause)].into_iter().filter(|line| !line.is_empty()).collect();
    lines.extend(result.denials.iter().map(|denial| match denial.missing_rule.as_str() {
        "" => denial.message.clone(),
        rule => format!("{}; {}", denial.message, advice::for_missing_rule(rule)),
    }));
    if result.unlisted_denials > 0 {
        lines.push(format!("there were {} earlier denials too", result.unlisted_denials));
    }
    lines
}

/// Whether an error comes from the connection to the daemon, or from a daemon that is stopping.
fn is_daemon_away(status: &Status) -> bool {
    status.code() == Code::Unavailable || Error::from(status.clone()).reason.is_empty()
}

fn cut_off() -> Error {
    Error::new(StatusCode::INTERNAL_SERVER_ERROR, "the daemon's stream ended before the command did")
}
