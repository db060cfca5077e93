//! The steps that an [`Operation`] passes before it starts: the policy, an approval if the policy requires
//! one, the limits, and the audit log. `pipeline` and the simpler request handlers call them in this order:
//!
//! ```text
//! Operation ─authorize─▶ Authorized ─admit─▶ Permit ─┬─ record_result, finish_with: the result is audited
//!                            │                       ├─ hand_over: other code audits the result
//!                            └─ finish_dry_run       ├─ roll_back: the charge and approval are returned
//!                                                    └─ drop: the operation is audited as "abandoned"
//! ```
//!
//! Only this file can construct a [`Permit`], and the rest of the gate needs a permit to get the
//! [`StartToken`] that starting a Run or a call requires.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::Value;

use super::RequestContext;
use super::accounts::{Accounts, FirstOccurrence};
use super::approvals::{Approvals, LockedApproval};
use super::operation::Operation;
use super::policy::{self, ApprovalRequirement, PolicyInput};
use super::rate_limited_audit::RateLimitedAudit;
use sandboxd_audit::Audit;
use sandboxd_config::LiveConfig;
use sandboxd_model::{
    Action, Approval, AuditEntry, Digest, Error, IdempotencyKey, Result, SideEffect, variant_name,
};
use sandboxd_run::{StartToken, StartTokenSource};
use sandboxd_store::Store;

/// Decides whether operations may start.
pub struct Admission {
    pub config: LiveConfig,
    pub store: Store,
    pub audit: Audit,
    pub rate_limited_audit: Arc<RateLimitedAudit>,
    pub accounts: Arc<Accounts>,
    pub approvals: Arc<Approvals>,
}

/// Issues a [`StartToken`], which the `run` crate requires to start a call or create a Run, to code that
/// holds a [`Permit`]. It hides the daemon's only [`StartTokenSource`], so the rest of the gate needs a
/// permit to start work.
pub struct StartTokenIssuer(StartTokenSource);

impl StartTokenIssuer {
    pub fn new(start_token_source: StartTokenSource) -> Self {
        Self(start_token_source)
    }

    /// The permit is only borrowed, because its holder must still roll it back or hand it over.
    pub fn issue(&self, permit: &Permit, key: Option<IdempotencyKey>) -> StartToken {
        self.0.issue(permit.start_entry(), key)
    }
}

/// An operation that the policy does not deny. It may still need an approval, or exceed a limit.
pub struct Authorized {
    operation: Operation,
    /// Set if the policy requires an approval. The string is the operation's arguments, as JSON.
    requirement: Option<(ApprovalRequirement, String)>,
    /// Supports the policy attribute `is_repeat`, which means that an earlier call in this Run or session had
    /// the same fingerprint, and is unrelated to idempotency keys. This is set if the policy reads that
    /// attribute and the call is the first with its fingerprint.
    first_occurrence: Option<FirstOccurrence>,
}

/// Proof that an operation may start. If a permit is dropped before a result is recorded, the audit log
/// records that the caller abandoned the operation.
pub struct Permit {
    admission: Arc<Admission>,
    /// The audit entry of the operation's start. It is `None` if this permit has no result to record.
    entry: Option<AuditEntry>,
    /// The operation as it was charged, which is refunded if it does not start after all.
    charged: Option<Operation>,
    /// The approval that the operation used, which is restored if it does not start after all.
    approval: Option<Approval>,
    /// Marks the call's fingerprint as seen, for the policy's `is_repeat`, unless the call does not start.
    first_occurrence: Option<FirstOccurrence>,
}

impl Authorized {
    pub fn operation(&self) -> &Operation {
        &self.operation
    }
}

impl Admission {
    /// Authorizes and admits an operation whose whole request is in `arguments`. The hash of `arguments`
    /// becomes the operation's fingerprint.
    pub(super) async fn authorize_and_admit(
        self: &Arc<Self>,
        context: &RequestContext,
        operation: Operation,
        arguments: Value,
    ) -> Result<Permit> {
        let arguments = arguments.to_string();
        let operation = Operation { fingerprint: Digest::sha256(&arguments), ..operation };
        self.admit(context, self.authorize(context, operation, || arguments)?, async {}).await
    }

