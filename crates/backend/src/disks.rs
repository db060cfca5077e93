//! Allocates space for Runs' disk files on the state disk, and records when the state disk was last full.
//!
//! The state disk is the filesystem that holds the state directory. A Run's kernel accepts a write long
//! before the write reaches the Run's disk file. If that file is sparse and the state disk is full by then,
//! the write is lost. So the file is allocated in full, unless the operator overcommits. The backends and
//! the `run` crate call this.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate};
use rustix::io::Errno;

use crate::settings::LiveSettings;
use crate::spare_disks::SpareDisks;
use sandboxd_host::disk::create_sparse;
use sandboxd_host::state_dir::{self, StateDir};
use sandboxd_model::units::{GIB, MIB};
use sandboxd_model::{RunId, lock};

/// The state disk counts as full with less than this free, because any write to a sparse file may then fail.
const FULL_THRESHOLD_BYTES: u64 = 8 * MIB;
/// An allocation leaves this much free for the store and the audit log, even if several Runs were admitted at
/// the same moment.
const RESERVED_BYTES: u64 = 64 * MIB;

/// Whether writes to a sandbox's disk have failed on the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WriteStatus {
    Succeeded,
    Failed,
    Unknown,
}

/// Manages the space that Runs' disk files take on the state disk.
pub struct Disks {
    state: Arc<StateDir>,
    settings: Arc<dyn LiveSettings>,
    /// Whether an allocated block can be overwritten without new space. False on a copy-on-write filesystem.
    overwrites_in_place: bool,
    /// Held from measuring the free space until the allocation is done, so that no space is counted twice.
    allocating: Mutex<()>,
    last_full: Mutex<Option<Instant>>,
    spares: Arc<SpareDisks>,
}

impl Disks {
    pub(super) fn new(state: Arc<StateDir>, settings: Arc<dyn LiveSettings>) -> io::Result<Self> {
        let filesystem = rustix::fs::statfs(state.path())?.f_type;
        let overwrites_in_place = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC].contains(&filesystem);
        Ok(Self {
            spares: SpareDisks::open(state.spare_disks()),
            state,
            settings,
            overwrites_in_place,
            allocating: Mutex::default(),
            last_full: Mutex::default(),
        })
    }

    pub fn path(&self, id: &RunId) -> PathBuf {
        self.state.disk(id)
    }

    /// Creates a jail's disk file, which holds only zeros. It has the lock that `spare_disks` describes.
    pub(super) fn create(&self, id: &RunId, size: u64) -> io::Result<File> {
        let path = self.path(id);
        let file = self.spares.take(&path, size)?.map_or_else(|| create_sparse(&path, size), Ok)?;
        file.lock_shared().map(|()| file)
    }

    /// Keeps a file from [`Self::create`] for a later jail, if it is allocated and the state disk has ample
    /// space. Otherwise the file stays at `path`. Its jail must be dead. This blocks.
    pub(super) fn keep_as_spare(&self, path: &Path) {
        if path.metadata().is_ok_and(|file| self.is_space_guaranteed(&file) && self.has_ample_space(&file))
            && let Err(error) = self.spares.add(path)
        {
            tracing::debug!(%error, "a disk file will not be used again");
        }
    }

    /// Frees the space of the disk files that are kept for later jails. This blocks.
    pub(super) fn remove_spares(&self) {
        self.spares.clear();
    }

    /// Whether writes to this disk file succeed even when the state disk is full.
    pub fn is_space_guaranteed(&self, file: &Metadata) -> bool {
        self.overwrites_in_place && unallocated_bytes(file) == 0
    }

    /// Whether the state disk has enough free space to write this whole disk file many times over. If so, the
    /// file's writes need not be checked for failure, even if the file is sparse.
    pub fn has_ample_space(&self, file: &Metadata) -> bool {
        state_dir::free_and_total_bytes(self.state.path())
            .is_ok_and(|(free, _)| free > 16 * GIB + 4 * file.len())
    }

    /// Whether [`Self::allocate`] may have work to do. This does not block.
    pub fn needs_allocation(&self, path: &Path) -> bool {
        !self.settings.overcommits_disk() && !path.metadata().is_ok_and(|file| unallocated_bytes(&file) == 0)
    }

    /// Allocates the holes of a disk file, unless the operator overcommits. This blocks.
    pub fn allocate(&self, path: &Path) -> io::Result<()> {
        if self.settings.overcommits_disk() { Ok(()) } else { self.allocate_in_full(path) }
    }

    pub(super) fn allocate_in_full(&self, path: &Path) -> io::Result<()> {
        let (file, _guard) = (File::options().write(true).open(path)?, lock(&self.allocating));
        let metadata = file.metadata()?;
        let needed = unallocated_bytes(&metadata);
        let fits = || {
            state_dir::free_and_total_bytes(self.state.path())
                .map(|(free, _)| needed + RESERVED_BYTES <= free)
        };
        if needed == 0 {
            return Ok(());
        } else if !fits()? {
            // The capacity counts the spares as free space.
            self.spares.clear();
            fits()?.then_some(()).ok_or(io::ErrorKind::StorageFull)?;
        }
        match fallocate(&file, FallocateFlags::KEEP_SIZE, 0, metadata.len()) {
            // The file stays sparse, so it is watched for failed writes, as it would be under overcommit.
            Err(Errno::OPNOTSUPP) => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    /// Allocates the disk file of a sandbox that is being built, so that its Run need not wait for that. The
    /// sandbox may be for a pool, so this does nothing unless space is ample. A failure is ignored, because
    /// [`Self::allocate`] is called when the sandbox becomes a Run. This blocks.
    pub(super) fn allocate_ahead(&self, id: &RunId) {
        let path = self.path(id);
        if path.metadata().is_ok_and(|file| self.has_ample_space(&file)) {
            let _ = self.allocate(&path);
        }
    }

    /// Opens the disk file of a Run that is about to be destroyed, if the next Run may need its space sooner than
    /// the removal in the background would free it. The file is for [`Self::release`].
    pub fn open_if_space_is_short(&self, path: &Path) -> io::Result<Option<File>> {
        if state_dir::free_and_total_bytes(self.state.path())?.0 > GIB.max(16 * path.metadata()?.len()) {
            return Ok(None);
        }
        // The lock keeps the file from becoming another Run's disk while holes are punched in it.
        let file = File::options().write(true).open(path)?;
        Ok(file.try_lock_shared().map(|()| Some(file))?)
    }

    /// Frees the unused space of a dead Run's disk file. This blocks.
    pub fn release(file: &File) -> io::Result<()> {
        let length = file.metadata()?.len();
        // Blocks that are allocated but were never written count as holes.
        let mut position = 0;
        while position < length {
            let start = rustix::fs::seek(file, SeekFrom::Hole(position))?;
            position = match rustix::fs::seek(file, SeekFrom::Data(start)) {
                Err(Errno::NXIO) => length,
                end => end?,
            };
            if start < position {
                fallocate(
                    file,
                    FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                    start,
                    position - start,
                )?;
            }
        }
        Ok(())
    }

    /// Measures the state disk now, and returns the last time at which it was seen to be full.
    pub fn last_full(&self) -> Option<Instant> {
        let is_full = state_dir::free_and_total_bytes(self.state.path())
            .is_ok_and(|(free, _)| free < FULL_THRESHOLD_BYTES);
        let mut last_full = lock(&self.last_full);
        if is_full {
            *last_full = Some(Instant::now());
        }
        *last_full
    }
}

fn unallocated_bytes(file: &Metadata) -> u64 {
    file.len().saturating_sub(file.blocks() * 512)
}
