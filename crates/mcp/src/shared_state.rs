//! The state that a session shares with each instance of its server, and with the checks of its requests.
//! `session` creates it. It outlives restarts, and refers to no instance.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::activity::Activity;
use super::client_setup::ClientSetup;
use super::launch::Launch;
use super::log::SessionLog;
use super::pin::Pin;
use super::queue;
use super::services::Services;
use sandboxd_model::Result;

/// The part of a session that stays the same when its server is restarted.
pub struct SharedState {
    pub services: Arc<Services>,
    pub launch: Launch,
    pub log: Arc<SessionLog>,
    pub setup: Mutex<ClientSetup>,
    pub activity: Activity,
    /// The queue of lines for the relayed client. It is `None` in a session of typed calls.
    client: Option<queue::Sender<Bytes>>,
}

impl SharedState {
    pub fn new(
        services: Arc<Services>,
        launch: Launch,
        log: Arc<SessionLog>,
        client: Option<queue::Sender<Bytes>>,
    ) -> Self {
        Self { services, launch, log, setup: Mutex::default(), activity: Activity::new(), client }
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
            client.send(line.len(), line).await;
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
            client.try_send(line.len(), line);
        }
    }
}
