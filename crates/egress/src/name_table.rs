//! Gives each name that a Run looks up a synthetic IPv4 address, and caches the name's real addresses.
//!
//! The name server answers with the synthetic address. No address is ever reused for a second name, so
//! `connection.rs` can tell from a connection's address which name the Run wants.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sandboxd_net::FIRST_NAME;
use tokio::sync::{Semaphore, watch};

use super::Refusal;
use super::dialer::{CheckedAddresses, Dialer};
use sandboxd_model::{DenialReason, EgressRules, Host, HostName, RunId, lock};
use sandboxd_store::Store;

const MAX_NAMES: usize = 10_000;
/// The limit on one Run's concurrent lookups. Each holds a thread until the host's resolver answers.
const MAX_LOOKUPS: usize = 8;
/// How long connections reuse the real addresses that the last lookup of a name found.
const CACHE_TTL: Duration = Duration::from_secs(10);
const MAX_CACHED_NAMES: usize = 64;

pub struct NameTable {
    state: Mutex<State>,
    /// Held while a name is added, so that the store and `state` agree.
    insert_lock: tokio::sync::Mutex<()>,
    lookups: Arc<Semaphore>,
}

#[derive(Default)]
struct State {
    /// The names in the order of their synthetic addresses.
    in_order: Vec<HostName>,
    /// The index of each name in `in_order`.
    indexes: HashMap<HostName, usize>,
    /// The real addresses of recently resolved names, with the time of each lookup.
    address_cache: HashMap<HostName, (Instant, CheckedAddresses)>,
}

impl Default for NameTable {
    fn default() -> Self {
        Self::from_names(Vec::new())
    }
}

impl NameTable {
    pub fn from_names(in_order: Vec<HostName>) -> Self {
        let state =
            State { indexes: in_order.iter().cloned().zip(0..).collect(), in_order, ..State::default() };
        Self {
            state: Mutex::new(state),
            insert_lock: Default::default(),
            lookups: Semaphore::new(MAX_LOOKUPS).into(),
        }
    }

    pub fn in_order(&self) -> Vec<HostName> {
        lock(&self.state).in_order.clone()
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<HostName> {
        let index = address.to_bits().checked_sub(FIRST_NAME.to_bits())?;
        lock(&self.state).in_order.get(index as usize).cloned()
    }

    fn address_of(&self, name: &HostName) -> Option<Ipv4Addr> {
        lock(&self.state).indexes.get(name).map(|index| address_at(*index))
    }

    /// Returns the name's synthetic address, and assigns one if necessary. A new address is stored before the
    /// Run learns it, so it stays valid after a daemon restart.
    pub async fn address_for(
        &self,
        name: &HostName,
        run: &RunId,
        store: &Store,
    ) -> Result<Ipv4Addr, Refusal> {
        let _guard = self.insert_lock.lock().await;
        if let Some(address) = self.address_of(name) {
            return Ok(address);
        }
        let index = lock(&self.state).in_order.len();
        if index == MAX_NAMES {
            return Err(Refusal::new(
                DenialReason::Limit,
                format!("the Run has looked up {MAX_NAMES} names already"),
            ));
        }
        store.put_egress_name(run, index, name).await.map_err(|error| {
            tracing::error!(%run, "cannot store a name: {error:#}");
            Refusal::transient("the daemon could not store its address")
        })?;
        let mut state = lock(&self.state);
        state.in_order.push(name.clone());
        state.indexes.insert(name.clone(), index);
        Ok(address_at(index))
    }

    /// Resolves a name on the host, and caches the result.
    pub async fn resolve(
        &self,
        name: &HostName,
        rules: &watch::Sender<EgressRules>,
        dialer: &Dialer,
    ) -> Result<CheckedAddresses, Refusal> {
        let permit = self.lookups.clone().acquire_owned().await;
        // The name may have been removed from the allowlist during the wait for a permit.
        if !rules.borrow().matches_host(&Host::Name(name.clone())) {
            return Err(Refusal::not_allowed());
        }
        let addresses = dialer.resolve(name, permit).await;
        let mut state = lock(&self.state);
        state.address_cache.retain(|cached, (time, _)| cached != name && time.elapsed() < CACHE_TTL);
        if let Ok(addresses) = &addresses
            && state.address_cache.len() < MAX_CACHED_NAMES
        {
            state.address_cache.insert(name.clone(), (Instant::now(), addresses.clone()));
        }
        addresses
    }

    /// Returns a name's real addresses, from the cache if they are recent enough.
    pub async fn resolve_cached(
        &self,
        name: &HostName,
        rules: &watch::Sender<EgressRules>,
        dialer: &Dialer,
    ) -> Result<CheckedAddresses, Refusal> {
        let cached = lock(&self.state).address_cache.get(name).cloned();
        match cached.filter(|(time, _)| time.elapsed() < CACHE_TTL) {
            Some((_, addresses)) => Ok(addresses),
            None => self.resolve(name, rules, dialer).await,
        }
    }
}

fn address_at(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_NAME.to_bits() + index as u32)
}
