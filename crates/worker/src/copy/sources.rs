//! Finds the files and folders that an instruction's sources name, by expanding wildcards and following
//! symlinks.

use std::ffi::OsString;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::paths;
use super::spec::{CopySource, CopySpec, add_pattern, has_wildcards, invalid, wildcard};
use crate::folder::error_at;
use crate::normalize::normalize;
use sandboxd_model::{Error, Reason, Result};
use sandboxd_parsers::dockerignore::IgnoreRules;
use sandboxd_parsers::image::tarball::display_path;

/// One thing to copy.
pub struct Found<'a> {
    /// The name that a file gets in a destination folder. For a symlink, that is the link's own name.
    pub name: OsString,
    pub kind: Kind<'a>,
}

/// The paths here have no symlinks.
pub enum Kind<'a> {
    Inline(&'a str),
    /// Anything but a folder.
    File(PathBuf),
    /// A folder, with rules that ignore what `--parents` does not select in it.
    Folder(PathBuf, IgnoreRules),
}

/// Returns all that `spec` names in `root`, in order. A wildcard may match nothing, but a plain path must
/// exist.
pub fn find<'a>(root: BorrowedFd, spec: &'a CopySpec) -> Result<Vec<Found<'a>>> {
    let mut found = Vec::new();
    for source in &spec.sources {
        match source {
            CopySource::Inline { name, content } => {
                let name = normalize(name).file_name().unwrap_or_default().into();
                found.push(Found { name, kind: Kind::Inline(content) });
            }
            CopySource::Path(path) => found.push(locate(root, &normalize(path))?),
            CopySource::Pattern(pattern) if spec.parents => found.extend(find_with_parents(root, pattern)?),
            CopySource::Pattern(pattern) => {
                for path in expand(root, pattern)? {
                    found.push(locate(root, &path)?);
                }
            }
        }
    }
    Ok(found)
}

/// Returns the folder before the pattern's `/./`, or else the root, with the rest of the pattern as a filter.
fn find_with_parents<'a>(root: BorrowedFd, pattern: &str) -> Result<Vec<Found<'a>>> {
    let (top, rest) = pattern.split_once("/./").unwrap_or(("", pattern));
    let (rest, mut all_found) = (normalize(rest), Vec::new());
    for path in expand(root, top)? {
        let mut found = locate(root, &path)?;
        if let (Kind::Folder(folder, rules), Some(_)) = (&mut found.kind, rest.file_name()) {
            add_pattern(rules, "**", false).map_err(invalid)?;
            add_pattern(rules, &rest.to_string_lossy(), true).map_err(invalid)?;
            // The filter follows no symlink, so it would silently select nothing beyond one.
            let wanted = folder.join(&rest);
            let is_reachable = wanted.parent().is_some_and(|parent| paths::open(root, parent).is_ok())
                && matches!(paths::kind_at(root, &wanted), Ok(Some(_)));
            if !is_reachable && !has_wildcards(pattern) {
                return Err(not_found(
                    &wanted,
                    ", or lies beyond a symlink, which --parents does not follow",
                ));
            }
        }
        all_found.push(found);
    }
    Ok(all_found)
}

/// Returns the paths that match `pattern`. No symlink is followed from the first wildcard on.
fn expand(root: BorrowedFd, pattern: &str) -> Result<Vec<PathBuf>> {
    let path = normalize(pattern);
    let names = Vec::from_iter(path.iter().map(|name| name.to_string_lossy()));
    let Some(first) = names.iter().position(|name| has_wildcards(name)) else {
        return Ok(vec![path.clone()]);
    };
    let failed = |error| error_at(pattern.as_bytes(), error);
    let mut matches =
        vec![paths::resolve(root, &PathBuf::from_iter(path.iter().take(first))).map_err(failed)?];
    for name in &names[first..] {
        let rules = wildcard(name).map_err(invalid)?;
        let is_match =
            |name: &&OsString| rules.ignores(&rules.advance(rules.start(), &name.to_string_lossy()));
        for folder in std::mem::take(&mut matches) {
            matches.extend(
                list(root, &folder).map_err(failed)?.iter().filter(is_match).map(|name| folder.join(name)),
            );
        }
    }
    Ok(matches)
}

fn list(root: BorrowedFd, path: &Path) -> io::Result<Vec<OsString>> {
    match paths::open(root, path) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(Vec::new()),
        folder => folder?.names(),
    }
}

fn locate<'a>(root: BorrowedFd, path: &Path) -> Result<Found<'a>> {
    let failed = |error| error_at(paths::bytes(path), error);
    let resolved = paths::resolve(root, path).map_err(failed)?;
    let kind = match paths::kind_at(root, &resolved).map_err(failed)? {
        Some(FileType::Directory) => Kind::Folder(resolved, IgnoreRules::default()),
        Some(_) => Kind::File(resolved),
        None if resolved == path => return Err(not_found(path, "")),
        None => {
            let target = display_path(paths::bytes(&resolved));
            return Err(not_found(
                path,
                &format!(": a symlink leads to \"/{target}\" within the context or the stage"),
            ));
        }
    };
    Ok(Found { name: path.file_name().unwrap_or_default().into(), kind })
}

fn not_found(path: &Path, detail: &str) -> Error {
    let path = display_path(paths::bytes(path));
    Error::new(Reason::FileNotFound, format!("the source \"{path}\" does not exist{detail}"))
}
