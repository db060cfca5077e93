//! What a Run shares with other Runs of its owner, and which Runs are linked in this way.
//! `networks` and `volumes` manage the shared things themselves.

use std::sync::{Arc, Mutex};

use tokio::sync::OwnedMutexGuard;

use super::Runs;
use super::networks::Memberships;
use super::volumes::Volume;
use super::weak_map::WeakMap;
use sandboxd_backend::VolumeDisk;
use sandboxd_model::{EgressRules, Result, RunId, RunSpec, lock};

/// The Runs that have a network or a volume, including those that are still being built.
#[derive(Default)]
pub struct SharingRuns {
    /// The spec of each Run, with its current egress rules, by owner and id.
    specs: Mutex<WeakMap<(String, RunId), Mutex<RunSpec>>>,
    locks: Mutex<WeakMap<String, tokio::sync::Mutex<()>>>,
}

/// While this is held, none of one owner's Runs joins others or, if it has joined any, gains access. So what
/// the policy was shown is still true when the change takes effect.
pub struct SharingLock {
    guards: Vec<OwnedMutexGuard<()>>,
}

impl SharingLock {
    /// Returns a value that holds both locks.
    pub fn and(mut self, other: Option<Self>) -> Self {
        self.guards.extend(other.into_iter().flat_map(|other| other.guards));
        self
    }
}

/// The networks and volumes of one Run. Dropping it releases them.
#[derive(Default)]
pub struct Shared {
    pub memberships: Arc<Memberships>,
    volumes: Vec<Arc<Volume>>,
    spec: Option<Arc<Mutex<RunSpec>>>,
}

impl Runs {
    /// Keeps other requests from adding to one Run's egress rules. Take it before the lock of [`Self::linked_runs`].
    pub async fn lock_egress_additions(&self, id: &RunId) -> SharingLock {
        // No owner's name has a space.
        SharingLock { guards: vec![self.sharing.lock_of(&format!("run {id}")).lock_owned().await] }
    }

    /// Returns the specs of the other Runs that the Run `id` of `owner` is linked to with this spec, directly
    /// or through others. The lock is absent if the Run shares nothing.
    pub async fn linked_runs(
        &self,
        owner: &str,
        id: &RunId,
        spec: &RunSpec,
    ) -> (Vec<RunSpec>, Option<SharingLock>) {
        if !spec.has_shared_resources() {
            return (Vec::new(), None);
        }
        let guard = self.sharing.lock_of(owner).lock_owned().await;
        let mut others = self.sharing.specs_of_others(owner, id);
        let mut unvisited = Vec::from_iter(others.extract_if(.., |other| other.shares_with(spec)));
        let mut linked = Vec::new();
        while let Some(next) = unvisited.pop() {
            unvisited.extend(others.extract_if(.., |other| other.shares_with(&next)));
            linked.push(next);
        }
        (linked, Some(SharingLock { guards: vec![guard] }))
    }

    /// Gives a new or an adopted Run its networks and volumes, and writes their addresses and ids into `spec`.
    pub(super) fn acquire_shared(&self, owner: &str, id: &RunId, spec: &mut RunSpec) -> Result<Shared> {
        if !spec.has_shared_resources() {
            return Ok(Shared::default());
        }
        Ok(Shared {
            memberships: Arc::new(self.networks.join(owner, id, spec)?),
            volumes: self.acquire_volumes(owner, spec)?,
            spec: Some(lock(&self.sharing.specs).insert((owner.into(), id.clone()), spec.clone().into())),
        })
    }
}

impl SharingRuns {
    fn lock_of(&self, owner: &str) -> Arc<tokio::sync::Mutex<()>> {
        let (mut locks, owner) = (lock(&self.locks), owner.to_owned());
        locks.get(&owner).unwrap_or_else(|| locks.insert(owner, Default::default()))
    }

    /// Returns the specs in the order of their Runs' ids, because an approval is bound to the exact JSON.
    fn specs_of_others(&self, owner: &str, id: &RunId) -> Vec<RunSpec> {
        let specs = lock(&self.specs);
        let mut owned = Vec::from_iter(specs.iter().filter(|(key, _)| key.0 == owner && key.1 != *id));
        owned.sort_by_key(|((_, id), _)| id.as_str());
        owned.iter().map(|(_, spec)| lock(spec).clone()).collect()
    }
}

impl Shared {
    pub fn volume_disks(&self) -> Vec<Arc<VolumeDisk>> {
        self.volumes.iter().map(|volume| volume.disk.clone()).collect()
    }

    pub fn set_egress(&self, rules: &EgressRules) {
        self.spec.iter().for_each(|spec| lock(spec).granted.egress = rules.clone());
    }
}
