//! `sandboxd exec`, `logs` and `cancel`. `sandboxd run` also starts its command through [`call`].
//!
//! This module starts a call, reports its result and chooses the exit status. `follow` streams the call's
//! output, and `stdin` forwards its input. The doc comments on the clap fields are the `--help` text.

use anyhow::{Context, Result, bail};
use clap::Args;
use sandboxd_proto::v1::{self, Ending, StartFailure};
use serde_json::{Value, json};

use super::client::Client;
use super::flags::{CallFlags, parse_pair, to_proto_duration};
use super::follow::{Destination, EndedCall, Follower};
use super::interrupts::Interrupts;
use super::stdin::StdinForwarder;
use super::{SANDBOXD_FAILED, egress, json, print_line, print_notice, run_lookup, runs, terminal};
use sandboxd_model::limits;

#[derive(Args)]
pub struct ExecArgs {
    /// The Run's name, its id, or the start of its id
    run: String,
    /// Add a label to the call; repeatable
    #[arg(long, value_name = "K=V", value_parser = parse_pair)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    call: CallFlags,
}

/// How far a call had progressed when [`call`] returned. `sandboxd run --key` uses this to decide whether to
/// destroy the Run.
///
/// ```text
/// Requesting ──▶ Started ──▶ Ended
/// ```
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stage {
    /// The daemon has not confirmed that the call started.
    #[default]
    Requesting,
    /// The call has started, and may still be running.
    Started,
    Ended,
}

/// What is known about a call when [`call`] returns, whether or not that function has failed.
#[derive(Default)]
pub struct CallState {
    pub stage: Stage,
    /// The call as the daemon last reported it. It is set once the call has been detached or has ended.
    pub call: Option<v1::Call>,
}

pub async fn exec(client: &Client, mut args: ExecArgs) -> Result<i32> {
    if args.call.argv.len() > 1 && args.call.argv[0] == "--" {
        args.call.argv.remove(0);
    }
    args.call.context.print_notes();
    args.call.labels = args.label;
    // The daemon binds a key to the Run as it was written, so that a repeat works after the name is gone.
    let has_key = args.call.request_flags.key.is_some();
    let run_id = if has_key { args.run } else { run_lookup::whole_id(client, args.run).await? };
    call(client, &run_id, args.call, false, &mut CallState::default(), &mut Interrupts::catch()?).await
}

pub fn to_proto_command(flags: &CallFlags) -> v1::Command {
    v1::Command {
        argv: flags.argv.clone(),
        env: flags.context.variables().into_iter().collect(),
        user: flags.context.user.clone().unwrap_or_default(),
        workdir: flags.context.workdir.clone().unwrap_or_default(),
        session: flags.session.clone().unwrap_or_default(),
        timeout: flags.timeout.map(to_proto_duration),
        open_stdin: flags.interactive,
        terminal: flags.tty.then(terminal::size),
        labels: flags.labels.iter().cloned().collect(),
        ..Default::default()
    }
}

/// Starts a call in a Run and, unless it is detached, follows it to its end. Returns the exit status.
///
/// If `is_new_run` is set, `--detach` prints the Run's id as well as the call's.
pub async fn call(
    client: &Client,
    run_id: &str,
    flags: CallFlags,
    is_new_run: bool,
    state: &mut CallState,
    interrupts: &mut Interrupts,
) -> Result<i32> {
    let run_id = run_id.to_owned();
    let command = to_proto_command(&flags);
    let (command, idempotency_key, dry_run) =
        (Some(command), flags.request_flags.key.unwrap_or_default(), flags.request_flags.dry_run);
    if flags.detach {
        let request = v1::StartCallRequest { run_id, command, idempotency_key, dry_run, key_ttl: None };
        let started = interrupts.wait_for(async { Ok(client.calls().start_call(request).await?) }).await?;
        let v1::StartCallResponse { call, replayed } = started.into_inner();
        let call = call.unwrap_or_default();
        state.stage = if call.result.is_some() { Stage::Ended } else { Stage::Started };
        state.call = Some(call.clone());
        if dry_run {
            return report_dry_run(flags.json);
        } else if is_new_run && !flags.json {
            print_line(&call.run_id)?;
        }
        print_line(if flags.json { with_replayed(json::call(&call), replayed) } else { call.id })?;
        let failure = call.result.filter(|result| result.ending() == Ending::FailedToStart);
        return Ok(failure
            .inspect(|result| print_notice(&result.message))
            .map_or(0, |result| exit_status(&result, None)));
    }

    let has_key = !idempotency_key.is_empty();
    let request = v1::StreamExecRequest {
        run_id,
        command,
        cancel_on_disconnect: !has_key,
        // Only `--json` shows the pid.
        wait_for_start: flags.json,
        idempotency_key,
        dry_run,
        ..Default::default()
    };
    let destination = if flags.json {
        Destination::Memory { max_bytes: limits::OUTPUT.max as usize }
    } else {
        Destination::Stdio
    };
    let follower =
        interrupts.wait_for(async { Ok(Follower::start(client, request, destination).await?) }).await?;
    let replayed = follower.is_replayed;
    state.stage = Stage::Started;
    if dry_run {
        return report_dry_run(flags.json);
    } else if let Some(signal) = interrupts.last_signal() {
        // Returning drops the stream, which cancels the call unless it has an idempotency key.
        return Ok(128 + signal);
    }
    let mut input = flags.interactive.then(|| follower.input());
    // A replayed call's output is shown only after stdin has been found to match the original request's.
    if let Some(signal) = compare_stdin(input.as_mut().filter(|_| replayed), interrupts).await? {
        return Ok(128 + signal);
    }
    let raw_mode = (flags.tty && flags.interactive).then(terminal::RawMode::enter).transpose()?;
    let ended = follower.interact(input.as_mut(), flags.tty, interrupts).await?;
    drop(raw_mode);
    *state = CallState { stage: Stage::Ended, call: Some(ended.call.clone()) };
    // Compare again, because another request with the same key may have written to the call's stdin
    // meanwhile.
    let input_to_compare = input.as_mut().filter(|_| has_key && interrupts.last_signal().is_none());
    if let Some(signal) = compare_stdin(input_to_compare, interrupts).await? {
        return Ok(128 + signal);
    }

    let result = ended.call.result.clone().unwrap_or_default();
    if flags.json {
        print_line(with_replayed(json::call_with_output(&with_output(client, ended).await), replayed))?;
    } else {
        egress::report_denials(&result);
        if result.ending() != Ending::Exited && interrupts.last_signal().is_none() {
            print_notice(&result.message);
        }
    }
    Ok(exit_status(&result, interrupts.last_signal()))
}

