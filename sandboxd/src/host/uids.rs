//! Leases of host uids, shared by all the daemons on a host.
//!
//! A lease is a symlink from a slot's number to the Run's folder. Making one is atomic, it outlives a killed
//! daemon just as the Run does, and a reboot clears it.

use std::collections::HashMap;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};

use super::ignore_missing;
use super::state_dir::make_private_dir;

const LEASES: &str = "/run/sandboxd/uids";
/// Above the ranges that systemd hands to containers, and below 2^31, where some programs break.
const FIRST_UID: u32 = 0x7000_0000;
const SLOTS: u32 = 4093;
pub const UIDS_PER_RUN: u32 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub struct UidLease {
    slot: u32,
}

impl UidLease {
    pub fn prepare() -> Result<()> {
        let leases = Path::new(LEASES);
        // The default socket is in the parent, which must therefore stay open to all.
        fs::DirBuilder::new().recursive(true).mode(0o755).create(leases.parent().unwrap_or(leases))?;
        make_private_dir(leases)
    }

    pub fn take(run_dir: &Path) -> Result<Self> {
        // At random, so that a range is seldom used again soon.
        let first = rand::random_range(0..SLOTS);
        for lease in (first..SLOTS).chain(0..first).map(|slot| Self { slot }) {
            match symlink(run_dir, lease.path()) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => return made.map(|()| lease).with_context(|| format!("lease uids in {LEASES}")),
            }
        }
        bail!("all {SLOTS} uid ranges of this host are leased")
    }

    /// Every lease on the host, by its Run's folder.
    pub fn all() -> io::Result<HashMap<PathBuf, Self>> {
        let lease = |entry: fs::DirEntry| {
            let slot = entry.file_name().to_str()?.parse().ok()?;
            Some((fs::read_link(entry.path()).ok()?, Self { slot }))
        };
        Ok(fs::read_dir(LEASES)?.flatten().filter_map(lease).collect())
    }

    /// Does nothing if the slot has passed to another Run, so it is safe to repeat.
    pub fn release(self, run_dir: &Path) -> io::Result<()> {
        let release = |holder| if holder == run_dir { fs::remove_file(self.path()) } else { Ok(()) };
        ignore_missing(fs::read_link(self.path()).and_then(release))
    }

    /// The host uid, and gid, of root in the Run.
    pub fn base(self) -> u32 {
        FIRST_UID + self.slot * UIDS_PER_RUN
    }

    /// In a block after those of all the Runs.
    pub fn agent_uid(self) -> u32 {
        FIRST_UID + SLOTS * UIDS_PER_RUN + self.slot
    }

    fn path(self) -> PathBuf {
        Path::new(LEASES).join(self.slot.to_string())
    }
}

/// Whether a process with this host uid is inside some Run.
pub fn belongs_to_a_run(uid: u32) -> bool {
    (FIRST_UID..FIRST_UID + (SLOTS + 1) * UIDS_PER_RUN).contains(&uid)
}
