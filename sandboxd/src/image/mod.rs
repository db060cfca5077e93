//! The images that Runs start from: the built-in `host`, and the ext4 files in the operator's `image_dir`.

mod host;
mod host_layer;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

use self::host::HostImages;
use crate::host::clone_mount;
use crate::host::installed::{self, Stamp};
use crate::host::loop_mount::SharedImage;
use crate::host::state_dir::StateDir;
use crate::model::{BASE_IMAGE, Error, HOST_IMAGE, clip};

const EXTENSION: &str = "ext4";

pub struct JailImage {
    /// The overlay's lower layer, as a detached mount. It holds the Run's own uids.
    pub tree: OwnedFd,
    /// Host folders to bind read-only over it.
    pub binds: Vec<String>,
}

pub struct Images {
    host: HostImages,
    dir: PathBuf,
    /// By name, the latest file that a jail has used.
    mounted: Mutex<HashMap<String, (Stamp, SharedImage)>>,
}

impl Images {
    pub fn new(state: Arc<StateDir>, dir: PathBuf) -> Self {
        Self { host: HostImages::new(state), dir, mounted: Mutex::default() }
    }

    /// For the Run in `run_dir`.
    pub fn mount_for_jail(&self, name: &str, run_dir: &Path) -> Result<JailImage> {
        if name == HOST_IMAGE {
            let image = self.host.hold(run_dir)?;
            return Ok(JailImage { tree: clone_mount(File::open(image.dir)?)?, binds: image.binds });
        }
        let file = self.open_file(name)?;
        let stamp = Stamp::of(file.metadata()?);
        let mut mounted = self.mounted.lock().unwrap_or_else(PoisonError::into_inner);
        if mounted.get(name).is_none_or(|(known, _)| *known != stamp) {
            let image = SharedImage::new(&file).with_context(|| format!("mount the image {name} as ext4"))?;
            mounted.insert(name.into(), (stamp, image));
        }
        Ok(JailImage { tree: mounted[name].1.mount()?, binds: Vec::new() })
    }

    /// `name` must have passed [`crate::model::check_image_name`].
    pub fn open_file(&self, name: &str) -> Result<File> {
        let path = self.dir.join(format!("{name}.{EXTENSION}"));
        let problem = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && name == BASE_IMAGE => {
                format!("there is no image {name:?} in {}; `make microvm` installs it", self.dir.display())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                format!("there is no image {name:?}; use one of: {}", clip(&self.names().join(", "), 400))
            }
            opened => match opened.context("cannot be opened").and_then(installed::check) {
                Ok(file) => return Ok(file),
                Err(error) => format!("{} {error:#}", path.display()),
            },
        };
        Err(Error::invalid("image", problem).into())
    }

    fn names(&self) -> Vec<String> {
        let paths = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let files = paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        let mut names: Vec<_> = files.filter_map(|path| Some(format!("{:?}", path.file_stem()?))).collect();
        names.sort();
        names.push(format!("{HOST_IMAGE:?} (jails only)"));
        names
    }
}
