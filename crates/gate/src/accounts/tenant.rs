//! Enforces one tenant's rate limits, and its quotas on live Runs and their memory. [`super::Accounts`] keeps
//! one [`Tenant`] for each tenant that is active.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::budget::{BudgetTracker, today};
use crate::operation::Operation;
use sandboxd_config::Limits;
use sandboxd_model::rate::Bucket;
use sandboxd_model::units::{format_duration, format_size};
use sandboxd_model::{BudgetUsage, Error, Reason, Result, RunSpec, lock, variant_name};

const QUOTA_RETRY_HINT: Duration = Duration::from_secs(1);

pub struct Tenant {
    pub budget: BudgetTracker,
    /// The token bucket of each rate limit, by the limit's name in the config.
    buckets: Mutex<HashMap<String, Bucket>>,
    quota_usage: Mutex<QuotaUsage>,
}

/// The number of the tenant's live Runs, and the sum of their memory caps.
#[derive(Default)]
struct QuotaUsage {
    runs: u64,
    memory: u64,
}

/// One Run's share of its tenant's quotas. Dropping it releases the share.
pub struct QuotaShare {
    tenant: Arc<Tenant>,
    memory: u64,
}

impl Tenant {
    pub fn new(spent: BudgetUsage) -> Self {
        Self {
            budget: BudgetTracker::for_tenant(spent),
            buckets: Mutex::default(),
            quota_usage: Mutex::default(),
        }
    }

    /// Whether this account holds no spending and no partly used rate limit, so that it can be discarded.
    pub fn is_idle(&self) -> bool {
        let is_unspent = self.budget.spent() == BudgetUsage { day: today(), ..BudgetUsage::default() }
            && self.budget.unsaved().is_none();
        is_unspent && lock(&self.buckets).values().all(|bucket| bucket.full_at <= Instant::now())
    }

    /// Takes a token from every rate limit that applies to the operation, but only if `charge` succeeds too.
    /// `charge` runs under the tenant's lock, so no other operation of this tenant is charged meanwhile.
    pub fn take_rate_tokens(
        &self,
        operation: &Operation,
        limits: &Limits,
        charge: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut names = vec![variant_name(operation.action)];
        names.extend(operation.action.is_call().then(|| "*".into()));
        names.extend(
            operation
                .tool
                .iter()
                .flat_map(|tool| [format!("{}/*", operation.server), format!("{}/{tool}", operation.server)]),
        );
        let (mut buckets, now, mut taken, mut longest) =
            (lock(&self.buckets), Instant::now(), Vec::new(), None);
        for (name, rate) in names.iter().filter_map(|name| limits.rates.get_key_value(name)) {
            match rate.take(buckets.get(name).copied(), now) {
                Ok(bucket) => taken.push((name.clone(), bucket)),
                Err(wait) => longest = longest.max(Some((wait, name, rate.to_string()))),
            }
        }
        if let Some((wait, name, rate)) = longest {
            let wait = Duration::from_millis(wait.as_millis() as u64 + 1);
            let problem =
                format!("the tenant's rate for {name} is {rate}; try again in {}", format_duration(wait));
            return Err(Error::new(Reason::RateLimited, problem)
                .with("limit", format!("rates.{name}"))
                .retry_after(wait));
        }
        charge()?;
        buckets.extend(taken.into_iter().filter(|_| !operation.dry_run));
        Ok(())
    }

    /// Fails if the quotas have no room for the Run at the moment.
    pub fn check_quota(&self, spec: &RunSpec, limits: &Limits) -> Result<()> {
        lock(&self.quota_usage).check_room(spec.granted.caps.memory, limits)
    }

    /// Reserves quota for a Run. `limits` is `None` for a Run that already exists, and so cannot be refused.
    pub fn reserve(self: &Arc<Self>, spec: &RunSpec, limits: Option<&Limits>) -> Result<QuotaShare> {
        let (mut quota_usage, memory) = (lock(&self.quota_usage), spec.granted.caps.memory);
        if let Some(limits) = limits {
            quota_usage.check_room(memory, limits)?;
        }
        *quota_usage = QuotaUsage { runs: quota_usage.runs + 1, memory: quota_usage.memory + memory };
        Ok(QuotaShare { tenant: self.clone(), memory })
    }
}

impl QuotaUsage {
    /// Fails if one more Run with a memory cap of `memory` would exceed a quota.
    fn check_room(&self, memory: u64, limits: &Limits) -> Result<()> {
        if let Some(quota) = limits.runs.filter(|quota| self.runs >= *quota) {
            let problem = format!("the tenant may have {quota} live Runs, and has {}", self.runs);
            Err(exceeded("runs", problem, quota > 0))
        } else if let Some(quota) = limits.memory.filter(|quota| self.memory + memory > *quota) {
            let [shown, needed] = [quota, self.memory + memory].map(format_size);
            let problem = format!("the tenant's Runs may have {shown} of memory, and would have {needed}");
            Err(exceeded("memory", problem, memory <= quota))
        } else {
            Ok(())
        }
    }
}

impl Drop for QuotaShare {
    fn drop(&mut self) {
        let mut quota_usage = lock(&self.tenant.quota_usage);
        *quota_usage = QuotaUsage { runs: quota_usage.runs - 1, memory: quota_usage.memory - self.memory };
    }
}

fn exceeded(limit: &str, problem: String, could_fit_later: bool) -> Error {
    let advice = if could_fit_later {
        "try again when one has ended"
    } else {
        "waiting does not help, so ask for less or ask the operator"
    };
    let error = Error::new(Reason::QuotaExceeded, format!("{problem}; {advice}")).with("limit", limit);
    Error { retry_after: could_fit_later.then_some(QUOTA_RETRY_HINT), ..error }
}
