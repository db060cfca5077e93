//! Words the hint for a call or a file operation that failed because git directories in a writable mount are
//! protected, or because a user or a file has no id in the mount. Programs report only an errno, which does
//! not tell the user what to do.

use super::lifecycle::Run;
use sandboxd_model::{Error, Mount};

/// The texts with which programs report a write to a read-only path, or an attempt to remove or replace a
/// path that is a mount point.
const PROTECTED_PATH_SYMPTOMS: [&str; 5] = [
    "read-only file system",
    "erofs",
    "resource busy",
    "ebusy",
    "unable to create temporary object directory",
];

const COMMITS_NOT_ALLOWED_HINT: &str = "Git directories in a writable mount are read-only; to allow commits, create the Run \
     with that mount as `:rw,commit` (`allow_commits` in the API). To change a setting, use `git -c` or \
     `git config --global`.";
const STILL_PROTECTED_HINT: &str = "A mount that allows commits still keeps git's config, its hooks and the place of \
     each repository fixed; pass settings with `git -c` or `git config --global`.";

/// The start of the text of `EOVERFLOW` in glibc and musl, and its name.
const UNMAPPED_USER_SYMPTOMS: [&str; 2] = ["value too large for", "eoverflow"];
/// The errno does not say whether the file's id or the user's is the one that the mount lacks.
const UNMAPPED_USER_HINT: &str = "A file in a mount cannot be changed or removed if its owner on the \
     host is not that of the mounted folder (`ls -ln` in the Run shows 65534); use `chown` on the \
     host. Also, only the Run's default user and root, with their primary groups, can create or be \
     given files there; for another user, create a Run with it as `--user`. To unpack an archive as root, \
     use `tar --no-same-owner`.";

/// Adds a hint to the error of a file operation that seems to have failed in a writable mount.
pub fn add_to_error(run: &Run, mut error: Error) -> Error {
    if let Some(hint) = for_text(&run.spec.granted.mounts, &error.message) {
        error.message = format!("{}. {hint}", error.message);
    }
    error
}

/// Returns the hint for a failure that was reported with `text`, if it seems to concern a writable mount.
pub fn for_text(mounts: &[Mount], text: &str) -> Option<&'static str> {
    if !mounts.iter().any(|mount| mount.writable) {
        return None;
    }
    let text = text.to_lowercase();
    let shows = |symptoms: &[&str]| symptoms.iter().any(|symptom| text.contains(symptom));
    let mentions_git = text.split(|letter: char| !letter.is_alphanumeric()).any(|word| word == "git");
    if shows(&UNMAPPED_USER_SYMPTOMS) {
        Some(UNMAPPED_USER_HINT)
    } else if !mentions_git || !shows(&PROTECTED_PATH_SYMPTOMS) {
        None
    } else if mounts.iter().any(|mount| mount.writable && !mount.allow_commits) {
        Some(COMMITS_NOT_ALLOWED_HINT)
    } else {
        Some(STILL_PROTECTED_HINT)
    }
}
