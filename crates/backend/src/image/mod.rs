//! The images that Runs start from. The backends get a Run's image from [`Images`], and the `ingest` and
//! `build` crates add images to its library. There are three kinds:
//!
//! - The built-in image `host` is made from the host's own programs, by `host` and `host_layer`.
//! - An `installed` image is an ext4 file that the operator has put in `image_dir`.
//! - A stored image was pulled, imported, built or committed, and is a stack of layers in the `library`.

mod host;
mod host_layer;
mod installed;
pub mod library;

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};

use self::host::HostImages;
pub(crate) use self::host::LINK as HOST_LINK;
pub use self::library::{Library, Tree, WorkDir, not_found};
use sandboxd_host::image_ids::{self, HighIds};
use sandboxd_host::installed::FileStamp;
use sandboxd_host::state_dir::{IMAGE_HOLD, StateDir};
use sandboxd_host::{clone_mount, fingerprint};
use sandboxd_layers::{LayerMounts, merged_view};
use sandboxd_model::{HOST_IMAGE, ImageLease, RunSpec, lock, unusable_snapshot};

/// The file in the folder of a microVM or of its snapshot that identifies the file of its stored image.
pub const IMAGE_VERSION: &str = "image-version";
/// The most images whose high ids are remembered.
const MAX_KNOWN_IDS: usize = 64;

/// An image in the form that a jail needs.
pub struct JailImage {
    /// A detached mount of each of the overlay's lower layers, lowest first. Their files are owned by uids as
    /// the Run sees them, not by leased uids.
    pub layers: Vec<OwnedFd>,
    /// For the image `host`, the folder that the lowest layer is a mount of.
    host_dir: Option<PathBuf>,
    /// The host folders to bind read-only over those layers.
    pub binds: Vec<String>,
    pub high_ids: Arc<HighIds>,
}

impl JailImage {
    /// Returns a read-only mount of the files that the layers add up to. The jail can still use the layers.
    pub fn merged_view(&self) -> Result<OwnedFd> {
        let mut layers = self.layers.iter().map(OwnedFd::try_clone).collect::<std::io::Result<Vec<_>>>()?;
        if let Some(dir) = &self.host_dir {
            // The view would use up the jail's mount of a folder.
            layers[0] = clone_mount(File::open(dir)?)?;
        }
        merged_view(&layers)
    }
}

/// An image in the form that a microVM needs, which is one ext4 file.
pub struct MicrovmImage {
    pub file: File,
    _lease: ImageLease,
}

/// Gives access to all three kinds of image.
pub struct Images {
    pub library: Library,
    host: HostImages,
    /// The folder of installed images.
    dir: PathBuf,
    /// The high ids of recently used images, by a fingerprint of the image.
    high_ids: Mutex<HashMap<String, Arc<HighIds>>>,
}

impl Images {
    pub fn new(state: Arc<StateDir>, library: Library, image_dir: &Path) -> Self {
        Self { library, host: HostImages::new(state), dir: image_dir.into(), high_ids: Mutex::default() }
    }

    /// Returns a fingerprint that changes whenever the image of `spec` does.
    pub fn version(&self, spec: &RunSpec) -> Result<String> {
        Ok(match &spec.stored_image {
            Some(link) => fingerprint(self.library.version(link)?),
            None if spec.image == HOST_IMAGE => fingerprint(host_layer::PackageStamp::take()),
            None => fingerprint(FileStamp::from_metadata(self.open_installed(&spec.image)?.metadata()?)),
        })
    }

    /// Mounts the image of `spec`, and records its use by the Run in `run_dir`. That keeps a stored image
    /// from being deleted while the folder exists. For an installed image, it can only record the file's
    /// version.
    pub fn mount_for_jail(&self, spec: &RunSpec, run_dir: &Path) -> Result<JailImage> {
        let mut host_dir = None;
        let (layers, binds, owners, version) = if let Some(link) = &spec.stored_image {
            let tree = self.library.hold(link, run_dir)?;
            (self.library.mount_layers(&tree.layers)?, Vec::new(), tree.high_ids, self.version(spec)?)
        } else if spec.image == HOST_IMAGE {
            let image = self.host.hold(run_dir)?;
            host_dir = Some(image.dir.clone());
            (
                vec![clone_mount(File::open(&image.dir)?)?],
                image.binds,
                BTreeSet::new(),
                fingerprint(image.dir),
            )
        } else {
            let file = self.open_installed(&spec.image)?;
            fs::write(run_dir.join(IMAGE_HOLD), file_version(&file)?)?;
            let version = fingerprint(FileStamp::from_metadata(file.metadata()?));
            let layer = self.layer_mounts().mount(file);
            let layer = layer.with_context(|| format!("mount the image {} as ext4", spec.image))?;
            (vec![layer], Vec::new(), BTreeSet::new(), version)
        };
        let high_ids = self.high_ids(version, &layers, owners).context("find the image's ids")?;
        Ok(JailImage { layers, host_dir, binds, high_ids })
    }

