//! Git's directory layout, as the git filter needs it: how to recognize a git directory, and which paths in
//! one hold only data that git will not execute or follow.

use std::path::Path;

use sandboxd_host::git::names::is_dot_git;

/// The entries by which git recognizes a git directory, whatever the directory's own name is.
pub const MARKERS: [&str; 4] = ["HEAD", "objects", "refs", "commondir"];

/// The folders that may be created in a git directory. Their entries are still checked one by one.
const DATA_FOLDERS: [&str; 8] =
    ["branches/", "hooks/", "info/", "lfs/", "logs/", "objects/", "objects/info/", "reftable/"];
/// The files in a git directory that hold only data.
const DATA_FILES: [&str; 19] = [
    "HEAD",
    "ORIG_HEAD",
    "FETCH_HEAD",
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "AUTO_MERGE",
    "MERGE_MODE",
    "MERGE_MSG",
    "SQUASH_MSG",
    "COMMIT_EDITMSG",
    "description",
    "packed-refs",
    "shallow",
    "info/exclude",
    "info/refs",
    "logs/HEAD",
    "objects/info/packs",
    "objects/info/commit-graph",
];
/// The folders in a git directory in which every file, at any depth, holds only data.
const DATA_TREES: [&str; 6] =
    ["refs/", "logs/refs/", "reftable/", "lfs/objects/", "objects/pack/", "objects/info/commit-graphs/"];

/// A folder's role for git, which decides what may be downloaded into it.
#[derive(Clone, PartialEq)]
pub enum FolderKind {
    /// The folder is not part of a git directory.
    Outside,
    /// The folder is part of a git directory. The string is its path within that directory, with a slash
    /// after each component, and is empty for the git directory itself.
    Inside(String),
    /// The folder is a part of a git directory into which nothing may be downloaded.
    Blocked,
}

impl FolderKind {
    /// Returns the kind of `folder`, which is a direct child of a folder of kind `self`.
    pub fn enter(&self, folder: &Path, is_git_directory: bool) -> Self {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        let is_submodule = matches!(self, Self::Inside(path) if path.starts_with("modules/"));
        match self {
            Self::Outside if is_git_directory || is_dot_git(&name) => Self::Inside(String::new()),
            Self::Outside => Self::Outside,
            _ if is_dot_git(&name) => Self::Blocked,
            _ if is_git_directory && is_submodule => Self::Inside(String::new()),
            _ if is_git_directory => Self::Blocked,
            // The user may keep a work tree inside a bare repository.
            _ if exists(&folder.join(".git")) => Self::Outside,
            Self::Inside(parent) => {
                let path = format!("{parent}{name}/");
                let is_allowed = DATA_FOLDERS.contains(&&path[..])
                    || path.starts_with("modules/")
                    || is_in_data_tree(&path);
                if is_allowed { Self::Inside(path) } else { Self::Blocked }
            }
            Self::Blocked => Self::Blocked,
        }
    }
}

/// Returns whether the file at `path`, relative to a git directory, holds only data.
pub fn is_data_file(path: &str) -> bool {
    DATA_FILES.contains(&path) || is_in_data_tree(path)
}

fn is_in_data_tree(path: &str) -> bool {
    let is_hex =
        |name: &str| name.len() == 2 && name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let loose_objects = path.strip_prefix("objects/").and_then(|rest| rest.split_once('/'));
    DATA_TREES.iter().any(|tree| path.starts_with(tree))
        || loose_objects.is_some_and(|(name, _)| is_hex(name))
}

pub fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Returns the one of `MARKERS` that an entry with this name counts as, if any. Case is ignored, because some
/// filesystems ignore it.
pub fn as_marker(name: &str, is_folder: bool) -> Option<&'static str> {
    let found = MARKERS.into_iter().find(|marker| marker.eq_ignore_ascii_case(name));
    found.filter(|marker| !(is_folder && *marker == "HEAD"))
}

pub fn markers_in(folder: &Path) -> Vec<&'static str> {
    let existing_marker = |name| as_marker(name, folder.join(name).symlink_metadata().ok()?.is_dir());
    MARKERS.into_iter().filter_map(existing_marker).collect()
}

/// Returns whether git treats a folder that contains these markers as a git directory.
pub fn is_git_directory(markers: &[&str]) -> bool {
    let has = |name| markers.contains(&name);
    has("HEAD") && (has("commondir") || (has("objects") && has("refs")))
}
