//! The steps that every operation passes before it starts: the policy, an approval if the policy requires
//! one, the limits, and the audit log. The gate's request handlers call them in this order:
//!
//! ```text
//! Operation ─authorize─▶ Authorized ─admit─▶ Permit ─┬─ record_result, finish_with: the result is audited
//!                                                    ├─ hand_over: other code audits the result
//!                                                    ├─ roll_back: the charge and the approval are returned
//!                                                    └─ drop: the operation is audited as "abandoned"
//! ```

use std::sync::Arc;

use serde_json::Value;

use super::accounts::FirstWrite;
use super::operation::Operation;
use super::policy::{self, ApprovalRequirement, PolicyInput};
use super::{Gate, RequestContext};
use sandboxd_model::{Action, Approval, AuditEntry, Digest, Error, Result, SideEffect, variant_name};

/// An operation that the policy does not deny. It may still need an approval, or exceed a limit.
pub struct Authorized {
    operation: Operation,
    /// Set if the policy requires an approval. The string is the operation's arguments, as JSON.
    requirement: Option<(ApprovalRequirement, String)>,
    first_write: Option<FirstWrite>,
}

/// Proof that an operation may start. If a permit is dropped before a result is recorded, the audit log
/// records that the caller abandoned the operation.
pub struct Permit {
    gate: Arc<Gate>,
    /// The audit entry of the operation's start. It is `None` if this permit has no result to record.
    entry: Option<AuditEntry>,
    /// The operation as it was charged, which is refunded if it does not start after all.
    charged: Option<Operation>,
    /// The approval that the operation used, which is restored if it does not start after all.
    approval: Option<Approval>,
    first_write: Option<FirstWrite>,
}

impl Gate {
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
        self.admit(context, self.authorize(context, operation, || arguments)?).await
    }

    /// Evaluates the policy for an operation. `arguments` returns JSON, and is called only if there is a
    /// policy.
    pub(super) fn authorize(
        &self,
        context: &RequestContext,
        operation: Operation,
        arguments: impl FnOnce() -> String,
    ) -> Result<Authorized> {
        context.update_audit_entry(|entry| {
            (entry.action, entry.arguments) = (variant_name(operation.action), Some(operation.fingerprint))
        });
        self.check_rights_unchanged(context)?;
        let Some(policy) = self.config.get().policy.clone() else {
            return Ok(Authorized { operation, requirement: None, first_write: None });
        };
        let tracks_repeats = policy.reads_repeats
            && operation.action.is_call()
            && operation.side_effect != SideEffect::ReadOnly;
        let first_write = tracks_repeats
            .then(|| self.accounts.first_write(&operation.run_or_session_id, operation.fingerprint))
            .flatten();
        let (arguments, is_repeat) = (arguments(), tracks_repeats && first_write.is_none());
        let decide = || {
            policy::decide(
                &policy,
                &PolicyInput { caller: context, operation: &operation, arguments: &arguments, is_repeat },
            )
        };
        let requirement =
            super::run_cpu_bound(arguments.len(), decide)?.map(|requirement| (requirement, arguments));
        Ok(Authorized { operation, requirement, first_write })
    }

    /// Checks the approval and the limits, and audits the operation's start. A dry run consumes no approval,
    /// rate limit or budget.
    pub(super) async fn admit(
        self: &Arc<Self>,
        context: &RequestContext,
        authorized: Authorized,
    ) -> Result<Permit> {
        self.admit_with(context, authorized, async {}).await
    }

    /// Like [`Gate::admit`], but awaits `prepare` after every check that could refuse the caller, and before
    /// the audit record is written.
    pub(super) async fn admit_with(
        self: &Arc<Self>,
        context: &RequestContext,
        Authorized { operation, requirement, first_write }: Authorized,
        prepare: impl Future<Output = ()>,
    ) -> Result<Permit> {
        let approved = match requirement {
            Some((requirement, arguments)) => {
                Some(self.require_approval(context, &operation, requirement, arguments).await?)
            }
            None => None,
        };
        self.accounts.charge(&operation).await?;
        let mut permit = Permit::new(self);
        if operation.dry_run {
            self.audit.check_disk_space()?;
            self.rate_limited_audit.add(context.audit_entry("dry_run"));
            return Ok(permit);
        }

        (permit.charged, permit.first_write) = (Some(operation.clone()), first_write);
        let start = async {
            if let Some(approved) = approved {
                let approval = permit.approval.insert(self.use_approval(approved).await?);
                context.update_audit_entry(|entry| {
                    _ = entry.detail.insert("approval_id".into(), approval.id.clone().into())
                });
            }
            if permit.first_write.is_some() {
                self.store.put_write(&operation.run_or_session_id, operation.fingerprint).await?;
            }
            prepare.await;
            match operation.action {
                Action::ReadFile => context.mark_admitted(),
                _ => permit.record_start(context).await?,
            }
            Ok(())
        };
        match start.await {
            Ok(()) => Ok(permit),
            Err(error) => Err(permit.roll_back(error).await),
        }
    }

    /// Audits the start of an operation that only an admin can request, and to which no policy applies.
    pub(super) async fn admit_admin_operation(self: &Arc<Self>, context: &RequestContext) -> Result<Permit> {
        let mut permit = Permit::new(self);
        permit.record_start(context).await.map(|()| permit)
    }
}

impl Permit {
    fn new(gate: &Arc<Gate>) -> Self {
        Self { gate: gate.clone(), entry: None, charged: None, approval: None, first_write: None }
    }

    async fn record_start(&mut self, context: &RequestContext) -> Result<()> {
        let entry = context.audit_entry("started");
        self.gate.audit.write_required(entry.clone()).await?;
        self.entry = Some(entry);
        context.mark_admitted();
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
            self.gate.audit.enqueue(describe(entry));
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

    /// Audits the operation as succeeded if it has started. Otherwise this rolls the admission back.
    pub(super) async fn record_start_result<T>(self, result: Result<T>) -> Result<T> {
        match result {
            Ok(started) => self.record_result(Ok(started)),
            Err(error) => Err(self.roll_back(error).await),
        }
    }

    /// Undoes the admission of an operation that failed before it had any effect. Refunds its call, restores
    /// its approval, audits the failure, and returns `error`.
    pub(super) async fn roll_back(mut self, error: Error) -> Error {
        self.first_write = None;
        self.charged.iter().for_each(|operation| self.gate.accounts.refund(operation));
        if let Some(approval) = self.approval.take() {
            self.gate.restore_approval(approval).await;
        }
        self.finish_with(|entry| entry.with_outcome("failed").with_error(&error));
        error
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.first_write.take().into_iter().for_each(FirstWrite::keep);
        self.entry
            .take()
            .into_iter()
            .for_each(|entry| self.gate.audit.enqueue(entry.with_outcome("abandoned")));
    }
}
