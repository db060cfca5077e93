//! Sends a call's output to the daemon.

use std::rc::Rc;
use std::time::Duration;

use sandboxd_proto::agent::Attach;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use tokio::io::AsyncWrite;
use tokio::net::UnixStream;

use super::call::Call;
use super::output::{ReaderId, STDERR, STDOUT};
use crate::server::{Stop, receive, send};

/// How long output waits for a reader that is expected: time enough to restart the daemon.
const HOLD: Duration = Duration::from_secs(60);

/// Keeps a reader's place, and with it the backpressure, until someone attaches or the time is up.
pub fn hold(call: &Rc<Call>, reader: ReaderId) {
    call.output.mark_absent(reader);
    let call = Rc::downgrade(call);
    tokio::task::spawn_local(async move {
        tokio::time::sleep(HOLD).await;
        if let Some(call) = call.upgrade() {
            call.output.remove_reader(reader);
        }
    });
}

pub async fn attach(call: Rc<Call>, attach: &Attach, connection: &mut UnixStream) -> Result<(), Stop> {
    let reader = call.output.add_reader([attach.stdout_offset, attach.stderr_offset]);
    if attach.follow {
        call.output.take_place(reader, &attach.reader);
    }
    let (mut from_daemon, mut to_daemon) = connection.split();
    let sending = async {
        let sent = match attach.follow {
            true => follow(&call, reader, &mut to_daemon).await,
            false => send_up_to(&call, reader, call.output.totals(), &mut to_daemon).await,
        };
        // After a failed write, what the daemon said last tells whether it meant to leave.
        if sent.is_err() {
            std::future::pending::<()>().await;
        }
    };
    let last_word = tokio::select! {
        () = sending => None,
        last_word = receive(&mut from_daemon) => Some(last_word),
    };
    match last_word {
        None | Some(Ok(Operation::Detach(_))) => call.output.remove_reader(reader),
        // The daemon died, or a named reader has lost its connection. The client may well be back.
        Some(_) => hold(&call, reader),
    }
    last_word.map_or(Ok(()), |_| Err(Stop::Disconnected))
}

async fn follow(call: &Call, reader: ReaderId, to: &mut (impl AsyncWrite + Unpin)) -> Result<(), Stop> {
    let next_chunk = |stream| {
        let chunk = call.output.next_chunk(reader, stream, u64::MAX);
        if chunk.is_none() {
            call.output.skip_missing(reader, stream);
        }
        chunk
    };
    loop {
        let chunks = call
            .until(|| {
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
pub async fn excerpt(call: Rc<Call>, limit: u64, connection: &mut UnixStream) -> Result<(), Stop> {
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

async fn send_up_to(
    call: &Call,
    reader: ReaderId,
    ends: [u64; 2],
    to: &mut (impl AsyncWrite + Unpin),
) -> Result<(), Stop> {
    for stream in [STDOUT, STDERR] {
        while let Some(chunk) = call.output.next_chunk(reader, stream, ends[stream]) {
            send(to, Kind::Output(chunk)).await?;
        }
    }
    Ok(())
}
