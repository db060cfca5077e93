//! `run`, `exec`, `logs` and `cancel`.

use anyhow::{Context, Result, bail, ensure};
use sandboxd_proto::v1::{self, Ending, StartFailure};

use super::args::{CallFlags, ExecArgs, RunArgs, wire_duration};
use super::client::{self, Client};
use super::follow::{Follower, Interrupts};
use super::{SANDBOXD_FAILED, complain, json, runs, say, terminal};
use crate::config::Config;
use crate::daemon::PrivateDaemon;
use crate::model::limits;

pub async fn run(args: RunArgs) -> Result<i32> {
    // From here on a signal is noted, and cannot end this process before it has destroyed its Run.
    let mut interrupts = Interrupts::catch()?;
    if let Some(client) = Client::connect_if_running().await? {
        ensure!(
            args.config.is_none(),
            "--config is for a private daemon, but one is running already; leave it out"
        );
        return run_on(&client, args, &mut interrupts).await;
    }
    ensure!(
        rustix::process::geteuid().is_root(),
        "no daemon is running, and a private one needs root; use sudo, or start one with `sudo sandboxd serve`"
    );
    ensure!(
        !args.call.detach,
        "--detach needs a daemon that outlives this command; start one with `sandboxd serve`"
    );
    let daemon = PrivateDaemon::start(Config::load(args.config.as_deref())?).await?;
    let outcome = run_on(&Client::at(&daemon.socket()), args, &mut interrupts).await;
    daemon.stop().await?;
    outcome
}

async fn run_on(client: &Client, args: RunArgs, interrupts: &mut Interrupts) -> Result<i32> {
    // As the Run's user too, so that it owns the workspace and what is mounted.
    let defaults =
        v1::CallDefaults { user: args.call.context.user.clone().unwrap_or_default(), ..Default::default() };
    let run_id = runs::create_run(client, args.run, defaults).await?;
    let detach = args.call.detach;
    if detach && !args.call.json {
        say(&run_id)?;
    }
    let outcome = call(client, &run_id, args.call, interrupts).await;
    if (!detach || outcome.is_err())
        && let Err(status) = client.runs().destroy_run(v1::DestroyRunRequest { run_id: run_id.clone() }).await
        && status.code() != tonic::Code::NotFound
    {
        complain(&format!("Run {run_id} is left until its deadline: {}", client::describe(&status)));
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
        let started =
            client.calls().start_call(v1::StartCallRequest { run_id, command: Some(command) }).await?;
        let call = started.into_inner().call.unwrap_or_default();
        say(if flags.json { json::call(&call).to_string() } else { call.id })?;
        return Ok(0);
    }

    let raw_mode = (flags.tty && flags.interactive).then(terminal::RawMode::enter).transpose()?;
    let follower = Follower::start(client, run_id.clone(), command, !flags.json).await?;
    let call = follower.interact(flags.interactive, flags.tty, interrupts).await?;
    drop(raw_mode);

    let result = call.result.unwrap_or_default();
    if flags.json {
        let inline_output_bytes = Some(limits::OUTPUT.max as i64);
        let whole = client
            .calls()
            .wait_call(v1::WaitCallRequest { run_id, call_id: call.id, inline_output_bytes })
            .await?;
        say(json::outcome(&whole.into_inner()))?;
    } else if result.ending() != Ending::Exited && interrupts.last().is_none() {
        complain(&result.message);
    }
    Ok(exit_status(&result, interrupts.last()))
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
    if let Some(result) =
        ended.and_then(|call| call.result).filter(|result| result.ending() != Ending::Exited)
    {
        complain(&result.message);
    }
    Ok(())
}

pub async fn cancel(client: &Client, run_id: String, call_id: String) -> Result<()> {
    let canceled = client.calls().cancel_call(v1::CancelCallRequest { run_id, call_id }).await?;
    let result = canceled.into_inner().call.and_then(|call| call.result).unwrap_or_default();
    match result.ending() {
        Ending::Canceled => {}
        Ending::Lost => bail!("{}", result.message),
        _ => complain(&format!("it had ended already. {}", result.message)),
    }
    Ok(())
}
