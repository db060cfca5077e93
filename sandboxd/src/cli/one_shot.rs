//! `sandboxd run`: creates a Run, executes one command in it, and destroys the Run.
//!
//! The command is executed by `call`. Meanwhile `hold` keeps a stream open to the daemon, so that the Run is
//! also destroyed if this process is killed. `dry_run` implements `--dry-run`, and `keys` derives the
//! idempotency keys of `--key`.

mod dry_run;
mod keys;

use anyhow::{Result, ensure};
use clap::Args;
use sandboxd_proto::v1;

use self::keys::AttemptKeys;
use super::call::{Stage, call};
use super::client::Client;
use super::errors::error_reason;
use super::flags::{CallFlags, RunFlags};
use super::hold::Hold;
use super::interrupts::Interrupts;
use super::lifecycle::{clean_up_run, create_run};
use super::print_notice;
use super::private_daemon::PrivateDaemonFlags;

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    daemon: PrivateDaemonFlags,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    call: CallFlags,
}

pub async fn run(args: RunArgs) -> Result<i32> {
    // Catch signals from here on, so that they cannot end this process before it has destroyed its Run.
    let mut interrupts = Interrupts::catch()?;
    let needs_daemon = [(args.call.detach, "--detach"), (args.call.request_flags.key.is_some(), "--key")];
    if let Some((_, flag)) = needs_daemon.into_iter().find(|(is_given, _)| *is_given) {
        let problem =
            format!("{flag} needs a daemon that outlives this command; start one with `sandboxd serve`");
        ensure!(Client::connect_if_running().await?.is_some(), problem);
    }
    let config = args.daemon.config.clone();
    Client::with_running_or_private_daemon(config.as_deref(), async |client| {
        run_with_client(client, args, &mut interrupts).await
    })
    .await
}

async fn run_with_client(client: &Client, args: RunArgs, interrupts: &mut Interrupts) -> Result<i32> {
    // Make `--user` the Run's default user too, so that this user owns the workspace and the mounts.
    let defaults =
        v1::CallDefaults { user: args.call.context.user.clone().unwrap_or_default(), ..Default::default() };
    let is_detached = args.call.detach;
    let request = v1::CreateRunRequest {
        defaults: Some(defaults),
        needs_hold: !is_detached,
        ..args.run.into_request()?
    };
    if args.call.request_flags.dry_run {
        return interrupts.wait_for(dry_run::check(client, request, &args.call)).await;
    } else if let Some(key) = &args.call.request_flags.key {
        return run_with_key(client, key, request, &args.call, interrupts).await;
    }
    let run_id = interrupts.wait_for(create_run(client, request)).await?.run.unwrap_or_default().id;
    let _hold = (!is_detached).then(|| Hold::acquire(client, &run_id));
    let (outcome, _) = call_in_own_run(client, &run_id, args.call, interrupts).await;
    if refusal_reason(&outcome).is_some_and(|reason| reason == "APPROVAL_REQUIRED") {
        print_notice(
            "an approval is valid for one Run only, and this Run ends now; with --key the Run would wait for the approval",
        );
    }
    if !(is_detached && matches!(outcome, Ok(0))) {
        clean_up_run(client, &run_id, interrupts).await;
    }
    outcome
}

/// Implements `run --key`, which executes the command at most once however often it is repeated.
///
/// If an attempt's Run has already ended and the command never started in it, the next attempt is made.
async fn run_with_key(
    client: &Client,
    key: &str,
    request: v1::CreateRunRequest,
    flags: &CallFlags,
    interrupts: &mut Interrupts,
) -> Result<i32> {
    let mut attempt = 0;
    loop {
        attempt += 1;
        let keys = AttemptKeys::derive(key, attempt);
        let request = v1::CreateRunRequest { idempotency_key: keys.run, ..request.clone() };
        let created = interrupts.wait_for(create_run(client, request)).await?;
        let (run, mut keyed_flags) = (created.run.unwrap_or_default(), flags.clone());
        let _hold = (!flags.detach).then(|| Hold::acquire(client, &run.id));
        keyed_flags.request_flags.key = Some(keys.call);
        let (outcome, stage) = call_in_own_run(client, &run.id, keyed_flags, interrupts).await;
        let should_destroy = match (stage, refusal_reason(&outcome).as_deref()) {
            (Stage::Requesting, Some("RUN_NOT_FOUND" | "RUN_ENDED")) if created.replayed => continue,
            // The command may be running or about to start, and a repeat with this key needs the Run.
            (Stage::Started, _) | (Stage::Requesting, None | Some("APPROVAL_REQUIRED")) => false,
            // Another invocation with this key may be running its own command in the Run. That invocation
            // destroys the Run, or else the daemon does once its hold or its ttl ends.
            (Stage::Requesting, Some("KEY_REUSED")) => false,
            (Stage::Requesting, Some(_)) => !created.replayed,
            (Stage::Ended, _) => !(flags.detach && matches!(outcome, Ok(0))),
        };
        if should_destroy && run.state() != v1::RunState::Gone {
            clean_up_run(client, &run.id, interrupts).await;
        }
        return outcome;
    }
}

/// Executes the command unless a signal has already arrived. Returns the outcome, and how far the call got.
async fn call_in_own_run(
    client: &Client,
    run_id: &str,
    flags: CallFlags,
    interrupts: &mut Interrupts,
) -> (Result<i32>, Stage) {
    let mut stage = Stage::Requesting;
    let outcome = match interrupts.last_signal() {
        Some(signal) => Ok(128 + signal),
        None => call(client, run_id, flags, true, &mut stage, interrupts).await,
    };
    (outcome, stage)
}

/// Returns the reason code if `outcome` is an error from the daemon.
fn refusal_reason(outcome: &Result<i32>) -> Option<String> {
    error_reason(outcome.as_ref().err()?.downcast_ref()?)
}
