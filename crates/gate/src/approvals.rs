//! Approvals, for the requests that the policy or a content filter allows only after a person has agreed.
//!
//! No connection stays open meanwhile. `admission` refuses the request with an approval's id, and the caller
//! sends the same request again once it is approved. This file also lists, watches and decides approvals.
//!
//! ```text
//! Pending ─approve─▶ Approved ─the request is admitted─▶ Used
//!    │                 │  ▲                               │
//!    └─deny─▶ Denied ◀─┘  └───── it fails to start ───────┘
//! ```
//!
//! A `Pending` or `Approved` approval expires at its `expire_time`.
//!
//! `requests` creates and uses approvals. `own` has the rules for approving one's own request, and `password`
//! checks a login password.

mod own;
mod password;
mod requests;

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use self::own::{Authenticator, check_may_decide_own};
pub use self::requests::{ApprovalRequest, Decision, result_not_approved};
use super::{Gate, Paging, RequestContext, fields};
use sandboxd_audit::Audit;
use sandboxd_config::LiveConfig;
use sandboxd_model::{
    APPROVE_SCOPE, Approval, ApprovalState, AuditEntry, Caller, Error, Page, Reason, Result, clip,
    variant_name,
};
use sandboxd_store::Store;

/// The `action` of an approval's audit records.
const ACTION: &str = "approval";

/// Creates, uses and restores approvals for `admission`. The approvals themselves are in the store.
pub struct Approvals {
    config: LiveConfig,
    store: Store,
    audit: Audit,
    authenticator: Arc<Authenticator>,
    /// Whether this is a private daemon, which would forget an approval before it could be used.
    is_private: bool,
    /// Held from reading an approval until its change has been stored.
    lock: Arc<Mutex<()>>,
    /// The number of the latest change to any approval. Watchers wait on it.
    changes: watch::Sender<i64>,
}

/// An approved request together with the approvals lock, so that nobody else can use or deny it meanwhile.
pub struct LockedApproval(Approval, ApprovalsGuard);

type ApprovalsGuard = OwnedMutexGuard<()>;

/// A stream of the pending approvals that a caller may see, followed by each later change.
pub struct ApprovalWatch {
    gate: Arc<Gate>,
    context: RequestContext,
    changes: watch::Receiver<i64>,
    /// The number of the first change after the watch began.
    first_new_change: i64,
    /// The number of the first change that the watch has not read yet.
    next_change: i64,
    ready: VecDeque<Approval>,
}

impl Approvals {
    pub async fn open(config: LiveConfig, store: Store, audit: Audit, is_private: bool) -> Result<Self> {
        let changes = watch::Sender::new(store.last_approval_change().await?);
        let authenticator = Authenticator::new(audit.clone());
        Ok(Self { config, store, audit, authenticator, is_private, lock: Arc::default(), changes })
    }

    async fn put_approval(&self, guard: ApprovalsGuard, approval: &Approval) -> Result<()> {
        let (store, changes, approval) = (self.store.clone(), self.changes.clone(), approval.clone());
        let change = *changes.borrow() + 1;
        // The write runs in a separate task, so that a caller who disconnects cannot release the lock before
        // the change is stored.
        let put = async move {
            let stored = store.put_approval(&approval, change).await;
            changes.send_replace(change);
            drop(guard);
            stored
        };
        Ok(tokio::spawn(put).await.map_err(anyhow::Error::from)??)
    }
}

impl Gate {
    pub async fn get_approval(&self, caller: &Caller, id: &str) -> Result<Approval> {
        let found = self
            .store
            .approval(id)
            .await?
            .filter(|found| caller.visibility(APPROVE_SCOPE).covers(&found.tenant, &found.requester));
        found.ok_or_else(|| {
            Error::for_field(
                Reason::ApprovalNotFound,
                "approval_id",
                format!("there is no approval \"{}\"", clip(id, 80)),
            )
        })
    }

    pub async fn list_approvals(
        &self,
        caller: &Caller,
        show_all: bool,
        paging: Paging,
    ) -> Result<Page<Approval>> {
        Ok(self
            .store
            .list_approvals(&caller.visibility(APPROVE_SCOPE), show_all, paging.position()?, paging.size()?)
            .await?)
    }

