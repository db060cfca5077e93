//! Ends a jail that holds too many byte-range file locks. The kernel has no limit on such locks, and charges
//! their memory to no cgroup. A microVM needs no check, because its locks take only guest memory.
//!
//! Counting is expensive, so each step runs only if the cheaper step before it found something:
//!
//! 1. Check whether the kernel's unreclaimable memory has grown.
//! 2. Check whether the host as a whole has many locks.
//! 3. Count the locks of each jail, with a time limit.
//! 4. If a jail's count is inconclusive, freeze the jail and count again.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::spawn_blocking;

use super::{Run, Runs};
use sandboxd_host::cgroup::file_locks::{self, LockCount};
use sandboxd_model::limits::FILE_LOCKS;
use sandboxd_model::units::MIB;
use sandboxd_model::{EndCause, lock};

const INTERVAL: Duration = Duration::from_millis(50);
/// Roughly the memory that [`FILE_LOCKS`] locks take.
const SUSPICIOUS_GROWTH: u64 = 3 * MIB;
/// Locks are counted at least this often, because other kernel memory may shrink while the locks grow.
const MAX_COUNT_INTERVAL: Duration = Duration::from_secs(5);
const QUICK_COUNT_TIMEOUT: Duration = Duration::from_millis(200);
/// No jail is frozen until the host has this many locks.
const FREEZE_THRESHOLD: usize = 4 * FILE_LOCKS;

impl Runs {
    /// Checks the jails' locks periodically. Returns once `runs` has been dropped.
    pub(super) async fn watch_file_locks(runs: Weak<Self>) {
        let (mut lowest_memory, mut last_count) = (u64::MAX, Instant::now());
        while let Some(has_runs) = runs.upgrade().map(|runs| !lock(&runs.live).is_empty()) {
            tokio::time::sleep(INTERVAL).await;
            let memory = file_locks::unreclaimable_memory().unwrap_or(0);
            lowest_memory = lowest_memory.min(memory);
            if has_runs
                && (memory - lowest_memory > SUSPICIOUS_GROWTH || last_count.elapsed() > MAX_COUNT_INTERVAL)
            {
                end_runs_over_limit(runs.upgrade().map(|runs| runs.all()).unwrap_or_default()).await;
                (lowest_memory, last_count) = (memory, Instant::now());
            }
        }
    }
}

async fn end_runs_over_limit(runs: Vec<Arc<Run>>) {
    if !host_has_at_least(FILE_LOCKS + 1).await {
        return;
    }
    let counts =
        join_all(runs.iter().map(|run| run.count_file_locks(Some(Instant::now() + QUICK_COUNT_TIMEOUT))))
            .await;
    let inconclusive =
        Vec::from_iter(runs.into_iter().zip(counts).filter(|(_, count)| matches!(count, LockCount::Unknown)));
    if !inconclusive.is_empty() && host_has_at_least(FREEZE_THRESHOLD).await {
        for (run, _) in inconclusive {
            // Each jail gets its own task, so that one that takes long to count does not delay the others.
            tokio::spawn(async move { run.while_frozen(run.count_file_locks(None)).await });
        }
    }
}

/// Returns whether the host has at least this many locks. If they cannot be counted, the answer is yes.
async fn host_has_at_least(locks: usize) -> bool {
    !matches!(spawn_blocking(move || file_locks::count_on_host(locks)).await, Ok(Ok(count)) if count < locks)
}

impl Run {
    /// Counts the Run's locks, and ends the Run if it has too many.
    async fn count_file_locks(&self, deadline: Option<Instant>) -> LockCount {
        let Some(workload) = self.sandbox.workload_cgroup() else { return LockCount::WithinLimit };
        let count = spawn_blocking(move || file_locks::count_in(&workload, FILE_LOCKS, deadline));
        let count = count.await.unwrap_or(LockCount::Unknown);
        if matches!(count, LockCount::OverLimit) {
            self.end(EndCause::TooManyFileLocks);
        }
        count
    }
}
