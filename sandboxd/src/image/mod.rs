//! The images that Runs start from: the built-in `host`, the ext4 files in the operator's `image_dir`, and the
//! library of those that were pulled or imported.
//!
//! ```text
//! registry ─┐                                    ┌ compression ─▶ tarball ─▶ tree ┐
//!           ├─▶ oci: which layers ─▶ builder: for each                            ├─▶ library
//! upload ───┘                                    └──── within a job's limits ─────┘
//! ```

mod blob;
mod builder;
mod challenge;
mod compression;
mod host;
mod host_layer;
mod intake;
mod job;
mod library;
mod mounts;
mod oci;
mod registry;
mod tarball;
mod transport;
mod tree;
mod upload;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use self::host::HostImages;
pub use self::intake::{Intake, Pull};
pub use self::job::{Progress, RoomCheck};
pub use self::library::{Library, not_found};
use self::mounts::Mounts;
use crate::config::Config;
use crate::host::state_dir::{IMAGE_HOLD, StateDir};
use crate::host::{clone_mount, fingerprint, installed};
use crate::model::{BASE_IMAGE, Error, HOST_IMAGE, Reason, RunSpec, clip, unusable_snapshot};

const EXTENSION: &str = "ext4";

pub struct JailImage {
    /// The overlay's lower layer, as a detached mount. It holds the Run's own uids.
    pub tree: OwnedFd,
    /// Host folders to bind read-only over it.
    pub binds: Vec<String>,
}

pub struct Images {
    pub library: Library,
    host: HostImages,
    dir: PathBuf,
    mounts: Mounts,
}

impl Images {
    pub fn new(state: Arc<StateDir>, config: &Config) -> Self {
        Self {
            library: Library::new(&config.state_dir),
            host: HostImages::new(state),
            dir: config.image_dir.clone(),
            mounts: Mounts::default(),
        }
    }

    /// A local name that is taken here never means an image of the library.
    pub fn is_installed(&self, name: &str) -> bool {
        [HOST_IMAGE, BASE_IMAGE].contains(&name) || self.path_of(name).symlink_metadata().is_ok()
    }

    /// Keeps a stored image for as long as `run_dir` is there. Of an installed `file` it can only note what it is.
    pub fn hold(&self, spec: &RunSpec, file: &File, run_dir: &Path) -> Result<()> {
        match &spec.stored_image {
            Some(image) => self.library.hold(image, run_dir),
            None => Ok(fs::write(run_dir.join(IMAGE_HOLD), version_of(file)?)?),
        }
    }

    /// A snapshot's disk has only what differs from its image.
    pub fn check_unchanged(&self, spec: &RunSpec, snapshot_dir: &Path) -> Result<()> {
        if spec.stored_image.is_none() && spec.image != HOST_IMAGE {
            let is_same =
                fs::read_to_string(snapshot_dir.join(IMAGE_HOLD))? == version_of(&self.open_file(spec)?)?;
            ensure!(is_same, unusable_snapshot(format!("its image, {}, has been replaced", spec.image)));
        }
        Ok(())
    }

    /// Differs once the image of such a Run has changed.
    pub fn version(&self, spec: &RunSpec) -> Result<String> {
        Ok(match spec.image == HOST_IMAGE {
            true => fingerprint(host_layer::Stamp::take()),
            false => fingerprint(installed::Stamp::of(self.open_file(spec)?.metadata()?)),
        })
    }

    /// For the Run in `run_dir`.
    pub fn mount_for_jail(&self, spec: &RunSpec, run_dir: &Path) -> Result<JailImage> {
        if spec.image == HOST_IMAGE {
            let image = self.host.hold(run_dir)?;
            return Ok(JailImage { tree: clone_mount(File::open(image.dir)?)?, binds: image.binds });
        }
        let file = self.open_file(spec)?;
        self.hold(spec, &file, run_dir)?;
        let tree = self.mounts.mount(file);
        Ok(JailImage {
            tree: tree.with_context(|| format!("mount the image {} as ext4", spec.image))?,
            binds: Vec::new(),
        })
    }

    pub fn open_file(&self, spec: &RunSpec) -> Result<File> {
        if let Some(image) = &spec.stored_image {
            return self.library.open_disk(image);
        }
        let (name, path) = (&spec.image, self.path_of(&spec.image));
        let problem = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && name == BASE_IMAGE => {
                format!("there is no image {name:?} in {}; `make microvm` installs it", self.dir.display())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => format!(
                "there is no image {name:?}; to pull one, give its tag, as in {name}:latest, or use one of: {}",
                clip(&self.names().join(", "), 400)
            ),
            opened => match opened.context("cannot be opened").and_then(installed::check) {
                Ok(file) => return Ok(file),
                Err(error) => format!("{} {error:#}", path.display()),
            },
        };
        Err(Error::invalid("image", problem).into())
    }

    /// Frees what no name and no Run needs any more. Returns how many bytes that was.
    pub fn collect(&self) -> Result<u64> {
        let freed = self.library.collect();
        self.mounts.forget_deleted();
        freed
    }

    fn path_of(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.{EXTENSION}"))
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

/// A backup of the file has the same.
fn version_of(file: &File) -> io::Result<String> {
    file.metadata().map(|file| format!("{} {}", file.len(), file.mtime()))
}

fn bad_image(problem: impl std::fmt::Display) -> Error {
    Error::new(Reason::BadImage, format!("the image cannot be used: {problem}"))
}

/// For an error from reading what an image is made of. A typed one has only passed through a reader.
fn unreadable(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| bad_image(clip(&error.to_string(), 300)))
}
