//! Holds the files that are downloaded from a Run until all of them have arrived, and then moves them into
//! place.
//!
//! Files are staged under numbers in one private folder, and their real names are kept in memory. So a failed
//! transfer changes nothing, and no file appears under its real name before the caller has had the chance to
//! refuse it. `unpack` and the CLI's downloads use this.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{
    Access, AtFlags, Mode, OFlags, accessat, fchmod, fstat, linkat, mkdirat, openat, readlinkat, renameat,
    symlinkat, unlinkat,
};
use rustix::io::Errno;
use tempfile::TempDir;

use sandboxd_model::random_id;

const FOLDER_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const NEW_FILE_FLAGS: OFlags =
    OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL).union(OFlags::CLOEXEC);

/// A staged file or symlink, identified by the number that is its name in the staging folder.
#[derive(Clone, Copy)]
pub struct Staged(u64);

/// An entry in the in-memory tree of a download.
pub enum Node {
    Folder(Folder),
    File(Staged),
    Symlink(Staged),
}

/// A folder of a download. It exists only in memory until the download is installed.
pub struct Folder {
    pub mode: u32,
    pub modified: Option<SystemTime>,
    pub entries: BTreeMap<OsString, Node>,
}

impl Default for Folder {
    fn default() -> Self {
        Self { mode: 0o755, modified: None, entries: BTreeMap::new() }
    }
}

/// A callback that sees each folder's destination and entries just before they are installed, and may change
/// them.
pub type Filter<'a> = dyn FnMut(&mut Staging, &Path, &mut Folder) -> io::Result<()> + 'a;

/// A private temporary folder of staged files. Dropping it removes the files that have not been installed.
pub struct Staging {
    base: PathBuf,
    dir: TempDir,
    opened: OwnedFd,
    count: u64,
    /// This field comes last, so that `dir` is removed while the base folder is still writable.
    _base_access: Option<WriteAccess>,
}

