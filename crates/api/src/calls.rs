//! Implements `CallService`, which starts, follows and controls commands in a Run. The gate starts or finds
//! the [`run::Call`] for a request, and this file converts its output and result.

use std::future::ready;

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use sandboxd_proto::v1::call_service_server::CallService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::from_wire::WireOptions;
use super::status::RpcError;
use super::unread::{Backlog, Reservation, SMALL_BYTES};
use super::{Api, Reply, Stream, from_wire, to_wire};
use sandboxd_gate::{Paging, RequestContext, Started, StdinRequest, fields};
use sandboxd_model::{CallMode, Error, Result, limits};
use sandboxd_run::{self as run, Attachment, CancelOnDrop, Event};

/// The default limit on each output stream in a response. Two streams of this size and the rest of the
/// response fit in a client's default message limit of 4 MiB.
const DEFAULT_INLINE_BYTES: u64 = 1920 << 10;

fn inline_limit(requested: Option<i64>) -> Result<u64> {
    let checked = |bytes| from_wire::in_range("inline_output_bytes", bytes, 0, limits::OUTPUT.max as i64);
    requested.map_or(Ok(DEFAULT_INLINE_BYTES), checked)
}

/// Makes `guard` delay its cancel if the stream ended only because the caller's token became invalid. The
/// caller can then attach again with a new token and keep its command.
fn with_reattach_grace(guard: CancelOnDrop, context: &RequestContext) -> CancelOnDrop {
    let context = context.clone();
    guard.with_grace_if(move || context.token_became_invalid())
}

/// Turns an attachment into a stream of events. The stream owns `guard`, so a client that abandons the stream
/// cancels the call.
fn events(attachment: Attachment, guard: Option<CancelOnDrop>) -> Stream<Event> {
    let next = async |(mut attachment, guard): (Attachment, _)| {
        Ok::<_, RpcError>(attachment.next().await?.map(|event| (event, (attachment, guard))))
    };
    stream::try_unfold((attachment, guard), next).err_into().boxed()
}

/// Fetches the output of an ended call for a response. To limit the daemon's memory, it first waits until the
/// caller has read enough earlier responses.
async fn inline_output(
    context: &RequestContext,
    call: &run::Call,
    limit: u64,
) -> Result<([Option<Output>; 2], Reservation)> {
    let (backlog, (cached_bytes, response_bytes)) =
        (Backlog::for_caller(&context.name), call.excerpt_sizes(limit));
    let wait = async {
        // The call's cached excerpts stay in memory while this request waits, so they count as unread.
        let _cached_charge =
            (cached_bytes > SMALL_BYTES).then(|| backlog.charge(cached_bytes)).transpose()?;
        backlog.reserve(response_bytes).await
    };
    let reservation = wait.await.map_err(|error| {
        let message = format!("the command has ended, and WaitCall gives its result, but {}", error.message);
        Error { message, ..error }.with("call_id", call.id())
    })?;
    Ok((call.excerpts(limit).await.map(to_wire::output), reservation))
}

/// Builds a response that carries the reservation for its memory, which the middleware takes over.
fn respond_with_reservation<T>(reservation: Reservation, message: T) -> Result<Response<T>, RpcError> {
    let mut response = Response::new(message);
    response.extensions_mut().insert(reservation);
    Ok(response)
}

impl Api {
    /// Starts a call through the gate. `Exec`, `StreamExec` and `StartCall` all use this.
    async fn start(
        &self,
        context: &RequestContext,
        (run_id, command): (String, Option<Command>),
        mode: CallMode,
        wire_options: WireOptions,
    ) -> Result<Started> {
        let command = from_wire::required("command", command)?;
        let encoded_command = command.encode_to_vec();
        let WireOptions { wait_for_start, no_default_timeout, .. } = wire_options;
        let options = from_wire::call_options(&run_id, &encoded_command, wire_options)?;
        let has_keyed_stdin = !options.key.is_empty() && (command.open_stdin || command.terminal.is_some());
        let initial_stdin_len = command.stdin.len() as u64;
        let mut request = from_wire::call_request(command)?;
        request.command.waits_for_start = wait_for_start;
        request.command.no_default_timeout = no_default_timeout;
        let started = self.gate.start_call(context, run_id, encoded_command, request, mode, options).await?;
        if has_keyed_stdin && let Started::New(call) | Started::Replay(call) = &started {
            self.gate
                .track_stdin(context, call, initial_stdin_len, matches!(started, Started::Replay(_)))
                .await?;
        }
        Ok(started)
    }
}

