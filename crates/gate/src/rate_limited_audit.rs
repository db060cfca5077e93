//! Writes the audit records of requests that no rate limit or budget restrains, such as refusals, dry runs
//! and repeats. A caller could flood the log with them for free, so records beyond a fixed rate are only
//! counted.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use sandboxd_audit::Audit;
use sandboxd_model::rate::{Bucket, Rate};
use sandboxd_model::{AuditEntry, lock};

const RATE_PER_CALLER: Rate = Rate { count: 1000, period: Duration::from_secs(600) };

/// The audit log, behind a rate limit for each caller.
pub struct RateLimitedAudit {
    audit: Audit,
    /// The state of each `(tenant, caller)`. All unidentified callers share the entry with two empty strings.
    callers: Mutex<HashMap<(String, String), CallerState>>,
}

struct CallerState {
    bucket: Bucket,
    unrecorded: u64,
}

impl RateLimitedAudit {
    pub fn new(audit: Audit) -> Self {
        Self { audit, callers: Mutex::default() }
    }

    /// Queues the entry for the audit log, or only counts it if its caller is over the rate.
    pub fn add(&self, entry: AuditEntry) {
        let (mut callers, now) = (lock(&self.callers), Instant::now());
        let state = callers
            .entry((entry.tenant.clone(), entry.caller.clone()))
            .or_insert(CallerState { bucket: Bucket { full_at: now }, unrecorded: 0 });
        match RATE_PER_CALLER.take(Some(state.bucket), now) {
            Ok(bucket) => {
                state.bucket = bucket;
                self.audit.enqueue(entry);
            }
            Err(_) => state.unrecorded += 1,
        }
    }

    /// Audits how many entries were only counted, and forgets the callers whose allowance is full again.
    pub fn flush_counts(&self) {
        lock(&self.callers).retain(|(tenant, caller), state| {
            if let count @ 1.. = std::mem::take(&mut state.unrecorded) {
                self.audit.enqueue(
                    AuditEntry {
                        tenant: tenant.clone(),
                        caller: caller.clone(),
                        ..AuditEntry::new("audit", "counted")
                    }
                    .with("count", count),
                );
            }
            state.bucket.full_at > Instant::now()
        });
    }
}
