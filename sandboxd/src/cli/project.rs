//! `--project`: finds the project around the current folder, and the mounts with which git works in it.
//!
//! In a linked worktree or a submodule, `.git` is a file that names a git directory elsewhere on the host.
//! Whoever wrote the project chose that name. So the git directory is mounted only if it names the project in
//! return, which takes write access outside the project. Git itself is never run here.
//!
//! The result is a list of ordinary mounts, so the daemon checks and protects them like any others.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::unistd::User;
use sandboxd_proto::v1;

use super::{environment, print_notice};
use sandboxd_host::git::config;

/// The most that is read of one of git's files.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ProjectMode {
    /// The Run can only read the project
    Ro,
    /// The Run can change files, except in git directories
    Rw,
    /// The Run can also commit
    #[value(name = "rw,commit")]
    Commit,
}

/// What a Run needs in order to work in the current folder.
pub struct Project {
    /// The mounts. They keep their host paths, by which git's files and many build outputs refer to each other.
    pub mounts: Vec<v1::Mount>,
    pub workdir: String,
}

impl Project {
    pub fn find(mode: ProjectMode) -> Result<Self> {
        let current = std::env::current_dir().context("--project: find the current folder")?;
        ensure!(
            !holds_a_home(&current),
            "--project: {current:?} is or contains a home folder; change to the project's folder, or use --mount"
        );
        let root = find_root(&current);
        let git_dir = outside_git_dir(root).unwrap_or_else(|problem| {
            print_notice(&format!("note: git will not work in the Run, because {problem}"));
            None
        });
        let allow_commits = mode == ProjectMode::Commit;
        // Most images let only root enter /root. A project there is mounted elsewhere, unless git needs its path.
        let target =
            if git_dir.is_none() && root.starts_with("/root") { Path::new("/workspace") } else { root };
        let workdir = text(&target.iter().chain(current.strip_prefix(root)?).collect::<PathBuf>())?;
        let mount = |source: &Path, target: &Path, writable| {
            anyhow::Ok(v1::Mount { source: text(source)?, target: text(target)?, writable, allow_commits })
        };
        // The git directory comes first, because a bare repository may contain its worktrees.
        let mut mounts = Vec::from_iter(git_dir.map(|dir| mount(&dir, &dir, allow_commits)).transpose()?);
        mounts.push(mount(root, target, mode != ProjectMode::Ro)?);
        Ok(Self { mounts, workdir })
    }
}

fn text(path: &Path) -> Result<String> {
    path.to_str().map(String::from).with_context(|| format!("--project: {path:?} is not valid UTF-8"))
}

fn owner(path: &Path) -> Option<u32> {
    Some(path.metadata().ok()?.uid())
}

/// Returns whether `folder` is or contains the home folder of this user, of the user who ran sudo, or of the
/// folder's owner.
fn holds_a_home(folder: &Path) -> bool {
    let uids = [Some(rustix::process::geteuid().as_raw()), environment::sudo_uid(), owner(folder)];
    let homes = uids.into_iter().filter_map(|uid| Some(User::from_uid(uid?.into()).ok()??.dir));
    homes.chain(std::env::home_dir()).any(|home| home.canonicalize().unwrap_or(home).starts_with(folder))
}

/// Returns the nearest folder at or above `current` that has a `.git`, or else `current` itself.
///
/// The search stops before a home folder, which may be a checkout of its owner's settings and also holds
/// their keys. It also stops before a folder of another owner, or one in which anyone could put a `.git`.
fn find_root(current: &Path) -> &Path {
    let is_not_world_writable =
        |folder: &Path| folder.metadata().is_ok_and(|found| found.mode() & 0o002 == 0);
    let may_mount = |folder: &&Path| {
        *folder == current
            || (owner(folder) == owner(current) && is_not_world_writable(folder) && !holds_a_home(folder))
    };
    let has_git = |folder: &&Path| folder.join(".git").symlink_metadata().is_ok();
    current.ancestors().take_while(may_mount).find(has_git).unwrap_or(current)
}

/// Returns the git directory outside `root` that git needs, if there is one. Fails with the reason if `.git`
/// leads to a folder that cannot be shown to belong to this project.
fn outside_git_dir(root: &Path) -> Result<Option<PathBuf>, String> {
    let dot_git = root.join(".git");
    let named = match dot_git.symlink_metadata() {
        Ok(found) if found.is_symlink() => Some(dot_git.clone()),
        Ok(found) if !found.is_dir() => read_path(&dot_git, "gitdir: "),
        _ => return Ok(None),
    };
    let git_dir = named.and_then(|path| path.canonicalize().ok());
    let git_dir = git_dir.ok_or_else(|| format!("{dot_git:?} does not lead to a git directory"))?;
    if git_dir.starts_with(root) {
        return Ok(None);
    }
    let to_mount = main_git_dir(&git_dir, root).or_else(|| is_submodule(&git_dir, root).then_some(&*git_dir));
    let is_git_dir = |dir: &Path| ["HEAD", "objects", "refs"].iter().all(|name| dir.join(name).exists());
    match to_mount.filter(|dir| is_git_dir(dir) && owner(dir) == owner(root)) {
        Some(dir) => Ok(Some(dir.into())),
        None => Err(format!(
            "{dot_git:?} leads to {git_dir:?}, which does not name this project as its work tree or has another \
             owner; if you trust the project, add that repository with --mount"
        )),
    }
}

/// If `git_dir` belongs to a linked worktree at `root`, returns the git directory of the whole repository.
fn main_git_dir<'a>(git_dir: &'a Path, root: &Path) -> Option<&'a Path> {
    let main = git_dir.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
    // Only the folder of the named `.git` is resolved, so that a link to another worktree's `.git` never matches.
    let work_tree = read_path(&git_dir.join("gitdir"), "")?.parent()?.canonicalize().ok()?;
    let common = read_path(&git_dir.join("commondir"), "")?.canonicalize().ok()?;
    (work_tree == root && common == main).then_some(main)
}

/// Returns whether the config in `git_dir` names `root` as its work tree, as a submodule's config does.
fn is_submodule(git_dir: &Path, root: &Path) -> bool {
    let (settings, _) = config::parse(&read(&git_dir.join("config")).unwrap_or_default());
    let work_tree = settings.iter().rfind(|setting| setting.is("core", "worktree"));
    let work_tree = work_tree.map(|setting| git_dir.join(OsStr::from_bytes(&setting.value)));
    work_tree.is_some_and(|path| path.canonicalize().is_ok_and(|path| path == root))
}

/// Reads a file that holds one path after `prefix`. A relative path starts at the file's folder.
fn read_path(file: &Path, prefix: &str) -> Option<PathBuf> {
    let content = read(file)?;
    Some(file.parent()?.join(OsStr::from_bytes(content.strip_prefix(prefix.as_bytes())?.trim_ascii_end())))
}

/// Reads a regular file. It never opens a device, and never waits for a pipe.
fn read(path: &Path) -> Option<Vec<u8>> {
    path.symlink_metadata().ok().filter(|found| found.is_file())?;
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    let mut content = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut content).ok().map(|_| content)
}
