//! The folder of templates, which all the daemons on a host may share.
//!
//! Each template is a folder, and the lock on that folder says who has it: shared to restore from it, exclusive to
//! make or remove it. It is whole once it has the file `state`, which comes last. A running microVM needs no
//! lock, because it has the files open.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use crate::backend::blocking;
use crate::host::ignore_missing;
use crate::host::state_dir::{lock_folder, make_private_dir, make_trusted_dir};

const EXTENSION: &str = "template";
const UNUSED_LIFE: Duration = Duration::from_secs(24 * 3600);
const LOCK_PAUSE: Duration = Duration::from_millis(50);

const STATE: &str = "state";
const UNFINISHED_STATE: &str = "state.new";
const MEMORY: &str = "memory";
const DISK: &str = "disk";

pub struct Templates {
    dir: PathBuf,
    max_count: usize,
}

/// It cannot be pruned for as long as this lives.
pub struct Template {
    path: PathBuf,
    folder: File,
    pub is_new: bool,
}

/// A guest as it was saved, and its disk at that moment.
pub struct Saved {
    pub state: File,
    pub memory: File,
    pub disk: File,
}

/// Where to save one.
pub struct Destination {
    pub state: PathBuf,
    pub memory: PathBuf,
    pub disk: PathBuf,
}

impl Templates {
    pub fn new(dir: PathBuf, max_count: usize) -> Self {
        Self { dir, max_count }
    }

    /// Of all who ask at once, one makes it and the rest wait.
    pub async fn get_or_make(
        &self,
        name: &str,
        make: impl AsyncFnOnce(Destination) -> Result<Saved>,
    ) -> Result<Template> {
        make_trusted_dir(&self.dir, "microvm.template_dir")?;
        // There each page that a guest writes would be charged to it twice.
        ensure!(
            rustix::fs::statfs(&self.dir)?.f_type != libc::TMPFS_MAGIC,
            "microvm.template_dir {} is in memory; choose a folder on a disk",
            self.dir.display()
        );
        let path = self.dir.join(format!("{name}.{EXTENSION}"));
        loop {
            make_private_dir(&path)?;
            if let Some(folder) = lock_folder(&path, File::try_lock_shared)?
                && is_whole(&path)
            {
                folder.set_modified(SystemTime::now())?;
                return Ok(Template { path, folder, is_new: false });
            }
            if let Some(folder) = lock_folder(&path, File::try_lock)?
                && !is_whole(&path)
            {
                fill(&path, make).await.inspect_err(|_| drop(fs::remove_dir_all(&path)))?;
                // Only a pruner could slip in between the two locks, and it would take the newest last.
                folder.lock_shared()?;
                return Ok(Template { path, folder, is_new: true });
            }
            tokio::time::sleep(LOCK_PAUSE).await;
        }
    }

    /// Removes those that are half-made, long unused, or beyond the most recently used `max_count`.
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
        for (rank, (unused, path)) in templates.iter().enumerate() {
            let is_wanted = || rank < self.max_count && *unused < UNUSED_LIFE && is_whole(path);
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

fn is_whole(path: &Path) -> bool {
    [STATE, MEMORY, DISK].iter().all(|name| path.join(name).exists())
}

async fn fill(path: &Path, make: impl AsyncFnOnce(Destination) -> Result<Saved>) -> Result<()> {
    let [state, memory, disk] = [UNFINISHED_STATE, MEMORY, DISK].map(|name| path.join(name));
    [&path.join(STATE), &state, &memory, &disk]
        .into_iter()
        .try_for_each(|left| ignore_missing(fs::remove_file(left)))?;
    let saved = make(Destination { state, memory, disk }).await?;
    let path = path.to_owned();
    blocking(move || {
        for file in [saved.state, saved.memory, saved.disk] {
            // Every VMM reads them, and none may change them. The folder keeps everyone else out.
            fchown(&file, Some(0), Some(0))?;
            file.set_permissions(Permissions::from_mode(0o444))?;
            file.sync_all()?;
        }
        Ok(fs::rename(path.join(UNFINISHED_STATE), path.join(STATE))?)
    })
    .await
}

impl Template {
    pub fn open(&self) -> Result<Saved> {
        let open = |name| File::open(self.path.join(name)).with_context(|| format!("open {name} of {self}"));
        Ok(Saved { state: open(STATE)?, memory: open(MEMORY)?, disk: open(DISK)? })
    }

    /// Has the next who asks for it make it again.
    pub fn discard(self) -> io::Result<()> {
        // Unless another has, and the name is already that of its successor.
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
