//! Identifies the user whose config is being imported, and decides which of the host paths in that config may
//! be mounted automatically. `convert` and `launcher` use these checks.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{Gid, Group, Uid, User};

use crate::cli::environment;

/// The host folders that the `host` image already contains, and that therefore need no mount.
const HOST_IMAGE_FOLDERS: [&str; 4] = ["/usr", "/bin", "/sbin", "/lib"];
/// The files that mark a folder as the root of a project.
const PROJECT_FILES: [&str; 5] =
    ["package.json", "pyproject.toml", "requirements.txt", "setup.py", "deno.json"];
/// The folders in which clients keep a project's settings.
const CLIENT_FOLDERS: [&str; 8] =
    [".codex", ".cursor", ".gemini", ".kiro", ".opencode", ".roo", ".vscode", ".zed"];
/// The size of the largest file that an import reads.
const MAX_FILE_MIB: u64 = 256;
const SCRIPT_EXTENSIONS: [&str; 5] = ["cjs", "js", "mjs", "py", "ts"];

/// The user whose config is being imported: the user who ran sudo, or otherwise the current user.
pub struct ImportingUser {
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
    /// The name of the user's primary group. It is set only under sudo.
    pub sudo_group: Option<String>,
    /// The user's name in the form that an entry's `callers` accepts.
    pub caller: String,
}

impl ImportingUser {
    pub fn detect() -> Result<Self> {
        let sudo_uid = environment::sudo_uid().filter(|uid| *uid != 0);
        let own_uid = sudo_uid.unwrap_or(Uid::effective().as_raw());
        let caller =
            User::from_uid(Uid::from_raw(own_uid))?.map_or(format!("uid:{own_uid}"), |user| user.name);
        let Some(user) = sudo_uid.map(|uid| User::from_uid(Uid::from_raw(uid))).transpose()?.flatten() else {
            let home = canonical_or_same(std::env::home_dir().context("HOME is not set")?);
            return Ok(Self {
                uid: Uid::effective().as_raw(),
                gid: Gid::effective().as_raw(),
                home,
                sudo_group: None,
                caller,
            });
        };
        let sudo_group = Group::from_gid(user.gid)?.map(|group| group.name);
        Ok(Self {
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            home: canonical_or_same(user.dir),
            sudo_group,
            caller,
        })
    }

    /// Returns whether this user owns the canonical path `real`. Root owns the whole system, so for root only
    /// paths in its home count.
    pub fn owns(&self, real: &Path) -> bool {
        real.metadata().is_ok_and(|file| file.uid() == self.uid)
            && (self.uid != 0 || real.starts_with(&self.home))
    }

    /// Returns the path to mount for a `path` that a server's settings name, or `None` if it needs no mount.
    /// For a script in a project, that is the project's folder. The error tells the user why the path is not
    /// mounted.
    pub fn path_to_mount(&self, path: &Path) -> Result<Option<PathBuf>, String> {
        if !path.is_absolute() || is_in_host_image(path) {
            return Ok(None);
        }

        let is_script = is_script(path);
        let is_project = |folder: &&Path| PROJECT_FILES.iter().any(|name| folder.join(name).exists());
        let path = path
            .ancestors()
            .take_while(|folder| is_script && self.is_specific(folder))
            .find(is_project)
            .unwrap_or(path);
        let real = path.canonicalize().map_err(|_| {
            format!(
                "{} does not exist; if the server is to make it, grant its folder with --write",
                path.display()
            )
        })?;

        // Mount only a path that clearly belongs to this user and is not likely to be private.
        if !self.is_specific(&real) || self.is_hidden(path) || self.is_hidden(&real) || !self.owns(&real) {
            return Err(format!(
                "{} is not mounted, because it is too wide, hidden or not yours; see --read",
                path.display()
            ));
        }
        if real.starts_with("/run") || contains_socket(&real) {
            return Err(format!("{} is not mounted, because it contains host sockets", path.display()));
        }
        Ok(Some(path.into()))
    }

    /// Returns the folder of the project to which a client's config `file` belongs. A global config belongs
    /// to none.
    pub fn project_of(&self, file: &Path) -> Option<PathBuf> {
        let file = file.canonicalize().ok()?;
        let is_client_folder = |folder: &&Path| CLIENT_FOLDERS.iter().any(|name| folder.ends_with(name));
        let enclosing = file.ancestors().skip(1).find(|folder| !is_client_folder(folder));
        enclosing.filter(|folder| *folder != self.home && !self.is_hidden(folder)).map(Into::into)
    }

    /// Returns whether `path` is, or is inside, a dotfile or dot-folder directly in the user's home.
    pub fn is_hidden(&self, path: &Path) -> bool {
        path.strip_prefix(&self.home).is_ok_and(|rest| rest.to_string_lossy().starts_with('.'))
    }

    /// Returns whether `path` is specific enough to mount. A top-level folder is not, and neither is
    /// `~/.local` or any folder above it, such as the user's home.
    pub fn is_specific(&self, path: &Path) -> bool {
        path.components().count() > 2 && !self.home.join(".local").starts_with(path)
    }
}

pub fn is_script(path: &Path) -> bool {
    path.extension().is_some_and(|extension| SCRIPT_EXTENSIONS.iter().any(|known| extension == *known))
}

/// Returns whether `path` is a Unix socket or directly contains one. On some kernels, a Run could connect to
/// a mounted socket, such as an SSH agent's.
pub fn contains_socket(path: &Path) -> bool {
    let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    inside
        .chain([path.into()])
        .any(|path| path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()))
}

/// Reads a text file, up to a limit, because a repository's file can be a symlink to one that never ends.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?.take(MAX_FILE_MIB << 20);
    let text = io::read_to_string(&mut file);
    if file.limit() == 0 {
        Err(io::Error::other(format!("it is not under {MAX_FILE_MIB} MiB")))
    } else {
        text
    }
}

pub fn canonical_or_same(path: PathBuf) -> PathBuf {
    path.canonicalize().unwrap_or(path)
}

pub fn is_in_host_image(path: &Path) -> bool {
    HOST_IMAGE_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

/// Formats the `mounts` value that makes `path` available at the same path in the Run. The source is the
/// canonical path, because the daemon does not follow symlinks.
pub fn mount_spec(path: &Path) -> Result<String, String> {
    let (real, path) = (
        path.canonicalize().map_err(|error| format!("{}: {error}", path.display()))?,
        path.components().collect::<PathBuf>(),
    );
    let [source, target] = [&real, &path].map(|path| path.to_string_lossy());
    if source.contains(':') || target.contains(':') || target.contains("/..") {
        return Err(format!("{target} cannot be mounted, with a `:` or `..` in its path"));
    }
    Ok(if real == path { source.into() } else { format!("{source}:{target}") })
}
