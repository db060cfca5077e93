//! Records of requests that did nothing, such as refusals. Those cost a caller nothing, so a flood is only counted.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::audit::Audit;
use crate::model::rate::{Bucket, Rate};
use crate::model::{Entry, lock};

const FOR_EACH_CALLER: Rate = Rate { count: 1000, period: Duration::from_secs(600) };

pub struct Remarks {
    audit: Audit,
    /// By tenant and caller. Both are empty for all who were not identified.
    callers: Mutex<HashMap<(String, String), Flood>>,
}

struct Flood {
    bucket: Bucket,
    unrecorded: u64,
}

impl Remarks {
    pub fn new(audit: Audit) -> Self {
        Self { audit, callers: Mutex::default() }
    }

    pub fn add(&self, entry: Entry) {
        let (mut callers, now) = (lock(&self.callers), Instant::now());
        let flood = callers
            .entry((entry.tenant.clone(), entry.caller.clone()))
            .or_insert(Flood { bucket: Bucket { full_at: now }, unrecorded: 0 });
        match FOR_EACH_CALLER.take(Some(flood.bucket), now) {
            Ok(bucket) => {
                flood.bucket = bucket;
                self.audit.note(entry);
            }
            Err(_) => flood.unrecorded += 1,
        }
    }

    pub fn record_counts(&self) {
        lock(&self.callers).retain(|(tenant, caller), flood| {
            if let count @ 1.. = std::mem::take(&mut flood.unrecorded) {
                self.audit.note(
                    Entry {
                        tenant: tenant.clone(),
                        caller: caller.clone(),
                        ..Entry::new("audit", "counted")
                    }
                    .with("count", count),
                );
            }
            flood.bucket.full_at > Instant::now()
        });
    }
}