impl Staging {
    /// Creates a staging folder inside `base`, for files that will be installed in `base` or beneath it.
    pub fn new(base: &Path) -> io::Result<Self> {
        let opened_base = File::open(base).map(OwnedFd::from);
        let _base_access = opened_base.ok().as_ref().and_then(WriteAccess::grant);
        let private = Permissions::from_mode(0o700);
        let dir = tempfile::Builder::new().prefix(".download-").permissions(private).tempdir_in(base)?;
        let opened = rustix::fs::open(dir.path(), FOLDER_FLAGS, Mode::empty())?;
        Ok(Self { base: base.into(), dir, opened, count: 0, _base_access })
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn path_of(&self, Staged(number): Staged) -> PathBuf {
        self.path().join(number.to_string())
    }

    /// Stages a new file, whose content `fill` writes. The umask applies to `mode`.
    pub fn add_file(
        &mut self,
        mode: u32,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<Staged> {
        let (staged, name) = self.next_name();
        fill(&mut File::from(openat(&self.opened, name, NEW_FILE_FLAGS, Mode::from_raw_mode(mode))?))?;
        Ok(staged)
    }

    pub fn add_hard_link(&mut self, Staged(original): Staged) -> io::Result<Staged> {
        let (staged, name) = self.next_name();
        linkat(&self.opened, original.to_string(), &self.opened, name, AtFlags::empty())?;
        Ok(staged)
    }

    pub fn add_symlink(&mut self, target: &Path) -> io::Result<Staged> {
        let (staged, name) = self.next_name();
        symlinkat(target, &self.opened, name)?;
        Ok(staged)
    }

    /// Moves the entries of `tree` into the base folder. It follows no symlink that it finds there.
    pub fn install(mut self, tree: Folder, filter: &mut Filter) -> io::Result<()> {
        let base = self.base.clone();
        self.install_folder(&rustix::fs::open(&base, FOLDER_FLAGS, Mode::empty())?, &base, tree, filter)
    }

    fn next_name(&mut self) -> (Staged, String) {
        self.count += 1;
        (Staged(self.count), self.count.to_string())
    }

    fn install_folder(
        &mut self,
        opened: &OwnedFd,
        path: &Path,
        mut folder: Folder,
        filter: &mut Filter,
    ) -> io::Result<()> {
        filter(self, path, &mut folder)?;
        let _access = WriteAccess::grant(opened);
        for (name, node) in folder.entries {
            let path = path.join(&name);
            let with_path = |error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
            match node {
                Node::File(staged) | Node::Symlink(staged) => {
                    self.move_into_place(staged, opened, &name).map_err(with_path)?
                }
                Node::Folder(inner) => {
                    let entered = open_or_make_folder(opened, &name, inner.mode).map_err(with_path)?;
                    let modified = inner.modified;
                    self.install_folder(&entered, &path, inner, filter)?;
                    // Ignore a failure: only a folder's owner may set its time, and the copy is complete
                    // without it.
                    let _ = modified.map(|time| File::from(entered).set_modified(time));
                }
            }
        }
        Ok(())
    }

    /// Moves a staged file to `name` in `parent`. It uses a rename, which replaces a symlink and never
    /// follows it.
    fn move_into_place(&self, Staged(number): Staged, parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let staged = number.to_string();
        match renameat(&self.opened, &staged, parent, name) {
            Err(Errno::XDEV) => {}
            moved => return Ok(moved?),
        }
        let temporary = format!(".download-{}", random_id());
        let copied = self.copy_to_other_filesystem(&staged, parent, &temporary);
        copied.and_then(|()| Ok(renameat(parent, &temporary, parent, name)?)).inspect_err(|_| {
            let _ = unlinkat(parent, &temporary, AtFlags::empty());
        })
    }

    fn copy_to_other_filesystem(&self, staged: &str, parent: &OwnedFd, name: &str) -> io::Result<()> {
        if let Ok(target) = readlinkat(&self.opened, staged, Vec::new()) {
            return Ok(symlinkat(target, parent, name)?);
        }
        let mut from =
            File::from(openat(&self.opened, staged, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
        let metadata = from.metadata()?;
        if std::os::unix::fs::MetadataExt::nlink(&metadata) > 1 {
            // Copying the file once for each name would take space that the download's budget has not
            // counted.
            return Err(io::Error::other(
                "it has several names and another filesystem is mounted here; copy this folder by itself",
            ));
        }
        let to = File::from(openat(
            parent,
            name,
            NEW_FILE_FLAGS,
            Mode::from_raw_mode(metadata.permissions().mode()),
        )?);
        sandboxd_archive::copy_with_holes(&mut from, &to, |_| Ok(()))?;
        to.set_modified(metadata.modified()?)
    }
}

/// Keeps a read-only folder writable for its owner. Dropping it restores the folder's mode.
struct WriteAccess {
    folder: OwnedFd,
    mode: Mode,
}

impl WriteAccess {
    /// Returns `None` if this process can write to `folder` already, or if it may not change the mode. In the
    /// second case, the error comes from the first write.
    fn grant(folder: &OwnedFd) -> Option<Self> {
        accessat(folder, ".", Access::WRITE_OK, AtFlags::empty())
            .err()
            .filter(|errno| *errno == Errno::ACCESS)?;
        let (mode, folder) = (Mode::from_raw_mode(fstat(folder).ok()?.st_mode), folder.try_clone().ok()?);
        fchmod(&folder, mode | Mode::WUSR).ok().map(|()| Self { folder, mode })
    }
}

impl Drop for WriteAccess {
    fn drop(&mut self) {
        let _ = fchmod(&self.folder, self.mode);
    }
}

/// Opens the folder `name` in `parent`, first creating it if it is missing. It does not follow a symlink.
fn open_or_make_folder(parent: &OwnedFd, name: &OsStr, mode: u32) -> io::Result<OwnedFd> {
    match mkdirat(parent, name, Mode::from_raw_mode(mode)) {
        Ok(()) | Err(Errno::EXIST) => Ok(openat(parent, name, FOLDER_FLAGS, Mode::empty())?),
        Err(errno) => Err(errno.into()),
    }
}
