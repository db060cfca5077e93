//! The table of sessions. It limits their number, and ends those that are idle.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::StatusCode;
use sandboxd_model::lock;
use tokio::time::Instant;

use crate::capacity::Capacity;
use crate::refusal::{Refusal, Result};
use crate::resource::Resource;
use crate::servers::Servers;
use crate::session::{Session, Usage};

/// A session must have been unused for this long before a new one can take its place.
const MIN_UNUSED_TIME: Duration = Duration::from_secs(2);
/// How long the end of a shared session is remembered, and for how many of them.
const LOSS_MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_LOSSES: usize = 65_536;

#[derive(Clone, Copy)]
pub struct SessionLimits {
    pub max: usize,
    pub max_per_subject: usize,
    pub idle_timeout: Duration,
}

/// The user and the resource that a session is for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Owner {
    pub subject: String,
    pub resource: Resource,
}

pub struct Sessions {
    capacity: Arc<Capacity>,
    limits: SessionLimits,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// The sessions by their owner and their id, so an id is of no use to another user or at another URL. A
    /// shared session has no id.
    open: HashMap<(Owner, Option<String>), Arc<Session>>,
    /// When each owner's shared session ended, if tools had been called in it and no client knows yet.
    losses: HashMap<Owner, Instant>,
}

impl Sessions {
    pub fn new(servers: Arc<dyn Servers>, limits: SessionLimits) -> Self {
        Self {
            capacity: Capacity::new(servers, limits.max_per_subject).into(),
            limits,
            table: Mutex::default(),
        }
    }

    /// Starts a session for one client, and returns it with its id.
    pub fn start(&self, owner: &Owner) -> Result<(String, Arc<Session>)> {
        let id = BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 24]>());
        let session = self.insert(&mut lock(&self.table), owner, Some(id.clone()))?;
        Ok((id, session))
    }

    pub fn find(&self, owner: &Owner, id: &str) -> Result<Arc<Session>> {
        lock(&self.table).find(owner, Some(id.into())).ok_or_else(|| {
            Refusal::new(
                StatusCode::NOT_FOUND,
                "the session has ended or is unknown; send `initialize` again",
            )
        })
    }

    /// Returns the session that the owner's stateless clients share, and starts it if necessary.
    pub fn shared(&self, owner: &Owner) -> Result<Arc<Session>> {
        let mut table = lock(&self.table);
        table.find(owner, None).map_or_else(|| self.insert(&mut table, owner, None), Ok)
    }

    /// Returns, only once, whether an earlier shared session has ended after it was used.
    pub fn take_loss(&self, owner: &Owner) -> bool {
        lock(&self.table).losses.remove(owner).is_some()
    }

    fn insert(&self, table: &mut Table, owner: &Owner, id: Option<String>) -> Result<Arc<Session>> {
        table.remove_ended();
        let own = || table.open.values().filter(|session| session.owner.subject == owner.subject);
        let SessionLimits { max, max_per_subject, .. } = self.limits;
        let refusal = if own().count() >= max_per_subject {
            let message = format!("a user can have {max_per_subject} sessions; end one");
            Some(Refusal::new(StatusCode::TOO_MANY_REQUESTS, message))
        } else {
            let message = "the gateway has as many sessions as it allows";
            (table.open.len() >= max).then(|| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message))
        };
        if let Some(refusal) = refusal {
            let candidates = own().filter(|session| is_replaceable(session.usage()));
            let oldest = candidates.min_by_key(|session| session.usage().last_used).ok_or(refusal)?;
            oldest.end("a new session has replaced this one");
            table.remove_ended();
        }
        let session = Session::start(self.capacity.clone(), owner.clone(), id.is_none());
        table.open.insert((owner.clone(), id), session.clone());
        Ok(session)
    }

    /// Ends every session, and returns once their servers have stopped.
    pub async fn end_all(&self) {
        while self.capacity.has_servers() {
            lock(&self.table).open.values().for_each(|session| session.end("the gateway is stopping"));
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub fn sweep(&self) {
        self.capacity.sweep();
        let mut table = lock(&self.table);
        let idle = table.open.values().filter(|session| is_idle(session.usage(), self.limits.idle_timeout));
        idle.for_each(|session| session.end("the session was idle"));
        table.remove_ended();
        table.losses.retain(|_, time| time.elapsed() < LOSS_MEMORY);
    }
}

impl Table {
    fn find(&self, owner: &Owner, id: Option<String>) -> Option<Arc<Session>> {
        let session = self.open.get(&(owner.clone(), id)).filter(|session| !session.has_ended())?;
        session.mark_used();
        Some(session.clone())
    }

    fn remove_ended(&mut self) {
        for ((owner, id), session) in self.open.extract_if(|_, session| session.has_ended()) {
            if id.is_none() && session.usage().has_called_tool && self.losses.len() < MAX_LOSSES {
                self.losses.insert(owner, Instant::now());
            }
        }
    }
}

fn is_idle(usage: Usage, time: Duration) -> bool {
    usage.open_exchanges == 0 && usage.last_used.elapsed() >= time
}

/// Returns whether a session can end early. Many clients exit without ending their session, and that must
/// not lock their user out. A client that has closed its standalone stream has left.
fn is_replaceable(usage: Usage) -> bool {
    is_idle(usage, MIN_UNUSED_TIME) && (!usage.has_called_tool || usage.had_standalone_stream)
}
