//! Applies an entry's content filters to a session's messages. docs/mcp-filters.md describes the behaviour,
//! and the `filters` crate does the matching.
//!
//! `results` filters what the server sends, and `arguments` what the client sends. `notice` tells the client
//! what was changed. Every check reads the current config, so that a reload applies to open sessions.
//! `output_schemas` keeps clients from refusing a redacted result, and `scan_limit` slows a flood down.

mod arguments;
mod notice;
mod output_schemas;
mod results;
mod scan_limit;

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::json;

pub use self::arguments::{FilteredArguments, RequestKind};
pub use self::results::AnswerSource;
use self::scan_limit::ScanLimit;
use super::Servers;
use super::launch::Launch;
use sandboxd_config::{LiveConfig, McpEntry};
use sandboxd_filters::Counts;
use sandboxd_model::{
    AuditEntry, Digest, Error, Filter, FilterAction, FilterActions, Reason, Result, variant_name,
};
use sandboxd_parsers::jsonrpc::Message;

/// A longer text is scanned in `block_in_place`, because the scan would hold up the thread's other tasks.
const MAX_INLINE_BYTES: usize = 8 << 10;

/// What the filters need from the gate.
#[async_trait]
pub trait FilterGate: Send + Sync {
    /// Audits a match. If `can_flood` is set, no limit on calls restrains how often it can happen.
    fn audit(&self, entry: AuditEntry, can_flood: bool);

    /// Keeps an answer until a person has approved it. Returns an earlier answer to the same request if that
    /// one has been approved, and otherwise the error that tells the client what to do.
    async fn hold(&self, answer: HeldAnswer) -> Result<Message>;
}

/// An answer that a filter with the action `ask` has matched.
pub struct HeldAnswer {
    /// The result of [`SessionFilter::request_id`].
    pub request_id: Digest,
    /// The audit entry of the request.
    pub entry: AuditEntry,
    /// The answer, after the filters that redact.
    pub message: Message,
    /// The JSON that an approver sees. It has no credentials.
    pub shown: String,
    pub matches: FilterMatches,
    /// Whether the request had no effects, so that one held answer serves for all of its repeats.
    pub is_read: bool,
}

/// The filters that have matched, in the words of an error or an approval.
#[derive(Clone)]
pub struct FilterMatches {
    /// The names of the filters, separated by commas. Each starts with `filter:`.
    pub rules: String,
    /// A phrase such as "1 credential and 2 email addresses".
    pub description: String,
}

/// The content filters of one caller's use of one server.
pub struct SessionFilter {
    config: LiveConfig,
    gate: Arc<dyn FilterGate>,
    server: String,
    /// The entry that applies if the server has been removed from the config.
    last_entry: Arc<McpEntry>,
    /// An admin who pins a server must see what it really says, so that session has no filters.
    is_off: bool,
    /// Covers the subject and the variables, for which the same request can have another answer.
    launch_digest: Digest,
    /// What the audit records say if no request of the client caused them.
    session_entry: AuditEntry,
    scan_limit: ScanLimit,
}

impl SessionFilter {
    fn new(config: LiveConfig, gate: Arc<dyn FilterGate>, launch: &Launch) -> Self {
        let mut session_entry = AuditEntry {
            caller: launch.caller.name.clone(),
            tenant: launch.spec.tenant.clone(),
            session: launch.session_id.clone(),
            target: launch.name.clone(),
            ..AuditEntry::default()
        };
        if !launch.subject.is_empty() {
            session_entry = session_entry.with("subject", launch.subject.clone());
        }
        Self {
            config,
            gate,
            server: launch.name.clone(),
            last_entry: launch.entry.clone(),
            is_off: launch.is_inspection,
            launch_digest: launch.request_digest(),
            session_entry,
            scan_limit: ScanLimit::default(),
        }
    }

