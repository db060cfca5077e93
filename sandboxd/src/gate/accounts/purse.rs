//! What has been spent of one budget.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use crate::config::Budget;
use crate::model::units::{format_duration, format_size};
use crate::model::{Error, Reason, Result, Spent, lock, unix_seconds};

const DAY: i64 = 86_400;

#[derive(Clone, Copy)]
pub enum Kind {
    Calls,
    Cpu,
    Egress,
}

pub struct Purse {
    is_daily: bool,
    sums: Mutex<Sums>,
}

#[derive(Default)]
struct Sums {
    spent: Spent,
    saved: Spent,
}

pub fn today() -> i64 {
    unix_seconds(SystemTime::now()) / DAY
}

impl Purse {
    pub fn of_run() -> Self {
        Self { is_daily: false, sums: Mutex::default() }
    }

    pub fn of_tenant(spent: Spent) -> Self {
        Self { is_daily: true, sums: Sums { spent, saved: spent }.into() }
    }

    pub fn spent(&self) -> Spent {
        self.sums().spent
    }

    pub fn change(&self, change: impl FnOnce(&mut Spent)) {
        change(&mut self.sums().spent);
    }

    /// Fails if nothing of that kind is left.
    pub fn check(&self, kind: Kind, budget: Budget) -> Result<()> {
        check(self.spent(), kind, budget, self.is_daily, unix_seconds(SystemTime::now()))
    }

    /// Bytes that do not fit use up the rest.
    pub fn charge_egress(&self, bytes: u64, budget: Budget) -> Result<()> {
        let mut sums = self.sums();
        let left = budget.egress.map_or(u64::MAX, |limit| limit.saturating_sub(sums.spent.egress));
        sums.spent.egress += bytes.min(left);
        if bytes <= left {
            Ok(())
        } else {
            check(sums.spent, Kind::Egress, budget, self.is_daily, unix_seconds(SystemTime::now()))
        }
    }

    pub fn unsaved(&self) -> Option<Spent> {
        let sums = self.sums();
        (sums.spent != sums.saved).then_some(sums.spent)
    }

    pub fn mark_saved(&self, spent: Spent) {
        lock(&self.sums).saved = spent;
    }

    fn sums(&self) -> MutexGuard<'_, Sums> {
        let mut sums = lock(&self.sums);
        // A clock that is set back begins no new day.
        if self.is_daily && sums.spent.day < today() {
            let fresh = Spent { day: today(), ..Spent::default() };
            *sums = Sums { spent: fresh, saved: fresh };
        }
        sums
    }
}

fn check(spent: Spent, kind: Kind, budget: Budget, is_daily: bool, now: i64) -> Result<()> {
    let (name, used_up) = match kind {
        Kind::Calls => (
            "calls",
            budget.calls.filter(|limit| spent.calls >= *limit).map(|limit| format!("{limit} calls")),
        ),
        Kind::Cpu => (
            "cpu",
            budget
                .cpu
                .filter(|limit| spent.cpu >= *limit)
                .map(|limit| format_duration(limit) + " of CPU time"),
        ),
        Kind::Egress => (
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
    fn a_daily_budget_says_to_come_back_at_midnight_and_is_whole_again_then() {
        let spent = Spent { day: 3, calls: 2, ..Spent::default() };
        let refusal = check(spent, Kind::Calls, BUDGET, true, 4 * DAY - 90).unwrap_err();
        assert_eq!(refusal.retry_after, Some(Duration::from_secs(90)));
        assert!(Purse::of_tenant(spent).check(Kind::Calls, BUDGET).is_ok());
        assert!(Purse::of_tenant(Spent { day: today() + 1, ..spent }).check(Kind::Calls, BUDGET).is_err());
    }

    #[test]
    fn egress_passes_up_to_the_last_byte() {
        let purse = Purse::of_run();
        assert_eq!([4, 6, 1].map(|bytes| purse.charge_egress(bytes, BUDGET).is_ok()), [true, true, false]);
    }
}
