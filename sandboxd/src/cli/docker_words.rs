//! Advice for the commands and flags of Docker that sandboxd lacks. It replaces clap's error, whose tips go
//! by spelling and would suggest `top` for `stop`.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};

const END_A_RUN: &str = "`sandboxd rm RUN` destroys a Run, and `sandboxd cancel RUN CALL` kills one call";

const FIXED_PRIVILEGES: &str =
    "a Run cannot get more capabilities; `--user root` gives most of those that root has in Docker";
const OWNERS: &str = "a copy does not keep owners; `--user` chooses the user who copies in the Run";
const FOLDERS: &str = "`cp` always copies a folder with all that it holds";
const NETWORKS: &str =
    "a network exists for as long as it has a member, and a new Run joins it with `--network NAME`";

/// Pairs of a word and its advice. An entry such as `cp -a` applies to that flag of that command only,
/// and one such as `network rm` to that subcommand.
const ADVICE: [(&str, &str); 22] = [
    ("--privileged", FIXED_PRIVILEGES),
    ("--cap-add", FIXED_PRIVILEGES),
    ("cp -a", OWNERS),
    ("cp --archive", OWNERS),
    ("cp -r", FOLDERS),
    ("cp -R", FOLDERS),
    ("cp --recursive", FOLDERS),
    ("stop", END_A_RUN),
    ("kill", END_A_RUN),
    ("commit", "`sandboxd image commit RUN NAME` saves a Run's files as an image"),
    ("save", "`sandboxd image export NAME PATH` writes an image as an archive"),
    ("network create", NETWORKS),
    ("network connect", NETWORKS),
    ("network disconnect", NETWORKS),
    ("network rm", NETWORKS),
    ("network inspect", "`sandboxd network ls --json` prints each network with its members"),
    ("volume", "`-v NAME:DST` makes a volume, which is deleted when the last Run that uses it ends"),
    ("--shm-size", "write `--tmpfs /dev/shm:size=SIZE`"),
    ("--platform", "sandboxd builds and runs images only for the host's own platform"),
    ("--progress", "a build always prints its progress as plain text, and --quiet hides it"),
    ("--format", "listings take --json, and `inspect` always prints JSON"),
    ("--entrypoint", "sandboxd does not run an image's entrypoint, so write the whole command after `--`"),
];

/// Returns the message for `error` if one of Docker's words has caused it. `first_arg` is the command's name.
pub fn explain(error: &clap::Error, first_arg: Option<&OsString>) -> Option<String> {
    let command = first_arg?.to_string_lossy();
    let (kind, word) = match error.kind() {
        ErrorKind::InvalidSubcommand => match error.get(ContextKind::InvalidSubcommand)?.to_string() {
            word if word == command => ("command", word),
            word => ("command", format!("{command} {word}")),
        },
        ErrorKind::UnknownArgument => ("flag", error.get(ContextKind::InvalidArg)?.to_string()),
        _ => return None,
    };
    let with_command = format!("{command} {word}");
    let (_, advice) = ADVICE.into_iter().find(|(known, _)| *known == word || *known == with_command)?;
    Some(format!("there is no {kind} `{word}`; {advice}"))
}
