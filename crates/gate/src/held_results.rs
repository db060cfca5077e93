//! Holds the answers that a content filter lets through only with an approval. The request has already run,
//! so its repeat gets the held answer, and is not sent to the server again.
//!
//! An answer stays in memory, because it may contain a credential. After a restart of the daemon, its
//! approval still shows that the request has run, and the first repeat is told that the answer is lost.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::approvals::{ApprovalRequest, Approvals, Decision};
use super::policy::ApprovalRequirement;
use super::rate_limited_audit::RateLimitedAudit;
use sandboxd_audit::Audit;
use sandboxd_mcp::{FilterGate, HeldAnswer, Message};
use sandboxd_model::units::format_size;
use sandboxd_model::{Action, AuditEntry, Digest, Error, Reason, Result};
use sandboxd_store::Store;

/// The most bytes of answers that are held for one caller.
const MAX_BYTES_PER_CALLER: usize = 64 << 20;
/// The bytes that each answer counts for in addition to its text, which also limits the number of answers.
const ANSWER_OVERHEAD_BYTES: usize = 4 << 10;

/// The held answers of all callers. It is also how the filters reach the audit log.
pub struct HeldResults {
    approvals: Arc<Approvals>,
    audit: Audit,
    rate_limited_audit: Arc<RateLimitedAudit>,
    /// The key is also the fingerprint of the approval.
    by_request: Mutex<HashMap<Digest, Held>>,
    /// Lets a call skip the lock, which is held while an approval is stored.
    holds_any: AtomicBool,
}

/// The answers to one request. There are several if identical calls ran in parallel, and none if a restart
/// has lost them. The approval is for the first.
struct Held {
    answers: VecDeque<HeldAnswer>,
    expire_time: SystemTime,
}

impl HeldResults {
    pub async fn open(
        store: &Store,
        approvals: Arc<Approvals>,
        audit: Audit,
        rate_limited_audit: Arc<RateLimitedAudit>,
    ) -> Result<Arc<Self>> {
        let lost =
            store.open_result_approvals().await?.into_iter().filter(|it| it.expire_time > SystemTime::now());
        let by_request: HashMap<_, _> = lost
            .map(|it| (it.fingerprint, Held { answers: VecDeque::new(), expire_time: it.expire_time }))
            .collect();
        let holds_any = (!by_request.is_empty()).into();
        Ok(Arc::new(Self { approvals, audit, rate_limited_audit, by_request: by_request.into(), holds_any }))
    }

    pub fn holds_any(&self) -> bool {
        self.holds_any.load(Relaxed)
    }

    /// Answers the repeat of a tool call whose answer is held. Returns `None` if none is.
    pub async fn release(&self, request_id: Digest, repeat: &AuditEntry) -> Result<Option<Message>> {
        let mut by_request = self.by_request.lock().await;
        self.drop_expired_from(&mut by_request);
        match by_request.get(&request_id) {
            None => Ok(None),
            Some(held) if held.answers.is_empty() => {
                self.approvals.withdraw(&repeat.caller, request_id).await?;
                by_request.remove(&request_id);
                let problem = "This call has already run. Its result was held for an approval, and was lost \
                               when sandboxd restarted. Sending the call again without a key would run it \
                               again.";
                Err(Error::new(Reason::ContentBlocked, problem))
            }
            Some(_) => self.release_first(&mut by_request, request_id, repeat).await.map(Some),
        }
    }

    /// Returns the request's first answer if it has been approved. Otherwise this fails, after it has asked
    /// for an approval if there was none.
    async fn release_first(
        &self,
        by_request: &mut HashMap<Digest, Held>,
        request_id: Digest,
        entry: &AuditEntry,
    ) -> Result<Message> {
        let missing = || Error::new(Reason::Internal, "the held result is missing");
        let held = by_request.get_mut(&request_id).ok_or_else(missing)?;
        let HeldAnswer { shown, matches, .. } = held.answers.front().ok_or_else(missing)?;
        let reason = format!("The result has {}", matches.description);
        let request = ApprovalRequest {
            entry: entry.clone(),
            fingerprint: request_id,
            action: Action::CallTool,
            run_id: String::new(),
            shown: shown.clone(),
            requirement: ApprovalRequirement { rules: matches.rules.clone(), reason },
            is_for_result: true,
            dry_run: false,
        };
        let approved = match self.approvals.find_or_request(request).await? {
            Decision::Approved(approved) => approved,
            Decision::NotApproved(approval) => {
                held.expire_time = approval.expire_time;
                return Err(super::approvals::result_not_approved(approval, matches.rules.clone()));
            }
        };
        let approval = self.approvals.use_approval(approved).await?;
        let record = AuditEntry { action: "filter".into(), ..entry.clone() }.with_outcome("released");
        self.audit.enqueue(record.with("in", "result").with("approval_id", approval.id));
        let answer = held.answers.pop_front().ok_or_else(missing)?;
        if held.answers.is_empty() {
            by_request.remove(&request_id);
        }
        Ok(answer.message)
    }

    pub async fn drop_expired(&self) {
        self.drop_expired_from(&mut *self.by_request.lock().await);
    }

    fn drop_expired_from(&self, by_request: &mut HashMap<Digest, Held>) {
        by_request.retain(|_, held| held.expire_time > SystemTime::now());
        self.holds_any.store(!by_request.is_empty(), Relaxed);
    }
}

#[async_trait]
impl FilterGate for HeldResults {
    fn audit(&self, entry: AuditEntry, can_flood: bool) {
        if can_flood { self.rate_limited_audit.add(entry) } else { self.audit.enqueue(entry) }
    }

    async fn hold(&self, answer: HeldAnswer) -> Result<Message> {
        let (request_id, entry) = (answer.request_id, answer.entry.clone());
        let (description, rules) = (answer.matches.description.clone(), answer.matches.rules.clone());
        let cannot_hold = |why: &str| {
            let problem = format!(
                "The request has run, but its result has {description}, which needs an approval, and {why}."
            );
            Error::new(Reason::ContentBlocked, problem).with("rule", &rules)
        };
        if let Some(why) = self.approvals.why_unavailable() {
            return Err(cannot_hold(why));
        }
        let mut by_request = self.by_request.lock().await;
        self.drop_expired_from(&mut by_request);
        let is_first = by_request.get(&request_id).is_none_or(|held| held.answers.is_empty());
        if is_first || !answer.is_read {
            let own = by_request
                .values()
                .flat_map(|held| &held.answers)
                .filter(|it| it.entry.caller == entry.caller);
            let size = |it: &HeldAnswer| it.message.size() + it.shown.len() + ANSWER_OVERHEAD_BYTES;
            if own.chain([&answer]).map(size).sum::<usize>() > MAX_BYTES_PER_CALLER {
                let limit = format_size(MAX_BYTES_PER_CALLER as u64);
                return Err(cannot_hold(&format!(
                    "no more than {limit} of results can be held for one caller"
                )));
            }
            if is_first {
                // An approval that is left from a lost answer was given for other content.
                self.approvals.withdraw(&entry.caller, request_id).await?;
            }
            let held = Held { answers: VecDeque::new(), expire_time: self.approvals.next_expire_time() };
            by_request.entry(request_id).or_insert(held).answers.push_back(answer);
            self.holds_any.store(true, Relaxed);
        }
        self.release_first(&mut by_request, request_id, &entry).await.map_err(|error| match error.reason {
            Reason::ApprovalRequired | Reason::ApprovalDenied => error,
            _ => cannot_hold(&format!("none could be requested: {}", error.message)),
        })
    }
}
