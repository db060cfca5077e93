//! Tracks spending against one budget: either a Run's `per_run` budget or a tenant's `per_day` budget.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use sandboxd_config::Budget;
use sandboxd_model::units::{format_duration, format_size};
use sandboxd_model::{BudgetUsage, Error, Reason, Result, lock, unix_seconds};

const DAY: i64 = 86_400;

/// The resources that a budget limits.
#[derive(Clone, Copy)]
pub enum Resource {
    Calls,
    Cpu,
    Egress,
}

/// What has been spent of one budget. The limits are passed to each check, because a reload can change them.
pub struct BudgetTracker {
    is_daily: bool,
    totals: Mutex<Totals>,
}

#[derive(Default)]
struct Totals {
    spent: BudgetUsage,
    /// The totals that were last written to the store.
    saved: BudgetUsage,
}

/// Returns the number of the current day in UTC, counted from 1970.
pub fn today() -> i64 {
    unix_seconds(SystemTime::now()) / DAY
}

impl BudgetTracker {
    pub fn for_run() -> Self {
        Self { is_daily: false, totals: Mutex::default() }
    }

    pub fn for_tenant(spent: BudgetUsage) -> Self {
        Self { is_daily: true, totals: Totals { spent, saved: spent }.into() }
    }

    pub fn spent(&self) -> BudgetUsage {
        self.totals().spent
    }

    pub fn update(&self, change: impl FnOnce(&mut BudgetUsage)) {
        change(&mut self.totals().spent);
    }

    /// Fails if the budget for `resource` is used up.
    pub fn check(&self, resource: Resource, budget: Budget) -> Result<()> {
        check(self.spent(), resource, budget, self.is_daily, unix_seconds(SystemTime::now()))
    }

    /// Charges `bytes` of egress. If they exceed what is left, this uses up the remainder and fails.
    pub fn charge_egress(&self, bytes: u64, budget: Budget) -> Result<()> {
        let mut totals = self.totals();
        let left = budget.egress.map_or(u64::MAX, |limit| limit.saturating_sub(totals.spent.egress));
        totals.spent.egress += bytes.min(left);
        if bytes <= left {
            Ok(())
        } else {
            check(totals.spent, Resource::Egress, budget, self.is_daily, unix_seconds(SystemTime::now()))
        }
    }

    /// Returns the totals if they have changed since they were last saved.
    pub fn unsaved(&self) -> Option<BudgetUsage> {
        let totals = self.totals();
        (totals.spent != totals.saved).then_some(totals.spent)
    }

    pub fn mark_saved(&self, spent: BudgetUsage) {
        lock(&self.totals).saved = spent;
    }

    /// Locks the totals. A daily budget is first reset if a new day has begun.
    fn totals(&self) -> MutexGuard<'_, Totals> {
        let mut totals = lock(&self.totals);
        // The comparison uses `<`, so that setting the clock back does not reset the budget.
        if self.is_daily && totals.spent.day < today() {
            let fresh = BudgetUsage { day: today(), ..BudgetUsage::default() };
            *totals = Totals { spent: fresh, saved: fresh };
        }
        totals
    }
}

fn check(spent: BudgetUsage, resource: Resource, budget: Budget, is_daily: bool, now: i64) -> Result<()> {
    let (name, used_up) = match resource {
        Resource::Calls => (
            "calls",
            budget.calls.filter(|limit| spent.calls >= *limit).map(|limit| format!("{limit} calls")),
        ),
        Resource::Cpu => (
            "cpu",
            budget
                .cpu
                .filter(|limit| spent.cpu >= *limit)
                .map(|limit| format_duration(limit) + " of CPU time"),
        ),
        Resource::Egress => (
            "egress",
            budget
                .egress
                .filter(|limit| spent.egress >= *limit)
                .map(|limit| format_size(limit) + " of egress"),
        ),
    };
    let Some(amount) = used_up else { return Ok(()) };
    if !is_daily {
        let problem = format!(
            "the Run's budget of {amount} (per_run.{name}) is spent; waiting does not help, so use a new Run or session"
        );
        return Err(Error::new(Reason::BudgetSpent, problem).with("limit", format!("per_run.{name}")));
    }
    let wait = Duration::from_secs(((spent.day + 1) * DAY - now).max(1) as u64);
    let problem = format!(
        "the tenant's budget of {amount} a day (per_day.{name}) is spent; try again at midnight UTC, in {}",
        format_duration(wait)
    );
    Err(Error::new(Reason::BudgetSpent, problem).with("limit", format!("per_day.{name}")).retry_after(wait))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Budget = Budget { calls: Some(2), cpu: None, egress: Some(10) };

    #[test]
    fn a_spent_daily_budget_says_to_retry_at_midnight_and_resets_then() {
        let spent = BudgetUsage { day: 3, calls: 2, ..BudgetUsage::default() };
        let refusal = check(spent, Resource::Calls, BUDGET, true, 4 * DAY - 90).unwrap_err();
        assert_eq!(refusal.retry_after, Some(Duration::from_secs(90)));
        assert!(BudgetTracker::for_tenant(spent).check(Resource::Calls, BUDGET).is_ok());
        assert!(
            BudgetTracker::for_tenant(BudgetUsage { day: today() + 1, ..spent })
                .check(Resource::Calls, BUDGET)
                .is_err()
        );
    }

    #[test]
    fn egress_passes_up_to_the_last_byte() {
        let tracker = BudgetTracker::for_run();
        assert_eq!([4, 6, 1].map(|bytes| tracker.charge_egress(bytes, BUDGET).is_ok()), [true, true, false]);
    }
}
