//! Starts one instance of a server for `session`, and runs the task that supervises it. The task writes the
//! server's stdin, has `reader` route its output, stops it if it is idle or stuck, and finally destroys its
//! Run. `server` shows the phases of an instance.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use sandboxd_proto::v1::OutputChunk;
use tokio::time::{sleep, timeout};

use super::position::Position;
use super::queue;
use super::reader::Reader;
use super::remote::Remote;
use super::sandbox::{AdoptedSandbox, Sandbox};
use super::server::ServerInstance;
use super::shared_state::SharedState;
use super::transport::Connected;
use sandboxd_config::{McpEntry, OnTimeout};
use sandboxd_model::units::format_duration;
use sandboxd_model::{Reason, Result, lock};
use sandboxd_parsers::jsonrpc::{Message, PING};

/// How long a stopped server's remaining output is still read, in case the client is slow to accept it.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// Starts a new instance. `generation` is the number of instances that the session has had so far.
pub async fn start(shared: &Arc<SharedState>, generation: u64) -> Result<Arc<ServerInstance>> {
    let connected = match shared.launch.entry.remote {
        Some(_) => Remote::start(shared).await?,
        None => Sandbox::start(shared).await?,
    };
    let (server, supervision) = prepare(shared, connected, Position::start_of(generation));
    tokio::spawn(supervision);
    Ok(server)
}

/// Connects to an instance that an earlier daemon started. Returns `None` if the instance is gone.
pub async fn reconnect(
    shared: &Arc<SharedState>,
    sandbox: Option<AdoptedSandbox>,
    handle: &str,
    position: Position,
) -> Option<Connected> {
    let connected = match shared.launch.entry.remote {
        Some(_) => Remote::reconnect(shared, handle, position).await,
        None => sandbox?.connect(position).await,
    };
    connected.inspect_err(|error| shared.log.note(format_args!("cannot take the server over: {error}"))).ok()
}

/// Returns the handle of an instance whose output begins at `position`, and the task that must be spawned for
/// it.
pub fn prepare(
    shared: &Arc<SharedState>,
    Connected { transport, output }: Connected,
    position: Position,
) -> (Arc<ServerInstance>, impl Future<Output = ()> + use<>) {
    *lock(&shared.position) = position;
    let (server, queued) = ServerInstance::new(transport, &shared.launch.entry, position.generation);
    (server.clone(), supervise(server, shared.clone(), output, queued))
}

/// Moves the server's input and output until it exits or is stopped, and then destroys its Run.
async fn supervise(
    server: Arc<ServerInstance>,
    shared: Arc<SharedState>,
    output: BoxStream<'static, OutputChunk>,
    queued: queue::Receiver<Option<Bytes>>,
) {
    let mut reader = Reader::new(&server, &shared);
    let handle_stop = async {
        shared.unless_suspended(server.stop_requested()).await;
        server.transport.terminate().await;
        sleep(DRAIN_TIMEOUT).await;
    };
    let background = async {
        let idle = shared
            .activity
            .when_idle_for(shared.launch.entry.idle_timeout, || stop_if_unused(&server, &shared));
        // A write fails if the server has ended or has closed its stdin. The error is ignored, because
        // the end of the output or a timeout will reveal either.
        let _ = tokio::join!(
            idle,
            server.transport.write_input(queued),
            server.transport.keep_alive(),
            stop_if_stuck(&server, &shared.launch.entry)
        );
        pending().await
    };
    tokio::select! {
        () = shared.unless_suspended(reader.read(output)) => {}
        () = handle_stop => {}
        () = background => {}
    }

    let cause = server.mark_call_over();
    let mut end = server.transport.explain_end(cause, &shared.launch, &reader.finish());
    if let Err(error) = server.transport.destroy().await
        && error.reason != Reason::StateDiskFull
    {
        end.why = format!("the server may still be running, because its Run cannot be destroyed: {error}");
    }
    server.checker.stop().await;
    shared.log.note(&end.why);
    let server_requests = std::mem::take(&mut lock(&server.traffic).server_requests);
    server_requests
        .iter()
        .for_each(|id| shared.try_send_to_client(Message::cancellation(id, "the server has ended")));
    server.mark_ended(end);
    shared.changed.notify_one();
}

/// Stops an idle server, unless it keeps state and has been used. Stopping such a server would lose its
/// state, and the updates that its client has subscribed to.
fn stop_if_unused(server: &ServerInstance, shared: &SharedState) {
    let is_used = lock(&server.traffic).is_used;
    let has_listeners = !lock(&shared.setup).listens.is_empty();
    if !shared.launch.entry.keeps_state || !(is_used || has_listeners) {
        server.stop("it was idle");
    }
}

/// Pings the server after each canceled tool call, and stops it if it answers nothing at all within the
/// timeout. A server need not answer a canceled call, so without the ping, a client that always cancels
/// before the timeout would keep a stuck server forever.
async fn stop_if_stuck(server: &Arc<ServerInstance>, entry: &McpEntry) {
    if matches!(entry.on_timeout, OnTimeout::Cancel) {
        return;
    }
    loop {
        server.call_was_canceled.notified().await;
        let answer_count = lock(&server.traffic).answer_count;
        if let Ok(ping) = Message::request(PING, "{}")
            && let Ok(mut pending_request) = server.request(ping).await
            && timeout(entry.timeout(), pending_request.wait()).await.is_err()
            && lock(&server.traffic).answer_count == answer_count
        {
            let limit = format_duration(entry.timeout());
            server.stop(&format!("it did not answer for {limit} after a tool call was canceled"));
        }
    }
}
