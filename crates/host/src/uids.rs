//! Leases a separate range of host uids to each Run, so that no two Runs share a uid. All the daemons on a
//! host use the same leases.
//!
//! Each range has a numbered slot. A lease is a symlink that is named after the slot and points to the Run's
//! folder. Creating a symlink is atomic, the symlink outlives a killed daemon just as the Run does, and a
//! reboot clears it.

use std::collections::HashMap;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};

use super::ignore_missing;
use super::state_dir::make_private_dir;

const LEASES: &str = "/run/sandboxd/uids";
/// The first uid that is leased. All the ranges are above those that systemd gives to containers, and below
/// 2^31, where some programs break.
const FIRST_UID: u32 = 0x7000_0000;
const SLOTS: u32 = 4093;
pub const UIDS_PER_RUN: u32 = 1 << 16;

/// A leased range of [`UIDS_PER_RUN`] uids, and one more uid for the Run's agent. Dropping it does not
/// release it.
#[derive(Clone, Copy, Debug)]
pub struct UidLease {
    slot: u32,
}

impl UidLease {
    /// Creates the folder that holds the leases.
    pub fn prepare() -> Result<()> {
        let leases = Path::new(LEASES);
        // The daemon's default socket is in the parent folder, so all users must be able to enter the parent.
        fs::DirBuilder::new().recursive(true).mode(0o755).create(leases.parent().unwrap_or(leases))?;
        make_private_dir(leases)
    }

    /// Leases a free range to the Run whose folder is `run_dir`.
    pub fn take(run_dir: &Path) -> Result<Self> {
        // Start at a random slot, so that a range is seldom reused soon after its release.
        let first = rand::random_range(0..SLOTS);
        for lease in (first..SLOTS).chain(0..first).map(|slot| Self { slot }) {
            match symlink(run_dir, lease.path()) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => return made.map(|()| lease).with_context(|| format!("lease uids in {LEASES}")),
            }
        }
        bail!("all {SLOTS} uid ranges of this host are leased")
    }

    /// Returns every lease on the host, keyed by its Run's folder.
    pub fn all() -> io::Result<HashMap<PathBuf, Self>> {
        let lease = |entry: fs::DirEntry| {
            let slot = entry.file_name().to_str()?.parse().ok()?;
            Some((fs::read_link(entry.path()).ok()?, Self { slot }))
        };
        Ok(fs::read_dir(LEASES)?.flatten().filter_map(lease).collect())
    }

    /// Releases the lease. This does nothing if another Run has leased the slot since, so it is safe to
    /// repeat.
    pub fn release(self, run_dir: &Path) -> io::Result<()> {
        let release = |holder| if holder == run_dir { fs::remove_file(self.path()) } else { Ok(()) };
        ignore_missing(fs::read_link(self.path()).and_then(release))
    }

    /// Returns the first id of the range, which is the host uid and gid of root in a jail, or of a microVM's
    /// VMM.
    pub fn base(self) -> u32 {
        FIRST_UID + self.slot * UIDS_PER_RUN
    }

    /// Returns the host uid of a jail's agent or a microVM's VMM supervisor. It lies in a block after all the
    /// Runs' ranges, so no process of any workload can have it.
    pub fn agent_uid(self) -> u32 {
        FIRST_UID + SLOTS * UIDS_PER_RUN + self.slot
    }

    fn path(self) -> PathBuf {
        Path::new(LEASES).join(self.slot.to_string())
    }
}

/// Whether this host uid is one of those that are set aside for Runs and their agents, leased or not.
pub fn belongs_to_a_run(uid: u32) -> bool {
    (FIRST_UID..FIRST_UID + (SLOTS + 1) * UIDS_PER_RUN).contains(&uid)
}
