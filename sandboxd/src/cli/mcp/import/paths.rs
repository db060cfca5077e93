//! Finds what a command needs of the host, to be mounted read-only.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{Group, Uid, User};

/// The image `host` has these.
const IN_IMAGE: [&str; 4] = ["/usr", "/bin", "/sbin", "/lib"];
/// Where installers put launchers, below a home.
const HOME_FOLDERS: [&str; 4] = [".local/bin", ".cargo/bin", ".bun/bin", ".deno/bin"];
const PROJECT_FILES: [&str; 3] = ["package.json", "pyproject.toml", "deno.json"];
const SCRIPT_ENDINGS: [&str; 5] = ["cjs", "js", "mjs", "py", "ts"];

/// Whose config is being imported: the one who called sudo, if anyone did.
pub struct Person {
    uid: u32,
    pub home: PathBuf,
    /// Under sudo, their primary group.
    pub own_group: Option<String>,
}

pub struct Launcher {
    /// Each is `SRC` or `SRC:DST`.
    pub mounts: Vec<String>,
    /// What a Run must have on its PATH.
    pub folder: Option<PathBuf>,
}

impl Person {
    pub fn find() -> Result<Self> {
        let by_sudo = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok()).filter(|uid| *uid != 0);
        let Some(user) = by_sudo.map(|uid| User::from_uid(Uid::from_raw(uid))).transpose()?.flatten() else {
            let home = resolved(std::env::home_dir().context("HOME is not set")?);
            return Ok(Self { uid: Uid::effective().as_raw(), home, own_group: None });
        };
        let own_group = Group::from_gid(user.gid)?.map(|group| group.name);
        Ok(Self { uid: user.uid.as_raw(), home: resolved(user.dir), own_group })
    }

    pub fn launcher(&self, program: &str) -> Result<Launcher, String> {
        let is_program =
            |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
        let found = self.search_path().into_iter().map(|folder| folder.join(program)).find(is_program);
        let found = found
            .ok_or(format!("there is no program {program:?} here; install it, or give its whole path"))?;
        let real = found.canonicalize().map_err(|error| error.to_string())?;
        let folder = found.parent().unwrap_or(&found);
        let above = folder.parent().unwrap_or(folder);

        let mut parts = if is_in_image(&found) {
            vec![]
        } else if folder.ends_with("shims") || real.ends_with("volta-shim") || found.starts_with("/snap") {
            return Err(format!(
                "{} only stands in for another program; give that one's path",
                found.display()
            ));
        } else if self.is_narrow(above)
            && ["lib/node_modules", "pyvenv.cfg"].iter().any(|sign| above.join(sign).exists())
        {
            // A Node of nvm's, or a virtual environment.
            vec![above.to_owned()]
        } else {
            // uvx runs the uv beside it, and npx the node.
            let companions =
                [("uvx", "uv"), ("npx", "node")].into_iter().filter(|(name, _)| found.ends_with(name));
            let companions = companions.map(|(_, other)| folder.join(other)).filter(|path| path.exists());
            companions.chain([found.clone()]).collect()
        };
        // What a link leads to needs its own surroundings: an interpreter's libraries, or a script's packages.
        if !is_in_image(&real) && !parts.iter().any(|part| part.is_dir() && real.starts_with(part)) {
            let is_prefix =
                |path: &&Path| self.is_narrow(path) && path.join("lib").is_dir() && path.join("bin").is_dir();
            parts.extend(real.ancestors().skip(2).take(1).find(is_prefix).map(Path::to_owned));
        }
        // A virtual environment reaches its interpreter by a path that may itself be a link.
        let linked = fs::read_link(&found).ok().filter(|target| target.is_absolute() && !is_in_image(target));
        parts.extend(
            linked
                .as_deref()
                .and_then(|target| target.ancestors().nth(2))
                .filter(|path| self.is_narrow(path) && path.is_symlink())
                .map(Path::to_owned),
        );

        if let Some(part) = parts.iter().find(|part| !self.is_launcher(part)) {
            return Err(format!(
                "{} leads to something other than a program of yours or its installation",
                part.display()
            ));
        }
        let mounts = parts.iter().map(|part| mount(part)).collect::<Result<_, _>>()?;
        Ok(Launcher { mounts, folder: Some(folder.to_owned()).filter(|folder| !is_in_image(folder)) })
    }

    /// The file may have come with a repository, whose links lead wherever it likes.
    fn is_launcher(&self, part: &Path) -> bool {
        let real = resolved(part.into());
        let has_mode = |path: &Path, bits| path.metadata().is_ok_and(|file| file.mode() & bits != 0);
        let is_public =
            has_mode(&real, 0o004) && real.ancestors().skip(1).all(|folder| has_mode(folder, 0o001));
        let is_installation =
            self.is_narrow(&real) && ["bin", "lib"].iter().all(|name| real.join(name).is_dir());
        (is_public || self.owns(&real)) && (is_installation || (real.is_file() && has_mode(&real, 0o111)))
    }

    /// Root owns the whole system, so only its home counts.
    fn owns(&self, real: &Path) -> bool {
        real.metadata().is_ok_and(|file| file.uid() == self.uid)
            && (self.uid != 0 || real.starts_with(&self.home))
    }

    /// For a path that a command names. A script brings its project. The error is why there is no mount.
    pub fn share_for(&self, path: &Path) -> Result<Option<PathBuf>, String> {
        if !path.is_absolute() || is_in_image(path) {
            return Ok(None);
        }

        let is_script =
            path.extension().is_some_and(|ending| SCRIPT_ENDINGS.iter().any(|known| ending == *known));
        let is_project = |folder: &&Path| PROJECT_FILES.iter().any(|name| folder.join(name).exists());
        let path = path
            .ancestors()
            .take_while(|folder| is_script && self.is_narrow(folder))
            .find(is_project)
            .unwrap_or(path);
        let real = path.canonicalize().map_err(|_| {
            format!("{} does not exist; if the server is to make it, mount its folder `:rw`", path.display())
        })?;

        // Only what is plainly this person's to share.
        if !self.is_narrow(&real) || self.hides(&real) || !self.owns(&real) {
            return Err(format!(
                "{} is not mounted, being too wide, hidden or not yours; add it to `mounts` if you mean it",
                path.display()
            ));
        }
        Ok(Some(path.into()))
    }

    pub fn hides(&self, path: &Path) -> bool {
        path.strip_prefix(&self.home).is_ok_and(|rest| rest.to_string_lossy().starts_with('.'))
    }

    /// Whether it is neither a folder at the top, nor a home, nor all of `~/.local`.
    fn is_narrow(&self, path: &Path) -> bool {
        path.components().count() > 2 && !self.home.join(".local").starts_with(path)
    }

    /// sudo has replaced this person's PATH, in which their own folders would have come first.
    fn search_path(&self) -> Vec<PathBuf> {
        let path: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .filter(|folder| folder.is_absolute())
            .collect();
        let own =
            self.nvm_node().into_iter().chain(HOME_FOLDERS.map(|folder| self.home.join(folder))).collect();
        if self.own_group.is_some() { [own, path] } else { [path, own] }.concat()
    }

    /// The newest that fits nvm's default, or else the newest of all.
    fn nvm_node(&self) -> Option<PathBuf> {
        let numbers = |text: &str| {
            text.trim()
                .trim_start_matches('v')
                .split('.')
                .map_while(|part| part.parse().ok())
                .collect::<Vec<u32>>()
        };
        let default = numbers(&fs::read_to_string(self.home.join(".nvm/alias/default")).unwrap_or_default());
        let rank = |entry: &fs::DirEntry| {
            let version = numbers(&entry.file_name().to_string_lossy());
            (version.starts_with(&default), version)
        };
        Some(
            fs::read_dir(self.home.join(".nvm/versions/node"))
                .ok()?
                .flatten()
                .max_by_key(rank)?
                .path()
                .join("bin"),
        )
    }
}

fn resolved(path: PathBuf) -> PathBuf {
    path.canonicalize().unwrap_or(path)
}

fn is_in_image(path: &Path) -> bool {
    IN_IMAGE.iter().any(|folder| path.starts_with(folder))
}

/// The daemon follows no symlink, so the source is the real path.
pub fn mount(path: &Path) -> Result<String, String> {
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
