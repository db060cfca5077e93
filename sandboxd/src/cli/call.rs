//! `run`, `exec`, `logs` and `cancel`.

use anyhow::{Context, Result, bail, ensure};
use sandboxd_proto::v1::{self, Ending, StartFailure};

use super::args::{CallFlags, ExecArgs, RunArgs, wire_duration};
use super::client::Client;
use super::follow::{Ended, Follower};
use super::interrupts::Interrupts;
use super::{SANDBOXD_FAILED, complain, describe, egress, json, runs, say, terminal};
use crate::model::limits;

pub async fn run(args: RunArgs) -> Result<i32> {
    // From here on a signal is noted, and cannot end this process before it has destroyed its Run.
    let mut interrupts = Interrupts::catch()?;
    ensure!(
        !args.call.detach || Client::connect_if_running().await?.is_some(),
        "--detach needs a daemon that outlives this command; start one with `sandboxd serve`"
    );
    let config = args.config.clone();
    Client::with_any_daemon(config.as_deref(), async |client| run_on(client, args, &mut interrupts).await)
        .await
}

async fn run_on(client: &Client, args: RunArgs, interrupts: &mut Interrupts) -> Result<i32> {
    // As the Run's user too, so that it owns the workspace and what is mounted.
    let defaults =
        v1::CallDefaults { user: args.call.context.user.clone().unwrap_or_default(), ..Default::default() };
    let run_id = interrupts.bound(runs::create_run(client, args.run, defaults)).await?;
    let (detach, json) = (args.call.detach, args.call.json);
    let outcome = async {
        if let Some(signal) = interrupts.last() {
            return Ok(128 + signal);
        } else if detach && !json {
            say(&run_id)?;
        }
        call(client, &run_id, args.call, interrupts).await
    }
    .await;
    if !(detach && matches!(outcome, Ok(0))) {
        let destroy = async {
            match client.runs().destroy_run(v1::DestroyRunRequest { run_id: run_id.clone() }).await {
                Err(status) if status.code() != tonic::Code::NotFound => Err(status.into()),
                _ => Ok(()),
            }
        };
        if let Err(error) = interrupts.bound(destroy).await {
            complain(&format!("Run {run_id} may be left until its deadline: {}", describe(&error)));
        }
    }
    outcome
}

pub async fn exec(client: &Client, mut args: ExecArgs) -> Result<i32> {
    if args.call.argv.len() > 1 && args.call.argv[0] == "--" {
        args.call.argv.remove(0);
    }
    call(client, &args.run, args.call, &mut Interrupts::catch()?).await
}

async fn call(client: &Client, run_id: &str, flags: CallFlags, interrupts: &mut Interrupts) -> Result<i32> {
    let run_id = run_id.to_owned();
    let command = v1::Command {
        argv: flags.argv,
        env: flags.context.env.into_iter().collect(),
        user: flags.context.user.unwrap_or_default(),
        workdir: flags.context.workdir.unwrap_or_default(),
        session: flags.session.unwrap_or_default(),
        timeout: flags.timeout.map(wire_duration),
        open_stdin: flags.interactive,
        terminal: flags.tty.then(terminal::size),
        ..Default::default()
    };
    if flags.detach {
        let request = v1::StartCallRequest { run_id, command: Some(command) };
        let started = interrupts.bound(async { Ok(client.calls().start_call(request).await?) }).await?;
        let call = started.into_inner().call.unwrap_or_default();
        say(if flags.json { json::call(&call).to_string() } else { call.id })?;
        let failure = call.result.filter(|result| result.ending() == Ending::FailedToStart);
        return Ok(failure
            .inspect(|result| complain(&result.message))
            .map_or(0, |result| exit_status(&result, None)));
    }

    let follower = interrupts.bound(Follower::start(client, run_id, command, !flags.json)).await?;
    if let Some(signal) = interrupts.last() {
        // Dropping the stream cancels the call.
        return Ok(128 + signal);
    }
    let raw_mode = (flags.tty && flags.interactive).then(terminal::RawMode::enter).transpose()?;
    let ended = follower.interact(flags.interactive, flags.tty, interrupts).await?;
    drop(raw_mode);

    let result = ended.call.result.clone().unwrap_or_default();
    if flags.json {
        say(json::outcome(&with_output(client, ended).await))?;
    } else {
        egress::report_denials(&result);
        if result.ending() != Ending::Exited && interrupts.last().is_none() {
            complain(&result.message);
        }
    }
    Ok(exit_status(&result, interrupts.last()))
}

/// Output that passed the profile's limit is shown as the head and tail that the Run has kept, if it still can be.
async fn with_output(client: &Client, Ended { call, collected }: Ended) -> v1::WaitCallResponse {
    let result = call.result.clone().unwrap_or_default();
    let (run_id, call_id, inline_output_bytes) =
        (call.run_id.clone(), call.id.clone(), Some(limits::OUTPUT.max as i64));
    if result.truncated
        && result.stdout_bytes.max(result.stderr_bytes) > 0
        && let Ok(kept) =
            client.calls().wait_call(v1::WaitCallRequest { run_id, call_id, inline_output_bytes }).await
    {
        return kept.into_inner();
    }
    let is_short = result.truncated
        || [result.stdout_bytes, result.stderr_bytes] != collected.each_ref().map(|data| data.len() as i64);
    let [stdout, stderr] = collected
        .map(|data| Some(v1::Output { data: data.into(), truncated: is_short, ..Default::default() }));
    v1::WaitCallResponse { call: Some(call), stdout, stderr }
}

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

pub async fn logs(client: &Client, run_id: String, call_id: Option<String>, follow: bool) -> Result<()> {
    let call_id = match call_id {
        Some(call_id) => call_id,
        None => runs::calls(client, &run_id).await?.pop().context("the Run has had no call yet")?.id,
    };
    let ended = Follower::attach(client, run_id, call_id, follow).await?.finish().await?;
    if let Some(result) = ended.and_then(|ended| ended.call.result) {
        egress::report_denials(&result);
        if result.ending() != Ending::Exited {
            complain(&result.message);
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
        _ => complain(&format!("it had ended already. {}", result.message)),
    }
    Ok(())
}
