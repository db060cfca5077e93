//! The images that Runs start from. The backends get a Run's image from [`Images`], and the `ingest` crate
//! adds images to its library. There are three kinds:
//!
//! - The built-in image `host` is made from the host's own programs, by `host` and `host_layer`.
//! - An installed image is an ext4 file that the operator has put in `image_dir`.
//! - A stored image was pulled or imported, and is an ext4 file in the `library`.
//!
//! `mounts` keeps the ext4 files mounted for jails.

mod host;
mod host_layer;
pub mod library;
mod mounts;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use self::host::HostImages;
pub use self::library::{Library, not_found};
use self::mounts::MountCache;
use sandboxd_host::state_dir::{IMAGE_HOLD, StateDir};
use sandboxd_host::{clone_mount, fingerprint, installed};
use sandboxd_model::{BASE_IMAGE, Error, HOST_IMAGE, RunSpec, unusable_snapshot};

const EXTENSION: &str = "ext4";

/// An image in the form that a jail needs.
pub struct JailImage {
    /// A detached mount of the overlay's lower layer. Its files are owned by uids as the Run sees them, not
    /// by leased uids.
    pub tree: OwnedFd,
    /// The host folders to bind read-only over that layer.
    pub binds: Vec<String>,
}

/// Gives access to all three kinds of image.
pub struct Images {
    pub library: Library,
    host: HostImages,
    /// The folder of installed images.
    dir: PathBuf,
    mounts: MountCache,
}

impl Images {
    pub fn new(state: Arc<StateDir>, state_dir: &Path, image_dir: &Path) -> Self {
        Self {
            library: Library::new(state_dir),
            host: HostImages::new(state),
            dir: image_dir.into(),
            mounts: MountCache::default(),
        }
    }

    /// Whether `name` is a built-in or installed image. Such a name never refers to an image in the library.
    pub fn is_installed(&self, name: &str) -> bool {
        [HOST_IMAGE, BASE_IMAGE].contains(&name) || self.installed_path(name).symlink_metadata().is_ok()
    }

    /// Records in `run_dir` which image the Run uses. That keeps a stored image from being deleted while the
    /// folder exists. For an installed image, it can only record the version of `file`.
    pub fn hold(&self, spec: &RunSpec, file: &File, run_dir: &Path) -> Result<()> {
        match &spec.stored_image {
            Some(image) => self.library.hold(image, run_dir),
            None => Ok(fs::write(run_dir.join(IMAGE_HOLD), file_version(file)?)?),
        }
    }

    /// Refuses a snapshot whose installed image has been replaced, because a snapshot's disk holds only the
    /// differences from its image.
    pub fn check_unchanged(&self, spec: &RunSpec, snapshot_dir: &Path) -> Result<()> {
        if spec.stored_image.is_none() && spec.image != HOST_IMAGE {
            let is_same =
                fs::read_to_string(snapshot_dir.join(IMAGE_HOLD))? == file_version(&self.open_file(spec)?)?;
            ensure!(is_same, unusable_snapshot(format!("its image, {}, has been replaced", spec.image)));
        }
        Ok(())
    }

    /// Returns a fingerprint that changes whenever the image of `spec` does.
    pub fn version(&self, spec: &RunSpec) -> Result<String> {
        Ok(match spec.image == HOST_IMAGE {
            true => fingerprint(host_layer::PackageStamp::take()),
            false => fingerprint(installed::FileStamp::from_metadata(self.open_file(spec)?.metadata()?)),
        })
    }

    /// Mounts the image of `spec`, and records its use by the Run in `run_dir`.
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

    /// Opens the ext4 file of a stored or installed image.
    pub fn open_file(&self, spec: &RunSpec) -> Result<File> {
        if let Some(image) = &spec.stored_image {
            return self.library.open_disk(image);
        }
        let (name, path) = (&spec.image, self.installed_path(&spec.image));
        let problem = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && name == BASE_IMAGE => {
                format!("there is no image {name:?} in {}; `make microvm` installs it", self.dir.display())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                format!("there is no image {name:?} in {}", self.dir.display())
            }
            opened => match opened.context("cannot be opened").and_then(installed::check) {
                Ok(file) => return Ok(file),
                Err(error) => format!("{} {error:#}", path.display()),
            },
        };
        Err(Error::invalid("image", problem).into())
    }

    /// Deletes the stored images that have no name and no user. Returns how many bytes that freed.
    pub fn collect_garbage(&self) -> Result<u64> {
        let freed = self.library.collect_garbage();
        self.mounts.evict_deleted();
        freed
    }

    fn installed_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.{EXTENSION}"))
    }

    /// Returns the names of the installed images, in no particular order.
    pub fn installed_names(&self) -> Vec<String> {
        let paths = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let files = paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        files.filter_map(|path| Some(path.file_stem()?.to_str()?.into())).collect()
    }
}

/// Identifies a version of an installed file by its size and modification time, which a restored backup
/// keeps.
fn file_version(file: &File) -> io::Result<String> {
    file.metadata().map(|file| format!("{} {}", file.len(), file.mtime()))
}
