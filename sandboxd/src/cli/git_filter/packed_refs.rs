//! Makes a download update the branches of an existing repository even if the Run has packed its refs, as
//! `git gc` does.
//!
//! Git prefers a loose ref (a file under `refs/`) to a line in `packed-refs`. Without this step, an older
//! loose ref on the host would hide the Run's commits.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::Path;

use super::read_limited;
use sandboxd_host::staging::{Folder, Node, Staging};

const MAX_PACKED_REFS_BYTES: u64 = 256 << 20;

/// Adds a loose ref to `incoming` for each downloaded packed ref that is loose in `git_directory` but not in
/// the download.
///
/// Lines that are also in the host's `packed-refs` are skipped. The Run has not changed those refs, so the
/// host's loose ref is newer and must stay.
pub fn update_loose_refs(
    staging: &mut Staging,
    git_directory: &Path,
    incoming: &mut Folder,
) -> io::Result<()> {
    let Some(Node::File(packed)) = incoming.entries.get(OsStr::new("packed-refs")) else { return Ok(()) };
    let packed = read_limited(&staging.path_of(*packed), MAX_PACKED_REFS_BYTES);
    let existing = read_limited(&git_directory.join("packed-refs"), MAX_PACKED_REFS_BYTES);
    let (packed, existing) = (String::from_utf8_lossy(&packed), String::from_utf8_lossy(&existing));
    let unchanged: HashSet<&str> = existing.lines().collect();
    let changed = packed.lines().filter(|line| !unchanged.contains(line));
    for (hash, name) in changed.filter_map(|line| line.split_once(' ')) {
        let is_ref =
            name.starts_with("refs/") && !name.split('/').any(|part| ["", ".", ".."].contains(&part));
        let Some((parents, last)) = name.rsplit_once('/') else { continue };
        if !is_ref || hash.len() > 64 || !git_directory.join(name).is_file() {
            continue;
        }
        if let Some(folder) = parents.split('/').try_fold(&mut *incoming, subfolder)
            && !folder.entries.contains_key(OsStr::new(last))
        {
            let staged = staging.add_file(0o666, |file| writeln!(file, "{hash}"))?;
            folder.entries.insert(last.into(), Node::File(staged));
        }
    }
    Ok(())
}

/// Returns the subfolder `name`, and adds it if it is missing. Returns `None` if that entry is not a folder.
fn subfolder<'a>(folder: &'a mut Folder, name: &str) -> Option<&'a mut Folder> {
    match folder.entries.entry(name.into()).or_insert(Node::Folder(Folder::default())) {
        Node::Folder(inner) => Some(inner),
        _ => None,
    }
}
