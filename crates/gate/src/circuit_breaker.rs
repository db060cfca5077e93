//! A circuit breaker and a retry budget for each tenant, subject and MCP server. `tool_calls` consults the
//! breaker before each tool call, and reports each outcome to it. Every "call" in this file is a tool call.
//!
//! ```text
//! closed ── FAILURES_TO_OPEN failures in a row ──▶ open (refuses all but one call in each OPEN_PERIOD)
//!    ▲                                              │
//!    └──────────────── a call succeeds ─────────────┘
//! ```

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use sandboxd_mcp::Launch;
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason, Result, RunId, lock};

/// The number of consecutive failures that opens the breaker.
const FAILURES_TO_OPEN: u32 = 5;
const OPEN_PERIOD: Duration = Duration::from_secs(5);
/// Each call earns one token, and a retry costs this many tokens.
const RETRY_COST: u32 = 10;
/// The most tokens that can be saved up. A breaker starts with this many, so that calls to a server that is
/// rarely used can be retried too.
const MAX_TOKENS: u32 = 5 * RETRY_COST;
/// A caller chooses its subjects freely, so the subjects' breakers are reset when there are this many.
const MAX_BREAKERS: usize = 65_536;

/// The breakers by tenant, subject and server, so that the failures of one tenant, or of one user of a
/// gateway, cannot block another.
#[derive(Default)]
pub struct CircuitBreakers(Mutex<HashMap<[String; 3], CircuitBreaker>>);

pub struct CircuitBreaker {
    /// The number of consecutive failures.
    failures: u32,
    /// The Run of the server that died last. One death counts as one failure, however many calls it ends.
    last_dead_run: Option<RunId>,
    /// When the next trial call is allowed, or `None` if the breaker is closed.
    open_until: Option<Instant>,
    tokens: u32,
}

impl CircuitBreakers {
    pub fn with_breaker_of<T>(&self, launch: &Launch, act: impl FnOnce(&mut CircuitBreaker) -> T) -> T {
        let mut breakers = lock(&self.0);
        if breakers.len() >= MAX_BREAKERS {
            breakers.retain(|[_, subject, _], _| subject.is_empty());
        }
        act(breakers
            .entry([&launch.spec.tenant, &launch.subject, &launch.name].map(String::clone))
            .or_default())
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self { failures: 0, last_dead_run: None, open_until: None, tokens: MAX_TOKENS }
    }
}

impl CircuitBreaker {
    /// Fails if the breaker is open. An open breaker admits one call in each period, to test whether the
    /// server has recovered.
    pub fn admit(&mut self, server: &str, now: Instant) -> Result<()> {
        let Some(until) = &mut self.open_until else { return Ok(()) };
        if *until <= now {
            *until = now + OPEN_PERIOD;
            return Ok(());
        }
        let wait = Duration::from_millis((*until - now).as_millis() as u64 + 1);
        let problem = format!(
            "server {server} has failed {FAILURES_TO_OPEN} times in a row, so nothing was sent; try again in {}. `sandboxd mcp logs {server}` may say why",
            format_duration(wait)
        );
        Err(Error::new(Reason::ServerDown, problem).retry_after(wait))
    }

    pub fn count_call(&mut self) {
        self.tokens = MAX_TOKENS.min(self.tokens + 1);
    }

    pub fn record_success(&mut self) {
        (self.failures, self.open_until) = (0, None);
    }

    /// Counts a failure. `dead_run` is the server's Run if that Run has ended.
    pub fn record_failure(&mut self, dead_run: Option<RunId>, now: Instant) {
        if dead_run.is_none() || std::mem::replace(&mut self.last_dead_run, dead_run.clone()) != dead_run {
            self.failures += 1;
            self.open_until = (self.failures >= FAILURES_TO_OPEN).then(|| now + OPEN_PERIOD);
        }
    }

    /// Pays for one retry. Returns false if the breaker is open or too few tokens are left.
    pub fn take_retry(&mut self) -> bool {
        let is_allowed = self.open_until.is_none() && self.tokens >= RETRY_COST;
        self.tokens -= if is_allowed { RETRY_COST } else { 0 };
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_open_breaker_lets_one_call_through_each_period_until_one_succeeds() {
        let (mut breaker, now, run) = (CircuitBreaker::default(), Instant::now(), RunId::generate("a"));
        (0..100).for_each(|_| breaker.record_failure(Some(run.clone()), now));
        for _ in 1..FAILURES_TO_OPEN {
            assert!(breaker.admit("s", now).is_ok());
            breaker.record_failure(None, now);
        }
        assert_eq!(
            [now, now + OPEN_PERIOD, now + OPEN_PERIOD].map(|time| breaker.admit("s", time).is_ok()),
            [false, true, false]
        );
        breaker.record_success();
        assert!(breaker.admit("s", now).is_ok());
    }

    proptest! {
        #[test]
        fn retries_stay_within_a_tenth_of_the_calls_and_the_reserve(wanted in prop::collection::vec(0..3usize, 0..300)) {
            let mut breaker = CircuitBreaker::default();
            let mut call = |retries: &usize| {
                breaker.count_call();
                (0..*retries).filter(|_| breaker.take_retry()).count()
            };
            prop_assert!(wanted.iter().map(&mut call).sum::<usize>() <= wanted.len() / 10 + 5);
        }
    }
}
