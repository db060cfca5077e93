//! For each server, as each tenant uses it: a circuit breaker, and a budget for retries.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::model::units::format_duration;
use crate::model::{Error, Reason, Result, RunId, lock};

/// In a row, to open the breaker.
const FAILURES: u32 = 5;
const OPEN_FOR: Duration = Duration::from_secs(5);
/// Each call earns one token, and a retry costs this many.
const RETRY_COST: u32 = 10;
/// So that a server which is seldom called can be retried at all.
const MAX_TOKENS: u32 = 5 * RETRY_COST;

/// By tenant and server, so that no tenant can shut another out.
#[derive(Default)]
pub struct Health(Mutex<HashMap<(String, String), Record>>);

pub struct Record {
    failures: u32,
    /// One death counts once, however many calls it ends.
    last_death: Option<RunId>,
    open_until: Option<Instant>,
    tokens: u32,
}

impl Health {
    pub fn of<T>(&self, tenant: &str, server: &str, act: impl FnOnce(&mut Record) -> T) -> T {
        act(lock(&self.0).entry((tenant.into(), server.into())).or_default())
    }
}

impl Default for Record {
    fn default() -> Self {
        Self { failures: 0, last_death: None, open_until: None, tokens: MAX_TOKENS }
    }
}

impl Record {
    /// While it is open, it lets one call through each period, to find out.
    pub fn admit(&mut self, server: &str, now: Instant) -> Result<()> {
        let Some(until) = &mut self.open_until else { return Ok(()) };
        if *until <= now {
            *until = now + OPEN_FOR;
            return Ok(());
        }
        let wait = Duration::from_millis((*until - now).as_millis() as u64 + 1);
        let problem = format!(
            "server {server} has failed {FAILURES} times in a row, so nothing was sent; try again in {}. `sandboxd mcp logs {server}` may say why",
            format_duration(wait)
        );
        Err(Error::new(Reason::ServerDown, problem).retry_after(wait))
    }

    pub fn count_call(&mut self) {
        self.tokens = MAX_TOKENS.min(self.tokens + 1);
    }

    pub fn succeed(&mut self) {
        (self.failures, self.open_until) = (0, None);
    }

    /// `death` is the Run of the server, if that has ended.
    pub fn fail(&mut self, death: Option<RunId>, now: Instant) {
        if death.is_none() || std::mem::replace(&mut self.last_death, death.clone()) != death {
            self.failures += 1;
            self.open_until = (self.failures >= FAILURES).then(|| now + OPEN_FOR);
        }
    }

    pub fn take_retry(&mut self) -> bool {
        let may = self.open_until.is_none() && self.tokens >= RETRY_COST;
        self.tokens -= if may { RETRY_COST } else { 0 };
        may
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_open_breaker_lets_one_call_through_each_period_until_one_succeeds() {
        let (mut record, now, run) = (Record::default(), Instant::now(), RunId::generate("a"));
        (0..100).for_each(|_| record.fail(Some(run.clone()), now));
        for _ in 1..FAILURES {
            assert!(record.admit("s", now).is_ok());
            record.fail(None, now);
        }
        assert_eq!(
            [now, now + OPEN_FOR, now + OPEN_FOR].map(|time| record.admit("s", time).is_ok()),
            [false, true, false]
        );
        record.succeed();
        assert!(record.admit("s", now).is_ok());
    }

    proptest! {
        #[test]
        fn retries_stay_within_a_tenth_of_the_calls_and_the_reserve(wanted in prop::collection::vec(0..3usize, 0..300)) {
            let mut record = Record::default();
            let mut call = |retries: &usize| {
                record.count_call();
                (0..*retries).filter(|_| record.take_retry()).count()
            };
            prop_assert!(wanted.iter().map(&mut call).sum::<usize>() <= wanted.len() / 10 + 5);
        }
    }
}
