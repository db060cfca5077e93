//! Keeps the caps of all Runs together within the host's capacity. `Runs` takes a [`Reservation`] before it
//! builds a sandbox, and drops it once the sandbox is gone.

mod reserve;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use self::reserve::Reserve;
use super::{Snapshots, lock};
use sandboxd_backend::image::Images;
use sandboxd_backend::microvm;
use sandboxd_config::{Capacity, Config, DEFAULT_PROFILE, LiveConfig};
use sandboxd_host::state_dir::{self, StateDir};
use sandboxd_model::units::{MIB, format_size};
use sandboxd_model::{BackendKind, Caps, Error, Reason, Result};
use sandboxd_monitoring::gauges::Gauges;
use sandboxd_store as store;

/// Disk space that is never given to Runs. It is for the store and the audit log, so the space that the store
/// already takes counts as part of it.
const DISK_RESERVE: u64 = 256 * MIB;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// An amount of each of the three resources.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Amounts {
    runs: u64,
    memory: u64,
    disk: u64,
}

/// Selects one of the three resources.
type Selector = fn(Amounts) -> u64;

/// Tracks how much of the host's capacity is in use, and decides whether more can be reserved.
pub struct CapacityTracker {
    pub(super) config: LiveConfig,
    host_memory: u64,
    pub(super) state: Arc<StateDir>,
    images: Arc<Images>,
    /// The sum of all reservations, except those of pooled sandboxes.
    committed: Mutex<Amounts>,
    /// Each caller's part of `committed`. To avoid deadlock, `committed` must be locked first when both are
    /// needed.
    by_owner: Mutex<HashMap<String, Amounts>>,
    /// The capacity that is lent to pooled sandboxes. They get only what Runs leave free, so they never cause
    /// a Run to be refused.
    lent: Mutex<Amounts>,
}

/// A share of the host's capacity, which is released when this value is dropped.
pub struct Reservation {
    tracker: Arc<CapacityTracker>,
    amounts: Amounts,
    /// Whether the share is lent to a pooled sandbox.
    is_loan: bool,
    owner: Option<String>,
}

/// The caller that asks for capacity.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub name: &'a str,
    /// A caller's snapshots count as part of its share of the disk.
    pub snapshots: &'a Snapshots,
}

impl CapacityTracker {
    pub fn new(config: LiveConfig, host_memory: u64, state: Arc<StateDir>, images: Arc<Images>) -> Self {
        let (committed, by_owner, lent) = Default::default();
        Self { config, host_memory, state, images, committed, by_owner, lent }
    }

    /// Reserves capacity for a new Run, or fails if the host is full.
    pub fn reserve_run(self: &Arc<Self>, caps: &Caps, requester: Requester) -> Result<Reservation> {
        self.try_reserve(Amounts::for_run(caps), self.config.get().capacity, Some(requester))
    }

    /// Fails if [`Self::reserve_run`] would. This reserves nothing and evicts nothing.
    pub fn check_run(&self, caps: &Caps, requester: Requester) -> Result<()> {
        let (wanted, capacity) = (Amounts::for_run(caps), self.config.get().capacity);
        let check = |freed| self.check_room(wanted, capacity, Some(requester), freed).map(drop);
        check(0).or_else(|error| {
            let could_evict = || self.images.library.could_free_disk_space(|freed| check(freed).is_ok());
            if tokio::task::block_in_place(could_evict).unwrap_or(false) { Ok(()) } else { Err(error) }
        })
    }

    /// Reserves disk space for work that belongs to no Run and to no single caller. Such work may use the
    /// capacity that ordinary callers must leave free (see `reserve`).
    pub fn reserve_disk(self: &Arc<Self>, disk: u64) -> Result<Reservation> {
        self.reserve_disk_for(disk, None)
    }

    /// Does the same as [`Self::reserve_disk`], but fails if that would have to evict.
    pub fn reserve_free_disk(self: &Arc<Self>, disk: u64) -> Result<Reservation> {
        let wanted = Amounts { disk, ..Amounts::default() };
        let capacity = Capacity { max_runs: u64::MAX, ..self.config.get().capacity };
        let mut committed = self.check_room(wanted, capacity, None, 0)?;
        Ok(self.reserve(&mut committed, wanted, None))
    }

