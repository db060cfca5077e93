//! The context of one request: its identified caller, and the audit entry that the gate fills in along the
//! way.
//!
//! The API's middleware calls [`Gate::authenticate`] for each request, and passes the [`RequestContext`] to
//! the handler. This file also identifies the caller again while a long request is open.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use super::fleet::Routing;
use super::identity::{Credentials, identify, next_expiry};
use super::{Gate, fields};
use sandboxd_config::{LiveConfig, caller_name};
use sandboxd_model::{AuditEntry, Caller, Error, Reason, Result, clip, lock, random_id};
use sandboxd_monitoring::traces::trace_id;

/// For this long after a request arrives, its caller's rights are assumed to be unchanged, so that a quick
/// request has its credentials verified only once.
const RECHECK_DELAY: Duration = Duration::from_millis(100);

/// The caller of an open request is identified again at least this often, in case the system clock has
/// changed.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

/// The credentials and headers that accompany a request.
pub struct RequestMetadata {
    pub credentials: Credentials,
    /// The request's `action` in the audit log, unless the handler sets a more specific action.
    pub action: String,
    /// The caller's label for the step of its own work, which is copied to the audit log.
    pub step: String,
    pub traceparent: String,
    pub routing: Routing,
}

/// One request whose caller has been identified. It dereferences to the [`Caller`], and its clones share
/// state.
#[derive(Clone)]
pub struct RequestContext(Arc<State>);

struct State {
    caller: Caller,
    credentials: Credentials,
    /// What is known about the request so far. Each of the request's audit records starts as a copy of this.
    entry: Mutex<AuditEntry>,
    arrival_time: Instant,
    /// Once this is set, an error in the request is no longer audited as a refusal.
    skips_refusal_audit: AtomicBool,
    routing: Routing,
    /// Whether [`Gate::wait_until_unauthorized`] has ended the request.
    was_interrupted: AtomicBool,
    /// Whether a build makes the request, for one of its steps.
    is_in_build: bool,
}

impl Gate {
    /// Identifies the caller of a new request. A failure is audited as a refusal.
    pub fn authenticate(
        &self,
        RequestMetadata { credentials, action, step, traceparent, routing }: RequestMetadata,
    ) -> Result<RequestContext> {
        let entry = AuditEntry {
            id: random_id(),
            trace: trace_id(&traceparent).unwrap_or_default(),
            ..AuditEntry::new(&clip(&action, 64), "")
        };
        let caller = identify(&credentials, &self.config.get());
        let caller = caller.inspect_err(|error| {
            self.rate_limited_audit.add(entry.clone().with_outcome("refused").with_error(error))
        })?;
        let entry = AuditEntry { caller: caller.name.clone(), tenant: caller.tenant.clone(), ..entry };
        let context = RequestContext::new(caller, credentials, entry, routing);
        fields::name("step", &step).inspect_err(|error| self.record_refusal(&context, error))?;
        context.update_audit_entry(|entry| entry.step = step);
        // In a fleet, refuse a request that the proxy meant for an earlier installation of this node.
        self.state_id.check(context.routing()).inspect_err(|error| self.record_refusal(&context, error))?;
        Ok(context)
    }

    /// Audits a failed request as refused, or as held if it needs an approval. This does nothing after
    /// `RequestContext::stop_auditing_refusals`.
    pub fn record_refusal(&self, context: &RequestContext, error: &Error) {
        if !context.0.skips_refusal_audit.load(Relaxed) {
            let outcome = if error.reason == Reason::ApprovalRequired { "held" } else { "refused" };
            self.rate_limited_audit.add(context.audit_entry(outcome).with_error(error));
        }
    }

    /// Fails if the caller's rights have changed since the request arrived. A request's body may come long
    /// after its headers, and must not act with rights that the caller has lost meanwhile.
    pub fn check_rights_unchanged(&self, context: &RequestContext) -> Result<()> {
        context.check_rights_unchanged(&self.config)
    }

    /// Returns once the request must end: its credentials have expired or been revoked, or its caller has
    /// stopped being an admin.
    pub async fn wait_until_unauthorized(self: Arc<Self>, context: RequestContext) -> Error {
        let (mut reloads, mut pause) = (self.config.subscribe(), RECHECK_DELAY);
        let problem = loop {
            // Both a reload and the timeout lead to a new check, so the result is ignored.
            let _ = tokio::time::timeout(pause, reloads.changed()).await;
            let (checked, config) = (SystemTime::now(), self.config.get());
            match identify(&context.0.credentials, &config) {
                Err(error) => break error.message,
                Ok(caller) if context.is_admin && !caller.is_admin => {
                    break "the caller is no longer an admin".into();
                }
                Ok(_) => {}
            }
            let expiry = next_expiry(&context.0.credentials, &config, checked);
            let until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
            pause = expiry.map_or(RECHECK_INTERVAL, until).min(RECHECK_INTERVAL);
        };
        let error =
            Error::new(Reason::UnknownCaller, format!("the request was ended while it was open: {problem}"));
        self.rate_limited_audit.add(context.audit_entry("interrupted").with_error(&error));
        context.0.was_interrupted.store(true, Relaxed);
        // The interruption has been audited, so the error must not also be audited as a refusal.
        context.stop_auditing_refusals();
        // This marker tells a client that it can renew its credentials and resume, as after a broken
        // connection.
        error.with("interrupted", "true")
    }

