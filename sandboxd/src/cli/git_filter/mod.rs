//! Removes from a download every file that would make git on this machine run a program or use another
//! directory, such as hooks and most config settings. `download` applies this filter to each folder.
//!
//! A git directory receives only the files that are known to be plain data. Each folder is classified by what
//! it will contain after the copy, so a Run cannot evade the filter by spreading its files over several
//! downloads. The Python SDK applies the same rules.
//!
//! `layout` classifies paths, `contents` checks the files that must be judged by their content, and
//! `packed_refs` keeps stale local refs from hiding downloaded commits.

mod contents;
mod layout;
mod packed_refs;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use self::contents::{is_submodule_pointer, strip_config};
use self::layout::{FolderKind, as_marker, exists, is_data_file, is_git_directory, markers_in};
use sandboxd_host::git::index;
use sandboxd_host::git::names::is_dot_git;
use sandboxd_host::staging::{Folder, Node, Staging};

const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// The filter for one download, which also records what it has removed.
#[derive(Default)]
pub struct GitFilter {
    /// The most recently filtered folder and its ancestors, outermost first.
    ancestor_stack: Vec<(PathBuf, FolderKind)>,
    /// The destination paths of the entries that were removed from the download.
    pub left_out: Vec<PathBuf>,
    /// The destination paths of the git configs from which some settings were removed.
    pub stripped_configs: Vec<PathBuf>,
}

impl GitFilter {
    /// Creates a filter for a download into the folder `base`, which must be a canonical path.
    pub fn new(base: &Path) -> Self {
        let mut filter = Self::default();
        for folder in base.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
            filter.enter(folder, is_git_directory(&markers_in(folder)));
        }
        filter
    }

    /// Removes the entries of `incoming` that must not be written into the folder `path`. Call this for a
    /// folder before its subfolders, and just before its entries are moved into place.
    pub fn apply(&mut self, staging: &mut Staging, path: &Path, incoming: &mut Folder) -> io::Result<()> {
        let is_git_directory = self.resolve_markers(staging, path, incoming)?;
        let kind = self.enter(path, is_git_directory);
        let mut config = Vec::new();
        if kind == FolderKind::Inside(String::new()) {
            config = read_limited(&path.join("config"), MAX_CONFIG_BYTES);
            packed_refs::update_loose_refs(staging, path, incoming)?;
        }
        // Entries are sorted by name, so `config` is handled before `index`, which cannot be parsed without
        // it.
        for (name, mut node) in std::mem::take(&mut incoming.entries) {
            let (target, text) = (path.join(&name), name.to_string_lossy());
            let is_allowed = match (&mut node, &kind) {
                (Node::Folder(_), _) => {
                    let replaces_pointer =
                        is_dot_git(&text) && target.symlink_metadata().is_ok_and(|old| !old.is_dir());
                    !replaces_pointer && kind.enter(&target, false) != FolderKind::Blocked
                }
                (Node::Symlink(id), FolderKind::Outside) => {
                    let link_target = fs::read_link(staging.path_of(*id))?;
                    !is_dot_git(&text) && !link_target.iter().any(|name| is_dot_git(&name.to_string_lossy()))
                }
                (Node::File(id), FolderKind::Outside) if is_dot_git(&text) => {
                    !exists(&target)
                        && is_submodule_pointer(&read_limited(&staging.path_of(*id), MAX_CONFIG_BYTES))
                }
                (Node::File(_), FolderKind::Outside) => true,
                (Node::File(id), FolderKind::Inside(folder)) => match (&folder[..], &text[..]) {
                    // Every repository has these sample hooks, so drop them without reporting it.
                    ("hooks/", _) if text.ends_with(".sample") => continue,
                    ("", "config") if !exists(&target) && !exists(&path.join("index")) => {
                        let (stripped, is_complete) =
                            strip_config(&read_limited(&staging.path_of(*id), MAX_CONFIG_BYTES));
                        *id = staging
                            .add_file(0o666, |file| io::Write::write_all(file, stripped.as_bytes()))?;
                        config = stripped.into_bytes();
                        self.stripped_configs.extend((!is_complete).then(|| target.clone()));
                        true
                    }
                    ("", _) if index::is_index_name(&name) => fs::File::open(staging.path_of(*id))
                        .is_ok_and(|file| index::has_only_safe_paths(&file, &config)),
                    _ => is_data_file(&format!("{folder}{text}")),
                },
                _ => false,
            };
            if is_allowed {
                incoming.entries.insert(name, node);
            } else if !matches!(node, Node::File(id) if has_same_content(&staging.path_of(id), &target)) {
                self.left_out.push(target);
            }
        }
        Ok(())
    }

    /// Returns whether the folder's existing and incoming entries together make it a git directory.
    ///
    /// If that would turn an ordinary folder with existing files into a git directory, this removes the
    /// incoming markers instead, and returns `false`.
    fn resolve_markers(&mut self, staging: &Staging, path: &Path, incoming: &mut Folder) -> io::Result<bool> {
        let marker_of = |name: &std::ffi::OsStr, node: &Node| {
            as_marker(&name.to_string_lossy(), matches!(node, Node::Folder(_)))
        };
        let mut markers = markers_in(path);
        let was_filtered =
            is_git_directory(&markers) || is_dot_git(&path.file_name().unwrap_or_default().to_string_lossy());
        markers.extend(incoming.entries.iter().filter_map(|(name, node)| marker_of(name, node)));
        if was_filtered || !is_git_directory(&markers) {
            return Ok(is_git_directory(&markers));
        }
        if fs::read_dir(path)?.all(|entry| entry.is_ok_and(|entry| entry.path() == staging.path())) {
            return Ok(true);
        }
        // The folder's existing files were never filtered, so it must not become a git directory.
        incoming.entries.retain(|name, node| {
            let is_marker = marker_of(name, node).is_some();
            self.left_out.extend(is_marker.then(|| path.join(name)));
            !is_marker
        });
        Ok(false)
    }

    /// Makes `folder` the current folder in `ancestor_stack`, and returns its kind.
    fn enter(&mut self, folder: &Path, is_git_directory: bool) -> FolderKind {
        while self.ancestor_stack.last().is_some_and(|(last, _)| Some(last.as_path()) != folder.parent()) {
            self.ancestor_stack.pop();
        }
        let kind = self
            .ancestor_stack
            .last()
            .map_or(&FolderKind::Outside, |(_, parent)| parent)
            .enter(folder, is_git_directory);
        self.ancestor_stack.push((folder.into(), kind.clone()));
        kind
    }
}

/// Reads a file. Returns no bytes if the file is missing, unreadable or larger than `max_bytes`.
fn read_limited(path: &Path, max_bytes: u64) -> Vec<u8> {
    let fits = path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= max_bytes);
    if fits { fs::read(path).unwrap_or_default() } else { Vec::new() }
}

/// Returns whether a staged file is identical to the existing one. Dropping such a file loses nothing, so it
/// is not reported.
fn has_same_content(staged: &Path, existing: &Path) -> bool {
    let content = read_limited(existing, MAX_CONFIG_BYTES);
    !content.is_empty() && content == read_limited(staged, MAX_CONFIG_BYTES)
}
