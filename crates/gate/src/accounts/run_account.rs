//! The account of one live Run. The Run reports its calls and CPU time here, and its egress gateway reports
//! lookups, connections and bytes. The account charges them to the budgets, and writes their audit records.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;

use super::budget::{BudgetTracker, Resource};
use super::egress_events::{Event, EventCounter, MAX_DISTINCT_ALLOWED, Verdict};
use super::tenant::QuotaShare;
use super::tenant::Tenant;
use super::{Accounts, RunOrSession};
use sandboxd_audit::Audit;
use sandboxd_config::{Budget, LiveConfig};
use sandboxd_egress::{EgressAuditor, EgressEvent};
use sandboxd_model::{
    AuditEntry, BudgetUsage, Denial, EndCause, Error, Reason, Result, RunId, RunRecord, RunSpec, lock,
    variant_name,
};
use sandboxd_monitoring::counters::{COUNTERS, TenantCounters};
use sandboxd_run::{Account, Accounting, SessionUsageGuard};

const USE_SECRET: &str = "use_secret";

struct RunAccount {
    config: LiveConfig,
    audit: Audit,
    /// The fields that all of this Run's audit entries share, which identify the Run and its owner.
    base_entry: AuditEntry,
    tenant: Arc<Tenant>,
    run_or_session: Arc<RunOrSession>,
    /// The Run's share of its tenant's quotas. It is released when the account is closed.
    quota_share: Mutex<Option<QuotaShare>>,
    /// The CPU time that has already been charged. It is unknown at first for the adopted Run of an MCP
    /// session, because only the session's total is stored.
    counted_cpu: Mutex<Option<Duration>>,
    event_counter: Arc<Mutex<EventCounter>>,
    /// Held from looking up an egress event until its audit record has been written.
    recording: Arc<tokio::sync::Mutex<()>>,
    metrics: TenantCounters,
}

#[async_trait]
impl Accounting for Accounts {
    async fn open(&self, id: &RunId, owner: &str, spec: &RunSpec) -> Result<Arc<dyn Account>> {
        let quota_share =
            self.tenant(&spec.tenant).reserve(spec, Some(self.config.get().limits(&spec.tenant)))?;
        let account = self.account(id, owner, spec, quota_share);
        // An MCP session starts its server's Runs without a request, so admission has not checked the CPU
        // budget or written audit records for them.
        if let Some(server) = &spec.server {
            account.check_cpu()?;
            self.audit
                .write_required(AuditEntry {
                    target: server.name.clone(),
                    ..account.entry("server_run", "started")
                })
                .await?;
            for name in &server.exposed_secrets {
                self.audit
                    .write_required(account.entry(USE_SECRET, "exposed").with("secret", name.clone()))
                    .await?;
            }
        }
        Ok(Arc::new(account))
    }

    async fn reopen(&self, RunRecord { id, owner, spec, .. }: &RunRecord) -> Result<Arc<dyn Account>> {
        let quota_share = self.tenant(&spec.tenant).reserve(spec, None)?;
        let account = self.account(id, owner, spec, quota_share);
        let spent = self.load(budget_name(id, spec), &account.run_or_session).await?;
        *lock(&account.counted_cpu) = spec.server.is_none().then_some(spent.cpu);
        Ok(Arc::new(account))
    }

    fn retain_session_usage(&self, session_id: &str) -> SessionUsageGuard {
        self.run_or_session(session_id)
    }

    async fn reopen_session_usage(&self, session_id: &str) -> Result<SessionUsageGuard> {
        let session = self.run_or_session(session_id);
        self.load(session_id, &session).await?;
        Ok(session)
    }
}

/// Returns the id under which a Run's usage is counted. The Runs of an MCP session share the session's
/// budget.
fn budget_name<'a>(id: &'a RunId, spec: &'a RunSpec) -> &'a str {
    let session = spec.server.as_ref().map(|server| server.session_id.as_str());
    session.filter(|session| !session.is_empty()).unwrap_or(id.as_str())
}

impl Accounts {
    /// Restores what an earlier daemon stored for the Run or session `name`, and returns what that has spent.
    async fn load(&self, name: &str, run_or_session: &RunOrSession) -> Result<BudgetUsage> {
        let (spent, seen_fingerprints) =
            (self.store.spent_by(name).await?, self.store.seen_fingerprints(name).await?);
        run_or_session.budget.update(|current| *current = spent);
        run_or_session.budget.mark_saved(spent);
        lock(&run_or_session.seen_fingerprints).extend(seen_fingerprints);
        Ok(spent)
    }

    /// Returns the auditor of the downloads that the daemon makes for one build. Together they have the
    /// budget of one Run. `base_entry` identifies the build.
    pub fn download_auditor(&self, base_entry: AuditEntry) -> Arc<dyn EgressAuditor> {
        Arc::new(self.account_for(base_entry, Arc::new(RunOrSession::new()), None))
    }

    fn account(&self, id: &RunId, owner: &str, spec: &RunSpec, quota_share: QuotaShare) -> RunAccount {
        let session = spec.server.as_ref().map(|server| server.session_id.clone()).unwrap_or_default();
        let run_or_session = self.run_or_session(budget_name(id, spec));
        let (caller, tenant, run) = (owner.into(), spec.tenant.clone(), id.to_string());
        let base_entry = AuditEntry { caller, tenant, run, session, ..AuditEntry::default() };
        self.account_for(base_entry, run_or_session, Some(quota_share))
    }

