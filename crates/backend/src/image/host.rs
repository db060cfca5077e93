//! Keeps the built-in image `host` as a folder in the state directory, and rebuilds it when the host's
//! packages change.
//!
//! `host_layer` decides what goes into the folder.

use std::collections::HashSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use anyhow::{Context, Result};

use super::host_layer::{HostLayer, PackageStamp};
use sandboxd_host::ignore_missing;
use sandboxd_host::state_dir::StateDir;

/// The symlink in a Run's folder that points to its version of the image, and keeps that version from being
/// removed.
pub const LINK: &str = "image";
/// The symlink to the current version. Each Run's [`LINK`] is a hard link of it, which saves making an inode.
const CURRENT_LINK: &str = "current-host";
const HOST_PREFIX: &str = "host-";

/// One version of the image `host`.
#[derive(Clone)]
pub struct HostImage {
    /// The lower layer of the jail's overlay. Its files are owned by uids as the Run sees them, not by leased
    /// uids.
    pub dir: PathBuf,
    /// The host folders to bind read-only over that layer.
    pub binds: Vec<String>,
}

/// The versions of the image `host` that are in the state directory.
pub struct HostImages {
    state: Arc<StateDir>,
    current: Mutex<Option<(PackageStamp, HostImage)>>,
}

impl HostImages {
    pub fn new(state: Arc<StateDir>) -> Self {
        Self { state, current: Mutex::default() }
    }

    /// Returns the `host` image for the packages that the host has now, and links it from `run_dir`, so that
    /// it is not removed while that Run exists.
    ///
    /// A lower layer must not change while it is mounted, so a changed host gets a new folder.
    pub fn hold(&self, run_dir: &Path) -> Result<HostImage> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let stamp = PackageStamp::take();
        let image = match current.take().filter(|(known, _)| *known == stamp) {
            Some((_, image)) => image,
            None => self.build().context("build the host image")?,
        };
        *current = Some((stamp, image.clone()));
        fs::hard_link(self.state.images().join(CURRENT_LINK), run_dir.join(LINK))?;
        Ok(image)
    }

    fn build(&self) -> Result<HostImage> {
        let layer = HostLayer::scan();
        let dir = self.state.images().join(format!("{HOST_PREFIX}{}", layer.fingerprint()));
        self.remove_unused()?;
        if !dir.exists() {
            let unfinished = dir.with_extension("new");
            layer.write(&unfinished)?;
            fs::rename(&unfinished, &dir)?;
        }
        let link = self.state.images().join(CURRENT_LINK);
        ignore_missing(fs::remove_file(&link))?;
        symlink(&dir, link)?;
        Ok(HostImage { dir, binds: layer.binds() })
    }

    fn remove_unused(&self) -> io::Result<()> {
        let links = self.state.run_ids()?.into_iter().map(|id| self.state.run(&id).join(LINK));
        let held: HashSet<_> = links.filter_map(|link| fs::read_link(link).ok()).collect();
        for entry in fs::read_dir(self.state.images())? {
            let entry = entry?;
            let (path, is_ours) =
                (entry.path(), entry.file_name().to_string_lossy().starts_with(HOST_PREFIX));
            // Even a folder with the current fingerprint is removed if no Run holds it. It may date from
            // before a power cut, and so may be incomplete.
            if is_ours && !held.contains(&path) {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }
}
