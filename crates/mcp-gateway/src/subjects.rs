//! The limits on the connections and requests of each user, which keep one user from crowding out others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use http::StatusCode;
use sandboxd_http_server::Connection;
use sandboxd_model::lock;
use sandboxd_model::units::format_size;
use sandboxd_parsers::jsonrpc::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::refusal::{Refusal, Result};

const MAX_CONNECTIONS: usize = 512;
const MAX_OPEN_REQUESTS: usize = 128;
/// The most bytes of request bodies that have not reached their servers yet.
const MAX_BODY_BYTES: usize = 64 << 20;
/// The most bytes of requests that have no answer yet. The sandbox tools keep those in the gateway's memory.
const MAX_UNANSWERED_BYTES: usize = 64 << 20;
/// What an unanswered request counts in addition to its text, so that small ones are limited too.
const REQUEST_OVERHEAD_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Subjects(Mutex<HashMap<String, Slots>>);

#[derive(Clone)]
pub struct Slots {
    connections: Arc<Semaphore>,
    requests: Arc<Semaphore>,
    pub body_bytes: Arc<Semaphore>,
    unanswered_bytes: Arc<Semaphore>,
}

impl Subjects {
    pub fn slots_of(&self, subject: &str) -> Slots {
        let new = || Slots {
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            requests: Semaphore::new(MAX_OPEN_REQUESTS).into(),
            body_bytes: Semaphore::new(MAX_BODY_BYTES).into(),
            unanswered_bytes: Semaphore::new(MAX_UNANSWERED_BYTES).into(),
        };
        lock(&self.0).entry(subject.into()).or_insert_with(new).clone()
    }

    /// Forgets the users who hold no slot. Each permit holds a reference to its semaphore.
    pub fn sweep(&self) {
        lock(&self.0).retain(|_, Slots { connections, requests, body_bytes, unanswered_bytes }| {
            [connections, requests, body_bytes, unanswered_bytes]
                .into_iter()
                .any(|slots| Arc::strong_count(slots) > 1)
        });
    }
}

impl Slots {
    pub fn admit(&self, connection: &Connection) -> Result<()> {
        connection.admit(&self.connections).map_err(|_| too_many(MAX_CONNECTIONS, "connections"))
    }

    /// Returns the permit that a request holds until its response has ended.
    pub fn open_request(&self) -> Result<OwnedSemaphorePermit> {
        self.requests.clone().try_acquire_owned().map_err(|_| too_many(MAX_OPEN_REQUESTS, "requests"))
    }

    /// Returns the permit that a request holds until it has an answer, even if its client disconnects.
    pub fn reserve_memory(&self, request: &Message) -> Result<OwnedSemaphorePermit> {
        let bytes = (request.size() + REQUEST_OVERHEAD_BYTES) as u32;
        self.unanswered_bytes.clone().try_acquire_many_owned(bytes).map_err(|_| {
            let limit = format_size(MAX_UNANSWERED_BYTES as u64);
            let message = format!("a user can have {limit} of unanswered requests; wait, or cancel some");
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, message)
        })
    }
}

fn too_many(limit: usize, what: &str) -> Refusal {
    Refusal::new(StatusCode::TOO_MANY_REQUESTS, format!("a user can have {limit} open {what}; end some"))
}
