//! The built-in image `host`, as a folder in the state directory.

use std::collections::HashSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use anyhow::{Context, Result};

use super::host_layer::{HostLayer, Stamp};
use crate::host::state_dir::StateDir;

/// In a Run's folder: a symlink to its image, which keeps that from being removed.
const LINK: &str = "image";
const HOST_PREFIX: &str = "host-";

#[derive(Clone)]
pub struct HostImage {
    /// The overlay's lower layer. It holds the Run's own uids.
    pub dir: PathBuf,
    /// Host folders to bind read-only over it.
    pub binds: Vec<String>,
}

pub struct HostImages {
    state: Arc<StateDir>,
    current: Mutex<Option<(Stamp, HostImage)>>,
}

impl HostImages {
    pub fn new(state: Arc<StateDir>) -> Self {
        Self { state, current: Mutex::default() }
    }

    /// Returns the `host` image as the host is now, and holds it for the Run in `run_dir`.
    ///
    /// A lower layer must not change while it is mounted, so a changed host gets a new folder.
    pub fn hold(&self, run_dir: &Path) -> Result<HostImage> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let stamp = Stamp::take();
        let image = match &*current {
            Some((known, image)) if *known == stamp => image.clone(),
            _ => current.insert((stamp, self.build().context("build the host image")?)).1.clone(),
        };
        symlink(&image.dir, run_dir.join(LINK))?;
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
        Ok(HostImage { dir, binds: layer.binds() })
    }

    fn remove_unused(&self) -> io::Result<()> {
        let links = self.state.run_ids()?.into_iter().map(|id| self.state.run(&id).join(LINK));
        let held: HashSet<_> = links.filter_map(|link| fs::read_link(link).ok()).collect();
        for entry in fs::read_dir(self.state.images())? {
            let entry = entry?;
            let (path, is_ours) =
                (entry.path(), entry.file_name().to_string_lossy().starts_with(HOST_PREFIX));
            // One that no Run holds may be left from before a power cut, so it is not trusted to be whole.
            if is_ours && !held.contains(&path) {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }
}
