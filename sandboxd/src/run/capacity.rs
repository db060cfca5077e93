//! Keeps the caps of all Runs within what the host has.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::lock;
use crate::config::Capacity;
use crate::host::state_dir::StateDir;
use crate::model::units::{MIB, format_size};
use crate::model::{Caps, Error, Reason, Result};

/// Left free for the store.
const DISK_RESERVE: u64 = 256 * MIB;
const RETRY_HINT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
struct Amounts {
    runs: u64,
    memory: u64,
    disk: u64,
}

pub struct Ledger {
    capacity: Capacity,
    host_memory: u64,
    state: Arc<StateDir>,
    promised: Mutex<Amounts>,
}

/// One Run's share, until it is dropped.
pub struct Reservation {
    ledger: Arc<Ledger>,
    caps: Caps,
}

impl Ledger {
    pub fn new(capacity: Capacity, host_memory: u64, state: Arc<StateDir>) -> Self {
        Self { capacity, host_memory, state, promised: Mutex::default() }
    }

    pub fn admit(self: &Arc<Self>, caps: &Caps) -> Result<Reservation> {
        let room = |disk_space: u64| Amounts {
            runs: self.capacity.max_runs,
            memory: (self.host_memory as f64 * self.capacity.memory_overcommit) as u64,
            disk: (disk_space.saturating_sub(DISK_RESERVE) as f64 * self.capacity.disk_overcommit) as u64,
        };
        let free = self.state.free_bytes().map_err(anyhow::Error::from)?;
        let mut promised = lock(&self.promised);
        if decide(*promised, caps, room(free)).is_err() {
            // What Runs have written is part of their caps. It is slow to add up, so only when it matters.
            let written = self.state.disk_bytes().map_err(anyhow::Error::from)?;
            decide(*promised, caps, room(free + written))?;
        }
        Ok(self.reserve(&mut promised, caps))
    }

    /// For a Run that exists already, whether or not there is room.
    pub fn count(self: &Arc<Self>, caps: &Caps) -> Reservation {
        self.reserve(&mut lock(&self.promised), caps)
    }

    fn reserve(self: &Arc<Self>, promised: &mut Amounts, caps: &Caps) -> Reservation {
        *promised = Amounts {
            runs: promised.runs + 1,
            memory: promised.memory + caps.memory,
            disk: promised.disk + caps.disk,
        };
        Reservation { ledger: self.clone(), caps: *caps }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut promised = lock(&self.ledger.promised);
        promised.runs -= 1;
        promised.memory -= self.caps.memory;
        promised.disk -= self.caps.disk;
    }
}

fn decide(promised: Amounts, wanted: &Caps, room: Amounts) -> Result<()> {
    let full = |why: String| {
        let message = format!("the host is full: {why}; try again when a Run has ended");
        Err(Error::new(Reason::HostFull, message).retry_after(RETRY_HINT))
    };
    let sizes = [
        ("memory", promised.memory, wanted.memory, room.memory),
        ("disk", promised.disk, wanted.disk, room.disk),
    ];
    let about = |bytes: u64| format_size(bytes / MIB * MIB);
    // No hint to retry for what would not fit on an idle host.
    if let Some((name, _, wanted, room)) = sizes.into_iter().find(|(_, _, wanted, room)| wanted > room) {
        let (wanted, room) = (format_size(wanted), about(room));
        let problem = format!("{wanted} is more than the {room} that this host has for Runs; ask for less");
        return Err(Error::invalid(&format!("caps.{name}_bytes"), problem));
    }
    if promised.runs >= room.runs {
        return full(format!("it has {} Runs, which is its capacity.max_runs", promised.runs));
    }
    match sizes.into_iter().find(|(_, promised, wanted, room)| promised + wanted > *room) {
        Some((name, promised, _, room)) => {
            full(format!("{} of its {} of {name} is promised", about(promised), about(room)))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn amounts() -> impl Strategy<Value = Amounts> {
        (0..6u64, 0..6u64, 0..6u64).prop_map(|(runs, memory, disk)| Amounts { runs, memory, disk })
    }

    proptest! {
        #[test]
        fn a_run_is_admitted_exactly_when_it_fits(promised in amounts(), wanted in amounts(), room in amounts()) {
            let caps = Caps { cpus: 1.0, memory: wanted.memory, disk: wanted.disk, pids: 1 };
            let fits = promised.runs < room.runs
                && promised.memory + caps.memory <= room.memory
                && promised.disk + caps.disk <= room.disk;
            let could_fit_later = caps.memory <= room.memory && caps.disk <= room.disk;
            match decide(promised, &caps, room) {
                Ok(()) => prop_assert!(fits),
                Err(error) => prop_assert!(!fits && error.retry_after.is_some() == could_fit_later),
            }
        }
    }
}