#[tonic::async_trait]
impl CallService for Api {
    type StreamExecStream = Stream<StreamExecResponse>;
    type AttachCallStream = Stream<AttachCallResponse>;

    async fn exec(&self, request: Request<ExecRequest>) -> Reply<ExecResponse> {
        self.handle(request, |context, request| async move {
            let limit = inline_limit(request.inline_output_bytes)?;
            let ExecRequest { run_id, command, idempotency_key: key, key_ttl, dry_run, .. } = request;
            let has_key = !key.is_empty();
            let (call, replayed) = match self
                .start(
                    &context,
                    (run_id, command),
                    CallMode::Waiting,
                    WireOptions { key, key_ttl, dry_run, ..Default::default() },
                )
                .await?
            {
                Started::New(call) => (call, false),
                Started::Replay(call) => (call, true),
                Started::DryRun(record) => {
                    return Ok(Response::new(ExecResponse {
                        call: Some(to_wire::call(*record)),
                        ..Default::default()
                    }));
                }
            };
            let _guard = (!has_key).then(|| call.cancel_on_drop());
            let record = call.ended().await;
            let ([stdout, stderr], reservation) = inline_output(&context, &call, limit).await?;
            respond_with_reservation(
                reservation,
                ExecResponse { call: Some(to_wire::call(record)), stdout, stderr, replayed },
            )
        })
        .await
    }

    async fn stream_exec(&self, request: Request<StreamExecRequest>) -> Reply<Self::StreamExecStream> {
        use stream_exec_response::Event as Wire;
        self.handle(request, |context, request| async move {
            let StreamExecRequest {
                run_id,
                command,
                cancel_on_disconnect,
                idempotency_key: key,
                key_ttl,
                dry_run,
                reader,
                wait_for_start,
                no_default_timeout,
            } = request;
            fields::name("reader", &reader)?;
            let has_key = !key.is_empty();
            let started = |record, replayed| {
                let event = Some(Wire::Started(Call { result: None, ..to_wire::call(record) }));
                stream::once(ready(Ok(StreamExecResponse { event, replayed })))
            };
            let (call, replayed) = match self
                .start(
                    &context,
                    (run_id, command),
                    CallMode::Streaming,
                    WireOptions { key, key_ttl, dry_run, wait_for_start, no_default_timeout },
                )
                .await?
            {
                Started::New(call) => (call, false),
                Started::Replay(call) => (call, true),
                Started::DryRun(record) => return Ok(Response::new(started(*record, false).boxed())),
            };
            let (guard, started) = (
                cancel_on_disconnect.then(|| with_reattach_grace(call.cancel_on_drop(), &context)),
                started(call.record(), replayed),
            );
            let attachment = if has_key {
                call.attach_with_key(replayed, reader).await?
            } else {
                call.attach([0, 0], true, reader).await?
            };
            let rest = events(attachment, guard).map_ok(|event| match event {
                Event::Output(chunk) => Wire::Output(chunk),
                Event::Ended(record) => Wire::Ended(to_wire::call(*record)),
            });
            Ok(Response::new(
                started
                    .chain(rest.map_ok(|event| StreamExecResponse { event: Some(event), replayed: false }))
                    .boxed(),
            ))
        })
        .await
    }

    async fn start_call(&self, request: Request<StartCallRequest>) -> Reply<StartCallResponse> {
        self.handle(request, |context, request| async move {
            let StartCallRequest { run_id, command, idempotency_key: key, key_ttl, dry_run } = request;
            let options = WireOptions { key, key_ttl, dry_run, ..Default::default() };
            let (record, replayed) =
                match self.start(&context, (run_id, command), CallMode::Detached, options).await? {
                    Started::New(call) => (call.record(), false),
                    Started::Replay(call) => (call.record(), true),
                    Started::DryRun(record) => (*record, false),
                };
            Ok(Response::new(StartCallResponse { call: Some(to_wire::call(record)), replayed }))
        })
        .await
    }