/// Checks that this process's stdin matches what the call has already received, if there is an `input`.
/// Returns the signal that interrupted the comparison, if any.
async fn compare_stdin(
    input: Option<&mut StdinForwarder>,
    interrupts: &mut Interrupts,
) -> Result<Option<i32>> {
    let Some(input) = input else { return Ok(None) };
    tokio::select! {
        compared = input.compare_with_earlier() => compared.map(|()| None),
        signal = interrupts.next() => Ok(Some(signal)),
    }
}

fn with_replayed(mut object: Value, replayed: bool) -> String {
    object["replayed"] = replayed.into();
    object.to_string()
}

pub fn report_dry_run(as_json: bool) -> Result<i32> {
    if as_json {
        print_line(json!({"dry_run": true}))?
    } else {
        print_notice("dry run: the command would be started")
    }
    Ok(0)
}

/// Combines an ended call with its output, for `--json`.
///
/// If the output exceeded the profile's limit, this fetches the head and tail that the Run has kept. If that
/// fails, or the output was within the limit, it uses the output that was collected while streaming.
async fn with_output(client: &Client, EndedCall { call, collected }: EndedCall) -> v1::WaitCallResponse {
    let result = call.result.clone().unwrap_or_default();
    let (run_id, call_id, inline_output_bytes) =
        (call.run_id.clone(), call.id.clone(), Some(limits::OUTPUT.max as i64));
    if result.truncated
        && result.stdout_bytes.max(result.stderr_bytes) > 0
        && let Ok(response) =
            client.calls().wait_call(v1::WaitCallRequest { run_id, call_id, inline_output_bytes }).await
    {
        return response.into_inner();
    }
    let is_incomplete = result.truncated
        || [result.stdout_bytes, result.stderr_bytes] != collected.each_ref().map(|data| data.len() as i64);
    let [stdout, stderr] = collected
        .map(|data| Some(v1::Output { data: data.into(), truncated: is_incomplete, ..Default::default() }));
    v1::WaitCallResponse { call: Some(call), stdout, stderr }
}

/// Maps a call's result to this process's exit status. `interrupt` is the last signal that the CLI received.
fn exit_status(result: &v1::CallResult, interrupt: Option<i32>) -> i32 {
    match result.ending() {
        Ending::Exited => result.exit_code(),
        Ending::TimedOut => 124,
        Ending::FailedToStart if result.start_failure() == StartFailure::NotFound => 127,
        Ending::FailedToStart => 126,
        Ending::Signaled => 128 + result.signal(),
        Ending::OutOfMemory => 128 + libc::SIGKILL,
        Ending::Canceled => 128 + interrupt.or(result.signal).unwrap_or(libc::SIGKILL),
        Ending::Lost | Ending::Unspecified => SANDBOXD_FAILED,
    }
}

pub async fn logs(client: &Client, run: String, call_id: Option<String>, follow: bool) -> Result<()> {
    let run_id = run_lookup::whole_id(client, run).await?;
    let call_id = match call_id {
        Some(call_id) => call_id,
        None => {
            runs::list_calls(client, &run_id, false)
                .await?
                .pop()
                .with_context(|| format!("Run {run_id} has had no call yet"))?
                .id
        }
    };
    let ended = Follower::attach(client, run_id, call_id, follow).await?.finish().await?;
    if let Some(result) = ended.and_then(|ended| ended.call.result) {
        egress::report_denials(&result);
        if result.ending() != Ending::Exited {
            print_notice(&result.message);
        }
    }
    Ok(())
}

pub async fn cancel(client: &Client, run_id: String, call_id: String) -> Result<()> {
    let canceled = client.calls().cancel_call(v1::CancelCallRequest { run_id, call_id }).await?;
    let result = canceled.into_inner().call.and_then(|call| call.result).unwrap_or_default();
    match result.ending() {
        Ending::Canceled => {}
        Ending::Lost => bail!("{}", result.message),
        _ if result.background_processes > 0 => {}
        _ => print_notice(&format!("it had ended already. {}", result.message)),
    }
    Ok(())
}
