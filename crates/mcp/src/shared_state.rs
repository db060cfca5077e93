//! The state that a session shares with each instance of its server, and with the checks of its requests.
//! `session` creates it. It outlives restarts, and refers to no instance.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use super::client_setup::ClientSetup;
use super::filtering::SessionFilter;
use super::launch::Launch;
use super::log::SessionLog;
use super::pin::Pin;
use super::position::Position;
use super::queue;
use super::services::Services;
use sandboxd_model::{Result, lock};

/// A line for a relayed client, and how far the server's output had been read when the line was queued.
pub type ClientLine = (Bytes, Position);

/// The part of a session that stays the same when its server is restarted.
pub struct SharedState {
    pub services: Arc<Services>,
    pub launch: Launch,
    pub log: Arc<SessionLog>,
    pub filter: Arc<SessionFilter>,
    pub setup: Mutex<ClientSetup>,
    pub activity: Activity,
    /// How far the output of the latest instance has been read.
    pub position: Mutex<Position>,
    /// Notified when something changes that the session's record holds.
    pub changed: Notify,
    /// Canceled when the daemon is about to exit and leaves the session to the next daemon.
    pub suspended: CancellationToken,
    /// The queue of lines for the relayed client. It is `None` in a session of typed calls.
    client: Option<queue::Sender<ClientLine>>,
}

impl SharedState {
    pub fn new(
        services: Arc<Services>,
        launch: Launch,
        log: Arc<SessionLog>,
        client: Option<queue::Sender<ClientLine>>,
    ) -> Self {
        Self {
            services,
            launch,
            filter: log.filter.clone(),
            log,
            setup: Mutex::default(),
            activity: Activity::new(),
            position: Mutex::default(),
            changed: Notify::new(),
            suspended: CancellationToken::new(),
            client,
        }
    }

    /// Awaits `work`, which stops for good if the session is suspended.
    pub async fn unless_suspended<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        match self.suspended.run_until_cancelled(&mut work).await {
            Some(outcome) => outcome,
            // The work is kept, because dropping it could cancel a request that the next daemon will finish.
            None => std::future::pending().await,
        }
    }

    /// Returns the pin that applies to the session, if there is one.
    pub async fn pin(&self) -> Result<Option<Pin>> {
        if self.launch.is_inspection { Ok(None) } else { self.services.store.pin(&self.launch.name).await }
    }

    pub fn has_client(&self) -> bool {
        self.client.is_some()
    }

    /// Queues a line for the relayed client. Returns whether the session has such a client.
    pub async fn send_to_client(&self, line: Bytes) -> bool {
        if let Some(client) = &self.client {
            let position = *lock(&self.position);
            client.send(line.len(), (line, position)).await;
        }
        self.has_client()
    }

    /// Waits until the queue to the relayed client has space.
    pub async fn wait_for_client_capacity(&self) {
        if let Some(client) = &self.client {
            client.wait_for_capacity().await;
        }
    }

    pub fn try_send_to_client(&self, line: Bytes) {
        if let Some(client) = &self.client {
            client.try_send(line.len(), (line, *lock(&self.position)));
        }
    }
}
