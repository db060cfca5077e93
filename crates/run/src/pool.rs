//! Warm pools. For each profile that sets `warm`, one task keeps that many sandboxes built in advance, so
//! that creating a Run is fast. The gate sets the pools and takes sandboxes from them. A sandbox that has
//! been taken never returns to its pool.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::pooled_sandbox::PooledSandbox;
use super::{Runs, SHUTDOWN_TIMEOUT};
use sandboxd_backend::{host_reservation, same_pool_key};
use sandboxd_host::HostSize;
use sandboxd_model::{Result, RunSpec, lock};
use sandboxd_monitoring::counters::COUNTERS;
use sandboxd_monitoring::gauges::Gauges;

/// How often a pool checks whether it can add sandboxes or must discard some.
const INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// Pools build nothing while this many discarded sandboxes are still being destroyed.
const MAX_DESTROYING: usize = 16;

/// The kind and number of sandboxes that a profile wants to have ready.
pub struct PoolPlan {
    pub spec: RunSpec,
    pub size: usize,
}

/// The warm pools of all profiles.
#[derive(Default)]
pub struct Pools {
    by_profile: Mutex<HashMap<String, Arc<Pool>>>,
    /// The tasks that fill the pools, one for each pool.
    fillers: TaskTracker,
    /// The tasks that destroy discarded sandboxes.
    pub(super) destroying: TaskTracker,
}

struct Pool {
    plan: PoolPlan,
    /// The ready sandboxes, oldest first.
    sandboxes: Mutex<VecDeque<PooledSandbox>>,
    taken: Notify,
    closed: CancellationToken,
}

impl Pool {
    /// Locks the pool's sandboxes, and discards those that have died.
    fn live_sandboxes(&self) -> MutexGuard<'_, VecDeque<PooledSandbox>> {
        let mut sandboxes = lock(&self.sandboxes);
        sandboxes.retain(|sandbox| {
            let is_alive = sandbox.is_alive();
            if !is_alive {
                tracing::warn!(sandbox = %sandbox.id, profile = self.plan.spec.profile, "a sandbox has died in its pool");
            }
            is_alive
        });
        sandboxes
    }
}

impl Pools {
    pub(super) fn measure(&self, gauges: &Gauges) {
        for (profile, pool) in lock(&self.by_profile).iter() {
            gauges.add_pool(profile, pool.live_sandboxes().len(), pool.plan.size);
        }
    }
}

impl Runs {
    /// Replaces all pools with those in `plans`. A pool whose plan has not changed keeps its sandboxes.
    pub fn set_pools(self: &Arc<Self>, plans: Vec<PoolPlan>) {
        let mut pools = lock(&self.pools.by_profile);
        let mut old = std::mem::take(&mut *pools);
        for plan in plans {
            let profile = plan.spec.profile.clone();
            let is_same =
                |pool: &Arc<Pool>| pool.plan.size == plan.size && same_pool_key(&pool.plan.spec, &plan.spec);
            let kept = if old.get(&profile).is_some_and(is_same) { old.remove(&profile) } else { None };
            pools.insert(profile, kept.unwrap_or_else(|| self.open_pool(plan)));
        }
        old.values().for_each(|pool| pool.closed.cancel());
    }

    /// Closes all pools. Returns once every pooled sandbox is destroyed, or after a timeout.
    pub async fn empty_pools(&self) {
        lock(&self.pools.by_profile).drain().for_each(|(_, pool)| pool.closed.cancel());
        for tasks in [&self.pools.fillers, &self.pools.destroying] {
            tasks.close();
            let _ = timeout(SHUTDOWN_TIMEOUT, tasks.wait()).await;
        }
    }

    /// Discards the sandboxes that the pools may no longer keep. It is called when a new Run has taken
    /// capacity that a pool may have been using.
    pub(super) fn shrink_pools(&self) {
        let pools = Vec::from_iter(lock(&self.pools.by_profile).values().cloned());
        pools.iter().for_each(|pool| self.shrink_pool(pool));
    }

    /// Takes a pooled sandbox that is identical to what [`Runs::create`] would build for `spec`, if there is
    /// one.
    pub async fn take_pooled_sandbox(&self, owner: &str, spec: &RunSpec) -> Option<PooledSandbox> {
        let pool = lock(&self.pools.by_profile).get(&spec.profile).cloned()?;
        let taken = self.take_from(&pool, owner, spec).await;
        COUNTERS.record_pool_request(&spec.profile, taken.as_ref().err().copied().unwrap_or("hit"));
        taken.ok()
    }

