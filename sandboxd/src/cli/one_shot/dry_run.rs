//! `sandboxd run --dry-run`: reports what the same command line would do without `--dry-run`.
//!
//! With `--key`, this follows the same attempts as the real command. The daemon answers a dry run that
//! repeats a request as if its key were new. So to learn whether a key has been used, this module sends a
//! probe: a dry run of a request that `sandboxd run` never makes. The probe gets `KEY_REUSED` exactly if the
//! key is in use.

use anyhow::Result;
use sandboxd_proto::v1;
use serde_json::json;
use tonic::Status;

use super::keys::AttemptKeys;
use crate::cli::call::{report_dry_run, to_proto_command};
use crate::cli::client::Client;
use crate::cli::errors::error_reason;
use crate::cli::flags::CallFlags;
use crate::cli::lifecycle::{create_run, destroy_run};
use crate::cli::{print_line, print_notice};

/// Checks the creation of the Run in `request`, and the command in `flags`. Returns the exit status.
pub async fn check(client: &Client, request: v1::CreateRunRequest, flags: &CallFlags) -> Result<i32> {
    let Some(key) = &flags.request_flags.key else { return check_new_run(client, request, flags).await };
    let command = to_proto_command(flags);
    let mut attempt = 0;
    loop {
        attempt += 1;
        let keys = AttemptKeys::derive(key, attempt);
        let request = v1::CreateRunRequest { idempotency_key: keys.run, ..request.clone() };
        let Some(run_id) = find_earlier_run(client, &request).await? else {
            return check_new_run(client, request, flags).await;
        };
        let check = async |command| check_call(client, &run_id, command, &keys.call, flags.detach).await;
        let checked = check(command.clone()).await;
        if !is_key_reused(&checked)? {
            let probe = v1::Command { merge_stderr: true, ..command.clone() };
            // A repeat gets its result even if the Run is gone, or if the policy now forbids the command.
            if is_key_reused(&check(probe).await)? {
                return report_replay(flags.json);
            }
        }
        let Err(status) = checked else { return report_dry_run(flags.json) };
        if !matches!(error_reason(&status).as_deref(), Some("RUN_NOT_FOUND" | "RUN_ENDED")) {
            return Err(status.into());
        }
    }
}

/// Checks the creation of a Run, and checks the command as that Run's first call.
async fn check_new_run(client: &Client, request: v1::CreateRunRequest, flags: &CallFlags) -> Result<i32> {
    let call = v1::DryRunCall { command: Some(to_proto_command(flags)), detached: flags.detach };
    let request = v1::CreateRunRequest { dry_run: true, dry_run_call: Some(call), ..request };
    create_run(client, request).await?;
    report_dry_run(flags.json)
}

/// Returns the id of the Run that was created under the request's key, or `None` if the key is unused. Fails
/// with `KEY_REUSED` if that Run was created by a different request.
async fn find_earlier_run(client: &Client, request: &v1::CreateRunRequest) -> Result<Option<String>> {
    let probe = v1::CreateRunRequest { dry_run: true, fallback_user: "sandbox".into(), ..request.clone() };
    if !is_key_reused(&client.runs().create_run(probe).await)? {
        return Ok(None);
    }
    // Only a real repeat returns the Run's id. It creates nothing, because the key is in use.
    let repeat = client.runs().create_run(request.clone()).await?.into_inner();
    let run_id = repeat.run.unwrap_or_default().id;
    if !repeat.replayed {
        // The key expired just after the probe, so this is a new Run.
        destroy_run(client, &run_id).await?;
    }
    Ok(Some(run_id))
}

/// Makes a dry run of a call in an existing Run, through the RPC that the real call would use.
async fn check_call(
    client: &Client,
    run_id: &str,
    command: v1::Command,
    key: &str,
    is_detached: bool,
) -> Result<(), Status> {
    let (run_id, command, idempotency_key) = (run_id.to_owned(), Some(command), key.to_owned());
    if is_detached {
        let request = v1::StartCallRequest { run_id, command, idempotency_key, dry_run: true, key_ttl: None };
        client.calls().start_call(request).await.map(drop)
    } else {
        let request =
            v1::StreamExecRequest { run_id, command, idempotency_key, dry_run: true, ..Default::default() };
        client.calls().stream_exec(request).await.map(drop)
    }
}

/// Returns whether the daemon answered with `KEY_REUSED`. Fails if its answer says nothing about the key.
fn is_key_reused<T>(outcome: &Result<T, Status>) -> Result<bool, Status> {
    let Err(status) = outcome else { return Ok(false) };
    match error_reason(status).as_deref() {
        None | Some("INTERNAL") => Err(status.clone()),
        Some(reason) => Ok(reason == "KEY_REUSED"),
    }
}

fn report_replay(as_json: bool) -> Result<i32> {
    if as_json {
        print_line(json!({"dry_run": true, "replayed": true}))?
    } else {
        print_notice(
            "dry run: the command was already started with this key, so its result would be replayed",
        )
    }
    Ok(0)
}
