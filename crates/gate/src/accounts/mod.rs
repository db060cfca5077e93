//! Tracks what each tenant and each Run has used of its rate limits, quotas and budgets.
//!
//! Admission charges each operation to [`Accounts`]. In this module, a call is a command or an MCP tool call.
//! `tenant` enforces a tenant's rate limits and quotas, and `budget` tracks the spending against one budget.
//! `run_account` receives the usage that a live Run reports, and `egress_events` limits how many audit
//! records a Run's network traffic can cause.

mod budget;
mod egress_events;
mod run_account;
mod tenant;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use self::budget::{BudgetTracker, Resource, today};
use self::tenant::Tenant;
use super::operation::Operation;
use sandboxd_audit::Audit;
use sandboxd_config::LiveConfig;
use sandboxd_model::{Digest, Result, RunSpec, lock};
use sandboxd_store::Store;

/// The most fingerprints of calls with side effects that are remembered for one Run or session. Beyond this
/// number, the policy's `is_repeat` is true for every call with side effects.
const MAX_FINGERPRINTS: usize = 100_000;

/// The usage of all tenants, Runs and MCP sessions.
pub struct Accounts {
    config: LiveConfig,
    store: Store,
    audit: Audit,
    tenants: Mutex<HashMap<String, Arc<Tenant>>>,
    runs_and_sessions: Mutex<HashMap<String, Weak<RunOrSession>>>,
    /// Held while saving, so that totals reach the store in the order in which they were read.
    saving: tokio::sync::Mutex<()>,
}

/// The usage of one Run, or of one MCP session together with all the Runs that its server has had.
struct RunOrSession {
    budget: BudgetTracker,
    /// The fingerprints of the calls that may have had side effects, for policy rules that test `is_repeat`.
    seen_fingerprints: Mutex<HashSet<Digest>>,
}

/// Marks a call as the first with its fingerprint in a Run or session. Dropping this value forgets the
/// fingerprint again, unless [`FirstOccurrence::keep`] was called.
pub struct FirstOccurrence {
    run_or_session: Option<Arc<RunOrSession>>,
    fingerprint: Digest,
}

impl Accounts {
    /// Loads from the store what each tenant has spent today.
    pub async fn open(config: LiveConfig, store: Store, audit: Audit) -> anyhow::Result<Arc<Self>> {
        let tenants = store
            .spent_by_tenants(today())
            .await?
            .into_iter()
            .map(|(name, spent)| (name, Tenant::new(spent).into()));
        let tenants = Mutex::new(tenants.collect());
        Ok(Arc::new(Self {
            config,
            store,
            audit,
            tenants,
            runs_and_sessions: Mutex::default(),
            saving: Default::default(),
        }))
    }

    /// Charges the operation to every rate limit and budget that applies. If any of them refuses it, none is
    /// charged. A dry run is only checked.
    pub async fn charge(&self, operation: &Operation) -> Result<()> {
        let (config, tenant) = (self.config.get(), self.tenant(&operation.tenant));
        let (limits, run_or_session) = (
            config.limits(&operation.tenant),
            operation.action.is_call().then(|| self.run_or_session(&operation.run_or_session_id)),
        );
        let budgets = run_or_session.iter().flat_map(|run_or_session| {
            [(&tenant.budget, limits.per_day), (&run_or_session.budget, limits.per_run)]
        });
        tenant.take_rate_tokens(operation, limits, || {
            for resource in [Resource::Calls, Resource::Cpu] {
                budgets.clone().try_for_each(|(budget, limit)| budget.check(resource, limit))?;
            }
            budgets
                .clone()
                .filter(|_| !operation.dry_run)
                .for_each(|(budget, _)| budget.update(|spent| spent.calls += 1));
            Ok(())
        })?;
        // The count is saved before the call starts, so that a crash cannot refund a call that was made.
        if !operation.dry_run && budgets.clone().any(|(_, limit)| limit.calls.is_some()) {
            self.save().await.inspect_err(|_| self.refund(operation))?;
        }
        Ok(())
    }

