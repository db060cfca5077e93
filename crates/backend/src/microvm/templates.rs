//! Stores templates, which are the saved guests that Runs are restored from. All the daemons on a host may
//! share the folder.
//!
//! Each template is a folder with a file lock. A shared lock is needed to restore from the template, and an
//! exclusive lock to make or remove it. A template is complete once it has the file `state`, which is put in
//! place last. A running microVM needs no lock, because it has the files open.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use crate::blocking;
use sandboxd_host::ignore_missing;
use sandboxd_host::state_dir::{lock_folder, make_private_dir, make_trusted_dir};

const EXTENSION: &str = "template";
const MAX_IDLE_TIME: Duration = Duration::from_secs(24 * 3600);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);

const STATE: &str = "state";
const UNFINISHED_STATE: &str = "state.new";
const MEMORY: &str = "memory";
const DISK: &str = "disk";

/// The folder that holds the templates.
pub struct Templates {
    dir: PathBuf,
    max_count: usize,
}

/// A complete template with a shared lock, which keeps it from being pruned until this value is dropped.
pub struct Template {
    path: PathBuf,
    folder: File,
    /// Whether the call that returned this template also made it.
    pub is_new: bool,
}

/// The files of a saved guest: Firecracker's device and CPU state, the guest's memory, and its disk at that
/// moment.
pub struct SavedVm {
    pub state: File,
    pub memory: File,
    pub disk: File,
}

/// The paths at which to create the files of a [`SavedVm`].
pub struct Destination {
    pub state: PathBuf,
    pub memory: PathBuf,
    pub disk: PathBuf,
}

impl Templates {
    pub fn new(dir: PathBuf, max_count: usize) -> Self {
        Self { dir, max_count }
    }

    /// Returns the template `name`, first calling `make` if it does not exist. If several callers ask at
    /// once, one of them makes it and the others wait.
    pub async fn get_or_make(
        &self,
        name: &str,
        make: impl AsyncFnOnce(Destination) -> Result<SavedVm>,
    ) -> Result<Template> {
        make_trusted_dir(&self.dir, "microvm.template_dir")?;
        // With a template on tmpfs, each page that a guest writes would be charged to that guest twice.
        ensure!(
            rustix::fs::statfs(&self.dir)?.f_type != libc::TMPFS_MAGIC,
            "microvm.template_dir {} is in memory; choose a folder on a disk",
            self.dir.display()
        );
        let path = self.dir.join(format!("{name}.{EXTENSION}"));
        loop {
            make_private_dir(&path)?;
            if let Some(folder) = lock_folder(&path, File::try_lock_shared)?
                && is_complete(&path)
            {
                folder.set_modified(SystemTime::now())?;
                return Ok(Template { path, folder, is_new: false });
            }
            if let Some(folder) = lock_folder(&path, File::try_lock)?
                && !is_complete(&path)
            {
                make_in(&path, make).await.inspect_err(|_| drop(fs::remove_dir_all(&path)))?;
                // Changing the lock is not atomic. Only a prune could take the template in between, and a
                // prune removes the newest template last.
                folder.lock_shared()?;
                return Ok(Template { path, folder, is_new: true });
            }
            tokio::time::sleep(LOCK_RETRY_INTERVAL).await;
        }
    }

    /// Removes the templates that are incomplete, long unused, or not among the `max_count` most recently
    /// used.
    pub fn prune(&self) -> Result<()> {
        let paths = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut templates: Vec<_> = paths
            .filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION))
            .filter_map(|path| {
                Some((path.symlink_metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default(), path))
            })
            .collect();
        if !templates.is_empty() {
            make_trusted_dir(&self.dir, "microvm.template_dir")?;
        }
        templates.sort();
        for (rank, (idle_time, path)) in templates.iter().enumerate() {
            let is_wanted = || rank < self.max_count && *idle_time < MAX_IDLE_TIME && is_complete(path);
            if !is_wanted()
                && let Some(_lock) = lock_folder(path, File::try_lock)?
                && !is_wanted()
            {
                fs::remove_dir_all(path).with_context(|| format!("remove {}", path.display()))?;
            }
        }
        Ok(())
    }
}

fn is_complete(path: &Path) -> bool {
    [STATE, MEMORY, DISK].iter().all(|name| path.join(name).exists())
}

/// Makes a template in the locked folder `path`, replacing the files of any earlier attempt.
async fn make_in(path: &Path, make: impl AsyncFnOnce(Destination) -> Result<SavedVm>) -> Result<()> {
    let [state, memory, disk] = [UNFINISHED_STATE, MEMORY, DISK].map(|name| path.join(name));
    [&path.join(STATE), &state, &memory, &disk]
        .into_iter()
        .try_for_each(|leftover| ignore_missing(fs::remove_file(leftover)))?;
    let saved = make(Destination { state, memory, disk }).await?;
    let path = path.to_owned();
    blocking(move || {
        for file in [saved.state, saved.memory, saved.disk] {
            // Every VMM reads these files, and none may change them. The folder's mode keeps other users out.
            fchown(&file, Some(0), Some(0))?;
            file.set_permissions(Permissions::from_mode(0o444))?;
            file.sync_all()?;
        }
        Ok(fs::rename(path.join(UNFINISHED_STATE), path.join(STATE))?)
    })
    .await
}

impl Template {
    pub fn open(&self) -> Result<SavedVm> {
        let open = |name| File::open(self.path.join(name)).with_context(|| format!("open {name} of {self}"));
        Ok(SavedVm { state: open(STATE)?, memory: open(MEMORY)?, disk: open(DISK)? })
    }

    /// Removes the template, so that the next caller who needs it makes it again.
    pub fn discard(self) -> io::Result<()> {
        // If another caller has already removed this folder, the path may now belong to its replacement.
        if self.folder.metadata()?.nlink() == 0 {
            Ok(())
        } else {
            ignore_missing(fs::remove_dir_all(&self.path))
        }
    }
}

impl fmt::Display for Template {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(formatter)
    }
}
