//! Finds a server's launcher, which is the program at the start of its command, such as `npx` or `python`.
//!
//! The search imitates the one that the MCP client would do. `convert` uses the result to mount the host
//! paths that the launcher needs in order to start.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::paths::{ImportingUser, canonical_or_same, is_in_host_image, mount_spec};

/// The folders, relative to the user's home, in which installers put programs.
const HOME_BIN_FOLDERS: [&str; 4] = [".local/bin", ".cargo/bin", ".bun/bin", ".deno/bin"];

/// What a Run needs in order to start a server's program.
pub struct Launcher {
    /// The program's real path, if the command names only a symlink into a Node installation or a virtual
    /// environment.
    pub program: Option<PathBuf>,
    /// The mounts that the program needs, each as `SRC` or `SRC:DST`.
    pub mounts: Vec<String>,
    /// The folder to add to the Run's PATH, unless the program is in the `host` image.
    pub folder: Option<PathBuf>,
}

impl ImportingUser {
    /// Finds the program `name`, and the host paths that must be mounted for it.
    pub fn find_launcher(&self, name: &str) -> Result<Launcher, String> {
        let found =
            self.search_path().into_iter().map(|folder| folder.join(name)).find(|path| is_program(path));
        let found =
            found.ok_or(format!("there is no program {name:?} here; install it, or give its whole path"))?;
        let linked = link_target(&found).filter(|target| {
            let is_installed = |path| self.environment_root(path).is_some() || self.is_in_node_modules(path);
            !is_installed(&found) && is_installed(target)
        });
        let program = linked.as_ref().unwrap_or(&found);
        let folder = program.parent().unwrap_or(program);

        let mut needed = if is_in_host_image(program) {
            vec![]
        } else if folder.ends_with("shims")
            || canonical_or_same(program.clone()).ends_with("volta-shim")
            || program.starts_with("/snap")
        {
            return Err(format!(
                "{} is only a shim for another program; give the path of the real program",
                program.display()
            ));
        } else if let Some(root) = self.environment_root(program) {
            vec![root.to_owned()]
        } else if self.is_in_node_modules(program) {
            // A package's program needs the packages beside it. `convert` mounts those.
            vec![]
        } else {
            // uvx runs the `uv` in its own folder, and npx runs the `node` in its own folder.
            let companions =
                [("uvx", "uv"), ("npx", "node")].into_iter().filter(|(name, _)| program.ends_with(name));
            let companions = companions.map(|(_, other)| folder.join(other)).filter(|path| is_program(path));
            companions.chain([program.clone()]).collect()
        };
        if !self.is_in_node_modules(program) || !needed.is_empty() {
            self.add_installations(program, &mut needed);
        }
        if folder.with_file_name("pyvenv.cfg").exists() {
            self.add_installations(&folder.join("python"), &mut needed);
        }

        if let Some(path) = needed.iter().find(|path| !self.is_safe_to_mount(path)) {
            return Err(format!(
                "{} leads to something other than a program of yours or its installation",
                path.display()
            ));
        }
        let mounts = needed.iter().map(|path| mount_spec(path)).collect::<Result<_, _>>()?;
        Ok(Launcher {
            mounts,
            folder: Some(folder.to_owned()).filter(|folder| !is_in_host_image(folder)),
            program: linked,
        })
    }

    /// Returns the root of the Node installation or Python virtual environment whose `bin` folder has
    /// `program`.
    fn environment_root<'a>(&self, program: &'a Path) -> Option<&'a Path> {
        let has_marker =
            |root: &Path| ["lib/node_modules", "pyvenv.cfg"].iter().any(|marker| root.join(marker).exists());
        program
            .ancestors()
            .nth(2)
            .filter(|root| !is_in_host_image(root) && self.is_specific(root) && has_marker(root))
    }

    /// Adds to `needed` the installation that `program` resolves to, which has an interpreter's libraries or
    /// a script's packages.
    ///
    /// Both the canonical path and the symlink's literal target are used, because a virtual environment may
    /// reach its interpreter through a folder that is itself a symlink.
    fn add_installations(&self, program: &Path, needed: &mut Vec<PathBuf>) {
        let link_text = fs::read_link(program).ok().filter(|target| target.is_absolute());
        for target in [canonical_or_same(program.into())].into_iter().chain(link_text) {
            let is_covered = is_in_host_image(&target)
                || needed.iter().any(|path| path.is_dir() && target.starts_with(path));
            let prefix =
                target.ancestors().nth(2).filter(|prefix| !is_covered && self.is_installation(prefix));
            needed.extend(prefix.map(Path::to_owned));
        }
    }

    fn is_installation(&self, folder: &Path) -> bool {
        self.is_specific(folder) && ["bin", "lib"].iter().all(|name| folder.join(name).is_dir())
    }

    /// Returns whether `path` is a program or an installation that is world-readable or belongs to this user.
    /// The client's config file may come from an untrusted repository, whose symlinks can point anywhere.
    fn is_safe_to_mount(&self, path: &Path) -> bool {
        let real = canonical_or_same(path.into());
        let is_public =
            has_mode(&real, 0o004) && real.ancestors().skip(1).all(|folder| has_mode(folder, 0o001));
        (is_public || self.owns(&real)) && (self.is_installation(&real) || is_program(&real))
    }

    /// Returns the folders to search for a program. Under sudo, the user's own folders come first, as they
    /// would have in the PATH that sudo has replaced.
    fn search_path(&self) -> Vec<PathBuf> {
        let path: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .filter(|folder| folder.is_absolute())
            .collect();
        let user_folders = self
            .nvm_node()
            .into_iter()
            .chain(HOME_BIN_FOLDERS.map(|folder| self.home.join(folder)))
            .collect();
        if self.sudo_group.is_some() { [user_folders, path] } else { [path, user_folders] }.concat()
    }

    /// Returns the `bin` folder of the newest Node version that matches nvm's default alias, or of the newest
    /// version overall if none matches.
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

fn has_mode(path: &Path, bits: u32) -> bool {
    path.metadata().is_ok_and(|file| file.mode() & bits != 0)
}

fn is_program(path: &Path) -> bool {
    path.is_file() && has_mode(path, 0o111)
}

/// Follows exactly one symlink. Following a second could lead to a script with a different name.
fn link_target(link: &Path) -> Option<PathBuf> {
    let target = link.with_file_name(fs::read_link(link).ok()?);
    Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?))
}