    /// Refunds to the budgets a call that was charged but did not start. Rate limits are not refunded.
    pub fn refund(&self, operation: &Operation) {
        if operation.action.is_call() {
            for budget in [
                &self.tenant(&operation.tenant).budget,
                &self.run_or_session(&operation.run_or_session_id).budget,
            ] {
                budget.update(|spent| spent.calls = spent.calls.saturating_sub(1));
            }
        }
    }

    /// Fails if the tenant's quota has no room for this Run at the moment. It reserves nothing.
    pub fn check_quota(&self, spec: &RunSpec) -> Result<()> {
        self.tenant(&spec.tenant).check_quota(spec, self.config.get().limits(&spec.tenant))
    }

    /// Remembers the fingerprint of a call that may have side effects. Returns `None` if it is already known,
    /// or if there is no room for more.
    pub fn first_occurrence(&self, run_or_session: &str, fingerprint: Digest) -> Option<FirstOccurrence> {
        let run_or_session = self.run_or_session(run_or_session);
        let is_first = {
            let mut seen_fingerprints = lock(&run_or_session.seen_fingerprints);
            seen_fingerprints.len() < MAX_FINGERPRINTS && seen_fingerprints.insert(fingerprint)
        };
        is_first.then(|| FirstOccurrence { run_or_session: Some(run_or_session), fingerprint })
    }

    /// Saves the totals that have changed, and removes the entries that are no longer in use from memory.
    pub async fn save(&self) -> Result<()> {
        let _guard = self.saving.lock().await;
        let tenants =
            {
                let mut tenants = lock(&self.tenants);
                tenants.retain(|_, tenant| Arc::strong_count(tenant) > 1 || !tenant.is_idle());
                Vec::from_iter(tenants.iter().filter_map(|(name, tenant)| {
                    Some((name.clone(), tenant.budget.unsaved()?, tenant.clone()))
                }))
            };
        let runs_and_sessions = {
            let mut runs_and_sessions = lock(&self.runs_and_sessions);
            runs_and_sessions.retain(|_, run_or_session| run_or_session.strong_count() > 0);
            let unsaved = |(name, run_or_session): (&String, &Weak<RunOrSession>)| {
                let run_or_session = run_or_session.upgrade()?;
                Some((name.clone(), run_or_session.budget.unsaved()?, run_or_session))
            };
            Vec::from_iter(runs_and_sessions.iter().filter_map(unsaved))
        };
        if tenants.is_empty() && runs_and_sessions.is_empty() {
            return Ok(());
        }
        let by_tenant = tenants.iter().map(|(name, spent, _)| (name.clone(), *spent)).collect();
        self.store
            .put_spending(
                by_tenant,
                runs_and_sessions.iter().map(|(name, spent, _)| (name.clone(), *spent)).collect(),
            )
            .await?;
        tenants.iter().for_each(|(_, spent, tenant)| tenant.budget.mark_saved(*spent));
        runs_and_sessions
            .iter()
            .for_each(|(_, spent, run_or_session)| run_or_session.budget.mark_saved(*spent));
        Ok(())
    }

    fn tenant(&self, name: &str) -> Arc<Tenant> {
        lock(&self.tenants)
            .entry(name.into())
            .or_insert_with(|| Tenant::new(Default::default()).into())
            .clone()
    }

    fn run_or_session(&self, name: &str) -> Arc<RunOrSession> {
        let mut runs_and_sessions = lock(&self.runs_and_sessions);
        runs_and_sessions.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let run_or_session = Arc::new(RunOrSession::new());
            runs_and_sessions.insert(name.into(), Arc::downgrade(&run_or_session));
            run_or_session
        })
    }
}

impl RunOrSession {
    fn new() -> Self {
        Self { budget: BudgetTracker::for_run(), seen_fingerprints: Mutex::default() }
    }
}

impl FirstOccurrence {
    pub fn keep(mut self) {
        self.run_or_session = None;
    }
}

impl Drop for FirstOccurrence {
    fn drop(&mut self) {
        self.run_or_session
            .iter()
            .for_each(|run_or_session| _ = lock(&run_or_session.seen_fingerprints).remove(&self.fingerprint));
    }
}