    /// Checks that the caller's rights are unchanged, and evaluates the policy for an operation. `arguments`
    /// returns JSON, and is called only if there is a policy.
    pub(super) fn authorize(
        &self,
        context: &RequestContext,
        mut operation: Operation,
        arguments: impl FnOnce() -> String,
    ) -> Result<Authorized> {
        // The audit entry's `arguments` field holds the request's fingerprint.
        context.update_audit_entry(|entry| {
            (entry.action, entry.arguments) = (variant_name(operation.action), Some(operation.fingerprint))
        });
        context.check_rights_unchanged(&self.config)?;
        let Some(policy) = self.config.get().policy.clone() else {
            let requirement = add_filter_matches(&mut operation, None, String::new());
            return Ok(Authorized { operation, requirement, first_occurrence: None });
        };
        operation.in_build = context.is_in_build();
        operation.allow_setuid =
            operation.allow_setuid && policy::allows_setuid(&policy, context, &operation);
        let tracks_repeats = policy.reads_repeats
            && operation.action.is_call()
            && operation.side_effect != SideEffect::ReadOnly;
        let first_occurrence = tracks_repeats
            .then(|| self.accounts.first_occurrence(&operation.run_or_session_id, operation.fingerprint))
            .flatten();
        let (arguments, is_repeat) = (arguments(), tracks_repeats && first_occurrence.is_none());
        let decide = || {
            policy::decide_with_implied(
                &policy,
                &PolicyInput { caller: context, operation: &operation, arguments: &arguments, is_repeat },
            )
        };
        let requirement = super::run_cpu_bound(arguments.len(), decide)?;
        let requirement = add_filter_matches(&mut operation, requirement, arguments);
        tracing::debug!(needs_approval = requirement.is_some(), "the policy permits the operation");
        Ok(Authorized { operation, requirement, first_occurrence })
    }

    /// Checks the approval and the limits for a dry run, and audits it. A dry run consumes no approval, rate
    /// limit or budget, and gets no permit.
    pub(super) async fn finish_dry_run(
        &self,
        context: &RequestContext,
        Authorized { operation, requirement, .. }: Authorized,
    ) -> Result<()> {
        self.check_approval_and_charge(context, &Operation { dry_run: true, ..operation }, requirement)
            .await?;
        self.audit.check_disk_space()?;
        self.rate_limited_audit.add(context.audit_entry("dry_run"));
        tracing::debug!("the dry run has passed every check");
        Ok(())
    }

    /// Checks the approval and the limits, and audits the operation's start. `prepare` is awaited only if
    /// both checks pass. It comes before the audit record, so that it can add to that record.
    pub(super) async fn admit(
        self: &Arc<Self>,
        context: &RequestContext,
        Authorized { operation, requirement, first_occurrence }: Authorized,
        prepare: impl Future<Output = ()>,
    ) -> Result<Permit> {
        // If `dry_run` is set, `charge` checks the limits but charges nothing. Clear the flag, so that
        // admitted work is always charged.
        let operation = Operation { dry_run: false, ..operation };
        let approved = self.check_approval_and_charge(context, &operation, requirement).await?;
        let mut permit = Permit::new(self);
        (permit.charged, permit.first_occurrence) = (Some(operation.clone()), first_occurrence);
        let start = async {
            if let Some(approved) = approved {
                let approval = permit.approval.insert(self.approvals.use_approval(approved).await?);
                context.update_audit_entry(|entry| {
                    _ = entry.detail.insert("approval_id".into(), approval.id.clone().into())
                });
            }
            if permit.first_occurrence.is_some() {
                self.store.put_fingerprint(&operation.run_or_session_id, operation.fingerprint).await?;
            }
            prepare.await;
            match operation.action {
                // A read that has been admitted is not audited, even if it then fails.
                Action::ReadFile => context.stop_auditing_refusals(),
                _ => permit.record_start(context).await?,
            }
            Ok(())
        };
        if let Err(error) = start.await {
            return Err(permit.roll_back(error).await);
        }
        tracing::debug!(action = ?operation.action, tenant = operation.tenant, "admitted the operation");
        Ok(permit)
    }

    /// Finds the approval that the policy requires, if any, and then charges the operation to the limits.
    async fn check_approval_and_charge(
        &self,
        context: &RequestContext,
        operation: &Operation,
        requirement: Option<(ApprovalRequirement, String)>,
    ) -> Result<Option<LockedApproval>> {
        let approved = match requirement {
            Some((requirement, arguments)) => {
                Some(self.approvals.require_approval(context, operation, requirement, arguments).await?)
            }
            None => None,
        };
        self.accounts.charge(operation).await?;
        Ok(approved)
    }

