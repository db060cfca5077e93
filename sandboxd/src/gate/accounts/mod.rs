//! What each tenant and each Run has used of its rates, quotas and budgets.

mod purse;
mod run_account;
mod tally;
mod tenant;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use self::purse::{Kind, Purse, today};
use self::tenant::Tenant;
use super::deed::Deed;
use crate::audit::Audit;
use crate::config::Live;
use crate::model::{Digest, Result, RunSpec, lock};
use crate::store::Store;

/// Of one place. Beyond it, every write counts as a repeat.
const MAX_WRITES: usize = 100_000;

pub struct Accounts {
    config: Live,
    store: Store,
    audit: Audit,
    tenants: Mutex<HashMap<String, Arc<Tenant>>>,
    places: Mutex<HashMap<String, Weak<Place>>>,
    /// So that the store gets sums in the order in which they were read.
    saving: tokio::sync::Mutex<()>,
}

/// A Run, or an MCP session with all the Runs that its server has had.
struct Place {
    purse: Purse,
    writes: Mutex<HashSet<Digest>>,
}

/// A write that is the first of its kind in its place. It is forgotten if this is dropped before it is kept.
pub struct FirstWrite {
    place: Option<Arc<Place>>,
    fingerprint: Digest,
}

impl Accounts {
    pub async fn open(config: Live, store: Store, audit: Audit) -> anyhow::Result<Arc<Self>> {
        let tenants = store
            .spent_by_tenants(today())
            .await?
            .into_iter()
            .map(|(name, spent)| (name, Tenant::new(spent).into()));
        let tenants = Mutex::new(tenants.collect());
        Ok(Arc::new(Self {
            config,
            store,
            audit,
            tenants,
            places: Mutex::default(),
            saving: Default::default(),
        }))
    }

    /// Takes from every rate and budget that applies, or from none.
    pub async fn charge(&self, deed: &Deed) -> Result<()> {
        let (config, tenant) = (self.config.get(), self.tenant(&deed.tenant));
        let (limits, place) =
            (config.limits(&deed.tenant), deed.action.is_call().then(|| self.place(&deed.place)));
        let purses =
            place.iter().flat_map(|place| [(&tenant.purse, limits.per_day), (&place.purse, limits.per_run)]);
        tenant.take_rates(deed, limits, || {
            for kind in [Kind::Calls, Kind::Cpu] {
                purses.clone().try_for_each(|(purse, budget)| purse.check(kind, budget))?;
            }
            purses
                .clone()
                .filter(|_| !deed.dry_run)
                .for_each(|(purse, _)| purse.change(|spent| spent.calls += 1));
            Ok(())
        })?;
        // A crash must not give back a call that was made.
        if !deed.dry_run && purses.clone().any(|(_, budget)| budget.calls.is_some()) {
            self.save().await.inspect_err(|_| self.refund(deed))?;
        }
        Ok(())
    }

    /// For a call that was charged, and then did not start.
    pub fn refund(&self, deed: &Deed) {
        if deed.action.is_call() {
            for purse in [&self.tenant(&deed.tenant).purse, &self.place(&deed.place).purse] {
                purse.change(|spent| spent.calls = spent.calls.saturating_sub(1));
            }
        }
    }

    /// Whether its tenant has room for such a Run now.
    pub fn check_quota(&self, spec: &RunSpec) -> Result<()> {
        self.tenant(&spec.tenant).reserve(spec, Some(self.config.get().limits(&spec.tenant))).map(drop)
    }

    /// Gives nothing if it repeats an earlier one.
    pub fn first_write(&self, place: &str, fingerprint: Digest) -> Option<FirstWrite> {
        let place = self.place(place);
        let is_first = {
            let mut writes = lock(&place.writes);
            writes.len() < MAX_WRITES && writes.insert(fingerprint)
        };
        is_first.then(|| FirstWrite { place: Some(place), fingerprint })
    }

    /// Stores what has changed, and forgets what is of no more use.
    pub async fn save(&self) -> Result<()> {
        let _turn = self.saving.lock().await;
        let tenants =
            {
                let mut tenants = lock(&self.tenants);
                tenants.retain(|_, tenant| Arc::strong_count(tenant) > 1 || !tenant.is_blank());
                Vec::from_iter(tenants.iter().filter_map(|(name, tenant)| {
                    Some((name.clone(), tenant.purse.unsaved()?, tenant.clone()))
                }))
            };
        let places = {
            let mut places = lock(&self.places);
            places.retain(|_, place| place.strong_count() > 0);
            let unsaved = |(name, place): (&String, &Weak<Place>)| {
                let place = place.upgrade()?;
                Some((name.clone(), place.purse.unsaved()?, place))
            };
            Vec::from_iter(places.iter().filter_map(unsaved))
        };
        if tenants.is_empty() && places.is_empty() {
            return Ok(());
        }
        let by_tenant = tenants.iter().map(|(name, spent, _)| (name.clone(), *spent)).collect();
        self.store
            .put_spending(by_tenant, places.iter().map(|(name, spent, _)| (name.clone(), *spent)).collect())
            .await?;
        tenants.iter().for_each(|(_, spent, tenant)| tenant.purse.mark_saved(*spent));
        places.iter().for_each(|(_, spent, place)| place.purse.mark_saved(*spent));
        Ok(())
    }

    fn tenant(&self, name: &str) -> Arc<Tenant> {
        lock(&self.tenants)
            .entry(name.into())
            .or_insert_with(|| Tenant::new(Default::default()).into())
            .clone()
    }

    fn place(&self, name: &str) -> Arc<Place> {
        let mut places = lock(&self.places);
        places.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let place = Arc::new(Place { purse: Purse::of_run(), writes: Mutex::default() });
            places.insert(name.into(), Arc::downgrade(&place));
            place
        })
    }
}

impl FirstWrite {
    pub fn keep(mut self) {
        self.place = None;
    }
}

impl Drop for FirstWrite {
    fn drop(&mut self) {
        self.place.iter().for_each(|place| _ = lock(&place.writes).remove(&self.fingerprint));
    }
}
