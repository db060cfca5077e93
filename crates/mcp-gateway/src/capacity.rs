//! Starts the servers of sessions, and shares the host's capacity between users.
//!
//! The daemon sees the gateway as one caller, and the host may have room for fewer Runs than one user may
//! have sessions. So if the host is full and one user has most of the gateway's Runs, one of that user's
//! sessions ends to make room for another user.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use http::StatusCode;
use sandboxd_model::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::refusal::{Refusal, Result};
use crate::servers::{Channels, ConnectError, Servers};
use crate::session::Session;

const MAX_LARGE_LINES: usize = 2;
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// These attempts last longer than a server can take to stop.
const MAX_ATTEMPTS: u32 = 20;

pub struct Capacity {
    servers: Arc<dyn Servers>,
    max_per_subject: usize,
    users: Mutex<HashMap<String, User>>,
}

struct User {
    /// Each server holds a permit until it has stopped, which can be well after its session has ended.
    slots: Arc<Semaphore>,
    /// Each large message from the user's servers holds a permit until it has been sent.
    large_lines: Arc<Semaphore>,
    /// The sessions whose servers have started.
    sessions: Vec<Weak<Session>>,
    /// Another user holds a clone while waiting for the room that one of this user's sessions has given up.
    waiters: Arc<()>,
}

impl User {
    fn open_sessions(&self) -> impl Iterator<Item = Arc<Session>> {
        self.sessions.iter().filter_map(Weak::upgrade).filter(|session| !session.has_ended())
    }
}

impl Capacity {
    pub fn new(servers: Arc<dyn Servers>, max_per_subject: usize) -> Self {
        Self { servers, max_per_subject, users: Mutex::default() }
    }

    /// Starts the server of `session`. The permit must be kept until the server has stopped.
    pub async fn connect(&self, session: &Arc<Session>) -> Result<(Channels, OwnedSemaphorePermit)> {
        let (subject, resource) = (&session.owner.subject, &session.owner.resource);
        let (slots, large_lines) =
            self.with_user(subject, |user| (user.slots.clone(), user.large_lines.clone()));
        let slot = session.ending.run_until_cancelled(slots.acquire_owned()).await.and_then(Result::ok);
        let slot = slot.ok_or_else(|| Refusal::outcome_unknown("the session has ended"))?;
        let (mut attempts, mut waiter) = (0, None);
        loop {
            if self.with_user(subject, |user| Arc::strong_count(&user.waiters) > 1) {
                let message = "the host is full, and you have more sessions than other users; end one";
                return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, message));
            }
            attempts += 1;
            let error = match self.servers.connect(resource, subject, large_lines.clone()).await {
                Ok(channels) => {
                    self.with_user(subject, |user| user.sessions.push(Arc::downgrade(session)));
                    return Ok((channels, slot));
                }
                Err(error) => error,
            };
            if !matches!(error, ConnectError::Full(_)) || attempts == MAX_ATTEMPTS || session.has_ended() {
                return Err(to_refusal(error));
            } else if waiter.is_none() {
                let excess = self.find_excess_session(subject).ok_or_else(|| to_refusal(error))?;
                // The first attempt may have failed only because some server was still stopping.
                if attempts > 1 {
                    waiter = Some(self.with_user(&excess.owner.subject, |user| user.waiters.clone()));
                    excess.end("the host is full, and another user needed room for a session");
                }
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Returns the session that should make room for `subject`, if another user would otherwise have more
    /// than half of all Runs. It is the one whose end is least likely to lose work.
    fn find_excess_session(&self, subject: &str) -> Option<Arc<Session>> {
        let users = lock(&self.users);
        let total = 1 + users.values().flat_map(User::open_sessions).count();
        let mut others = users.iter().filter(|(name, _)| *name != subject).map(|(_, user)| user);
        others.find(|user| 2 * user.open_sessions().count() > total)?.open_sessions().min_by_key(|session| {
            let usage = session.usage();
            (usage.has_called_tool, usage.open_exchanges > 0, usage.last_used)
        })
    }

    fn with_user<T>(&self, subject: &str, act: impl FnOnce(&mut User) -> T) -> T {
        let new = || User {
            slots: Semaphore::new(self.max_per_subject).into(),
            large_lines: Semaphore::new(MAX_LARGE_LINES).into(),
            sessions: Vec::new(),
            waiters: Arc::default(),
        };
        act(lock(&self.users).entry(subject.into()).or_insert_with(new))
    }

    pub fn has_servers(&self) -> bool {
        self.sweep();
        !lock(&self.users).is_empty()
    }

    /// Forgets the users who have no server. Each permit holds a reference to its semaphore.
    pub fn sweep(&self) {
        lock(&self.users).retain(|_, user| {
            user.sessions.retain(|session| session.strong_count() > 0);
            Arc::strong_count(&user.slots) > 1 || Arc::strong_count(&user.waiters) > 1
        });
    }
}

fn to_refusal(error: ConnectError) -> Refusal {
    let (status, why) = match error {
        ConnectError::NotFound => (StatusCode::NOT_FOUND, "the gateway may use no entry of that name".into()),
        ConnectError::Full(why) | ConnectError::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
        ConnectError::Failed(why) => (StatusCode::BAD_GATEWAY, why),
    };
    Refusal::new(status, format!("the server cannot start: {why}"))
}