    /// Reserves disk space, and counts it against `requester` if there is one.
    pub fn reserve_disk_for(
        self: &Arc<Self>,
        disk: u64,
        requester: Option<Requester>,
    ) -> Result<Reservation> {
        self.try_reserve(
            Amounts { disk, ..Amounts::default() },
            Capacity { max_runs: u64::MAX, ..self.config.get().capacity },
            requester,
        )
    }

    /// Lends free capacity to a pooled sandbox, if there is enough.
    pub fn lend(self: &Arc<Self>, caps: &Caps) -> Option<Reservation> {
        let (amounts, mut lent) = (Amounts::for_run(caps), lock(&self.lent));
        self.can_lend(lent.plus(amounts)).then(|| {
            lent.add(amounts);
            Reservation { tracker: self.clone(), amounts, is_loan: true, owner: None }
        })
    }

    /// Returns whether Runs now need some of the capacity that was lent to pooled sandboxes.
    pub fn needs_loans_back(&self) -> bool {
        !self.can_lend(*lock(&self.lent))
    }

    fn can_lend(&self, loans: Amounts) -> bool {
        let taken = lock(&self.committed).plus(loans);
        let limits = self.limits_by_disk_space(self.config.get().capacity);
        let fits = |disk_space| {
            let limit = limits(disk_space);
            taken.runs <= limit.runs && taken.excess_over(limit).is_none()
        };
        let free = state_dir::free_and_total_bytes(self.state.path()).map_or(0, |(free, _)| free);
        fits(free) || (fits(u64::MAX) && fits(free + self.state.disk_bytes().unwrap_or(0)))
    }

    /// Reserves `wanted`. If only disk space is lacking, it evicts stored images, provided that this helps.
    fn try_reserve(
        self: &Arc<Self>,
        wanted: Amounts,
        capacity: Capacity,
        requester: Option<Requester>,
    ) -> Result<Reservation> {
        let check = |freed| self.check_room(wanted, capacity, requester, freed);
        let mut committed = check(0).or_else(|error| {
            let evict = || self.images.library.free_disk_space(|freed| check(freed).is_ok());
            let lacks_only_disk = check(u64::MAX).is_ok();
            match lacks_only_disk && tokio::task::block_in_place(evict).unwrap_or(false) {
                true => check(0),
                false => Err(error),
            }
        })?;
        Ok(self.reserve(&mut committed, wanted, requester.map(|requester| requester.name)))
    }

