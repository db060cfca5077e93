//! Prints hints for two command lines that `sandboxd run` accepts, but that rarely do what the user meant.

use std::io::{self, IsTerminal};
use std::path::Path;

use sandboxd_proto::v1::{self, StartFailure};

use crate::cli::flags::CallFlags;
use crate::cli::print_notice;
use sandboxd_model::ImageName;

/// Explains `--image` if the program was not found and its name could be an image's, as in Docker's
/// `run IMAGE COMMAND`.
pub fn for_image_as_command(call: &v1::Call) {
    let is_missing =
        call.result.as_ref().is_some_and(|result| result.start_failure() == StartFailure::NotFound);
    if let Some(program) =
        call.argv.first().filter(|program| is_missing && program.parse::<ImageName>().is_ok())
    {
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
