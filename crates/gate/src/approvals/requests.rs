//! The requester's side of approvals: finding the approval for a request or asking for one, and using it.

use std::time::{Duration, SystemTime};

use super::own::check_may_decide_own;
use super::{ACTION, Approvals, ApprovalsGuard, LockedApproval};
use crate::RequestContext;
use crate::operation::Operation;
use crate::policy::ApprovalRequirement;
use sandboxd_model::units::format_size;
use sandboxd_model::{
    Action, Approval, ApprovalState, AuditEntry, Digest, Error, Reason, Result, RunId, clip, variant_name,
};

/// The size of the largest request that an approver can be shown.
const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The most approvals that one requester may have that are neither expired nor used.
const MAX_OPEN: u32 = 256;
/// How much of the policy's reason an error quotes. The API truncates a long message, and the command that
/// follows the reason must survive that.
const MAX_REASON_BYTES: usize = 600;
const RETRY_HINT: Duration = Duration::from_secs(5);

/// What an approval is needed for.
pub struct ApprovalRequest {
    /// The request's audit entry, which names its caller, tenant and target.
    pub entry: AuditEntry,
    pub fingerprint: Digest,
    pub action: Action,
    pub run_id: String,
    /// The JSON that the approver sees.
    pub shown: String,
    pub requirement: ApprovalRequirement,
    pub is_for_result: bool,
    pub dry_run: bool,
}

pub enum Decision {
    Approved(LockedApproval),
    /// The approval is pending or denied.
    NotApproved(Approval),
}