    /// Checks that `wanted` would fit if `freed` more bytes of the disk were free. Returns the sum of the
    /// reservations, which stays locked so that the answer stays true.
    fn check_room(
        &self,
        wanted: Amounts,
        capacity: Capacity,
        requester: Option<Requester>,
        freed: u64,
    ) -> Result<MutexGuard<'_, Amounts>> {
        let limit = self.limits_by_disk_space(capacity);
        let (free, total) =
            state_dir::free_and_total_bytes(self.state.path()).map_err(anyhow::Error::from)?;
        let (free, committed) = (free.saturating_add(freed).min(total), lock(&self.committed));
        let check = |disk_space| {
            check_fits(*committed, wanted, limit(disk_space), limit(total))?;
            requester.map_or(Ok(()), |requester| {
                self.check_reserves(requester, *committed, wanted, limit(disk_space))
            })
        };
        if check(free).is_err() {
            // The space that Runs have already written is covered by their reservations, so it counts as
            // available. It is slow to add up, so that is done only if the free space alone is not enough.
            let written = self.state.disk_bytes().map_err(anyhow::Error::from)?;
            check(free + written)?;
        }
        Ok(committed)
    }

    /// Fails if a caller that is not an admin would take capacity that must stay free for other callers and
    /// for admins.
    fn check_reserves(
        &self,
        requester: Requester,
        committed: Amounts,
        wanted: Amounts,
        limit: Amounts,
    ) -> Result<()> {
        let config = self.config.get();
        let is_admin = |name: &str| name == "uid:0" || config.admins.contains(name);
        if is_admin(requester.name) {
            return Ok(());
        }
        let (mut own, mut admins, mut snapshot_bytes) = (wanted, Amounts::default(), 0);
        let mut count = |owner: &str, amounts| match owner == requester.name {
            true => own.add(amounts),
            false if is_admin(owner) => admins.add(amounts),
            false => {}
        };
        for (owner, disk) in
            requester.snapshots.bytes_by_owner().into_iter().filter(|(owner, _)| !is_admin(owner))
        {
            count(&owner, Amounts { disk, ..Amounts::default() });
            snapshot_bytes += disk;
        }
        lock(&self.by_owner).iter().for_each(|(owner, amounts)| count(owner, *amounts));

        // Snapshots reduce the free space, but they must not reduce the reserve, so their size is added back.
        let (capacity, default_run) =
            (Amounts { disk: limit.disk + snapshot_bytes, ..limit }, default_run(&config));
        let resources: [(&str, Selector); 3] = [
            ("Runs", |amounts| amounts.runs),
            ("memory", |amounts| amounts.memory),
            ("disk", |amounts| amounts.disk),
        ];
        for (resource, select) in resources.into_iter().filter(|(_, select)| select(wanted) > 0) {
            let kept = Reserve::new(select(capacity), select(default_run))
                .required_free(select(own), select(admins));
            if select(committed) + select(wanted) + kept > select(limit) {
                let could_fit_later = select(wanted) + kept <= select(capacity);
                let shown = match resource {
                    "Runs" => format!("{kept} of capacity.max_runs"),
                    _ => format!("{} of {resource}", format_size(kept.div_ceil(MIB) * MIB)),
                };
                return Err(reserve_error(&shown, could_fit_later));
            }
        }
        Ok(())
    }

    /// Returns a function that takes the bytes of disk that are usable, and returns the most that can be
    /// committed in total, with overcommit. The store is measured only once, however often that is called.
    fn limits_by_disk_space(&self, capacity: Capacity) -> impl Fn(u64) -> Amounts {
        let disk_reserve = DISK_RESERVE - store::own_bytes_used(self.state.path());
        move |disk_space| Amounts {
            runs: capacity.max_runs,
            memory: (self.host_memory as f64 * capacity.memory_overcommit) as u64,
            disk: (disk_space.saturating_sub(disk_reserve) as f64 * capacity.disk_overcommit) as u64,
        }
    }

    pub fn measure(&self, gauges: &Gauges) -> std::io::Result<()> {
        let (free, _) = state_dir::free_and_total_bytes(self.state.path())?;
        let limits = self.limits_by_disk_space(self.config.get().capacity);
        let limit = limits(free + self.state.disk_bytes()?);
        let committed = *lock(&self.committed);
        for (resource, committed, limit) in [
            ("runs", committed.runs, limit.runs),
            ("memory", committed.memory, limit.memory),
            ("disk", committed.disk, limit.disk),
        ] {
            gauges
                .set_capacity_used(resource, if limit == 0 { 1.0 } else { committed as f64 / limit as f64 });
        }
        gauges.state_disk_free_bytes.set(free as i64);
        Ok(())
    }

    /// Reserves capacity for a Run that already exists, whether or not the host has enough.
    pub fn reserve_existing(self: &Arc<Self>, caps: &Caps, owner: &str) -> Reservation {
        self.reserve(&mut lock(&self.committed), Amounts::for_run(caps), Some(owner))
    }

    /// Reserves space for a volume that already exists, whether or not the host has enough.
    pub fn reserve_existing_disk(self: &Arc<Self>, disk: u64, owner: &str) -> Reservation {
        self.reserve(&mut lock(&self.committed), Amounts { disk, ..Amounts::default() }, Some(owner))
    }

    fn reserve(
        self: &Arc<Self>,
        committed: &mut Amounts,
        amounts: Amounts,
        owner: Option<&str>,
    ) -> Reservation {
        committed.add(amounts);
        if let Some(owner) = owner {
            lock(&self.by_owner).entry(owner.into()).or_default().add(amounts);
        }
        Reservation { tracker: self.clone(), amounts, is_loan: false, owner: owner.map(Into::into) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut total = lock(if self.is_loan { &self.tracker.lent } else { &self.tracker.committed });
        total.subtract(self.amounts);
        let mut by_owner = lock(&self.tracker.by_owner);
        if let Some(owner) = &self.owner
            && let Some(held) = by_owner.get_mut(owner)
        {
            held.subtract(self.amounts);
            if *held == Amounts::default() {
                by_owner.remove(owner);
            }
        }
    }
}

