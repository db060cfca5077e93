//! Forwards this process's stdin to a call, for `exec -i` and `run -i`.
//!
//! If the call has an idempotency key, the daemon also compares this stdin with the stdin that the call has
//! already received, to detect a key that is reused for a different request.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes, BytesMut};
use sandboxd_proto::v1;
use tokio::io::{AsyncReadExt, Stdin};
use tonic::{Code, Status};

use super::client::Client;
use super::print_notice;
use super::requests::retry;
use sandboxd_model::random_id;

const CHUNK_BYTES: usize = 256 << 10;
/// How much of the already compared stdin a repeated request sends again. The earlier writer may have died
/// before the command received all of its last write. The Run discards the bytes that the command already
/// has.
const RESEND_BYTES: usize = 2 << 20;
/// How long a comparison waits for stdin before it tells the user what it is waiting for.
const NOTICE_DELAY: Duration = Duration::from_secs(3);

/// Reads this process's stdin and sends it to one call.
///
/// Every async method is cancel-safe: if its future is dropped, the next method call resends the interrupted
/// write.
pub struct StdinForwarder {
    client: Client,
    /// A request with the fields that are the same in every write.
    template: v1::WriteStdinRequest,
    stdin: Stdin,
    /// The bytes that have been read from stdin but not yet acknowledged by the daemon.
    pending: BytesMut,
    /// The position in stdin of the first byte of `pending`.
    offset: i64,
    is_at_end: bool,
}

impl StdinForwarder {
    pub fn new(client: &Client, run_id: String, call_id: String) -> Self {
        Self {
            client: client.clone(),
            template: v1::WriteStdinRequest { run_id, call_id, writer: random_id(), ..Default::default() },
            stdin: tokio::io::stdin(),
            pending: BytesMut::new(),
            offset: 0,
            is_at_end: false,
        }
    }

    /// Sends stdin to the call. Returns at the end of stdin, or when the call accepts no more input.
    pub async fn forward(&mut self) -> Result<()> {
        loop {
            self.read_if_needed(0).await?;
            let data = Bytes::copy_from_slice(&self.pending);
            let (length, close) = (data.len(), self.is_at_end);
            let request =
                v1::WriteStdinRequest { data, offset: Some(self.offset), close, ..self.template.clone() };
            if self.send(request).await?.is_none() {
                return Ok(());
            }
            self.acknowledge(length);
            if close {
                return Ok(());
            }
        }
    }

    /// Checks that stdin begins with everything that the call has been sent so far, and fails with
    /// `KEY_REUSED` if it does not. None of the compared data is delivered to the command.
    pub async fn compare_with_earlier(&mut self) -> Result<()> {
        let compare_request = v1::WriteStdinRequest { compare_only: true, ..self.template.clone() };
        let Some(recorded) = self.send(compare_request.clone()).await? else { return Ok(()) };
        // The number of bytes of `pending` that have been compared.
        let mut compared = 0;
        loop {
            let position = self.offset + compared as i64;
            let remaining = (recorded.recorded_bytes - position).max(0) as usize;
            if remaining == 0 && (!recorded.recorded_close || position > recorded.recorded_bytes) {
                return Ok(());
            }
            self.read_with_notice(compared).await?;
            let unsent = &self.pending[compared..];
            // If the earlier stdin was closed here, send one more byte, so that the daemon detects a longer
            // stdin.
            let data = Bytes::copy_from_slice(&unsent[..unsent.len().min(remaining.max(1))]);
            let close = data.is_empty();
            compared += data.len();
            let request =
                v1::WriteStdinRequest { data, offset: Some(position), close, ..compare_request.clone() };
            if self.send(request).await?.is_none() || close {
                return Ok(());
            }
            let done_bytes = compared.saturating_sub(RESEND_BYTES);
            self.acknowledge(done_bytes);
            compared -= done_bytes;
        }
    }

    fn acknowledge(&mut self, length: usize) {
        self.pending.advance(length);
        self.offset += length as i64;
    }

    /// Reads one chunk from stdin, unless stdin has ended or more than `length` bytes are already pending.
    async fn read_if_needed(&mut self, length: usize) -> Result<()> {
        if self.pending.len() <= length && !self.is_at_end {
            let mut chunk = BytesMut::with_capacity(CHUNK_BYTES);
            self.is_at_end = self.stdin.read_buf(&mut chunk).await.context("read stdin")? == 0;
            self.pending.extend_from_slice(&chunk);
        }
        Ok(())
    }

    /// Does the same as `read_if_needed`, but tells the user if that takes longer than `NOTICE_DELAY`.
    async fn read_with_notice(&mut self, length: usize) -> Result<()> {
        if let Ok(read) = tokio::time::timeout(NOTICE_DELAY, self.read_if_needed(length)).await {
            return read;
        }
        print_notice("--key: waiting for stdin, to compare it with what the earlier call was sent");
        self.read_if_needed(length).await
    }

    /// Sends one write. Returns `None` if the call has ended or has stopped reading. That is not an error
    /// here, because the call's result reports what happened.
    async fn send(&self, request: v1::WriteStdinRequest) -> Result<Option<v1::WriteStdinResponse>, Status> {
        match retry(|| async { self.client.calls().write_stdin(request.clone()).await }).await {
            Err(status) if [Code::FailedPrecondition, Code::NotFound].contains(&status.code()) => Ok(None),
            outcome => outcome.map(|response| Some(response.into_inner())),
        }
    }
}