impl Approvals {
    /// Says why this daemon can have no approvals, if it cannot.
    pub fn why_unavailable(&self) -> Option<&'static str> {
        self.is_private.then_some("a private daemon cannot hold it; use `sandboxd serve`")
    }

    /// Returns when an approval that is requested now expires.
    pub fn next_expire_time(&self) -> SystemTime {
        SystemTime::now() + self.config.get().approval_ttl
    }

    /// Returns the approval for this exact request if it has been approved. Otherwise this fails, after it
    /// has created a pending approval if there was none.
    pub async fn require_approval(
        &self,
        context: &RequestContext,
        operation: &Operation,
        requirement: ApprovalRequirement,
        arguments: String,
    ) -> Result<LockedApproval> {
        let why_impossible = match () {
            () if self.is_private => self.why_unavailable().map(Into::into),
            () if operation.in_build => Some("a step of a build cannot be held for one".into()),
            () if !operation.can_await_approval => Some("an upload cannot be held for one".into()),
            () if arguments.len() > MAX_REQUEST_BYTES => {
                Some(format!("an approver cannot be shown over {}", format_size(MAX_REQUEST_BYTES as u64)))
            }
            () => None::<String>,
        };
        if let Some(why_impossible) = why_impossible {
            let problem = format!("this needs an approval ({}), and {why_impossible}", requirement.reason);
            return Err(Error::new(Reason::PolicyDenied, problem).with("rule", requirement.rules));
        }
        // An approval is not bound to an MCP session's id, because the approval survives a restart of the
        // daemon and the session does not.
        let run_id = if operation.server.is_empty() { &operation.run_or_session_id[..] } else { "" };
        let action = variant_name(operation.action);
        let texts = [&action, run_id, &operation.server, &arguments, &requirement.rules].map(str::as_bytes);
        let fingerprint = Digest::sha256_parts(
            &[&texts[..], &[&operation.fingerprint.0, &operation.hidden_inputs_hash.0]].concat(),
        );

        let rules = requirement.rules.clone();
        let request = ApprovalRequest {
            entry: AuditEntry { tenant: operation.tenant.clone(), ..context.audit_entry("") },
            fingerprint,
            action: operation.action,
            run_id: run_id.into(),
            shown: arguments,
            requirement,
            is_for_result: false,
            dry_run: operation.dry_run,
        };
        match self.find_or_request(request).await? {
            Decision::Approved(approved) => Ok(approved),
            Decision::NotApproved(approval) => {
                // A model may read this message, and must not be led to ask for the password.
                let (who, place) = match check_may_decide_own(context) {
                    Ok(()) => ("the user", " in their own terminal"),
                    Err(_) => ("an approver", ""),
                };
                let next = format!(
                    "Nothing was done. Once {who} has run `sandboxd approvals approve {}`{place}, send the \
                     same request again",
                    approval.id
                );
                Err(not_approved(approval, rules, &next))
            }
        }
    }

    /// Finds the open approval with the request's fingerprint, or else creates a pending one.
    pub async fn find_or_request(&self, request: ApprovalRequest) -> Result<Decision> {
        let ApprovalRequest { entry, fingerprint, requirement, .. } = request;
        let guard = self.lock.clone().lock_owned().await;
        match self.store.open_approval(&entry.caller, fingerprint).await? {
            Some(approval) if approval.state == ApprovalState::Approved => {
                Ok(Decision::Approved(LockedApproval(approval, guard)))
            }
            Some(approval) => Ok(Decision::NotApproved(approval)),
            None if request.dry_run => {
                let problem = format!("this would need an approval: {}", requirement.reason);
                Err(Error::new(Reason::ApprovalRequired, problem).with("rule", requirement.rules))
            }
            None => {
                let approval = Approval {
                    id: RunId::generate(&self.config.get().node).to_string(),
                    state: ApprovalState::Pending,
                    requester: entry.caller.clone(),
                    tenant: entry.tenant.clone(),
                    fingerprint,
                    action: request.action,
                    target: entry.target.clone(),
                    run_id: request.run_id,
                    request: request.shown,
                    reason: requirement.reason,
                    is_for_result: request.is_for_result,
                    create_time: SystemTime::now(),
                    expire_time: self.next_expire_time(),
                    decider: String::new(),
                    comment: String::new(),
                };
                self.request_approval(guard, entry, &approval).await?;
                Ok(Decision::NotApproved(approval))
            }
        }
    }

    /// Lets the requester's open approval with this fingerprint expire now, if there is one.
    pub async fn withdraw(&self, requester: &str, fingerprint: Digest) -> Result<()> {
        let guard = self.lock.clone().lock_owned().await;
        match self.store.open_approval(requester, fingerprint).await? {
            Some(open) => {
                self.put_approval(guard, &Approval { expire_time: SystemTime::now(), ..open }).await
            }
            None => Ok(()),
        }
    }

    async fn request_approval(
        &self,
        guard: ApprovalsGuard,
        entry: AuditEntry,
        approval: &Approval,
    ) -> Result<()> {
        if self.store.count_open_approvals(&approval.requester).await? >= MAX_OPEN {
            let problem = format!(
                "a caller can have {MAX_OPEN} approvals that are neither used nor expired; try again later"
            );
            return Err(Error::new(Reason::QuotaExceeded, problem)
                .with("limit", "approvals")
                .retry_after(RETRY_HINT));
        }
        self.audit
            .write_required(
                AuditEntry { action: ACTION.into(), ..entry.with_outcome("requested") }
                    .with("approval_id", approval.id.clone()),
            )
            .await?;
        self.store.trim_expired_approvals(&approval.requester, MAX_OPEN).await?;
        self.put_approval(guard, approval).await
    }

    /// Marks the approval as used. Returns its earlier value, for [`Approvals::restore_approval`].
    pub async fn use_approval(&self, LockedApproval(approval, guard): LockedApproval) -> Result<Approval> {
        self.put_approval(guard, &Approval { state: ApprovalState::Used, ..approval.clone() })
            .await
            .map(|()| approval)
    }

    /// Makes a used approval usable again. `approval` is its value from before it was used. If the write
    /// fails, the requester has to ask for a new approval.
    pub async fn restore_approval(&self, approval: Approval) {
        let guard = self.lock.clone().lock_owned().await;
        let _ = self.put_approval(guard, &approval).await;
    }
}

/// Returns the error for a result whose approval is pending or denied.
pub fn result_not_approved(approval: Approval, rules: String) -> Error {
    let next = format!(
        "The request has run, and only its result is held. Once a person has run `sandboxd approvals approve \
         {}` in their own terminal, send the same request again to get that result. That repeats none of its \
         effects",
        approval.id
    );
    not_approved(approval, rules, &next)
}

/// `next` tells the caller what to do if the approval is pending.
fn not_approved(approval: Approval, rules: String, next: &str) -> Error {
    let Approval { id, state, reason, decider, comment, is_for_result, .. } = approval;
    let error = if state == ApprovalState::Denied {
        let comment = if comment.is_empty() { comment } else { format!(": {}", clip(&comment, 256)) };
        let what = if is_for_result { "the result of this request, which has run" } else { "this request" };
        Error::new(Reason::ApprovalDenied, format!("{decider} has denied {what} ({id}){comment}"))
    } else {
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        Error::new(Reason::ApprovalRequired, format!("this needs an approval: {reason}. {next}"))
            .retry_after(RETRY_HINT)
    };
    error.with("approval_id", id).with("rule", rules)
}
