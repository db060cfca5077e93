//! Recognizes the error messages with which programs report a limit of the Run, and words a hint for each.
//!
//! A program can print any text. So the output only selects a fixed sentence, and what that sentence says
//! about the Run comes from the daemon's own records.

use sandboxd_proto::ids::COMMON_IDS;

use super::call_result::with_hint;
use super::lifecycle::Run;
use super::{mount_hint, output};
use sandboxd_model::{BackendKind, CallRecord, CallResult, Ending, HOST_IMAGE, RunSpec};

/// How many bytes of each output stream are searched, from its head and its tail together.
const SEARCHED_BYTES: u64 = 16 << 10;

/// The texts with which sudo reports that it did not become root. Like all texts here, they are in lower
/// case.
const SUDO_TEXTS: [&str; 3] = [
    "\"no new privileges\" flag is set",
    "must be owned by uid 0 and have the setuid bit set",
    "sudo: effective uid is not 0",
];
/// The texts with which programs name a change of a file's owner or of their own ids.
const ID_CHANGE_TEXTS: [&str; 10] = [
    "ownership",
    "chown",
    "chgrp",
    "set user id",
    "set group",
    "setuid",
    "setgid",
    "setresuid",
    "setresgid",
    "setgroups",
];

/// Adds the hints that the output of a failed call suggests. The output of a call that succeeded is not
/// searched, because fetching it would delay the result.
pub async fn add_hints(run: &Run, call: &CallRecord, result: CallResult) -> CallResult {
    if !matches!(result.ending, Ending::Exited(code) if code != 0) {
        return result;
    }
    let (spec, call) = (&run.spec, CallRecord { result: Some(result.clone()), ..call.clone() });
    let [stdout, stderr] = (output::fetch(Some(run), &call, SEARCHED_BYTES).await)
        .map(|excerpt| String::from_utf8_lossy(&excerpt.data).to_ascii_lowercase());
    let text = format!("{stdout}\n{stderr}");
    let missing_id = missing_id(spec, &text);
    let in_mount = mount_hint::for_text(&spec.granted.mounts, &format!("{}\n{text}", call.argv.join(" ")));
    let hints = [failed_sudo(spec, &call, &text), missing_id.as_deref(), in_mount];
    hints.into_iter().flatten().fold(result, with_hint)
}

/// Explains why sudo did not become root, if `text` says that it did not.
fn failed_sudo(spec: &RunSpec, call: &CallRecord, text: &str) -> Option<&'static str> {
    if !contains_any(text, &SUDO_TEXTS) {
        None
    } else if !spec.allow_root {
        Some("`sudo` cannot work, because the Run's profile forbids root; use one with `allow_root = true`.")
    } else if !call.allow_setuid {
        Some(
            "`sudo` cannot work, because the command ran under `no_new_privs`. The profile allows root, so \
             the policy withheld `use_setuid`, unless the Run's `enforcement.caveats` give another reason.",
        )
    } else {
        (spec.image == HOST_IMAGE).then_some(
            "In the image `host`, the host's setuid programs such as `sudo` gain nothing; run the command \
             as root, with `--user root`.",
        )
    }
}

/// Explains a jail's range of ids, if a line of `text` says that the kernel rejected an id.
fn missing_id(spec: &RunSpec, text: &str) -> Option<String> {
    let rejects_id = |line: &str| line.contains("invalid argument") && contains_any(line, &ID_CHANGE_TEXTS);
    (spec.backend == BackendKind::Jail && text.lines().any(rejects_id)).then(|| {
        format!(
            "The Run has only the uids and gids up to {}, and those of its image and its default user. To \
             use a higher id, create a Run with it as `--user`. To unpack an archive as root, use `tar \
             --no-same-owner`.",
            COMMON_IDS - 1
        )
    })
}

fn contains_any(text: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| text.contains(part))
}