    async fn attach_call(&self, request: Request<AttachCallRequest>) -> Reply<Self::AttachCallStream> {
        use attach_call_response::Event as Wire;
        self.handle(request, |context, request| async move {
            let offsets = [
                from_wire::offset("stdout_offset", request.stdout_offset)?,
                from_wire::offset("stderr_offset", request.stderr_offset)?,
            ];
            fields::name("reader", &request.reader)?;
            let call = self.gate.get_call(&context, &request.run_id, &request.call_id).await?;
            let guard = call.take_over_cancel().map(|guard| with_reattach_grace(guard, &context));
            let attachment = call.attach(offsets, !request.no_follow, request.reader).await?;
            let all = events(attachment, guard).map_ok(|event| match event {
                Event::Output(chunk) => Wire::Output(chunk),
                Event::Ended(record) => Wire::Ended(to_wire::call(*record)),
            });
            Ok(Response::new(all.map_ok(|event| AttachCallResponse { event: Some(event) }).boxed()))
        })
        .await
    }

    async fn write_stdin(&self, request: Request<WriteStdinRequest>) -> Reply<WriteStdinResponse> {
        self.handle(request, |context, request| async move {
            let offset = request.offset.map(|offset| from_wire::offset("offset", offset)).transpose()?;
            let WriteStdinRequest { run_id, call_id, writer, data, close, compare_only, .. } = request;
            let request = StdinRequest { run_id, call_id, writer, data, offset, close, compare_only };
            let progress = self.gate.write_stdin(&context, request).await?;
            Ok(Response::new(WriteStdinResponse {
                offset: to_wire::int(progress.offset),
                recorded_bytes: to_wire::int(progress.recorded_bytes),
                recorded_close: progress.recorded_close,
            }))
        })
        .await
    }

    async fn signal_call(&self, request: Request<SignalCallRequest>) -> Reply<SignalCallResponse> {
        self.handle(request, |context, request| async move {
            let signal = from_wire::in_range("signal", request.signal, 1, 64)?;
            self.gate.get_call(&context, &request.run_id, &request.call_id).await?.signal(signal).await?;
            Ok(Response::new(SignalCallResponse {}))
        })
        .await
    }

    async fn resize_terminal(
        &self,
        request: Request<ResizeTerminalRequest>,
    ) -> Reply<ResizeTerminalResponse> {
        self.handle(request, |context, request| async move {
            let size = from_wire::terminal_size("size", from_wire::required("size", request.size)?)?;
            self.gate.get_call(&context, &request.run_id, &request.call_id).await?.resize(size).await?;
            Ok(Response::new(ResizeTerminalResponse {}))
        })
        .await
    }

    async fn cancel_call(&self, request: Request<CancelCallRequest>) -> Reply<CancelCallResponse> {
        self.handle(request, |context, request| async move {
            let record = self.gate.cancel_call(&context, &request.run_id, &request.call_id).await?;
            Ok(Response::new(CancelCallResponse { call: Some(to_wire::call(record)) }))
        })
        .await
    }

    async fn get_call(&self, request: Request<GetCallRequest>) -> Reply<GetCallResponse> {
        self.handle(request, |context, request| async move {
            let record = self.gate.get_call(&context, &request.run_id, &request.call_id).await?.record();
            Ok(Response::new(GetCallResponse { call: Some(to_wire::call(record)) }))
        })
        .await
    }

    async fn wait_call(&self, request: Request<WaitCallRequest>) -> Reply<WaitCallResponse> {
        self.handle(request, |context, request| async move {
            let limit = inline_limit(request.inline_output_bytes)?;
            let call = self.gate.get_call(&context, &request.run_id, &request.call_id).await?;
            let record = call.ended().await;
            let ([stdout, stderr], reservation) = inline_output(&context, &call, limit).await?;
            respond_with_reservation(
                reservation,
                WaitCallResponse { call: Some(to_wire::call(record)), stdout, stderr },
            )
        })
        .await
    }

    async fn list_calls(&self, request: Request<ListCallsRequest>) -> Reply<ListCallsResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let page = self.gate.list_calls(&context, &request.run_id, paging, request.running_only).await?;
            let calls = page.items.into_iter().map(to_wire::call).collect();
            Ok(Response::new(ListCallsResponse { calls, next_page_token: to_wire::page_token(page.next) }))
        })
        .await
    }
}
