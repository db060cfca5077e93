//! Advice for the commands and flags of Docker that sandboxd lacks. It replaces clap's error, whose tips go
//! by spelling and would suggest `top` for `stop`.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};

const END_A_RUN: &str = "`sandboxd rm RUN` destroys a Run, and `sandboxd cancel RUN CALL` kills one call";

const ADVICE: [(&str, &str); 4] = [
    ("stop", END_A_RUN),
    ("kill", END_A_RUN),
    ("--format", "listings take --json, and `inspect` always prints JSON"),
    ("--entrypoint", "sandboxd does not run an image's entrypoint, so write the whole command after `--`"),
];

/// Returns the message for `error` if one of Docker's words has caused it. `first_arg` is the command's name.
pub fn explain(error: &clap::Error, first_arg: Option<&OsString>) -> Option<String> {
    let (kind, word) = match error.kind() {
        ErrorKind::InvalidSubcommand => ("command", first_arg?.to_string_lossy().into_owned()),
        ErrorKind::UnknownArgument => ("flag", error.get(ContextKind::InvalidArg)?.to_string()),
        _ => return None,
    };
    let (_, advice) = ADVICE.into_iter().find(|(known, _)| *known == word)?;
    Some(format!("there is no {kind} `{word}`; {advice}"))
}
