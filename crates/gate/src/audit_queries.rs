//! The gate's handlers for reading and verifying the audit log. `api/src/audit.rs` calls them.

mod run_search;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use self::run_search::RunSearch;
use super::{Gate, RequestContext, require_admin, run_cpu_bound};
use sandboxd_audit::{Anchors, Filter, Reader, Verified};
use sandboxd_model::{AUDIT_SCOPE, AuditEntry, Error, Reason, Result, RunId, lock};

/// The most audit streams that one caller may have open.
const MAX_STREAMS: usize = 16;

/// Counts each caller's open audit streams. Each stream holds a clone of its caller's `Arc`, so the strong
/// count is the number of streams.
#[derive(Default)]
pub struct AuditStreamSlots(Mutex<HashMap<String, Weak<()>>>);

/// A stream of audit records, which checks before each batch that its caller's rights are unchanged.
pub struct AuditStream {
    gate: Arc<Gate>,
    context: RequestContext,
    reader: Reader,
    _slot: Arc<()>,
}

impl Gate {
    /// Opens a stream of the records that match the arguments and that the caller may see. See [`Filter`].
    pub async fn read_audit(
        self: &Arc<Self>,
        context: &RequestContext,
        mut pattern: AuditEntry,
        since: Option<SystemTime>,
        after: u64,
        follow: bool,
    ) -> Result<AuditStream> {
        pattern.caller = self.resolve_caller_name(context, "caller", &pattern.caller)?;
        if !pattern.tenant.is_empty() {
            let tenant = self.config.get().caller_directory().resolve_tenant(&pattern.tenant);
            pattern.tenant = tenant.map_err(|problem| Error::invalid("tenant", problem))?;
        }
        let _slot = self.audit_stream_slots.acquire(&context.name)?;
        if !pattern.run.is_empty() && RunId::parse(&pattern.run).is_none() {
            pattern.run = self.find_audited_run(context, &pattern.run).await?;
        }
        let reader = self
            .audit
            .read(Filter { visibility: context.visibility(AUDIT_SCOPE), pattern, since, after }, follow)
            .await?;
        Ok(AuditStream { gate: self.clone(), context: context.clone(), reader, _slot })
    }

    /// Returns the id of the Run or session that has `text` as its name or as a prefix of its id.
    async fn find_audited_run(&self, context: &RequestContext, text: &str) -> Result<String> {
        let visibility = context.visibility(AUDIT_SCOPE);
        let all = Filter { visibility, pattern: AuditEntry::default(), since: None, after: 0 };
        let mut search = RunSearch::new(text, &context.name, &self.config.get().node);
        let mut reader = self.audit.read(all, false).await?;
        while let Some(lines) = reader.next().await? {
            let bytes = lines.iter().map(String::len).sum();
            let add = |line: &String| serde_json::from_str(line).map(|entry| search.add(entry));
            run_cpu_bound(bytes, || lines.iter().try_for_each(add)).map_err(anyhow::Error::from)?;
        }
        search.finish()
    }

    pub async fn verify_audit(&self, context: &RequestContext, anchors: Anchors) -> Result<Verified> {
        require_admin(context, "this reads the records of every tenant")?;
        context.stop_auditing_refusals();
        self.audit.verify(anchors).await.inspect_err(|error| tracing::error!("{error}"))
    }
}

impl AuditStreamSlots {
    fn acquire(&self, caller: &str) -> Result<Arc<()>> {
        let mut by_caller = lock(&self.0);
        by_caller.retain(|_, slots| slots.strong_count() > 0);
        let slot = by_caller.get(caller).and_then(Weak::upgrade).unwrap_or_default();
        by_caller.insert(caller.into(), Arc::downgrade(&slot));
        let problem = format!("a caller can read the audit log in {MAX_STREAMS} streams at once; end one");
        match Arc::strong_count(&slot) <= MAX_STREAMS {
            true => Ok(slot),
            false => Err(Error::new(Reason::QuotaExceeded, problem)
                .with("limit", "audit_streams")
                .retry_after(Duration::from_secs(1))),
        }
    }
}

impl AuditStream {
    pub async fn next(&mut self) -> Result<Option<Vec<String>>> {
        let lines = self.reader.next().await?;
        self.gate.check_rights_unchanged(&self.context).map(|()| lines)
    }
}
