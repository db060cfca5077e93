//! Requests that wait for a person's word. None holds a connection: the caller comes back with the same request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use super::deed::Deed;
use super::policy::Question;
use super::{Gate, Paging, Visit, fields};
use crate::model::units::format_size;
use crate::model::{
    APPROVE_SCOPE, Approval, ApprovalState, Caller, Digest, Entry, Error, Page, Reason, Result, clip, name_of,
};

/// What a person could be shown.
const MAX_REQUEST_BYTES: usize = 256 << 10;
/// Of one requester, that have neither expired nor been used.
const MAX_OPEN: u32 = 256;
const RETRY_HINT: Duration = Duration::from_secs(5);
/// In the audit log.
const ACTION: &str = "approval";

pub struct Approvals {
    /// Held from the reading of an approval to its change.
    turn: Arc<Mutex<()>>,
    /// Counts changes.
    changes: watch::Sender<i64>,
}

/// An approved request, which nobody else can use or deny while this lives.
pub struct Permission(Approval, Turn);

type Turn = OwnedMutexGuard<()>;

pub struct ApprovalWatch {
    gate: Arc<Gate>,
    visit: Visit,
    changes: watch::Receiver<i64>,
    /// The first change since the watch began, and the first that it has not looked at.
    news: i64,
    next: i64,
    ready: VecDeque<Approval>,
}

impl Approvals {
    pub fn new(last_change: i64) -> Self {
        Self { turn: Arc::default(), changes: watch::Sender::new(last_change) }
    }
}

impl Gate {
    /// Asks for one if need be.
    pub(super) async fn find_permission(
        &self,
        visit: &Visit,
        deed: &Deed,
        question: Question,
        arguments: String,
    ) -> Result<Permission> {
        let obstacle = match () {
            () if self.is_private => Some("a private daemon cannot hold it; use `sandboxd serve`".into()),
            () if !deed.can_wait => Some("an upload cannot be held for one".into()),
            () if arguments.len() > MAX_REQUEST_BYTES => {
                Some(format!("nobody can be shown over {}", format_size(MAX_REQUEST_BYTES as u64)))
            }
            () => None::<String>,
        };
        if let Some(obstacle) = obstacle {
            let problem = format!("this needs an approval ({}), and {obstacle}", question.reason);
            return Err(Error::new(Reason::PolicyDenied, problem).with("rule", question.rules));
        }
        // A session does not outlast its daemon, and an approval does.
        let run_id = if deed.server.is_empty() { &deed.place[..] } else { "" };
        let action = name_of(deed.action);
        let texts = [&action, run_id, &deed.server, &arguments, &question.rules].map(str::as_bytes);
        let fingerprint = Digest::of_parts(&[&texts[..], &[&deed.fingerprint.0, &deed.hidden.0]].concat());

        let turn = self.approvals.turn.clone().lock_owned().await;
        let approval = match self.store.open_approval(&visit.name, fingerprint).await? {
            Some(approval) => approval,
            None if deed.dry_run => {
                let problem = format!("this would need an approval: {}", question.reason);
                return Err(Error::new(Reason::ApprovalRequired, problem).with("rule", question.rules));
            }
            None => {
                let (now, ttl) =
                    (SystemTime::now(), self.config.get().policy.as_ref().map(|policy| policy.approval_ttl));
                let approval = Approval {
                    id: self.runs.new_id().to_string(),
                    state: ApprovalState::Pending,
                    requester: visit.name.clone(),
                    tenant: deed.tenant.clone(),
                    fingerprint,
                    action: deed.action,
                    target: visit.entry("").target,
                    run_id: run_id.into(),
                    request: arguments,
                    reason: question.reason,
                    create_time: now,
                    expire_time: now + ttl.unwrap_or_default(),
                    decider: String::new(),
                    comment: String::new(),
                };
                self.request_approval(turn, visit, &approval).await?;
                return Err(not_approved(approval, question.rules));
            }
        };
        match approval.state {
            ApprovalState::Approved => Ok(Permission(approval, turn)),
            _ => Err(not_approved(approval, question.rules)),
        }
    }

    async fn request_approval(&self, turn: Turn, visit: &Visit, approval: &Approval) -> Result<()> {
        if self.store.count_open_approvals(&approval.requester).await? >= MAX_OPEN {
            let problem = format!(
                "a caller can have {MAX_OPEN} approvals that are neither used nor expired; try again later"
            );
            return Err(Error::new(Reason::QuotaExceeded, problem)
                .with("limit", "approvals")
                .retry_after(RETRY_HINT));
        }
        self.audit
            .require(
                Entry { action: ACTION.into(), ..visit.entry("requested") }
                    .with("approval_id", approval.id.clone()),
            )
            .await?;
        self.store.trim_expired_approvals(&approval.requester, MAX_OPEN).await?;
        self.put_approval(turn, approval).await
    }

