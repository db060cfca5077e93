//! The gate's handler for writes to a command's stdin, which `api/src/calls.rs` calls.
//!
//! If the command has an idempotency key, a repeated request must write the same bytes as the first request.
//! A [`StdinTracker`] compares each write with the stored hashes of the earlier writes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Gate, RequestContext, fields, run_cpu_bound};
use sandboxd_model::{
    CallRecord, Error, Reason, RefusedWrite, Result, StdinRecord, StdinTracker, StdinWrite, lock,
};
use sandboxd_run::Call;

/// How long the progress of a call's writers stays in memory after the last write.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

pub struct StdinRequest {
    pub run_id: String,
    pub call_id: String,
    /// A name that the client chooses, which separates its writes from those of a repeat. It may be empty.
    pub writer: String,
    pub data: Bytes,
    pub offset: Option<u64>,
    pub close: bool,
    /// Whether the data is only compared with the recorded stdin, and not delivered to the command.
    pub compare_only: bool,
}

#[derive(Default)]
pub struct StdinProgress {
    pub offset: u64,
    /// How many bytes of stdin are recorded under the call's key. It is 0 without a key.
    pub recorded_bytes: u64,
    /// Whether the end of stdin is recorded under the call's key.
    pub recorded_close: bool,
}

type SharedTracker = Arc<tokio::sync::Mutex<StdinTracker>>;

/// The trackers that are in use, by the id of their call, each with the time of its last use.
#[derive(Default)]
pub struct StdinTrackers(Mutex<HashMap<String, (SharedTracker, Instant)>>);

impl StdinTrackers {
    /// Returns the call's tracker. If the tracker is not in memory, it is created from `stored`.
    fn open(&self, call_id: &str, stored: StdinRecord) -> SharedTracker {
        let mut trackers = lock(&self.0);
        let (tracker, last_use) = trackers
            .entry(call_id.into())
            .or_insert_with(|| (Arc::new(StdinTracker::new(stored).into()), Instant::now()));
        *last_use = Instant::now();
        tracker.clone()
    }

    /// Periodically drops the trackers that have not been used for [`IDLE_TIMEOUT`]. Never returns.
    pub async fn drop_idle(&self) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT / 10).await;
            lock(&self.0).retain(|_, (_, last_use)| last_use.elapsed() < IDLE_TIMEOUT);
        }
    }
}

impl Gate {
    /// Starts to record a call's stdin under its idempotency key, if it has one. `start` is the length of
    /// `Command.stdin`, which the key's fingerprint already covers.
    pub async fn track_stdin(
        &self,
        context: &RequestContext,
        call: &Call,
        start: u64,
        is_repeat: bool,
    ) -> Result<()> {
        let CallRecord { id: call_id, admission, .. } = call.record();
        // An automatic key needs no record, because only the client that generated it repeats it, to retry
        // the same request.
        if let Some(key) = admission.key.filter(|key| !key.is_automatic) {
            self.store.begin_stdin(key.id, &call_id, &context.name, &StdinRecord::new(start)).await?;
        }
        if is_repeat && let Some((_, stored)) = self.store.stdin(&call_id).await? {
            self.stdin_trackers.open(&call_id, stored).lock().await.expect_repeat();
        }
        Ok(())
    }

    pub async fn write_stdin(
        self: &Arc<Self>,
        context: &RequestContext,
        request: StdinRequest,
    ) -> Result<StdinProgress> {
        fields::name("writer", &request.writer)?;
        let call = self.get_call(context, &request.run_id, &request.call_id).await;
        let Some((caller, stored)) = self.store.stdin(&request.call_id).await? else {
            let call = call?;
            if request.compare_only {
                return Ok(StdinProgress::default());
            }
            let offset = call.write_stdin(request.data, request.offset, request.close).await?;
            return Ok(StdinProgress { offset, ..StdinProgress::default() });
        };
        let running = match call {
            Ok(call) => Some(call).filter(|call| call.record().result.is_none()),
            // A key outlasts its Run, so a repeat's stdin is compared even if the Run is gone.
            Err(error)
                if caller == context.name
                    && [Reason::RunNotFound, Reason::CallNotFound].contains(&error.reason) =>
            {
                context.stop_auditing_refusals();
                None
            }
            Err(error) => return Err(error),
        };
        let tracker = self.stdin_trackers.open(&request.call_id, stored);
        self.write_under_key(tracker, running.filter(|_| !request.compare_only), request).await
    }

    /// Compares and records a write, and then delivers it. `call` is `None` if the write is only compared.
    async fn write_under_key(
        self: &Arc<Self>,
        tracker: SharedTracker,
        call: Option<Arc<Call>>,
        StdinRequest { call_id, writer, data, offset, close, compare_only, .. }: StdinRequest,
    ) -> Result<StdinProgress> {
        let (gate, bytes, is_delivered) = (self.clone(), data.clone(), call.is_some());
        // The write is recorded before it is delivered, so that no result can depend on bytes that the key
        // does not cover. This runs in a separate task, so that a caller who disconnects cannot leave the
        // store and the tracker inconsistent.
        let record = tokio::spawn(async move {
            let mut tracker = tracker.lock().await;
            let mut next = tracker.clone();
            let write = StdinWrite { writer: &writer, data: &bytes, offset, close, is_delivered };
            let accepted = run_cpu_bound(bytes.len(), || next.accept(&write)).map_err(refusal)?;
            if next.record != tracker.record {
                gate.store.put_stdin(&call_id, &next.record).await?;
            }
            *tracker = next;
            Ok::<_, Error>((accepted, tracker.record.end(), tracker.record.is_closed))
        });
        let (accepted, recorded_bytes, recorded_close) = record.await.map_err(anyhow::Error::from)??;

        let end = accepted.offset + data.len() as u64;
        let offset = match call.filter(|_| !accepted.is_behind) {
            Some(call) => {
                // On a terminal, a second close would type Ctrl-D again.
                let close = close && !(accepted.repeats_close && call.record().terminal);
                let offset = offset.or((!data.is_empty()).then_some(accepted.offset));
                match call.write_stdin(data, offset, close).await {
                    Err(error) if error.reason == Reason::CallEnded && !accepted.has_new_data => end,
                    written => written?,
                }
            }
            None if accepted.has_new_data && !compare_only => {
                return Err(Error::new(Reason::CallEnded, "the call has ended"));
            }
            None => end,
        };
        Ok(StdinProgress { offset, recorded_bytes, recorded_close })
    }
}

fn refusal(refused: RefusedWrite) -> Error {
    match refused {
        RefusedWrite::Differs => Error::for_field(
            Reason::KeyReused,
            "idempotency_key",
            "it belongs to a different request, which had other stdin; send that stdin, or use a new key",
        ),
        RefusedWrite::MustStartAt(start) => Error::new(
            Reason::BadOffset,
            format!(
                "the earlier stdin of this repeat has not been compared; write it again from offset {start}"
            ),
        ),
        RefusedWrite::NeedsOffset => Error::new(
            Reason::BadOffset,
            "this write could be new stdin, or a repeat under the call's key; set `offset` to say which",
        ),
    }
}