    /// Resolves a caller's name that the request gave in `field`. The name may be a login name. An empty name
    /// stays empty.
    pub(super) fn resolve_caller_name(
        &self,
        context: &RequestContext,
        field: &str,
        name: &str,
    ) -> Result<String> {
        if name.is_empty() {
            return Ok(String::new());
        }
        let config = self.config.get();
        let resolved = caller_name(name).ok().filter(|resolved| {
            // A remote caller must not learn which login names exist outside its own tenant.
            let is_local = matches!(context.0.credentials, Credentials::Local(_));
            resolved == name || is_local || context.is_admin || config.is_in_tenant(resolved, &context.tenant)
        });
        resolved.ok_or_else(|| {
            let advice = "write a login name, uid:N, or TENANT/USER for a remote caller";
            Error::invalid(field, format!("there is no user \"{}\"; {advice}", clip(name, 80)))
        })
    }

    /// Returns the request's caller according to the current time and config. A long stream needs this,
    /// because its token may expire or the config may be reloaded.
    pub(super) fn identify_again(&self, context: &RequestContext) -> Result<Caller> {
        identify(&context.0.credentials, &self.config.get())
    }
}

impl RequestContext {
    pub(super) fn new(caller: Caller, credentials: Credentials, entry: AuditEntry, routing: Routing) -> Self {
        Self(Arc::new(State {
            caller,
            credentials,
            entry: entry.into(),
            arrival_time: Instant::now(),
            routing,
            skips_refusal_audit: false.into(),
            was_interrupted: false.into(),
            is_in_build: false,
        }))
    }

    /// See [`Gate::check_rights_unchanged`].
    pub(super) fn check_rights_unchanged(&self, config: &LiveConfig) -> Result<()> {
        match self.0.arrival_time.elapsed() < RECHECK_DELAY
            || identify(&self.0.credentials, &config.get())? == self.0.caller
        {
            true => Ok(()),
            false => Err(Error::new(Reason::UnknownCaller, "the caller's rights have changed; ask again")),
        }
    }

    /// Returns a context for a prerequisite of this request, such as pulling its image. The prerequisite has
    /// its own id and audit records.
    pub(super) fn for_prerequisite(&self) -> Self {
        self.derive(self.audit_entry(""), false)
    }

    /// Returns a context for a request that this build makes. Its audit records name the build's id.
    pub(super) fn for_build_step(&self) -> Self {
        let AuditEntry { id, caller, tenant, step, trace, .. } = self.audit_entry("");
        self.derive(
            AuditEntry { caller, tenant, step, trace, ..AuditEntry::default() }.with("build", id),
            true,
        )
    }

    pub(super) fn is_in_build(&self) -> bool {
        self.0.is_in_build
    }

    fn derive(&self, entry: AuditEntry, is_in_build: bool) -> Self {
        Self(Arc::new(State {
            caller: self.0.caller.clone(),
            credentials: self.credentials(),
            entry: AuditEntry { id: random_id(), ..entry }.into(),
            arrival_time: self.0.arrival_time,
            routing: self.0.routing.clone(),
            skips_refusal_audit: false.into(),
            was_interrupted: false.into(),
            is_in_build,
        }))
    }

    /// Whether [`Gate::wait_until_unauthorized`] could ever return. A local uid never expires, so a local
    /// caller can only lose its admin right, and root cannot lose even that.
    pub fn can_become_unauthorized(&self) -> bool {
        match self.0.credentials {
            Credentials::Local(uid) => self.is_admin && uid != Some(0),
            Credentials::Remote { .. } => true,
        }
    }

    /// Whether the request was ended because its token expired, or because the token's signing key was
    /// removed.
    pub fn token_became_invalid(&self) -> bool {
        self.0.was_interrupted.load(Relaxed)
            && matches!(self.0.credentials, Credentials::Remote { token: Some(_), .. })
    }

    pub(super) fn routing(&self) -> &Routing {
        &self.0.routing
    }

    pub(super) fn credentials(&self) -> Credentials {
        self.0.credentials.clone()
    }

    /// Changes the entry from which the request's later audit records are made.
    pub(super) fn update_audit_entry(&self, change: impl FnOnce(&mut AuditEntry)) {
        change(&mut lock(&self.0.entry));
    }

    /// Returns a copy of the request's audit entry, with the given outcome.
    pub fn audit_entry(&self, outcome: &str) -> AuditEntry {
        lock(&self.0.entry).clone().with_outcome(outcome)
    }

    /// Keeps a later error from being audited as a refusal. Call it once the request has passed the gate, or
    /// once its failure has been audited in another way.
    pub(super) fn stop_auditing_refusals(&self) {
        self.0.skips_refusal_audit.store(true, Relaxed);
    }
}

impl Deref for RequestContext {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.0.caller
    }
}
