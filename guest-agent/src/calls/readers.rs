//! Sends a call's output to the daemon. The server calls [`attach`] and [`excerpt`] for the operations of the
//! same names, and both read from the call's `Output`.

use std::rc::Rc;
use std::time::Duration;

use sandboxd_proto::agent::Attach;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use tokio::io::AsyncWrite;
use tokio::net::UnixStream;

use super::call::Call;
use super::output::{ReaderId, STDERR, STDOUT};
use crate::protocol::{OperationError, receive, send};

/// How long output is held for a reader that is expected to connect. It is long enough to restart the daemon.
const HOLD_TIMEOUT: Duration = Duration::from_secs(60);

/// Keeps the position of a reader that is not connected, so that its output is not dropped and backpressure
/// still applies. The hold ends when another reader replaces it, or after [`HOLD_TIMEOUT`].
pub fn hold(call: &Rc<Call>, reader: ReaderId) {
    call.output.mark_absent(reader);
    let call = Rc::downgrade(call);
    tokio::task::spawn_local(async move {
        tokio::time::sleep(HOLD_TIMEOUT).await;
        if let Some(call) = call.upgrade() {
            call.output.remove_reader(reader);
        }
    });
}

/// Sends the call's output from the requested offsets: until the call ends if `follow` is set, and otherwise
/// only what exists now.
pub async fn attach(
    call: Rc<Call>,
    attach: &Attach,
    connection: &mut UnixStream,
) -> Result<(), OperationError> {
    let reader = call.output.add_reader([attach.stdout_offset, attach.stderr_offset]);
    if attach.follow {
        call.output.replace_reader(reader, &attach.reader);
    }
    let (mut from_daemon, mut to_daemon) = connection.split();
    let sending = async {
        let sent = match attach.follow {
            true => follow(&call, reader, &mut to_daemon).await,
            false => send_up_to(&call, reader, call.output.totals(), &mut to_daemon).await,
        };
        // After a failed write, let the other branch of the `select!` finish. The daemon's last message shows
        // whether it detached on purpose.
        if sent.is_err() {
            std::future::pending::<()>().await;
        }
    };
    let last_message = tokio::select! {
        () = sending => None,
        last_message = receive(&mut from_daemon) => Some(last_message),
    };
    match last_message {
        None | Some(Ok(Operation::Detach(_))) => call.output.remove_reader(reader),
        // The daemon died, or a named reader lost its connection. The client is likely to reconnect.
        Some(_) => hold(&call, reader),
    }
    last_message.map_or(Ok(()), |_| Err(OperationError::Disconnected))
}

/// Sends output as it arrives, until the call has ended and everything has been sent.
async fn follow(
    call: &Call,
    reader: ReaderId,
    to: &mut (impl AsyncWrite + Unpin),
) -> Result<(), OperationError> {
    let next_chunk = |stream| {
        let chunk = call.output.next_chunk(reader, stream, u64::MAX);
        if chunk.is_none() {
            call.output.skip_missing(reader, stream);
        }
        chunk
    };
    loop {
        let chunks = call
            .wait_until(|| {
                let chunks: Vec<_> = [STDOUT, STDERR].into_iter().filter_map(next_chunk).collect();
                (!chunks.is_empty() || call.has_ended()).then_some(chunks)
            })
            .await;
        if chunks.is_empty() {
            return Ok(());
        }
        for chunk in chunks {
            send(to, Kind::Output(chunk)).await?;
        }
    }
}

/// Sends at most `limit` bytes of each stream: half from its start, and half from its end.
pub async fn excerpt(call: Rc<Call>, limit: u64, connection: &mut UnixStream) -> Result<(), OperationError> {
    let totals = call.output.totals();
    let reader = call.output.add_reader([0, 0]);
    let sent = async {
        send_up_to(&call, reader, [limit / 2; 2], connection).await?;
        for stream in [STDOUT, STDERR] {
            call.output.skip_to(reader, stream, totals[stream].saturating_sub(limit.div_ceil(2)));
        }
        send_up_to(&call, reader, totals, connection).await
    }
    .await;
    call.output.remove_reader(reader);
    sent
}

/// Sends the stored output from the reader's position up to the offsets in `ends`.
async fn send_up_to(
    call: &Call,
    reader: ReaderId,
    ends: [u64; 2],
    to: &mut (impl AsyncWrite + Unpin),
) -> Result<(), OperationError> {
    for stream in [STDOUT, STDERR] {
        while let Some(chunk) = call.output.next_chunk(reader, stream, ends[stream]) {
            send(to, Kind::Output(chunk)).await?;
        }
    }
    Ok(())
}
