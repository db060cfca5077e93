//! The state directory, in which one daemon keeps everything, and helpers for private and locked folders.
//!
//! ```text
//! lock            held by the daemon that uses this directory
//! sandboxd.db     the store
//! sync-mark       the number of synced commits, which shows whether the store has lost any
//! cgroups.json    the location of the daemon's root cgroup
//! fleet-id        in a fleet, a random id that shows whether this directory has been replaced
//! audit/          the audit log
//! images/         versions of the built-in image `host`, and the symlink `current-host`
//! library/        the stored images, their layers, and the build cache
//! runs/ID/        one Run's disk and other files
//! snapshots/      the files of snapshots
//! spare-disks/    the erased disk files of jails that have just ended
//! volumes/ID/     one volume's disk
//! ```

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use sandboxd_model::RunId;

/// The disk file, in the folder of a Run or a snapshot.
pub const DISK: &str = "disk";
/// The drive with the copies of a microVM's mounts, in the folder of a Run or a snapshot.
pub const COPIES: &str = "copies";
/// The file that ties a Run or a snapshot to its image. For a stored image it is a hard link, which keeps the
/// image from being deleted. For an installed image it records the version of the image's file.
pub const IMAGE_HOLD: &str = "image-hold";

/// The state directory, which stays locked against other daemons until this value is dropped.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

/// Creates a folder, and any missing parents, that only the owner can access.
pub fn make_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("make {}", path.display()))
}

/// Creates a private folder if it is missing, and fails unless only root can write to it. Anyone who could
/// rename its entries would choose what the daemon mounts, boots and deletes. `name` describes the folder in
/// the error.
pub fn make_trusted_dir(path: &Path, name: &str) -> Result<()> {
    make_private_dir(path)?;
    let metadata = path.metadata()?;
    ensure!(
        metadata.uid() == 0 && metadata.mode() & 0o022 == 0,
        "{name} {} must belong to root, and nobody else may write to it",
        path.display()
    );
    Ok(())
}

/// Opens and locks a folder with `try_lock`. Returns `None` if someone else holds the lock or has removed the
/// folder.
pub fn lock_folder(path: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<File>> {
    let folder = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        folder => folder?,
    };
    match try_lock(&folder) {
        Ok(()) => Ok((folder.metadata()?.nlink() > 0).then_some(folder)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Returns the free and the total bytes of the filesystem that `path` is on.
pub fn free_and_total_bytes(path: &Path) -> io::Result<(u64, u64)> {
    let filesystem = rustix::fs::statvfs(path)?;
    Ok((filesystem.f_bavail * filesystem.f_frsize, filesystem.f_blocks * filesystem.f_frsize))
}

impl StateDir {
    pub fn lock(path: &Path) -> Result<Self> {
        make_trusted_dir(path, "the state directory")?;
        let path = path.canonicalize()?;
        let shown = path.display();
        ensure!(path.to_str().is_some(), "the path of the state directory {shown} is not UTF-8");
        let lock = File::options().append(true).create(true).mode(0o600).open(path.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another sandboxd is using {shown}; stop it, or pass --state-dir")
            }
            locked => locked.with_context(|| format!("lock {shown}"))?,
        }
        let state = Self { path, _lock: lock };
        make_private_dir(&state.runs())?;
        make_private_dir(&state.images())?;
        make_private_dir(&state.volumes())?;
        make_private_dir(&state.spare_disks())?;
        Ok(state)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn images(&self) -> PathBuf {
        self.path.join("images")
    }

    pub fn volumes(&self) -> PathBuf {
        self.path.join("volumes")
    }

    pub fn spare_disks(&self) -> PathBuf {
        self.path.join("spare-disks")
    }

    pub fn runs(&self) -> PathBuf {
        self.path.join("runs")
    }

    /// Returns a Run's folder. It is created before the Run's other resources and removed after them, so a
    /// sweep can find every Run by these folders.
    pub fn run(&self, id: &RunId) -> PathBuf {
        self.runs().join(id.as_str())
    }

    pub fn disk(&self, id: &RunId) -> PathBuf {
        self.run(id).join(DISK)
    }

    /// Returns the path of the drive with the copies of a microVM's mounts.
    pub fn copies(&self, id: &RunId) -> PathBuf {
        self.run(id).join(COPIES)
    }

    pub fn run_ids(&self) -> io::Result<Vec<RunId>> {
        let names = fs::read_dir(self.runs())?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| RunId::parse(name.to_str()?)).collect())
    }

    /// Returns the space that the sparse disk files of Runs and volumes, and the spare ones, really take.
    pub fn disk_bytes(&self) -> io::Result<u64> {
        let volumes = fs::read_dir(self.volumes())?.flatten().map(|volume| volume.path().join(DISK));
        let spares = fs::read_dir(self.spare_disks())?.flatten().map(|spare| spare.path());
        Ok(self
            .run_ids()?
            .iter()
            .flat_map(|id| [self.disk(id), self.copies(id)])
            .chain(volumes)
            .chain(spares)
            .filter_map(|disk| disk.metadata().ok())
            .map(|disk| disk.blocks() * 512)
            .sum())
    }
}
