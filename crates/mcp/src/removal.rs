//! Removes what the server store holds for a server, for `sandboxd mcp unpin` and `sandboxd mcp rm`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::Servers;
use super::server_store::{DATA_DIR, INSTALLATION_FILE, LOGINS_DIR, PIN_FILE, lock_exclusive, prune};
use sandboxd_model::{Result, random_id};

const REMOVED_DATA_PREFIX: &str = "removed-data-";

/// What a purge has found in a server's folder.
#[derive(Debug, Default)]
pub struct PurgeOutcome {
    pub was_pinned: bool,
    pub had_logins: bool,
    /// The number of callers' data folders that this purge has moved to `kept_data_path`.
    pub kept_data_folders: usize,
    pub kept_data_path: Option<PathBuf>,
}

impl Servers {
    /// Removes the server's pin. Returns whether it had one.
    pub async fn unpin(&self, server: &str) -> Result<bool> {
        let unpin = |dir: &Path| {
            let was_pinned = remove(&dir.join(PIN_FILE))?;
            if was_pinned {
                File::open(dir)?.sync_all()?;
            }
            Ok(was_pinned)
        };
        self.services.store.in_server_dir(server, unpin).await
    }

    /// Deletes the server's pin, installation and logins. Unless `delete_data` is set, its data folders are
    /// only moved aside, so that a later entry with the same name does not get them.
    pub async fn purge(&self, server: &str, delete_data: bool) -> Result<PurgeOutcome> {
        self.services.store.in_server_dir(server, move |dir| purge(dir, delete_data)).await
    }
}

/// Returns whether the state directory has logins or data folders that an entry named `server` would get.
pub fn has_logins_or_data(state_dir: &Path, server: &str) -> bool {
    let dir = state_dir.join("mcp").join(server);
    [LOGINS_DIR, DATA_DIR].iter().any(|folder| count_entries(&dir.join(folder)) > 0)
}

fn purge(dir: &Path, delete_data: bool) -> anyhow::Result<PurgeOutcome> {
    let dir_lock = match lock_exclusive(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(PurgeOutcome::default()),
        locked => locked.with_context(|| format!("lock {}", dir.display()))?,
    };
    let (logins, data) = (dir.join(LOGINS_DIR), dir.join(DATA_DIR));
    let mut outcome = PurgeOutcome { had_logins: count_entries(&logins) > 0, ..PurgeOutcome::default() };
    remove(&logins)?;
    match count_entries(&data) {
        count if count > 0 && !delete_data => {
            let kept = dir.join(format!("{REMOVED_DATA_PREFIX}{}", random_id()));
            fs::rename(&data, &kept).with_context(|| format!("move {}", data.display()))?;
            (outcome.kept_data_folders, outcome.kept_data_path) = (count, Some(kept));
        }
        _ if delete_data => _ = remove(&data)?,
        // Unlike `remove`, this cannot delete data that could not be counted.
        _ => _ = was_present(fs::remove_dir(&data), &data)?,
    }
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if delete_data && entry.file_name().to_string_lossy().starts_with(REMOVED_DATA_PREFIX) {
            remove(&entry.path())?;
        }
    }
    remove(&dir.join(INSTALLATION_FILE))?;
    outcome.was_pinned = remove(&dir.join(PIN_FILE))?;
    dir_lock.sync_all()?;
    drop(dir_lock);
    prune(dir);
    // This fails if the folder still has data, or files that another daemon's server is running from.
    let _ = fs::remove_dir(dir);
    Ok(outcome)
}

fn count_entries(dir: &Path) -> usize {
    fs::read_dir(dir).map_or(0, Iterator::count)
}

/// Removes a file or a whole folder. Returns whether it existed.
fn remove(path: &Path) -> anyhow::Result<bool> {
    was_present(if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }, path)
}

fn was_present(removal: io::Result<()>, path: &Path) -> anyhow::Result<bool> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        removal => removal.map(|()| true).with_context(|| format!("remove {}", path.display())),
    }
}
