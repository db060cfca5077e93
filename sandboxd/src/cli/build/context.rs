//! Reads the inputs of a build from this machine: the Dockerfile, and the context as a tar archive.
//!
//! The context may be an untrusted project. Each of its folders is opened through its parent's descriptor, so
//! no symlink is followed, even if one replaces a folder during the walk.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Mode, OFlags};
use sandboxd_archive::Packer;
use sandboxd_parsers::dockerignore::{IgnoreRules, State};

use crate::cli::download::report_special_file;

const DEFAULT_NAMES: [&str; 3] = ["Dockerfile", "dockerfile", "Containerfile"];
const MAX_FILE_BYTES: u64 = 1 << 20;
const FOLDER_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub struct Dockerfile {
    /// The path by which messages name the file.
    pub label: String,
    pub content: Vec<u8>,
}

/// The folder whose files COPY and ADD can use.
pub struct BuildContext {
    folder: OwnedFd,
    rules: IgnoreRules,
}

/// Reads the Dockerfile, which is `file` or the default one in `folder`, and the rules for the context.
pub fn open(folder: &Path, file: Option<PathBuf>) -> Result<(Dockerfile, BuildContext)> {
    let opened = rustix::fs::open(folder, FOLDER_FLAGS, Mode::empty())
        .map_err(io::Error::from)
        .with_context(|| format!("CONTEXT must be a folder on this machine; open {}", folder.display()))?;
    let file = file.map_or_else(|| find_dockerfile(folder), Ok)?;
    let mut ignore_files = vec![folder.join(".dockerignore")];
    let dockerfile = if file == Path::new("-") {
        Dockerfile { label: "stdin".into(), content: read_limited(io::stdin()).context("read stdin")? }
    } else {
        let mut own_rules = file.clone().into_os_string();
        own_rules.push(".dockerignore");
        ignore_files.insert(0, own_rules.into());
        Dockerfile { label: file.display().to_string(), content: read_file(&file)? }
    };
    let rules = ignore_files.iter().find(|path| path.symlink_metadata().is_ok()).map(|path| read_rules(path));
    Ok((dockerfile, BuildContext { folder: opened, rules: rules.transpose()?.unwrap_or_default() }))
}

fn find_dockerfile(folder: &Path) -> Result<PathBuf> {
    let Some(path) = DEFAULT_NAMES.iter().map(|name| folder.join(name)).find(|path| path.is_file()) else {
        bail!("{} has no Dockerfile or Containerfile; name the file with --file", folder.display());
    };
    ensure!(
        path.canonicalize()?.starts_with(folder.canonicalize()?),
        "{} is a symlink that leads out of the context; name it with --file if you trust it",
        path.display()
    );
    Ok(path)
}

fn read_rules(path: &Path) -> Result<IgnoreRules> {
    ensure!(path.is_file(), "{} is not a regular file", path.display());
    IgnoreRules::parse(&read_file(path)?)
        .map_err(|(line, problem)| anyhow!("{}:{line}: {problem}", path.display()))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    File::open(path).and_then(read_limited).with_context(|| format!("read {}", path.display()))
}

fn read_limited(source: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    match source.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)? as u64 {
        ..=MAX_FILE_BYTES => Ok(content),
        _ => Err(io::Error::other("it is larger than 1 MiB")),
    }
}

impl BuildContext {
    /// Writes everything that is not ignored to `out`, as a tar archive.
    pub fn pack(&self, out: impl Write) -> io::Result<()> {
        let mut walk = Walk { packer: Packer::for_build(out), rules: &self.rules, unsent: Vec::new() };
        walk.add_contents(&self.folder, Path::new(""), self.rules.start())?;
        walk.packer.finish()
    }
}

struct Walk<'a, W: Write> {
    packer: Packer<W>,
    rules: &'a IgnoreRules,
    /// The path and the name of each ignored folder above the current entry that is not in the archive yet.
    /// Such a folder is added only if an exception keeps something beneath it.
    unsent: Vec<(PathBuf, PathBuf)>,
}

impl<W: Write> Walk<'_, W> {
    /// Adds what is in `folder`, which has the name `name` in the archive.
    fn add_contents(&mut self, folder: &OwnedFd, name: &Path, state: &State) -> io::Result<()> {
        let listing = fs::read_dir(path_of(folder)).and_then(|entries| {
            let describe = |entry: fs::DirEntry| Ok((entry.file_name(), entry.file_type()?.is_dir()));
            entries.map(|entry| entry.and_then(describe)).collect::<io::Result<Vec<_>>>()
        });
        let mut listing = listing.map_err(|error| with_name(name, error))?;
        listing.sort();
        for (entry, is_folder) in listing {
            let (path, name) = (path_of(folder).join(&entry), name.join(&entry));
            let state = self.rules.advance(state, &entry.to_string_lossy());
            self.unsent.push((path, name.clone()));
            if !self.rules.ignores(&state) {
                for (path, name) in std::mem::take(&mut self.unsent) {
                    let added = self.packer.add(&path, &name, &mut report_special_file);
                    added.map_err(|error| with_name(&name, error))?;
                }
            }
            if is_folder {
                self.enter(folder, &entry, &name, &self.rules.advance(&state, "/"))?;
            }
            self.unsent.pop();
        }
        Ok(())
    }

    fn enter(&mut self, parent: &OwnedFd, entry: &OsStr, name: &Path, state: &State) -> io::Result<()> {
        if self.rules.ignores_all_in(state) {
            return Ok(());
        }
        let folder = rustix::fs::openat(parent, entry, FOLDER_FLAGS | OFlags::NOFOLLOW, Mode::empty());
        self.add_contents(&folder.map_err(|errno| with_name(name, errno.into()))?, name, state)
    }
}

fn path_of(folder: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

fn with_name(name: &Path, error: io::Error) -> io::Error {
    let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
    let advice = if is_denied { "; make it readable, or list it in .dockerignore" } else { "" };
    io::Error::new(error.kind(), format!("{name:?}: {error}{advice}"))
}
