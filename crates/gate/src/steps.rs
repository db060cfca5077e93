//! Remembers which marks each step of a caller has used, across all of its servers and sessions, for the
//! policy's `step_marks`. A step stands for what one model has in its context.
//!
//! The requests of a caller and subject that name no step all belong to one step. sandboxd cannot see where a
//! conversation ends, so that step keeps its marks while any session that used one is open, and for
//! `step_ttl` after that.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use sandboxd_config::LiveConfig;
use sandboxd_mcp::Servers;
use sandboxd_model::{AuditEntry, Digest, Error, Mark, Marks, Reason, Result, lock};
use sandboxd_store::Store;

/// A step with a label keeps its marks at least this long after its last marked request.
const MIN_LABELLED_TTL: Duration = Duration::from_secs(24 * 3600);
const MAX_STEPS_PER_CALLER: usize = 100_000;
/// A step's stored `last_use` is behind by no more than this.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// The steps of all callers.
pub struct Steps {
    config: LiveConfig,
    store: Store,
    servers: Arc<Servers>,
    by_caller: Mutex<HashMap<String, HashMap<Digest, Step>>>,
    /// Held while the store is changed, so that an older record never replaces a newer one.
    writing: tokio::sync::Mutex<()>,
}

struct Step {
    record: Record,
    /// The record as it was last stored.
    stored: Option<Record>,
    /// How many requests that are not yet admitted have each mark.
    reserved: BTreeMap<Mark, usize>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    id: Digest,
    caller: String,
    has_label: bool,
    marks: Marks,
    /// The sessions that keep a step without a label alive.
    sessions: BTreeSet<String>,
    last_use: SystemTime,
}

/// A request's marks, which count for its step until this is dropped or confirmed. Requests that are made in
/// parallel therefore see each other, and a request that is refused leaves no mark.
pub struct Reservation {
    steps: Arc<Steps>,
    caller: String,
    id: Digest,
    session: String,
    marks: Marks,
}

impl Steps {
    pub async fn open(config: LiveConfig, store: Store, servers: Arc<Servers>) -> Result<Arc<Self>> {
        let mut by_caller = HashMap::<_, HashMap<_, _>>::new();
        for stored in store.steps::<Record>().await? {
            let last_use = SystemTime::now().min(stored.last_use + SAVE_INTERVAL);
            let step = Step {
                record: Record { last_use, ..stored.clone() },
                stored: Some(stored),
                reserved: BTreeMap::new(),
            };
            by_caller.entry(step.record.caller.clone()).or_default().insert(step.record.id, step);
        }
        Ok(Arc::new(Self {
            config,
            store,
            servers,
            by_caller: by_caller.into(),
            writing: Default::default(),
        }))
    }

    /// Returns the marks that the step of `request` has used, and adds `marks` to them if there are any.
    ///
    /// A mark that another request has only reserved counts as used, unless this request has it too. The
    /// other request may yet be refused, and this one would then be the first with that mark.
    pub fn reserve(
        self: &Arc<Self>,
        request: &AuditEntry,
        subject: &str,
        marks: &Marks,
    ) -> Result<(Marks, Option<Reservation>)> {
        let AuditEntry { caller, step: label, session, .. } = request;
        let id = Digest::sha256_parts(&[caller, subject, label].map(str::as_bytes));
        let mut by_caller = lock(&self.by_caller);
        let known = by_caller.get(caller).and_then(|steps| steps.get(&id));
        let mut used = Marks::new();
        if let Some(Step { record, reserved, .. }) = known {
            used.extend(record.marks.iter().chain(reserved.keys().filter(|mark| !marks.contains(*mark))));
        }
        if marks.is_empty() {
            return Ok((used, None));
        }
        let steps = by_caller.entry(caller.clone()).or_default();
        if steps.len() >= MAX_STEPS_PER_CALLER && !steps.contains_key(&id) {
            let problem =
                format!("a caller can have {MAX_STEPS_PER_CALLER} steps with marks; try again later");
            return Err(Error::new(Reason::QuotaExceeded, problem).with("limit", "steps"));
        }
        let step = steps.entry(id).or_insert_with(|| {
            let (caller, has_label, last_use) = (caller.clone(), !label.is_empty(), SystemTime::now());
            let record =
                Record { id, caller, has_label, marks: Marks::new(), sessions: BTreeSet::new(), last_use };
            Step { record, stored: None, reserved: BTreeMap::new() }
        });
        marks.iter().for_each(|mark| *step.reserved.entry(*mark).or_default() += 1);
        let (steps, caller, session, marks) = (self.clone(), caller.clone(), session.clone(), marks.clone());
        Ok((used, Some(Reservation { steps, caller, id, session, marks })))
    }

    /// Keeps alive the steps whose sessions are open, and forgets those that have expired.
    pub async fn expire(&self) -> Result<()> {
        let (now, ttl) = (SystemTime::now(), self.config.get().step_ttl);
        let (mut expired, mut stale) = (Vec::new(), Vec::new());
        let writing = self.writing.lock().await;
        lock(&self.by_caller).retain(|caller, steps| {
            steps.retain(|id, Step { record, stored, reserved }| {
                if record.sessions.iter().any(|session| self.servers.is_open(session)) {
                    record.last_use = now;
                }
                let ttl = if record.has_label { ttl.max(MIN_LABELLED_TTL) } else { ttl };
                let is_kept =
                    !reserved.is_empty() || (!record.marks.is_empty() && now < record.last_use + ttl);
                match stored {
                    Some(_) if !is_kept => expired.push(*id),
                    Some(stored) if record.last_use > stored.last_use + SAVE_INTERVAL => {
                        stale.push((caller.clone(), *id))
                    }
                    _ => {}
                }
                is_kept
            });
            !steps.is_empty()
        });
        if !expired.is_empty() {
            self.store.delete_steps(expired).await?;
        }
        drop(writing);
        for (caller, id) in stale {
            self.save(&caller, id).await?;
        }
        Ok(())
    }

    async fn save(&self, caller: &str, id: Digest) -> Result<()> {
        let _writing = self.writing.lock().await;
        let Some(record) = self.with_step(caller, id, |step| step.record.clone()) else { return Ok(()) };
        self.store.put_step(id, &record).await?;
        self.with_step(caller, id, |step| step.stored = Some(record));
        Ok(())
    }

    fn with_step<T>(&self, caller: &str, id: Digest, act: impl FnOnce(&mut Step) -> T) -> Option<T> {
        lock(&self.by_caller).get_mut(caller)?.get_mut(&id).map(act)
    }
}

impl Reservation {
    /// Makes the marks last. They are stored before this returns, so call it before the request is sent.
    pub async fn confirm(self) -> Result<()> {
        let is_stored = self.steps.with_step(&self.caller, self.id, |Step { record, stored, .. }| {
            record.marks.extend(&self.marks);
            record.last_use = SystemTime::now();
            if !record.has_label && !record.sessions.contains(&self.session) {
                record.sessions.retain(|session| self.steps.servers.is_open(session));
                record.sessions.insert(self.session.clone());
            }
            stored
                .as_ref()
                .is_some_and(|stored| stored.marks == record.marks && stored.sessions == record.sessions)
        });
        if is_stored == Some(true) { Ok(()) } else { self.steps.save(&self.caller, self.id).await }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.steps.with_step(&self.caller, self.id, |step| {
            step.reserved.retain(|mark, count| {
                *count -= usize::from(self.marks.contains(mark));
                *count > 0
            })
        });
    }
}
