//! Validates a request to run a command, and decides its timeout and output limit. These are pure functions,
//! which `calls` and `dry_run` apply before the policy.

use std::time::Duration;

use super::fields::{self, within_max};
use sandboxd_model::{CallMode, CallSpec, Caller, Command, Error, Result, RunSpec, limits};

const DEFAULT_KILL_GRACE: Duration = Duration::from_secs(1);
const MAX_LABELS: usize = 16;
/// The limit on a command's arguments and variables together. The kernel allows 2 MiB, and the remainder is
/// left for the base environment and a session's variables.
const MAX_STACK_BYTES: usize = 1856 << 10;

/// A request to run a command. A missing output limit comes from the Run's profile. So does a missing
/// timeout, unless the call is detached or has a terminal: then the call has no timeout, and only the Run's
/// deadline applies.
#[derive(Debug, Default)]
pub struct CallRequest {
    pub command: Command,
    pub timeout: Option<Duration>,
    pub kill_grace: Option<Duration>,
    /// The output limit: how many bytes of each output stream the agent keeps.
    pub kept_output_bytes: Option<u64>,
}

/// Validates the request and fills in its defaults.
pub fn validate(request: CallRequest, mode: CallMode, caller: &Caller, run: &RunSpec) -> Result<CallSpec> {
    let command = request.command;
    check_command(&command, run)?;
    if mode == CallMode::Waiting && command.open_stdin {
        let problem = "Exec cannot keep stdin open; put all the input in `command.stdin`, or use StreamExec";
        return Err(Error::invalid("command.open_stdin", problem));
    }

    let open_ended = mode == CallMode::Detached || command.terminal.is_some() || command.no_default_timeout;
    let timeout = request.timeout.or((!open_ended).then_some(run.granted.timeout));
    let check_timeout =
        |timeout| within_max("command.timeout", timeout, &limits::TIMEOUT, run.max.timeout, caller);
    let kill_grace = limits::KILL_GRACE.check(request.kill_grace.unwrap_or(DEFAULT_KILL_GRACE));
    let output = request.kept_output_bytes.unwrap_or(run.granted.output);
    Ok(CallSpec {
        command,
        mode,
        timeout: timeout.map(check_timeout).transpose()?,
        kill_grace: kill_grace.map_err(|problem| Error::invalid("command.kill_grace", problem))?,
        kept_output_bytes: within_max(
            "command.kept_output_bytes",
            output,
            &limits::OUTPUT,
            run.max.output,
            caller,
        )?,
        allow_setuid: false,
    })
}

fn check_command(command: &Command, run: &RunSpec) -> Result<()> {
    if command.argv.first().is_none_or(String::is_empty) {
        return Err(Error::invalid(
            "command.argv",
            "it names no program; give one, such as [\"sh\", \"-c\", \"ls\"]",
        ));
    }
    for (index, argument) in command.argv.iter().enumerate() {
        fields::argument(&format!("command.argv[{index}]"), argument)?;
    }
    fields::environment("command.env", &command.env)?;
    let stack_bytes = fields::stack_bytes(&command.argv, command.env.iter().chain(&run.defaults.env));
    fields::total_size("command.argv", stack_bytes, MAX_STACK_BYTES)?;
    fields::labels("command.labels", &command.labels, MAX_LABELS)?;
    fields::name("command.user", &command.user)?;
    fields::name("command.session", &command.session)?;
    fields::path("command.workdir", &command.workdir)
}
