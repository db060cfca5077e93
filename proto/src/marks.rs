//! The extended attributes with which the agent records its own changes to a Run's root filesystem, so that
//! a commit can undo them.
//!
//! No program in a Run can see or set a `trusted.*` attribute. A mark stays with its file in a snapshot, and
//! disappears if a program replaces that file.

/// The start of every mark's name.
pub const PREFIX: &str = "trusted.sandboxd.";
/// What replaces [`PREFIX`] in the archive of a microVM's files, which is unpacked without privileges.
pub const PREFIX_IN_ARCHIVE: &str = "user.sandboxd.";

/// The agent created this folder or mount point. The value is its name at that time.
pub const CREATED: &str = "trusted.sandboxd.created";
/// The agent writes some of this folder's files for each Run. The value has their names, separated by slashes.
pub const GENERATED: &str = "trusted.sandboxd.generated";
/// The agent changed this folder's mode to the value, which is a decimal number.
pub const MODE: &str = "trusted.sandboxd.mode";
/// The agent changed this folder's owner to the value, which is `UID:GID`.
pub const OWNER: &str = "trusted.sandboxd.owner";
/// The agent added the default user to this file, or to the user databases in this folder. The value is the
/// user's id.
pub const USER: &str = "trusted.sandboxd.user";
/// The agent removed this file's capabilities, which are the value.
pub const CAPABILITIES: &str = "trusted.sandboxd.capabilities";

/// Converts a value of `security.capability` to the form that images have. A process outside a Run's user
/// namespace reads it in revision 3, which ends with the host uid of the Run's root.
pub fn without_root_id(capabilities: &[u8]) -> Vec<u8> {
    const REVISION: usize = 3;
    const REVISION_2_BYTES: usize = 20;
    let mut value = capabilities.to_vec();
    if value.len() > REVISION_2_BYTES {
        value.truncate(REVISION_2_BYTES);
        value[REVISION] = 2;
    }
    value
}
