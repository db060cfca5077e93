//! Keeps the caps of all Runs within what the host has.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::lock;
use crate::config::{Capacity, Live};
use crate::host::state_dir::{self, StateDir};
use crate::model::units::{MIB, format_size};
use crate::model::{Caps, Error, Reason, Result};
use crate::monitoring::gauges::Gauges;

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
    config: Live,
    host_memory: u64,
    state: Arc<StateDir>,
    promised: Mutex<Amounts>,
    /// To sandboxes in pools. They have only what Runs leave, so no Run is ever refused for them.
    lent: Mutex<Amounts>,
}

/// One Run's share, until it is dropped.
pub struct Reservation {
    ledger: Arc<Ledger>,
    amounts: Amounts,
    is_loan: bool,
}

impl Ledger {
    pub fn new(config: Live, host_memory: u64, state: Arc<StateDir>) -> Self {
        Self { config, host_memory, state, promised: Mutex::default(), lent: Mutex::default() }
    }

    pub fn admit(self: &Arc<Self>, caps: &Caps) -> Result<Reservation> {
        self.take(Amounts::of(caps), self.config.get().capacity)
    }

    /// For work that is no Run.
    pub fn borrow_disk(self: &Arc<Self>, disk: u64) -> Result<Reservation> {
        self.take(
            Amounts { disk, ..Amounts::default() },
            Capacity { max_runs: u64::MAX, ..self.config.get().capacity },
        )
    }

    /// For a sandbox in a pool.
    pub fn lend(self: &Arc<Self>, caps: &Caps) -> Option<Reservation> {
        let (amounts, mut lent) = (Amounts::of(caps), lock(&self.lent));
        self.has_room_for(lent.plus(amounts)).then(|| {
            lent.add(amounts);
            Reservation { ledger: self.clone(), amounts, is_loan: true }
        })
    }

    /// Whether Runs have come to need what was lent.
    pub fn is_overlent(&self) -> bool {
        !self.has_room_for(*lock(&self.lent))
    }

    fn has_room_for(&self, loans: Amounts) -> bool {
        let taken = lock(&self.promised).plus(loans);
        let fits = |disk_space| {
            let room = self.room(self.config.get().capacity, disk_space);
            taken.runs <= room.runs && taken.excess_over(room).is_none()
        };
        let free = state_dir::space(self.state.path()).map_or(0, |(free, _)| free);
        fits(free) || (fits(u64::MAX) && fits(free + self.state.disk_bytes().unwrap_or(0)))
    }

    fn take(self: &Arc<Self>, wanted: Amounts, capacity: Capacity) -> Result<Reservation> {
        let room = |disk_space| self.room(capacity, disk_space);
        let (free, total) = state_dir::space(self.state.path()).map_err(anyhow::Error::from)?;
        let mut promised = lock(&self.promised);
        if decide(*promised, wanted, room(free), room(total)).is_err() {
            // What Runs have written is part of their caps. It is slow to add up, so only when it matters.
            let written = self.state.disk_bytes().map_err(anyhow::Error::from)?;
            decide(*promised, wanted, room(free + written), room(total))?;
        }
        Ok(self.reserve(&mut promised, wanted))
    }

    fn room(&self, capacity: Capacity, disk_space: u64) -> Amounts {
        Amounts {
            runs: capacity.max_runs,
            memory: (self.host_memory as f64 * capacity.memory_overcommit) as u64,
            disk: (disk_space.saturating_sub(DISK_RESERVE) as f64 * capacity.disk_overcommit) as u64,
        }
    }

    pub fn measure(&self, gauges: &Gauges) -> std::io::Result<()> {
        let (free, _) = state_dir::space(self.state.path())?;
        let room = self.room(self.config.get().capacity, free + self.state.disk_bytes()?);
        let promised = *lock(&self.promised);
        for (resource, promised, room) in [
            ("runs", promised.runs, room.runs),
            ("memory", promised.memory, room.memory),
            ("disk", promised.disk, room.disk),
        ] {
            gauges.set_capacity_used(resource, if room == 0 { 1.0 } else { promised as f64 / room as f64 });
        }
        gauges.state_disk_free_bytes.set(free as i64);
        Ok(())
    }

    /// For a Run that exists already, whether or not there is room.
    pub fn count(self: &Arc<Self>, caps: &Caps) -> Reservation {
        self.reserve(&mut lock(&self.promised), Amounts::of(caps))
    }

    fn reserve(self: &Arc<Self>, promised: &mut Amounts, amounts: Amounts) -> Reservation {
        promised.add(amounts);
        Reservation { ledger: self.clone(), amounts, is_loan: false }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut total = lock(if self.is_loan { &self.ledger.lent } else { &self.ledger.promised });
        total.runs -= self.amounts.runs;
        total.memory -= self.amounts.memory;
        total.disk -= self.amounts.disk;
    }
}

impl Amounts {
    fn of(caps: &Caps) -> Self {
        Self { runs: 1, memory: caps.memory, disk: caps.disk }
    }

    fn add(&mut self, other: Self) {
        *self = self.plus(other);
    }

    fn plus(self, other: Self) -> Self {
        Self {
            runs: self.runs + other.runs,
            memory: self.memory + other.memory,
            disk: self.disk + other.disk,
        }
    }

    /// The first size that is above the same in `room`, as its name and a comparison.
    fn excess_over(self, room: Self) -> Option<(&'static str, String)> {
        let sizes = [("memory", self.memory, room.memory), ("disk", self.disk, room.disk)];
        let (name, size, room) = sizes.into_iter().find(|(_, size, room)| size > room)?;
        let (size, room) = (format_size(size), format_size(room / MIB * MIB));
        Some((name, format!("{size} of {name}, and there is room for {room}")))
    }
}

/// `idle_room` is what the host would have with nothing else on it.
fn decide(promised: Amounts, wanted: Amounts, room: Amounts, idle_room: Amounts) -> Result<()> {
    // No hint to retry for what can never fit.
    if let Some((name, excess)) = wanted.excess_over(idle_room) {
        let problem = format!("this host is too small: the Run needs {excess}; ask for less");
        return Err(Error::invalid(&format!("caps.{name}_bytes"), problem));
    }
    let why = match promised.plus(wanted).excess_over(room) {
        _ if promised.runs >= room.runs => {
            format!("it has {} Runs, which is its capacity.max_runs", promised.runs)
        }
        Some((_, excess)) => format!("its Runs would need {excess}"),
        None => return Ok(()),
    };
    let message = format!("the host is full: {why}; try again later, or ask for less");
    Err(Error::new(Reason::HostFull, message).retry_after(RETRY_HINT))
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
        fn a_run_is_admitted_exactly_when_it_fits([promised, wanted, room, taken] in [amounts(), amounts(), amounts(), amounts()]) {
            let fits = promised.runs < room.runs
                && promised.memory + wanted.memory <= room.memory
                && promised.disk + wanted.disk <= room.disk;
            let idle_room = room.plus(taken);
            let could_fit_later = wanted.memory <= idle_room.memory && wanted.disk <= idle_room.disk;
            match decide(promised, wanted, room, idle_room) {
                Ok(()) => prop_assert!(fits),
                Err(error) => prop_assert!(!fits && error.retry_after.is_some() == could_fit_later),
            }
        }
    }
}
