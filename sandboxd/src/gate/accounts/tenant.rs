//! One tenant's rates and quotas.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::purse::{Purse, today};
use crate::config::Limits;
use crate::gate::deed::Deed;
use crate::model::rate::Bucket;
use crate::model::units::{format_duration, format_size};
use crate::model::{Error, Reason, Result, RunSpec, Spent, lock, name_of};

const QUOTA_RETRY_HINT: Duration = Duration::from_secs(1);

pub struct Tenant {
    pub purse: Purse,
    /// By the name of their rate.
    buckets: Mutex<HashMap<String, Bucket>>,
    live: Mutex<Live>,
}

#[derive(Default)]
struct Live {
    runs: u64,
    memory: u64,
}

/// One Run's part of the quotas, until it is dropped.
pub struct Share {
    tenant: Arc<Tenant>,
    memory: u64,
}

impl Tenant {
    pub fn new(spent: Spent) -> Self {
        Self { purse: Purse::of_tenant(spent), buckets: Mutex::default(), live: Mutex::default() }
    }

    /// Whether a new one would be the same.
    pub fn is_blank(&self) -> bool {
        let is_unspent = self.purse.spent() == Spent { day: today(), ..Spent::default() }
            && self.purse.unsaved().is_none();
        is_unspent && lock(&self.buckets).values().all(|bucket| bucket.full_at <= Instant::now())
    }

    /// Takes nothing unless `charge` succeeds too, which runs with no other admission of the tenant's under way.
    pub fn take_rates(
        &self,
        deed: &Deed,
        limits: &Limits,
        charge: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut names = vec![name_of(deed.action)];
        names.extend(deed.action.is_call().then(|| "*".into()));
        names.extend(
            deed.tool
                .iter()
                .flat_map(|tool| [format!("{}/*", deed.server), format!("{}/{tool}", deed.server)]),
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
        buckets.extend(taken.into_iter().filter(|_| !deed.dry_run));
        Ok(())
    }

    /// Without `limits`, for a Run that exists already.
    pub fn reserve(self: &Arc<Self>, spec: &RunSpec, limits: Option<&Limits>) -> Result<Share> {
        let (mut live, memory) = (lock(&self.live), spec.granted.caps.memory);
        if let Some(quota) = limits.and_then(|limits| limits.runs).filter(|quota| live.runs >= *quota) {
            return Err(exceeded(
                "runs",
                format!("the tenant may have {quota} live Runs, and has {}", live.runs),
                quota > 0,
            ));
        } else if let Some(quota) =
            limits.and_then(|limits| limits.memory).filter(|quota| live.memory + memory > *quota)
        {
            let [shown, needed] = [quota, live.memory + memory].map(format_size);
            return Err(exceeded(
                "memory",
                format!("the tenant's Runs may have {shown} of memory, and would have {needed}"),
                memory <= quota,
            ));
        }
        *live = Live { runs: live.runs + 1, memory: live.memory + memory };
        Ok(Share { tenant: self.clone(), memory })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut live = lock(&self.tenant.live);
        *live = Live { runs: live.runs - 1, memory: live.memory - self.memory };
    }
}

fn exceeded(limit: &str, problem: String, could_fit_later: bool) -> Error {
    let mend = if could_fit_later {
        "try again when one has ended"
    } else {
        "waiting does not help, so ask for less or ask the operator"
    };
    let error = Error::new(Reason::QuotaExceeded, format!("{problem}; {mend}")).with("limit", limit);
    Error { retry_after: could_fit_later.then_some(QUOTA_RETRY_HINT), ..error }
}
