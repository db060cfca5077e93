//! `sandboxd run`: creates a Run, executes one command in it, and destroys the Run.
//!
//! The command is executed by `call`. Meanwhile `hold` keeps a stream open to the daemon, so that the Run is
//! also destroyed if this process is killed. `dry_run` implements `--dry-run`, and `keys` derives the
//! idempotency keys of `--key`. `hints` explains common mistakes. The doc comments on the clap fields are
//! the `--help` text.

mod dry_run;
mod hints;
mod keys;

use anyhow::{Result, ensure};
use clap::Args;
use sandboxd_proto::v1;

use self::keys::AttemptKeys;
use super::call::{CallState, Stage, call};
use super::client::Client;
use super::errors::error_reason;
use super::flags::{CallFlags, PublishFlags, RunFlags};
use super::hold::Hold;
use super::interrupts::Interrupts;
use super::lifecycle::{clean_up_run, create_run};
use super::ports::{self, BoundPort};
use super::private_daemon::PrivateDaemonFlags;
use super::{background, forward, print_notice};

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    daemon: PrivateDaemonFlags,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    ports: PublishFlags,
    /// Destroy the Run when the command ends, even with --detach. Without --detach, that always happens. With
    /// --detach, a background process does it. If that process is killed, or the daemon is unreachable or
    /// refuses it for a minute, the Run lives until its --ttl ends
    #[arg(long)]
    rm: bool,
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
    args.call.context.print_notes();
    // Make `--user` the Run's default user too, so that this user owns the workspace and the mounts.
    let defaults =
        v1::CallDefaults { user: args.call.context.user.clone().unwrap_or_default(), ..Default::default() };
    let is_detached = args.call.detach;
    let request = v1::CreateRunRequest { needs_hold: !is_detached, ..args.run.into_request(defaults)? };
    hints::for_mount_of_current_folder(&request, &args.call);
    let call = RunCommand {
        has_image_or_snapshot: !(request.image.is_empty() && request.snapshot.is_empty()),
        remove_when_ended: args.rm,
        flags: args.call,
    };
    // The ports come first, so that no Run is created if one of them is taken.
    let ports = ports::bind(&args.ports.publish)?;
    if call.flags.request_flags.dry_run {
        return interrupts.wait_for(dry_run::check(client, request, &call.flags)).await;
    } else if let Some(key) = &call.flags.request_flags.key {
        return run_with_key(client, key, request, &call, interrupts).await;
    }
    let run = interrupts.wait_for(create_run(client, request)).await?.run.unwrap_or_default();
    let _hold = (!is_detached).then(|| Hold::acquire(client, &run.id));
    let outcome = match publish(client, &run.id, ports, is_detached) {
        Ok(_forwarding) => call.execute(client, &run.id, interrupts).await.0,
        Err(error) => Err(error),
    };
    if refusal_reason(&outcome).is_some_and(|reason| reason == "APPROVAL_REQUIRED") {
        print_notice(
            "an approval is valid for one Run only, and this Run ends now; with --key the Run would wait for the approval",
        );
    }
    if !(is_detached && matches!(outcome, Ok(0))) {
        clean_up_run(client, &run, interrupts).await;
    }
    outcome
}

/// Starts to forward the ports of `-p`. This process does the forwarding, unless the command is detached.
fn publish(
    client: &Client,
    run_id: &str,
    ports: Vec<BoundPort>,
    is_detached: bool,
) -> Result<forward::Forwarding> {
    if is_detached {
        return background::publish(run_id, ports).map(|()| forward::Forwarding::new());
    }
    for port in &ports {
        print_notice(&port.describe(run_id)?);
    }
    forward::start(client, run_id, ports, false)
}

/// Implements `run --key`, which executes the command at most once however often it is repeated.
///
/// If an attempt's Run has already ended and the command never started in it, the next attempt is made.
async fn run_with_key(
    client: &Client,
    key: &str,
    request: v1::CreateRunRequest,
    call: &RunCommand,
    interrupts: &mut Interrupts,
) -> Result<i32> {
    let (flags, mut attempt) = (&call.flags, 0);
    loop {
        attempt += 1;
        let keys = AttemptKeys::derive(key, attempt);
        let request = v1::CreateRunRequest { idempotency_key: keys.run, ..request.clone() };
        let created = interrupts.wait_for(create_run(client, request)).await?;
        let (run, mut keyed_call) = (created.run.unwrap_or_default(), call.clone());
        let _hold = (!flags.detach).then(|| Hold::acquire(client, &run.id));
        keyed_call.flags.request_flags.key = Some(keys.call);
        let (outcome, stage) = keyed_call.execute(client, &run.id, interrupts).await;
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
            clean_up_run(client, &run, interrupts).await;
        }
        return outcome;
    }
}

/// The command for which the Run is created.
#[derive(Clone)]
struct RunCommand {
    flags: CallFlags,
    /// Whether the user has passed `--rm`.
    remove_when_ended: bool,
    /// Whether the user has passed `--image` or `--snapshot`.
    has_image_or_snapshot: bool,
}

impl RunCommand {
    /// Executes the command unless a signal has already arrived. Returns the outcome, and how far the call got.
    async fn execute(
        self,
        client: &Client,
        run_id: &str,
        interrupts: &mut Interrupts,
    ) -> (Result<i32>, Stage) {
        let (mut state, remove_later) = (CallState::default(), self.remove_when_ended && self.flags.detach);
        let mut outcome = match interrupts.last_signal() {
            Some(signal) => Ok(128 + signal),
            None => call(client, run_id, self.flags, true, &mut state, interrupts).await,
        };
        match &state.call {
            Some(call) if remove_later && matches!(outcome, Ok(0)) => {
                outcome = background::remove_after(run_id, &call.id).map(|()| 0)
            }
            Some(call) => hints::for_missing_program(call, self.has_image_or_snapshot),
            None => {}
        }
        (outcome, state.stage)
    }
}

/// Returns the reason code if `outcome` is an error from the daemon.
fn refusal_reason(outcome: &Result<i32>) -> Option<String> {
    error_reason(outcome.as_ref().err()?.downcast_ref()?)
}
