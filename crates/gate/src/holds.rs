//! Destroys a Run that was created with `needs_hold` once no client holds it, so that a killed client leaves
//! no Run behind. A client holds a Run by keeping a `HoldRun` stream open. `maintenance` runs the loop that
//! checks the holds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Gate, RequestContext};
use sandboxd_model::{AuditEntry, Result, RunId, lock};
use sandboxd_run::Run;

/// How long a Run waits for its first hold, after its creation or a restart of the daemon.
const FIRST_HOLD_GRACE: Duration = Duration::from_secs(30);
/// How long a Run waits for a client whose hold has ended to connect again.
const RECONNECT_GRACE: Duration = Duration::from_secs(10);
/// Replaces both of the periods above for a Run that has had a call with an idempotency key. The CLI tries to
/// reconnect for 60 s, and then needs the Run in order to read that call's output.
const KEYED_CALL_GRACE: Duration = Duration::from_secs(65);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The holders of each Run.
#[derive(Default)]
pub struct Holds(Mutex<HashMap<RunId, Holders>>);

struct Holders {
    count: usize,
    /// When the last hold ended or, if there has been none, when this daemon first saw the Run.
    unheld_since: Instant,
    /// How long after `unheld_since` the Run counts as abandoned, if it has had no call with a key.
    grace: Duration,
}

impl Holders {
    fn never_held(now: Instant) -> Self {
        Self { count: 0, unheld_since: now, grace: FIRST_HOLD_GRACE }
    }

    fn release(&mut self, now: Instant) {
        *self = Self { count: self.count - 1, unheld_since: now, grace: RECONNECT_GRACE };
    }

    fn has_expired(&self, now: Instant, has_had_keyed_call: bool) -> bool {
        let grace = if has_had_keyed_call { KEYED_CALL_GRACE } else { self.grace };
        self.count == 0 && self.unheld_since + grace <= now
    }
}

/// A Run does not count as abandoned while one of these exists for it.
pub struct Hold {
    gate: Arc<Gate>,
    run: Arc<Run>,
}

impl Holds {
    fn with<T>(&self, id: &RunId, work: impl FnOnce(&mut Holders) -> T) -> T {
        let never_held = || Holders::never_held(Instant::now());
        work(lock(&self.0).entry(id.clone()).or_insert_with(never_held))
    }

    fn has_expired(&self, run: &Run) -> bool {
        self.with(&run.id, |holders| holders.has_expired(Instant::now(), run.has_had_keyed_call()))
    }
}

impl Hold {
    pub async fn run_has_ended(&self) {
        self.run.wait_until_dead().await;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.gate.holds.with(&self.run.id, |holders| holders.release(Instant::now()));
    }
}

impl Gate {
    pub async fn hold_run(self: &Arc<Self>, context: &RequestContext, run_id: &str) -> Result<Hold> {
        // A failed hold is not audited. The usual cause is that the Run has ended, and the client's other
        // requests for that Run are then audited as refused.
        context.stop_auditing_refusals();
        let run = self.find_live_run(context, run_id).await?;
        self.holds.with(&run.id, |holders| holders.count += 1);
        Ok(Hold { gate: self.clone(), run })
    }

    /// Periodically destroys the Runs that are abandoned. Never returns.
    pub(super) async fn destroy_abandoned_runs(&self) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            lock(&self.holds.0).retain(|id, holders| holders.count > 0 || self.runs.get(id).is_some());
            for run in self.runs.all().into_iter().filter(|run| run.needs_hold()) {
                match self.is_abandoned(&run).await {
                    Ok(true) => self.destroy_abandoned(&run),
                    Ok(false) => {}
                    Err(error) => {
                        tracing::warn!(run = %run.id, "cannot tell whether the Run is abandoned: {error}")
                    }
                }
            }
        }
    }

    /// Whether the Run's hold has expired and no client is expected back. A client may come back for a
    /// command that has an idempotency key, or for a command that waits for an approval.
    async fn is_abandoned(&self, run: &Arc<Run>) -> Result<bool> {
        let has_keyed_call = || run.active_calls().values().any(|call| call.record().admission.key.is_some());
        Ok(self.holds.has_expired(run)
            && !has_keyed_call()
            && !self.store.has_open_approval_in(&run.owner, run.id.as_str()).await?
            // A client may have come back while the store was read.
            && self.holds.has_expired(run))
    }

    fn destroy_abandoned(&self, run: &Run) {
        if run.end_as_abandoned() {
            tracing::info!(run = %run.id, "destroying the Run, because its client has gone");
            let (run_id, tenant) = (run.id.to_string(), run.spec.tenant.clone());
            self.audit.enqueue(AuditEntry {
                run: run_id,
                tenant,
                ..AuditEntry::new("destroy_run", "abandoned")
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_has_had_a_keyed_call_outlasts_the_retries_of_the_cli() {
        let start = Instant::now();
        let expired_after = |holders: &Holders, has_had_keyed_call| {
            [9, 15, 60, 65]
                .map(|seconds| holders.has_expired(start + Duration::from_secs(seconds), has_had_keyed_call))
        };
        let mut holders = Holders::never_held(start);
        assert_eq!(expired_after(&holders, false), [false, false, true, true]);
        assert_eq!(expired_after(&holders, true), [false, false, false, true]);
        holders.count += 1;
        assert_eq!(expired_after(&holders, false), [false; 4]);
        holders.release(start);
        assert_eq!(expired_after(&holders, false), [false, true, true, true]);
        assert_eq!(expired_after(&holders, true), [false, false, false, true]);
    }
}
