//! Limits how many builds, commits and exports run at once, on the host and for one tenant. Others wait.
//!
//! Work that holds a slot never asks for a second one, and pulls have their own slots in the `ingest` crate.
//! So a build that pulls its base image cannot deadlock.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason, Result, lock};

/// The host has one slot for each CPU, and at least this many. A tenant may take half of them.
const MIN_SLOTS: usize = 8;
/// How much of a tenant's work may wait before a further build is refused. The unread context of a waiting
/// build takes 512 KiB of its connection's 64 MiB window. If the window were full, the builds that have a
/// slot could not receive theirs.
const MAX_WAITING: usize = 100;
/// How long work may keep its slot while its caller reads nothing.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);

pub struct ImageSlots {
    host: Arc<Semaphore>,
    per_tenant: usize,
    tenants: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// A place in the queue of one tenant.
pub struct Place {
    tenant: Arc<Semaphore>,
    host: Arc<Semaphore>,
}

impl Place {
    /// Waits for a slot. It is held until the result is dropped.
    pub async fn acquire(self) -> Result<[OwnedSemaphorePermit; 2]> {
        // The tenant's share comes first, so that its waiting work does not queue ahead of other tenants.
        let share = self.tenant.acquire_owned().await.map_err(anyhow::Error::from)?;
        Ok([share, self.host.acquire_owned().await.map_err(anyhow::Error::from)?])
    }
}

impl ImageSlots {
    pub fn new(cpus: usize) -> Self {
        let count = cpus.max(MIN_SLOTS);
        Self { host: Semaphore::new(count).into(), per_tenant: count / 2, tenants: Mutex::default() }
    }

    /// Waits for a slot. It is held until the result is dropped.
    pub async fn acquire(&self, tenant: &str) -> Result<[OwnedSemaphorePermit; 2]> {
        self.place(tenant).acquire().await
    }

    /// Returns a place for a build, unless too much of the tenant's work is waiting.
    pub fn place_for_build(&self, tenant: &str) -> Result<Place> {
        let place = self.place(tenant);
        // Each place and each slot has one reference to the tenant's semaphore.
        if Arc::strong_count(&place.tenant) > self.per_tenant + MAX_WAITING {
            let problem = format!(
                "{MAX_WAITING} builds, commits and exports of the tenant are waiting; send fewer at once"
            );
            return Err(Error::new(Reason::QuotaExceeded, problem).with("limit", "waiting_builds"));
        }
        Ok(place)
    }

    fn place(&self, tenant: &str) -> Place {
        Place { tenant: self.of_tenant(tenant), host: self.host.clone() }
    }

    fn of_tenant(&self, tenant: &str) -> Arc<Semaphore> {
        let mut tenants = lock(&self.tenants);
        tenants.retain(|_, slots| slots.strong_count() > 0);
        tenants.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(self.per_tenant));
            tenants.insert(tenant.into(), Arc::downgrade(&slots));
            slots
        })
    }
}

/// Awaits `work`, but cancels it if the channel to its caller stays full for [`STALL_TIMEOUT`].
pub async fn unless_stalled<T, M>(
    to_caller: &mpsc::Sender<M>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let stalled = async {
        while timeout(STALL_TIMEOUT, to_caller.reserve()).await.is_ok() {
            sleep(STALL_TIMEOUT / 10).await;
        }
        let problem =
            format!("it was canceled, because you read nothing for {}", format_duration(STALL_TIMEOUT));
        Error::new(Reason::QuotaExceeded, problem).with("limit", "unread_responses")
    };
    tokio::select! {
        outcome = work => outcome,
        error = stalled => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_build_is_refused_while_too_many_of_its_tenant_wait() {
        let slots = ImageSlots::new(1);
        let _running = slots.acquire("a").now_or_never().unwrap().unwrap();
        let mut places = Vec::from_iter((0..1000).map_while(|_| slots.place_for_build("a").ok()));
        assert_eq!(1 + places.len(), slots.per_tenant + MAX_WAITING);
        places.pop();
        assert!(slots.place_for_build("a").is_ok() && slots.place_for_build("b").is_ok());
    }

    #[test]
    fn one_tenant_cannot_take_every_slot() {
        let slots = ImageSlots::new(1);
        let take_all = |tenant| Vec::from_iter(std::iter::from_fn(|| slots.acquire(tenant).now_or_never()));
        let taken = ["a", "b", "c"].map(take_all);
        assert_eq!(taken.each_ref().map(Vec::len), [4, 4, 0]);
        drop(taken);
        assert_eq!(take_all("c").len(), 4);
    }
}