    pub fn watch_approvals(self: &Arc<Self>, context: &RequestContext) -> ApprovalWatch {
        let changes = self.approvals.changes.subscribe();
        let first_new_change = *changes.borrow() + 1;
        ApprovalWatch {
            gate: self.clone(),
            context: context.clone(),
            changes,
            first_new_change,
            next_change: 0,
            ready: VecDeque::new(),
        }
    }

    /// Returns whether the caller can approve this request, but only with its login password.
    pub fn approval_needs_password(&self, context: &RequestContext, approval: &Approval) -> bool {
        approval.requester == context.name
            && approval.current_state() == ApprovalState::Pending
            && check_may_decide_own(context).is_ok()
    }

    /// Approves or denies a request. `state` must be `Approved` or `Denied`. `password` must be empty, unless
    /// the caller approves its own request.
    pub async fn decide_approval(
        &self,
        context: &RequestContext,
        id: &str,
        state: ApprovalState,
        comment: String,
        password: Bytes,
    ) -> Result<Approval> {
        fields::name("comment", &comment)?;
        let approval = self.get_approval(context, id).await?;
        context.update_audit_entry(|entry| {
            (entry.tenant, entry.run, entry.target) =
                (approval.tenant.clone(), approval.run_id.clone(), approval.target.clone());
            entry.detail.insert("approval_id".into(), id.into());
        });
        // Only the requester needs a check: any other caller who can see the approval has the `approve` scope
        // or is an admin.
        let is_own = approval.requester == context.name;
        if is_own {
            check_may_decide_own(context)?;
        }
        let mut entry = AuditEntry { action: ACTION.into(), ..context.audit_entry(&variant_name(state)) };
        if is_own && state == ApprovalState::Approved {
            entry = self.authenticate_own(context, &approval, password, entry).await?;
        } else if !password.is_empty() {
            return Err(Error::invalid(
                "password",
                "it is only for approving your own request; leave it out",
            ));
        }

        // A password check is slow, so the lock is taken only now, and the approval is read again.
        let guard = self.approvals.lock.clone().lock_owned().await;
        let approval = self.get_approval(context, id).await?;
        match (approval.current_state(), state) {
            (old, new) if old == new => return Ok(approval),
            (ApprovalState::Pending, ApprovalState::Approved) => self.audit.write_required(entry).await?,
            (ApprovalState::Pending | ApprovalState::Approved, ApprovalState::Denied) => {
                self.audit.enqueue(entry)
            }
            (old, _) => return Err(approval_closed(id, old)),
        }
        let approval = Approval { state, decider: context.name.clone(), comment, ..approval };
        self.approvals.put_approval(guard, &approval).await.map(|()| approval)
    }

    /// Checks the password of a caller who approves its own request, and returns `entry` with the result.
    async fn authenticate_own(
        &self,
        context: &RequestContext,
        approval: &Approval,
        password: Bytes,
        entry: AuditEntry,
    ) -> Result<AuditEntry> {
        match approval.current_state() {
            ApprovalState::Pending => {
                let refusal = entry.clone().with_outcome("refused");
                self.approvals.authenticator.authenticate(context, password, refusal).await?;
                self.check_rights_unchanged(context)?;
                Ok(entry.with("password_check", "correct"))
            }
            // This must fail now, because the approval would be pending again if the clock were set back.
            ApprovalState::Expired => Err(approval_closed(&approval.id, ApprovalState::Expired)),
            // These never become pending again, so skipping the password cannot get them approved.
            ApprovalState::Approved | ApprovalState::Denied | ApprovalState::Used => Ok(entry),
        }
    }
}

fn approval_closed(id: &str, state: ApprovalState) -> Error {
    Error::new(Reason::ApprovalClosed, format!("approval {id} is {} already", variant_name(state)))
}

impl ApprovalWatch {
    pub async fn next(&mut self) -> Result<Approval> {
        loop {
            if let Some(approval) = self.ready.pop_front() {
                return Ok(approval);
            }
            let latest = *self
                .changes
                .wait_for(|latest| *latest >= self.next_change)
                .await
                .map_err(anyhow::Error::from)?;
            let visibility = self.gate.identify_again(&self.context)?.visibility(APPROVE_SCOPE);
            let page = self
                .gate
                .store
                .changed_approvals(&visibility, self.next_change, latest, self.first_new_change)
                .await?;
            (self.ready, self.next_change) = (page.items.into(), page.next.unwrap_or(latest + 1));
        }
    }
}