    pub(super) async fn use_permission(&self, Permission(approval, turn): Permission) -> Result<Approval> {
        self.put_approval(turn, &Approval { state: ApprovalState::Used, ..approval.clone() })
            .await
            .map(|()| approval)
    }

    /// Takes one as it was before it was used. If this fails, its requester has to ask again.
    pub(super) async fn restore_approval(&self, approval: Approval) {
        let turn = self.approvals.turn.clone().lock_owned().await;
        let _ = self.put_approval(turn, &approval).await;
    }

    pub async fn approval(&self, caller: &Caller, id: &str) -> Result<Approval> {
        let found = self
            .store
            .approval(id)
            .await?
            .filter(|found| caller.sight(APPROVE_SCOPE).covers(&found.tenant, &found.requester));
        found.ok_or_else(|| {
            Error::about(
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
            .list_approvals(&caller.sight(APPROVE_SCOPE), show_all, paging.position()?, paging.size()?)
            .await?)
    }

    pub fn watch_approvals(self: &Arc<Self>, visit: &Visit) -> ApprovalWatch {
        let changes = self.approvals.changes.subscribe();
        let news = *changes.borrow() + 1;
        ApprovalWatch {
            gate: self.clone(),
            visit: visit.clone(),
            changes,
            news,
            next: 0,
            ready: VecDeque::new(),
        }
    }

    /// `state` is approved or denied.
    pub async fn decide_approval(
        &self,
        visit: &Visit,
        id: &str,
        state: ApprovalState,
        comment: String,
    ) -> Result<Approval> {
        fields::name("comment", &comment)?;
        let turn = self.approvals.turn.clone().lock_owned().await;
        let approval = self.approval(visit, id).await?;
        visit.describe(|entry| {
            (entry.tenant, entry.run, entry.target) =
                (approval.tenant.clone(), approval.run_id.clone(), approval.target.clone());
            entry.detail.insert("approval_id".into(), id.into());
        });
        // Whoever else can see it has the scope, or is an admin.
        if approval.requester == visit.name {
            let problem = format!(
                "nobody can decide their own request; ask an admin, or someone with the scope `{APPROVE_SCOPE}`"
            );
            return Err(Error::new(Reason::MayNotApprove, problem));
        }
        let entry = Entry { action: ACTION.into(), ..visit.entry(&name_of(state)) };
        match (approval.state_now(), state) {
            (old, new) if old == new => return Ok(approval),
            (ApprovalState::Pending, ApprovalState::Approved) => self.audit.require(entry).await?,
            (ApprovalState::Pending | ApprovalState::Approved, ApprovalState::Denied) => {
                self.audit.note(entry)
            }
            (old, _) => {
                return Err(Error::new(
                    Reason::ApprovalClosed,
                    format!("approval {id} is {} already", name_of(old)),
                ));
            }
        }
        let approval = Approval { state, decider: visit.name.clone(), comment, ..approval };
        self.put_approval(turn, &approval).await.map(|()| approval)
    }

    async fn put_approval(&self, turn: Turn, approval: &Approval) -> Result<()> {
        let (store, changes, approval) =
            (self.store.clone(), self.approvals.changes.clone(), approval.clone());
        let change = *changes.borrow() + 1;
        // In a task of its own, so that a caller who leaves cannot end the turn before the change is made.
        let put = async move {
            let stored = store.put_approval(&approval, change).await;
            changes.send_replace(change);
            drop(turn);
            stored
        };
        Ok(tokio::spawn(put).await.map_err(anyhow::Error::from)??)
    }
}

impl ApprovalWatch {
    pub async fn next(&mut self) -> Result<Approval> {
        loop {
            if let Some(approval) = self.ready.pop_front() {
                return Ok(approval);
            }
            let latest =
                *self.changes.wait_for(|latest| *latest >= self.next).await.map_err(anyhow::Error::from)?;
            let sight = self.gate.identify_again(&self.visit)?.sight(APPROVE_SCOPE);
            let page = self.gate.store.changed_approvals(&sight, self.next, latest, self.news).await?;
            (self.ready, self.next) = (page.items.into(), page.next.unwrap_or(latest + 1));
        }
    }
}

fn not_approved(Approval { id, state, reason, decider, comment, .. }: Approval, rules: String) -> Error {
    let error = if state == ApprovalState::Denied {
        let comment = if comment.is_empty() { comment } else { format!(": {}", clip(&comment, 256)) };
        Error::new(Reason::ApprovalDenied, format!("{decider} has denied this request ({id}){comment}"))
    } else {
        let next = format!("Nothing was done. Once someone has approved {id}, send the same request again");
        Error::new(Reason::ApprovalRequired, format!("this needs an approval: {reason}. {next}"))
            .retry_after(RETRY_HINT)
    };
    error.with("approval_id", id).with("rule", rules)
}
