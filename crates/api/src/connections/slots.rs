//! Shares the limited number of remote connections fairly, so that one address's silent or idle connections
//! cannot lock out the others.
//!
//! A connection is pending until a caller is identified on it, and then it takes a slot. There is no fixed
//! limit for each address, because all the connections of a fleet come from its proxy. Instead, when the
//! table is full, the address that has the most connections loses one.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use sandboxd_model::lock;

/// The number of slots. It is limited so that remote callers cannot use up the file descriptors that Runs and
/// local callers need.
pub const MAX_REMOTE: usize = 2048;
/// The most remote connections, including pending ones. It is above [`MAX_REMOTE`] so that a caller can still
/// connect and be told that no slot is free.
pub const MAX_OPEN: usize = MAX_REMOTE + 64;

/// The table of all remote connections.
#[derive(Default)]
pub struct Slots(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The connections, keyed by the order in which they were accepted.
    connections: BTreeMap<u64, Arc<State>>,
    accepted: u64,
    slots_taken: usize,
}

struct State {
    source: IpAddr,
    /// This changes only while the table is locked.
    has_slot: AtomicBool,
    requests: AtomicU64,
    open_requests: AtomicU64,
    evicted: CancellationToken,
}

/// One remote connection's entry in the table. Dropping it removes the entry and frees its slot.
pub struct RemoteConnection {
    slots: Arc<Slots>,
    id: u64,
    state: Arc<State>,
}

/// A guard for a request in progress. A connection is not idle while it has one.
pub struct OpenRequest(Arc<State>);

impl Slots {
    /// Adds a pending connection. If the table is full, the address with the most pending connections loses
    /// its oldest pending one.
    pub fn accept(self: &Arc<Self>, address: IpAddr) -> RemoteConnection {
        let (has_slot, requests, open_requests, evicted) = Default::default();
        let state =
            Arc::new(State { source: source_address(address), has_slot, requests, open_requests, evicted });
        let mut table = lock(&self.0);
        table.accepted += 1;
        let id = table.accepted;
        table.connections.insert(id, state.clone());
        if table.connections.len() > MAX_OPEN {
            let is_pending = |state: &State| !state.has_slot.load(Relaxed);
            if let Some((source, _)) = table.largest_source(is_pending) {
                table.evict_oldest(|state| state.source == source && is_pending(state));
            }
        }
        RemoteConnection { slots: self.clone(), id, state }
    }
}

impl Table {
    /// Returns the source that has the most connections for which `counts` is true, and their number. In a
    /// tie, the source with the oldest such connection is returned.
    fn largest_source(&self, counts: impl Fn(&State) -> bool) -> Option<(IpAddr, usize)> {
        let counted = || self.connections.values().filter(|state| counts(state)).map(|state| state.source);
        let mut totals = HashMap::<_, usize>::new();
        counted().for_each(|source| *totals.entry(source).or_default() += 1);
        let most = *totals.values().max()?;
        counted().find(|source| totals[source] == most).map(|source| (source, most))
    }

    fn evict_oldest(&mut self, is_candidate: impl Fn(&State) -> bool) {
        let oldest = self.connections.iter().find(|(_, state)| is_candidate(state)).map(|(id, _)| *id);
        if let Some(state) = oldest.and_then(|id| self.remove(id)) {
            state.evicted.cancel();
        }
    }

    fn remove(&mut self, id: u64) -> Option<Arc<State>> {
        let state = self.connections.remove(&id)?;
        self.slots_taken -= usize::from(state.has_slot.load(Relaxed));
        Some(state)
    }
}

impl RemoteConnection {
    /// Takes a slot for a connection on which a caller has been identified, and returns whether the
    /// connection now has one. If no slot is free and another address has more than half of them, that
    /// address loses an idle connection.
    pub fn take_slot(&self) -> bool {
        if self.has_slot() {
            return true;
        }
        let mut table = lock(&self.slots.0);
        // In the meantime, another request on this connection may have taken a slot, or the connection may
        // have been evicted.
        if self.has_slot() || !table.connections.contains_key(&self.id) {
            return self.has_slot();
        }
        let has_slot = |state: &State| state.has_slot.load(Relaxed);
        if table.slots_taken == MAX_REMOTE
            && let Some((source, count)) = table.largest_source(has_slot)
            && source != self.state.source
            && count > MAX_REMOTE / 2
        {
            let is_idle = |state: &State| state.open_requests.load(Relaxed) == 0;
            table.evict_oldest(|state| state.source == source && has_slot(state) && is_idle(state));
        }
        if table.slots_taken < MAX_REMOTE {
            table.slots_taken += 1;
            self.state.has_slot.store(true, Relaxed);
        }
        self.has_slot()
    }

    pub fn has_slot(&self) -> bool {
        self.state.has_slot.load(Relaxed)
    }

    /// Counts a request of any kind, whether or not its caller is known.
    pub fn count_request(&self) {
        self.state.requests.fetch_add(1, Relaxed);
    }

    pub fn requests(&self) -> u64 {
        self.state.requests.load(Relaxed)
    }

    pub fn open_request(&self) -> OpenRequest {
        self.state.open_requests.fetch_add(1, Relaxed);
        OpenRequest(self.state.clone())
    }

    /// Returns a token that is canceled when the connection must close to make room for another.
    pub fn eviction(&self) -> CancellationToken {
        self.state.evicted.clone()
    }
}

impl Drop for RemoteConnection {
    fn drop(&mut self) {
        lock(&self.slots.0).remove(self.id);
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.open_requests.fetch_sub(1, Relaxed);
    }
}

/// Returns the source that a connection is counted under. One IPv6 host usually has a whole /64, so that
/// network counts as one source.
fn source_address(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accept(slots: &Arc<Slots>, address: &str) -> RemoteConnection {
        slots.accept(address.parse().unwrap())
    }

    #[test]
    fn a_flood_from_one_ipv6_network_evicts_only_its_own_connections() {
        let slots = Arc::default();
        let others = ["2001:db8:0:1::1", "::ffff:192.0.2.1", "192.0.2.2"].map(|from| accept(&slots, from));
        let flood = Vec::from_iter((0..MAX_OPEN).map(|host| accept(&slots, &format!("2001:db8::{host:x}"))));
        assert_eq!(
            flood.iter().filter(|remote_connection| remote_connection.eviction().is_cancelled()).count(),
            others.len()
        );
        assert!(others.iter().all(RemoteConnection::take_slot));
    }

    #[test]
    fn a_proxy_can_have_every_slot_and_gives_up_only_an_idle_one_to_another_address() {
        let slots = Arc::default();
        let proxy = Vec::from_iter((0..MAX_REMOTE).map(|_| accept(&slots, "192.0.2.1")));
        assert!(proxy.iter().all(RemoteConnection::take_slot));
        let mut requests = Vec::from_iter(proxy.iter().map(RemoteConnection::open_request));
        let (one_more, other) = (accept(&slots, "192.0.2.1"), accept(&slots, "192.0.2.2"));
        assert!(!other.take_slot());

        requests.pop();
        assert!(!one_more.take_slot() && other.take_slot());
        assert_eq!(
            proxy.iter().position(|remote_connection| remote_connection.eviction().is_cancelled()),
            Some(MAX_REMOTE - 1)
        );
    }
}
