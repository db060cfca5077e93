//! Plans a RUN instruction.

use crate::plan_mounts::{self, Mounts};
use crate::steps::{Change, RunCommand, SCRIPT_PATH, Sources};
use crate::variables::Scope;
use sandboxd_model::{CallDefaults, ImageConfig};
use sandboxd_parsers::dockerfile::{Command, Run};

/// Linux limits each argument of a program to this size, with its final NUL.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns the copies that the step's mounts need, and then the step itself.
pub fn plan(
    run: &Run,
    sources: &Sources,
    scope: &Scope,
    config: &ImageConfig,
) -> Result<Vec<Change>, String> {
    let (argv, script) = match &run.command {
        Command::Shell(script) if run.is_script => {
            (with_shell(config, &script_command(script)), Some(script.clone()))
        }
        command => (argv(config, command), None),
    };
    if argv.iter().any(|argument| argument.len() >= MAX_ARGUMENT_BYTES || argument.contains('\0')) {
        return Err("each argument of a command must be under 128KiB, and have no NUL in it".into());
    }
    let or = |value: &str, default: &str| if value.is_empty() { default } else { value }.to_string();
    let defaults = CallDefaults {
        env: scope.run_environment(),
        user: or(&config.defaults.user, "0"),
        workdir: or(&config.defaults.workdir, "/"),
    };
    let Mounts { copies, before, after } = plan_mounts::plan(&run.mounts, sources, scope, &defaults.workdir)?;
    let command = RunCommand { argv, defaults, script, before, after, is_offline: run.is_offline };
    let bytes = serde_json::to_vec(&command).map_or(0, |json| json.len());
    scope.globals.budget.spend(bytes)?;
    Ok(copies.into_iter().chain([Change::Run(command)]).collect())
}

/// Returns the arguments of RUN, CMD or ENTRYPOINT.
pub fn argv(config: &ImageConfig, command: &Command) -> Vec<String> {
    match command {
        Command::Exec(argv) => argv.clone(),
        Command::Shell(text) => with_shell(config, text),
    }
}

fn with_shell(config: &ImageConfig, text: &str) -> Vec<String> {
    match config.shell.is_empty() {
        true => vec!["/bin/sh".into(), "-c".into(), text.into()],
        false => [&config.shell[..], &[text.into()]].concat(),
    }
}

/// Returns the command that the kernel would make of a script's `#!` line. The script cannot be executed
/// directly, because its filesystem does not allow that.
fn script_command(script: &str) -> String {
    let line = script.lines().next().unwrap_or_default().trim_start_matches("#!").trim();
    let words = line.splitn(2, [' ', '\t']).map(|word| format!("'{}' ", word.trim().replace('\'', r"'\''")));
    words.collect::<String>() + SCRIPT_PATH
}