    /// Takes the pool's oldest sandbox. The error is the reason for the miss, as a metric label.
    async fn take_from(
        &self,
        pool: &Pool,
        owner: &str,
        spec: &RunSpec,
    ) -> Result<PooledSandbox, &'static str> {
        if !same_pool_key(&pool.plan.spec, spec) {
            return Err("different");
        }
        // Pools borrow capacity that this caller may be denied. A request that is about to fail for that
        // reason must not use up a sandbox.
        self.capacity.reserve_run(&host_reservation(spec), self.requester(owner)).map_err(|_| "host_full")?;
        let mut sandbox = pool.live_sandboxes().pop_front().ok_or("empty")?;
        pool.taken.notify_one();
        // If the check itself fails, the normal build that follows will fail too, and will report the cause.
        if !self
            .backends
            .check_and_fingerprint(spec)
            .await
            .is_ok_and(|fingerprint| fingerprint == sandbox.fingerprint)
        {
            lock(&pool.sandboxes).retain(|other| other.fingerprint != sandbox.fingerprint);
            return Err("stale");
        }
        sandbox.set_ttl(spec.granted.ttl + spec.time_after_deadline()).await.map(|()| sandbox).map_err(
            |error| {
                tracing::warn!(profile = spec.profile, "a sandbox has died in its pool: {error}");
                "dead"
            },
        )
    }

    fn open_pool(self: &Arc<Self>, plan: PoolPlan) -> Arc<Pool> {
        let (sandboxes, taken, closed) = Default::default();
        let pool = Arc::new(Pool { plan, sandboxes, taken, closed });
        self.pools.fillers.spawn(self.clone().maintain_pool(pool.clone()));
        pool
    }

    /// Keeps a pool full until it is closed. Closing interrupts only the waits and never a build, because a
    /// canceled build would leak resources.
    async fn maintain_pool(self: Arc<Self>, pool: Arc<Pool>) {
        let (mut backoff, mut build_time) = (INTERVAL, Duration::ZERO);
        while !pool.closed.is_cancelled() {
            self.shrink_pool(&pool);
            let start = Instant::now();
            match self.add_sandboxes(&pool).await {
                Ok(0) => {
                    let wait = async {
                        // After a sandbox is taken, the refill waits a moment, so that the new Run has the
                        // CPU for its first call.
                        if timeout(INTERVAL, pool.taken.notified()).await.is_ok() {
                            sleep(build_time.min(INTERVAL)).await;
                        }
                    };
                    pool.closed.run_until_cancelled(wait).await;
                }
                Ok(_) => (backoff, build_time) = (INTERVAL, start.elapsed()),
                Err(error) => {
                    tracing::warn!(profile = pool.plan.spec.profile, "cannot fill its pool: {error}");
                    pool.closed.run_until_cancelled(sleep(backoff)).await;
                    backoff = (backoff * 2).min(MAX_BACKOFF);
                }
            }
        }
        lock(&pool.sandboxes).clear();
    }

    /// Discards a sandbox that is too old, and as many more as are needed to give capacity back to Runs.
    fn shrink_pool(&self, pool: &Pool) {
        let mut sandboxes = pool.live_sandboxes();
        // Only one old sandbox goes at a time, so that sandboxes that were built together do not all expire
        // together and leave the pool empty.
        if sandboxes.front().is_some_and(PooledSandbox::is_too_old) {
            sandboxes.pop_front();
        }
        while !sandboxes.is_empty() && self.capacity.needs_loans_back() {
            sandboxes.pop_front();
        }
    }

    /// Builds some of the missing sandboxes, and returns how many it built. It builds one for every two CPUs
    /// at a time, to leave the other CPUs to Runs.
    async fn add_sandboxes(&self, pool: &Pool) -> Result<usize> {
        let PoolPlan { spec, size } = &pool.plan;
        let parallel_builds = HostSize::measure().map_or(1, |host| host.cpus.div_ceil(2) as usize);
        // Discarded sandboxes hold their uid ranges until they are destroyed.
        let parallel_builds = if self.pools.destroying.len() < MAX_DESTROYING { parallel_builds } else { 0 };
        let missing = size.saturating_sub(lock(&pool.sandboxes).len());
        let loans =
            (0..missing.min(parallel_builds)).map_while(|_| self.capacity.lend(&host_reservation(spec)));
        let add = async |loan| {
            let sandbox = PooledSandbox::build(self, spec, loan).await?;
            let id = sandbox.id.clone();
            lock(&pool.sandboxes).push_back(sandbox);
            tracing::info!(sandbox = %id, profile = spec.profile, "ready");
            Result::<()>::Ok(())
        };
        let outcomes = join_all(Vec::from_iter(loans.map(add))).await;
        outcomes.into_iter().try_fold(0, |count, outcome| outcome.map(|()| count + 1))
    }
}