impl Amounts {
    fn for_run(caps: &Caps) -> Self {
        Self { runs: 1, memory: caps.memory, disk: caps.disk }
    }

    fn add(&mut self, other: Self) {
        *self = self.plus(other);
    }

    fn subtract(&mut self, other: Self) {
        self.runs -= other.runs;
        self.memory -= other.memory;
        self.disk -= other.disk;
    }

    fn plus(self, other: Self) -> Self {
        Self {
            runs: self.runs + other.runs,
            memory: self.memory + other.memory,
            disk: self.disk + other.disk,
        }
    }

    /// If the memory or the disk is more than `limit` allows, returns the name of the first such resource and
    /// a text that compares the two amounts.
    fn excess_over(self, limit: Self) -> Option<(&'static str, String)> {
        let sizes = [("memory", self.memory, limit.memory), ("disk", self.disk, limit.disk)];
        let (name, size, limit) = sizes.into_iter().find(|(_, size, limit)| size > limit)?;
        let (size, limit) = (format_size(size), format_size(limit / MIB * MIB));
        Some((name, format!("{size} of {name}, and there is room for {limit}")))
    }
}

/// Returns the capacity that a Run of the default profile takes.
fn default_run(config: &Config) -> Amounts {
    let profile = &config.profiles[DEFAULT_PROFILE];
    Amounts::for_run(&match profile.backend {
        BackendKind::Jail => profile.defaults.caps,
        BackendKind::Microvm => microvm::host_reservation(&profile.defaults),
    })
}

fn reserve_error(amount: &str, could_fit_later: bool) -> Error {
    let advice =
        if could_fit_later { "destroy a Run or a snapshot, or ask for less" } else { "ask for less" };
    let message =
        format!("the host is full for you: it keeps {amount} free for other callers and admins; {advice}");
    let error = Error::new(Reason::HostFull, message).with("limit", "reserve");
    Error { retry_after: could_fit_later.then_some(RETRY_DELAY), ..error }
}

/// Decides whether `wanted` fits in addition to `committed`. `idle_limit` is what `limit` would be if the
/// state disk were empty.
fn check_fits(committed: Amounts, wanted: Amounts, limit: Amounts, idle_limit: Amounts) -> Result<()> {
    // A request that can never fit gets no hint to retry.
    if let Some((name, excess)) = wanted.excess_over(idle_limit) {
        let problem = format!("this host is too small: the Run needs {excess}; ask for less");
        return Err(Error::invalid(&format!("caps.{name}_bytes"), problem));
    }
    let why = match committed.plus(wanted).excess_over(limit) {
        _ if committed.runs >= limit.runs => {
            format!("it has {} Runs, which is its capacity.max_runs", committed.runs)
        }
        Some((_, excess)) => format!("its Runs would need {excess}"),
        None => return Ok(()),
    };
    let message = format!("the host is full: {why}; try again later, or ask for less");
    Err(Error::new(Reason::HostFull, message).retry_after(RETRY_DELAY))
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
        fn a_run_is_admitted_exactly_when_it_fits([committed, wanted, limit, taken] in [amounts(), amounts(), amounts(), amounts()]) {
            let fits = committed.runs < limit.runs
                && committed.memory + wanted.memory <= limit.memory
                && committed.disk + wanted.disk <= limit.disk;
            let idle_limit = limit.plus(taken);
            let could_fit_later = wanted.memory <= idle_limit.memory && wanted.disk <= idle_limit.disk;
            match check_fits(committed, wanted, limit, idle_limit) {
                Ok(()) => prop_assert!(fits),
                Err(error) => prop_assert!(!fits && error.retry_after.is_some() == could_fit_later),
            }
        }
    }
}