    /// Returns the high ids of an image, which are read only the first time. `owners` are those in its tree.
    fn high_ids(
        &self,
        version: String,
        layers: &[OwnedFd],
        mut owners: BTreeSet<u32>,
    ) -> Result<Arc<HighIds>> {
        if let Some(known) = lock(&self.high_ids).get(&version) {
            return Ok(known.clone());
        }
        owners.extend(layers.first().map(image_ids::recorded).transpose()?.unwrap_or_default());
        let ids = Arc::new(match layers {
            [only] => HighIds::read(only, owners)?,
            _ => HighIds::read(&merged_view(layers)?, owners)?,
        });
        let mut known = lock(&self.high_ids);
        if known.len() >= MAX_KNOWN_IDS {
            known.clear();
        }
        known.insert(version, ids.clone());
        Ok(ids)
    }

    /// Opens the image of `spec` as one file. The first use of a stored image may have to flatten it.
    pub fn open_for_microvm(&self, spec: &RunSpec) -> Result<MicrovmImage> {
        let (file, lease) = match &spec.stored_image {
            Some(link) => self.library.open_flat(link)?,
            None => (self.open_installed(&spec.image)?, None),
        };
        Ok(MicrovmImage { file, _lease: lease })
    }

    /// Records the use of `image` by the microVM in `run_dir`, as [`Self::mount_for_jail`] does for a jail.
    pub fn hold_for_microvm(&self, spec: &RunSpec, image: &MicrovmImage, run_dir: &Path) -> Result<()> {
        let version = file_version(&image.file)?;
        let Some(link) = &spec.stored_image else { return Ok(fs::write(run_dir.join(IMAGE_HOLD), version)?) };
        self.library.hold(link, run_dir)?;
        // The image may have been removed and pulled again, and then has other files.
        let inode = self.library.flat_path(link)?.metadata().map(|file| file.ino());
        ensure!(inode.ok() == Some(image.file.metadata()?.ino()), library::removed_meanwhile(link));
        Ok(fs::write(run_dir.join(IMAGE_VERSION), version)?)
    }

    /// Refuses the snapshot or the Run in `dir` if the file of its image has been replaced. Its disk holds
    /// only the differences from that image, and a guest's memory has parts of the file itself.
    pub fn check_unchanged(&self, spec: &RunSpec, dir: &Path) -> Result<()> {
        let (recorded, file) = match &spec.stored_image {
            Some(link) if dir.join(IMAGE_VERSION).exists() => {
                (IMAGE_VERSION, File::open(self.library.flat_path(link)?).ok())
            }
            None if spec.image != HOST_IMAGE => (IMAGE_HOLD, Some(self.open_installed(&spec.image)?)),
            _ => return Ok(()),
        };
        let is_same =
            file.as_ref().map(file_version).transpose()? == Some(fs::read_to_string(dir.join(recorded))?);
        ensure!(is_same, unusable_snapshot(format!("its image, {}, has been replaced", spec.image)));
        Ok(())
    }

    /// Returns the mounted layers. Snapshots use them too, because a commit shares their files with an image.
    pub fn layer_mounts(&self) -> &Arc<LayerMounts> {
        &self.library.mounts
    }

    /// Frees what is unused, and starts to reseal the images of release 0.1.0. That has a thread of its own,
    /// because the daemon must not wait for it when it stops.
    pub fn maintain(self: Arc<Self>) -> Result<()> {
        self.library.collect_garbage()?;
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = self.library.reseal_old_images() {
                tracing::warn!("cannot reseal old images: {error:#}");
            }
        })?;
        Ok(())
    }
}

/// Identifies a version of an image's file by its size and modification time, which a restored backup keeps.
fn file_version(file: &File) -> io::Result<String> {
    file.metadata().map(|file| format!("{} {}", file.len(), file.mtime()))
}
