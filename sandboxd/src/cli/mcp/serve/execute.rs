//! Executes one command of `mcp serve` for `handlers`, at most once and across restarts of the daemon.
//!
//! A model whose tool call fails usually sends it again. So a broken connection must not fail a tool call
//! whose command is still running. The start is repeated under an automatic idempotency key until the daemon
//! confirms it, and a [`Follower`] then reattaches as often as needed.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use sandboxd_proto::v1;
use tokio_util::sync::CancellationToken;

use crate::cli::client::Client;
use crate::cli::errors::is_interruption;
use crate::cli::flags::to_proto_duration;
use crate::cli::follow::{Destination, EndedCall, Follower};
use crate::cli::requests::retry;

/// How long the daemon remembers a command's key after its result. It is far longer than [`retry`] goes on.
const KEY_TTL: Duration = Duration::from_secs(600);
const CANCELED: &str = "the command was canceled";
const OUTCOME_UNKNOWN: &str =
    "the command may have run or may still be running, so check before repeating it";

/// Executes `command` in a Run. Returns the ended call, and at most `max_bytes` of its stdout. Dropping the
/// future cancels the command.
pub async fn execute(
    client: &Client,
    run_id: &str,
    command: v1::Command,
    max_bytes: usize,
) -> Result<(v1::Call, v1::Output)> {
    let mut request = v1::StreamExecRequest {
        run_id: run_id.into(),
        command: Some(command),
        // This ends the command if this process is killed. A daemon that stops does not cancel calls.
        cancel_on_disconnect: true,
        ..Default::default()
    };
    if !client.is_private {
        // The daemon and a fleet's proxy recognize an automatic key by this form and by its ttl.
        request.idempotency_key = format!("sdk-{:032x}", rand::random::<u128>());
        request.key_ttl = Some(to_proto_duration(KEY_TTL));
    }
    // The call gets its own task, which can still send a cancel request after this future has been dropped.
    let canceled = CancellationToken::new();
    let _cancel_on_drop = canceled.clone().drop_guard();
    let ended = tokio::spawn(start_and_follow(client.clone(), request, max_bytes, canceled)).await??;
    let stdout = stdout_excerpt(client, &ended, max_bytes).await;
    Ok((ended.call, stdout))
}

async fn start_and_follow(
    client: Client,
    request: v1::StreamExecRequest,
    max_bytes: usize,
    canceled: CancellationToken,
) -> Result<EndedCall> {
    // An attempt that has been sent is never abandoned, because only its response has the id to cancel.
    let start = || async {
        if canceled.is_cancelled() {
            return Ok(None);
        }
        Follower::start(&client, request.clone(), Destination::Memory { max_bytes }).await.map(Some)
    };
    let started = if request.idempotency_key.is_empty() { start().await } else { retry(start).await };
    let follower = match started {
        Err(status) if is_interruption(&status) => Err(status).context(OUTCOME_UNKNOWN)?,
        started => started?.context(CANCELED)?,
    };
    let cancel = v1::CancelCallRequest { run_id: request.run_id, call_id: follower.call_id().into() };
    let Some(ended) = canceled.run_until_cancelled(follower.finish()).await else {
        // Closing the stream is not enough, because `cancel_on_disconnect` is lost when the daemon restarts.
        retry(|| async { client.calls().cancel_call(cancel.clone()).await }).await?;
        bail!(CANCELED);
    };
    ended.context(OUTCOME_UNKNOWN)?.context(OUTCOME_UNKNOWN)
}

/// Returns all of an ended call's stdout if it was collected, and otherwise fetches its head and tail. If
/// that fails, the output is reported as left out, because the model must still learn how the command ended.
async fn stdout_excerpt(client: &Client, ended: &EndedCall, max_bytes: usize) -> v1::Output {
    let EndedCall { call, collected: [stdout, _] } = ended;
    let total_bytes = call.result.as_ref().map_or(0, |result| result.stdout_bytes);
    if stdout.len() as i64 >= total_bytes {
        return v1::Output { data: stdout.clone().into(), total_bytes, ..Default::default() };
    }
    let request = v1::WaitCallRequest {
        run_id: call.run_id.clone(),
        call_id: call.id.clone(),
        inline_output_bytes: Some(max_bytes as i64),
    };
    let fetched = retry(|| async { client.calls().wait_call(request.clone()).await }).await;
    let left_out = v1::Output { total_bytes, truncated: true, ..Default::default() };
    fetched.ok().and_then(|response| response.into_inner().stdout).unwrap_or(left_out)
}
