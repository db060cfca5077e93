//! Prints hints for command lines that `sandboxd run` accepts, but that rarely do what the user meant.

use std::io::{self, IsTerminal};
use std::path::Path;

use sandboxd_proto::v1::{self, StartFailure};

use crate::cli::flags::CallFlags;
use crate::cli::print_notice;
use sandboxd_model::ImageName;

/// If the program was not found, explains what else its name could be: a mode of `--project` without the
/// equals sign, or an image, as in Docker's `run IMAGE COMMAND`. A word after `--` is meant as a program.
pub fn for_missing_program(call: &v1::Call, has_image_or_snapshot: bool) {
    let is_missing =
        call.result.as_ref().is_some_and(|result| result.start_failure() == StartFailure::NotFound);
    let Some(program) = call.argv.first().filter(|_| is_missing).map(String::as_str) else { return };
    let words: Vec<_> = std::env::args_os().collect();
    let follows = |word: &str| words.windows(2).any(|pair| pair[0] == word && pair[1] == program);
    if follows("--project") && ["ro", "rw", "rw,commit"].contains(&program) {
        print_notice(&format!("a mode needs an equals sign; write --project={program}"));
    } else if !has_image_or_snapshot && !follows("--") && program.parse::<ImageName>().is_ok() {
        print_notice(&format!(
            "if {program:?} is an image, write `sandboxd run --image {program} -- COMMAND`"
        ));
    }
}

/// Explains `--project` to a person who has mounted the current folder, but will not start in it.
pub fn for_mount_of_current_folder(request: &v1::CreateRunRequest, flags: &CallFlags) {
    let has_workdir = flags.context.workdir.is_some()
        || request.defaults.as_ref().is_some_and(|defaults| !defaults.workdir.is_empty());
    let is_current = |mount: &v1::Mount| {
        mount.target.is_empty() && std::env::current_dir().is_ok_and(|dir| dir == Path::new(&mount.source))
    };
    if io::stderr().is_terminal() && !has_workdir && request.mounts.iter().any(is_current) {
        print_notice("note: --mount does not change the working directory; --project starts in this folder");
    }
}
