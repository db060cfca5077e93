//! Plans a RUN instruction.
//!
//! Docker promises nothing about the contents of a cache mount. Here it is an empty folder in the Run's own
//! filesystem, which one script puts in place before the command, and another removes before the commit.

use crate::steps::{RunCommand, SCRIPT_PATH};
use crate::values::absolute_path;
use crate::variables::Scope;
use sandboxd_model::{CallDefaults, ImageConfig};
use sandboxd_parsers::dockerfile::{CacheMount, Command, Run};

/// Linux limits each argument of a program to this size, with its final NUL.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;
const MAX_CACHE_MOUNTS: usize = 32;
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Moves what is at the target ($1) into the folder $2, and makes an empty folder with mode $3 and owner $4.
/// Two links in $2 record the real target, and its nearest ancestor that was already there.
const MOUNT_CACHE: &str = r#"mkdir -m 700 "$2"
target=$1; if [ -e "$1" ]; then cd -P "$1"; target=$PWD; cd /; mv "$target" "$2/original"; fi
parent=$target; until [ -e "$parent/" ]; do parent=${parent%/*}; done
mkdir -p "$target"; chown "$4" "$target"; chmod "$3" "$target"
ln -s "$target" "$2/target"; ln -s "$parent/" "$2/parent""#;

/// Undoes [`MOUNT_CACHE`].
const UNMOUNT_CACHE: &str = r#"target=$(readlink "$2/target"); parent=$(readlink "$2/parent")
rm -rf "$target"
if [ -e "$2/original" ]; then mkdir -p "${target%/*}/"; mv "$2/original" "$target"; fi
while target=${target%/*}; [ "$target/" != "$parent" ] && rmdir "$target" 2>/dev/null; do :; done
rm -rf "$2""#;

pub fn plan(run: &Run, scope: &Scope, config: &ImageConfig) -> Result<RunCommand, String> {
    let (argv, script) = match &run.command {
        Command::Shell(script) if run.is_script => {
            (with_shell(config, &script_command(script)), Some(script.clone()))
        }
        command => (argv(config, command), None),
    };
    if argv.iter().any(|argument| argument.len() >= MAX_ARGUMENT_BYTES || argument.contains('\0')) {
        return Err("each argument of a command must be under 128KiB, and have no NUL in it".into());
    } else if run.cache_mounts.len() > MAX_CACHE_MOUNTS {
        return Err(format!("a step can have at most {MAX_CACHE_MOUNTS} mounts"));
    }
    let or = |value: &str, default: &str| if value.is_empty() { default } else { value }.to_string();
    let defaults = CallDefaults {
        env: scope.run_environment(),
        user: or(&config.defaults.user, "0"),
        workdir: or(&config.defaults.workdir, "/"),
    };
    let mounts = run.cache_mounts.iter().map(|mount| mount_arguments(mount, scope, &defaults.workdir));
    let mut mounts = mounts.collect::<Result<Vec<_>, _>>()?;
    // A mount inside another one must come after it.
    mounts.sort();
    let calls = |script: &str| {
        let script = format!("set -e; PATH={DEFAULT_PATH}:$PATH\n{script}");
        let call = |(index, [target, mode, owner]): (usize, &[String; 3])| {
            let holder = format!("/.cache-mount-{index}");
            ["/bin/sh", "-c", &script, "cache-mount", target, &holder, mode, owner].map(String::from).to_vec()
        };
        mounts.iter().enumerate().map(call).collect::<Vec<_>>()
    };
    let (before, after) = (calls(MOUNT_CACHE), calls(UNMOUNT_CACHE).into_iter().rev().collect());
    let command = RunCommand { argv, defaults, script, before, after, is_offline: run.is_offline };
    let bytes = serde_json::to_vec(&command).map_or(0, |json| json.len());
    scope.globals.budget.spend(bytes).map(|()| command)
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

/// Returns the target, the mode and the owner of a cache mount.
fn mount_arguments(mount: &CacheMount, scope: &Scope, workdir: &str) -> Result<[String; 3], String> {
    let target = absolute_path(workdir, &scope.word(&mount.target)?)?;
    let mode = u32::from_str_radix(&scope.word(&mount.mode)?, 8).ok().filter(|mode| *mode <= 0o7777);
    match (mode, scope.word(&mount.uid)?.parse::<u32>(), scope.word(&mount.gid)?.parse::<u32>()) {
        _ if target == "/" => Err("the target of --mount cannot be /".into()),
        (Some(mode), Ok(uid), Ok(gid)) => Ok([target, format!("{mode:o}"), format!("{uid}:{gid}")]),
        _ => Err("--mount needs an octal mode, and numbers as uid and gid".into()),
    }
}