    /// Returns the filters for an answer that is stored under a key, and whose session has ended.
    pub fn without_session(config: LiveConfig, gate: Arc<dyn FilterGate>, server: &str) -> Option<Self> {
        let last_entry = config.get().mcp.get(server)?.clone();
        let (launch_digest, session_entry) = Default::default();
        Some(Self {
            config,
            gate,
            server: server.into(),
            last_entry,
            is_off: false,
            launch_digest,
            session_entry,
            scan_limit: ScanLimit::default(),
        })
    }

    /// Returns the server's entry in the current config.
    pub fn entry(&self) -> Arc<McpEntry> {
        self.config.get().mcp.get(&self.server).unwrap_or(&self.last_entry).clone()
    }

    /// Returns the entry if it filters results.
    fn entry_with_result_filters(&self) -> Option<Arc<McpEntry>> {
        Some(self.entry()).filter(|entry| !self.is_off && !entry.filters.results.is_empty())
    }

    pub(super) fn filters_results(&self) -> bool {
        self.entry_with_result_filters().is_some()
    }

    /// Waits until more of the server's output may be read, if its scans have taken too much time.
    pub(super) async fn wait_for_scan_limit(&self) {
        self.scan_limit.wait().await;
    }

    /// Identifies a request and its repeats, given its audit entry, whose `arguments` is its fingerprint.
    pub fn request_id(&self, entry: &AuditEntry) -> Digest {
        let detail = |name| entry.detail.get(name).and_then(|text| text.as_str()).map(str::as_bytes);
        // A repeat under a key needs no session, so its launch may be unknown.
        let by_key =
            detail("key").map(|key| Digest::sha256_parts(&[key, detail("subject").unwrap_or_default()]));
        let scope = by_key.unwrap_or(self.launch_digest);
        let fingerprint = entry.arguments.unwrap_or_default();
        Digest::sha256_parts(&[
            b"result",
            entry.caller.as_bytes(),
            self.server.as_bytes(),
            &scope.0,
            &fingerprint.0,
        ])
    }

    /// Audits the matches in `place`, by their filters and counts alone. `request` is the audit entry of the
    /// request that they belong to, if there is one.
    fn audit(&self, request: Option<&AuditEntry>, place: &str, action: FilterAction, counts: &Counts) {
        let outcome = match action {
            FilterAction::Redact => "redacted",
            FilterAction::Ask => "held",
            FilterAction::Block => "blocked",
        };
        // Only a tool call that was admitted has been charged to the caller's limits.
        let can_flood = request.is_none_or(|entry| entry.outcome != "started");
        let entry = AuditEntry { action: "filter".into(), ..request.unwrap_or(&self.session_entry).clone() };
        self.gate
            .audit(entry.with_outcome(outcome).with("in", place).with("filters", json!(counts)), can_flood);
    }
}

impl FilterMatches {
    fn new(counts: &Counts) -> Self {
        let rules: Vec<_> = counts.keys().map(|filter| format!("filter:{}", variant_name(filter))).collect();
        Self { rules: rules.join(", "), description: sandboxd_filters::describe(counts) }
    }

    fn blocked(self, message: impl FnOnce(&str) -> String) -> Error {
        Error::new(Reason::ContentBlocked, message(&self.description)).with("rule", self.rules)
    }
}

impl Servers {
    /// Connects the filters to the gate. No session can be opened before this.
    pub fn set_filter_gate(&self, gate: Arc<dyn FilterGate>) {
        self.filter_gate.get_or_init(|| gate);
    }

    pub(super) fn filter_for(&self, launch: &Launch) -> Result<Arc<SessionFilter>> {
        let gate = self.filter_gate.get().ok_or_else(|| Error::new(Reason::Internal, "there is no gate"))?;
        Ok(SessionFilter::new(self.services.config.clone(), gate.clone(), launch).into())
    }
}

/// Returns the counts of the filters whose action is `action`.
fn with_action(counts: &Counts, filters: &FilterActions, action: FilterAction) -> Counts {
    let has_action = |(filter, _): &(Filter, usize)| filters.get(filter) == Some(&action);
    counts.clone().into_iter().filter(has_action).collect()
}

fn run_cpu_bound<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes <= MAX_INLINE_BYTES { work() } else { tokio::task::block_in_place(work) }
}
