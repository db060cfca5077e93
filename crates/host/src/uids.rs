//! Leases a separate range of host uids to each Run, so that no two Runs share a uid. All the daemons on a
//! host use the same leases.
//!
//! Each range has a numbered slot. A lease is a symlink that is named after the slot and points to the Run's
//! folder. Creating a symlink is atomic, the symlink outlives a killed daemon just as the Run does, and a
//! reboot clears it.
//!
//! A slot has two blocks of host ids. A Run's first 65,536 ids, which are all that most Runs use, are in the
//! low block. There is no room for the others below 2^31, so they are in the high block.
//!
//! ```text
//! 0x7000_0000   the low block of each slot
//! 0x7ffd_0000   the agent of each slot, and at the end the workers
//! 0x7ffe_0000   (systemd's "foreign" range)
//! 0x7fff_0000   fixed stand-ins, see `stand_ins`
//! 0xbff0_0000   claimed stand-ins
//! 0xc000_0000   the high block of each slot
//! ```

use std::collections::HashMap;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use sandboxd_proto::agent::{IdMap, IdRange};
use sandboxd_proto::ids::COMMON_IDS;

use super::ignore_missing;
use super::state_dir::make_private_dir;

const LEASES: &str = "/run/sandboxd/uids";
const SLOTS: u32 = 4093;
/// The start of the low blocks. They are above the ranges that systemd gives to containers, and below 2^31,
/// where some programs break.
const FIRST_LOW_ID: u32 = 0x7000_0000;
const LOW_BLOCK_SIZE: u32 = 1 << 16;
/// The start of the high blocks. It is far above 2^31, where Podman's manual starts its automatic ranges.
const FIRST_HIGH_ID: u32 = 0xc000_0000;
const HIGH_BLOCK_SIZE: u32 = 1 << 18;
/// The most ids that a jail can have beyond [`COMMON_IDS`]. Each takes a line of the id map, and the kernel
/// accepts less than 4 KiB of lines.
pub const MAX_EXTRA_IDS: usize = 160;
/// The uid and gid of the workers that unpack images. It is the last id of the agents' block.
pub const WORKER_ID: u32 = FIRST_LOW_ID + (SLOTS + 1) * LOW_BLOCK_SIZE - 1;

/// A leased range of uids, and one more uid for the Run's agent. Dropping it does not release it.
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
        FIRST_LOW_ID + self.slot * LOW_BLOCK_SIZE
    }

    /// Returns the id map of a jail, which has the [`COMMON_IDS`] and up to [`MAX_EXTRA_IDS`] `extra_ids`.
    pub fn id_map(self, extra_ids: &[u32]) -> IdMap {
        let (high_block, count) = (FIRST_HIGH_ID + self.slot * HIGH_BLOCK_SIZE, COMMON_IDS - LOW_BLOCK_SIZE);
        let common = [
            IdRange { first: 0, host_first: self.base(), count: LOW_BLOCK_SIZE },
            IdRange { first: LOW_BLOCK_SIZE, host_first: high_block, count },
        ];
        let extra = extra_ids.iter().zip(high_block + count..high_block + HIGH_BLOCK_SIZE);
        let extra = extra.map(|(&first, host_first)| IdRange { first, host_first, count: 1 });
        IdMap { ranges: common.into_iter().chain(extra).collect() }
    }

    /// Returns the host uid of a jail's agent or a microVM's VMM supervisor. It lies outside the blocks of
    /// all slots, so no process of any workload can have it.
    pub fn agent_uid(self) -> u32 {
        FIRST_LOW_ID + SLOTS * LOW_BLOCK_SIZE + self.slot
    }

    fn path(self) -> PathBuf {
        Path::new(LEASES).join(self.slot.to_string())
    }
}

/// Whether this host uid is one of those that are set aside for Runs and their agents. A high block counts
/// only while it is leased, because some directory services give their users uids from the whole 32 bits.
pub fn belongs_to_a_run(uid: u32) -> bool {
    match uid.checked_sub(FIRST_HIGH_ID) {
        Some(offset) => !matches!(
            UidLease { slot: offset / HIGH_BLOCK_SIZE }.path().symlink_metadata(),
            Err(error) if error.kind() == io::ErrorKind::NotFound
        ),
        None => (FIRST_LOW_ID..FIRST_LOW_ID + (SLOTS + 1) * LOW_BLOCK_SIZE).contains(&uid),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_slots_share_a_host_id_and_the_longest_map_fits_in_a_page() {
        let extra_ids = Vec::from_iter((u32::MAX - MAX_EXTRA_IDS as u32)..u32::MAX);
        let mut ranges = Vec::new();
        for lease in (0..SLOTS).map(|slot| UidLease { slot }) {
            ranges
                .extend(lease.id_map(&extra_ids).ranges.iter().map(|range| (range.host_first, range.count)));
            ranges.push((lease.agent_uid(), 1));
        }
        ranges.sort_unstable();
        assert!(ranges.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
        assert!(UidLease { slot: SLOTS - 1 }.id_map(&extra_ids).to_text().len() < 4096);
    }
}