    fn account_for(
        &self,
        base_entry: AuditEntry,
        run_or_session: Arc<RunOrSession>,
        quota_share: Option<QuotaShare>,
    ) -> RunAccount {
        RunAccount {
            config: self.config.clone(),
            audit: self.audit.clone(),
            tenant: self.tenant(&base_entry.tenant),
            run_or_session,
            quota_share: quota_share.into(),
            counted_cpu: Some(Duration::ZERO).into(),
            event_counter: Arc::default(),
            recording: Arc::default(),
            metrics: COUNTERS.for_tenant(&base_entry.tenant),
            base_entry,
        }
    }
}

impl RunAccount {
    fn entry(&self, action: &str, outcome: &str) -> AuditEntry {
        AuditEntry { action: action.into(), ..self.base_entry.clone() }.with_outcome(outcome)
    }

    fn event_entry(&self, is_allowed: bool, Event { action, target, detail }: Event) -> AuditEntry {
        let entry =
            AuditEntry { target, ..self.entry(action, if is_allowed { "allowed" } else { "denied" }) };
        if detail.is_empty() {
            entry
        } else {
            entry.with(if is_allowed { "secret" } else { "reason" }, detail)
        }
    }

    /// Returns the Run's budget and the tenant's, each with its limits. The Run's comes first, so that the
    /// tenant is not charged for bytes that the Run's budget refuses.
    fn budgets(&self) -> [(&BudgetTracker, Budget); 2] {
        let config = self.config.get();
        let limits = config.limits(&self.base_entry.tenant);
        [(&self.run_or_session.budget, limits.per_run), (&self.tenant.budget, limits.per_day)]
    }

    fn check(&self, resource: Resource) -> Result<()> {
        self.budgets().into_iter().try_for_each(|(budget, limit)| budget.check(resource, limit))
    }
}

#[async_trait]
impl Account for RunAccount {
    async fn report_call(&self, entry: AuditEntry) {
        COUNTERS.record_command(&entry.outcome);
        self.metrics.calls.inc();
        self.audit.enqueue_and_flush(entry).await;
    }

    fn has_cpu_budget(&self) -> bool {
        self.budgets().iter().any(|(_, limit)| limit.cpu.is_some())
    }

    fn count_cpu(&self, total: Duration) -> Duration {
        let mut counted = lock(&self.counted_cpu);
        let counted = counted.get_or_insert(total);
        let new = total.saturating_sub(*counted);
        *counted += new;
        self.metrics.cpu_seconds.inc_by(new.as_secs_f64());
        self.budgets().iter().for_each(|(budget, _)| budget.update(|spent| spent.cpu += new));
        new
    }

    fn check_cpu(&self) -> Result<()> {
        self.check(Resource::Cpu)
    }

    fn flush_event_counts(&self) {
        for (is_allowed, event, count) in lock(&self.event_counter).take_counts() {
            self.audit.enqueue(self.event_entry(is_allowed, event).with("count", count));
        }
    }

    async fn close(&self, cause: &EndCause) {
        lock(&self.quota_share).take();
        self.flush_event_counts();
        let outcome = match cause {
            EndCause::Destroyed => "destroyed",
            EndCause::Expired => "expired",
            EndCause::Lost(_)
            | EndCause::MountFull(_)
            | EndCause::StateDiskFull
            | EndCause::TooManyFileLocks => "lost",
        };
        COUNTERS.record_ended_run(outcome);
        let cpu_ms = lock(&self.counted_cpu).unwrap_or_default().as_millis() as u64;
        self.audit.enqueue_and_flush(self.entry("end_run", outcome).with("cpu_ms", cpu_ms)).await;
    }
}

#[async_trait]
impl EgressAuditor for RunAccount {
    async fn authorize(&self, egress_event: EgressEvent<'_>) -> Result<()> {
        self.check(Resource::Egress)?;
        let is_connection = matches!(egress_event, EgressEvent::Connection(_));
        let event = match egress_event {
            EgressEvent::Lookup(name) => {
                Event { action: "lookup", target: name.to_string(), detail: String::new() }
            }
            EgressEvent::Connection(target) => Event { action: "connect", target, detail: String::new() },
            EgressEvent::Secret { name, destination } => {
                Event { action: USE_SECRET, target: destination, detail: name.into() }
            }
        };
        // Without this lock, a burst of connections to one new destination would each write a record.
        let recording = self.recording.clone().lock_owned().await;
        let verdict = lock(&self.event_counter).allow(&event);
        match verdict {
            Verdict::Counted => {}
            Verdict::Refuse => {
                let problem =
                    format!("the Run has reached its limit of {MAX_DISTINCT_ALLOWED} different destinations");
                return Err(Error::new(Reason::QuotaExceeded, problem));
            }
            Verdict::Record => {
                // The write runs in a separate task, so that it is never canceled. Otherwise a Run that
                // closes each connection at once could cause audit records that the counter never sees.
                let (audit, event_counter, entry) =
                    (self.audit.clone(), self.event_counter.clone(), self.event_entry(true, event.clone()));
                let record = async move {
                    let _recording = recording;
                    audit.write_required(entry).await.map(|()| lock(&event_counter).mark_recorded(event))
                };
                tokio::spawn(record).await.map_err(anyhow::Error::from)??;
            }
        }
        COUNTERS.connections.inc_by(is_connection.into());
        Ok(())
    }

    fn record_denial(&self, denial: &Denial) {
        COUNTERS.record_denial(&variant_name(denial.reason));
        let action = if denial.port.is_some() { "connect" } else { "lookup" };
        let event = Event { action, target: denial.destination(), detail: variant_name(denial.reason) };
        if lock(&self.event_counter).deny(&event) {
            self.audit.enqueue(self.event_entry(false, event));
        }
    }

    fn charge(&self, bytes: u64) -> Result<()> {
        self.budgets().into_iter().try_for_each(|(budget, limit)| budget.charge_egress(bytes, limit))?;
        self.metrics.egress_bytes.inc_by(bytes);
        Ok(())
    }
}
