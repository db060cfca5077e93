//! Finds a command's program as its client would, and what it needs of the host to start.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::paths::{Person, is_in_image, mount, resolved};

/// Where installers put launchers, below a home.
const HOME_FOLDERS: [&str; 4] = [".local/bin", ".cargo/bin", ".bun/bin", ".deno/bin"];

pub struct Launcher {
    /// The path to start it by, if the command names only a link to it.
    pub program: Option<PathBuf>,
    /// Each is `SRC` or `SRC:DST`.
    pub mounts: Vec<String>,
    /// What a Run must have on its PATH.
    pub folder: Option<PathBuf>,
}

impl Person {
    pub fn launcher(&self, name: &str) -> Result<Launcher, String> {
        let found =
            self.search_path().into_iter().map(|folder| folder.join(name)).find(|path| is_program(path));
        let found =
            found.ok_or(format!("there is no program {name:?} here; install it, or give its whole path"))?;
        let linked = link_target(&found)
            .filter(|target| self.home_of(&found).is_none() && self.home_of(target).is_some());
        let program = linked.as_ref().unwrap_or(&found);
        let folder = program.parent().unwrap_or(program);

        let mut parts = if is_in_image(program) {
            vec![]
        } else if folder.ends_with("shims")
            || resolved(program.clone()).ends_with("volta-shim")
            || program.starts_with("/snap")
        {
            return Err(format!(
                "{} only stands in for another program; give that one's path",
                program.display()
            ));
        } else if let Some(home) = self.home_of(program) {
            vec![home.to_owned()]
        } else {
            // uvx runs the uv beside it, and npx the node.
            let companions =
                [("uvx", "uv"), ("npx", "node")].into_iter().filter(|(name, _)| program.ends_with(name));
            let companions = companions.map(|(_, other)| folder.join(other)).filter(|path| is_program(path));
            companions.chain([program.clone()]).collect()
        };
        self.add_surroundings(program, &mut parts);
        if folder.with_file_name("pyvenv.cfg").exists() {
            self.add_surroundings(&folder.join("python"), &mut parts);
        }

        if let Some(part) = parts.iter().find(|part| !self.is_launcher(part)) {
            return Err(format!(
                "{} leads to something other than a program of yours or its installation",
                part.display()
            ));
        }
        let mounts = parts.iter().map(|part| mount(part)).collect::<Result<_, _>>()?;
        Ok(Launcher {
            mounts,
            folder: Some(folder.to_owned()).filter(|folder| !is_in_image(folder)),
            program: linked,
        })
    }

    /// The Node installation or the virtual environment that has this in its `bin`.
    fn home_of<'a>(&self, program: &'a Path) -> Option<&'a Path> {
        let has_sign =
            |home: &Path| ["lib/node_modules", "pyvenv.cfg"].iter().any(|sign| home.join(sign).exists());
        program.ancestors().nth(2).filter(|home| !is_in_image(home) && self.is_narrow(home) && has_sign(home))
    }

    /// What a link leads to needs its own: an interpreter's libraries, or a script's packages. A virtual
    /// environment may reach its interpreter through a folder that is itself a link.
    fn add_surroundings(&self, program: &Path, parts: &mut Vec<PathBuf>) {
        let written = fs::read_link(program).ok().filter(|target| target.is_absolute());
        for target in [resolved(program.into())].into_iter().chain(written) {
            let is_there =
                is_in_image(&target) || parts.iter().any(|part| part.is_dir() && target.starts_with(part));
            let prefix = target.ancestors().nth(2).filter(|prefix| !is_there && self.is_installation(prefix));
            parts.extend(prefix.map(Path::to_owned));
        }
    }

    fn is_installation(&self, folder: &Path) -> bool {
        self.is_narrow(folder) && ["bin", "lib"].iter().all(|name| folder.join(name).is_dir())
    }

    /// The file may have come with a repository, whose links lead wherever it likes.
    fn is_launcher(&self, part: &Path) -> bool {
        let real = resolved(part.into());
        let is_public =
            has_mode(&real, 0o004) && real.ancestors().skip(1).all(|folder| has_mode(folder, 0o001));
        (is_public || self.owns(&real)) && (self.is_installation(&real) || is_program(&real))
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

fn has_mode(path: &Path, bits: u32) -> bool {
    path.metadata().is_ok_and(|file| file.mode() & bits != 0)
}

fn is_program(path: &Path) -> bool {
    path.is_file() && has_mode(path, 0o111)
}

/// One step only, because the next may lead to a script that has another name.
fn link_target(link: &Path) -> Option<PathBuf> {
    let target = link.with_file_name(fs::read_link(link).ok()?);
    Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?))
}