    /// Audits the start of an operation to which no policy applies, such as one that only an admin can
    /// request.
    pub(super) async fn admit_admin_operation(self: &Arc<Self>, context: &RequestContext) -> Result<Permit> {
        let mut permit = Permit::new(self);
        permit.record_start(context).await.map(|()| permit)
    }
}

/// Joins what the policy and the content filters require into one approval, and chooses the JSON that its
/// approver sees.
fn add_filter_matches(
    operation: &mut Operation,
    by_policy: Option<ApprovalRequirement>,
    arguments: String,
) -> Option<(ApprovalRequirement, String)> {
    let by_filters = operation.filter_matches.take().map(|matches| ApprovalRequirement {
        rules: matches.rules,
        reason: format!("The arguments have {}", matches.description),
    });
    let requirement = by_policy.into_iter().chain(by_filters).reduce(|one, other| ApprovalRequirement {
        rules: format!("{}, {}", one.rules, other.rules),
        reason: format!("{}; {}", one.reason, other.reason),
    });
    requirement.zip(operation.shown_arguments.take().or(Some(arguments)))
}

impl Permit {
    fn new(admission: &Arc<Admission>) -> Self {
        Self {
            admission: admission.clone(),
            entry: None,
            charged: None,
            approval: None,
            first_occurrence: None,
        }
    }

    async fn record_start(&mut self, context: &RequestContext) -> Result<()> {
        let entry = context.audit_entry("started");
        self.admission.audit.write_required(entry.clone()).await?;
        self.entry = Some(entry);
        context.stop_auditing_refusals();
        Ok(())
    }

    /// Returns the audit entry of the operation's start, if one was written.
    pub(super) fn start_entry(&self) -> Option<AuditEntry> {
        self.entry.clone()
    }

    /// Consumes the permit without recording a result, for an operation whose result other code records.
    pub(super) fn hand_over(mut self) {
        self.entry = None;
    }

    /// Audits the operation's end. `describe` turns the entry of its start into the entry of its end.
    pub(super) fn finish_with(mut self, describe: impl FnOnce(AuditEntry) -> AuditEntry) {
        if let Some(entry) = self.entry.take() {
            self.admission.audit.enqueue(describe(entry));
        }
    }

    /// Audits the operation as succeeded or failed, according to `result`, and returns `result`.
    pub fn record_result<T>(self, result: Result<T>) -> Result<T> {
        self.finish_with(|entry| match &result {
            Ok(_) => entry.with_outcome("succeeded"),
            Err(error) => entry.with_outcome("failed").with_error(error),
        });
        result
    }

    /// Returns the permit together with the work that has started. If the work did not start, this rolls the
    /// admission back.
    pub(super) async fn roll_back_on_error<T>(self, started: Result<T>) -> Result<(Self, T)> {
        match started {
            Ok(started) => Ok((self, started)),
            Err(error) => Err(self.roll_back(error).await),
        }
    }

    /// Does the same as [`Self::roll_back`] for a call that its server has refused, but refunds nothing. A
    /// budget must limit what is sent to a server, whatever that server answers.
    pub(super) async fn roll_back_refused(mut self, error: Error) -> Error {
        self.charged = None;
        self.roll_back(error).await
    }

    /// Undoes the admission of an operation that failed before it had any effect. Refunds it to the budgets,
    /// restores its approval, audits the failure, and returns `error`.
    pub(super) async fn roll_back(mut self, error: Error) -> Error {
        tracing::debug!(reason = ?error.reason, "the operation did not start, so its admission is undone");
        // The operation did not start, so a retry should not count as `is_repeat`. Dropping the
        // `FirstOccurrence` here removes its fingerprint from memory, before `Permit::drop` can keep it. A
        // fingerprint that is already in the store stays there, and so counts again after a restart.
        self.first_occurrence = None;
        self.charged.iter().for_each(|operation| self.admission.accounts.refund(operation));
        if let Some(approval) = self.approval.take() {
            self.admission.approvals.restore_approval(approval).await;
        }
        self.finish_with(|entry| entry.with_outcome("failed").with_error(&error));
        error
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.first_occurrence.take().into_iter().for_each(FirstOccurrence::keep);
        self.entry
            .take()
            .into_iter()
            .for_each(|entry| self.admission.audit.enqueue(entry.with_outcome("abandoned")));
    }
}
