//! What the store holds of a resumable session, and the task that keeps it up to date. `resume` reads the
//! records when the next daemon starts.
//!
//! No request waits for a write. So after a crash, a record may lack what happened in the last moments, and a
//! tool call that it lacks gets an error.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::client_setup::ClientSetup;
use super::responder::Responder;
use super::session::Session;
use sandboxd_model::{AuditEntry, Digest, lock};
use sandboxd_parsers::jsonrpc::Id;

/// The shortest time between two writes of one record.
const SAVE_PAUSE: Duration = Duration::from_millis(100);
/// The pause grows with the record's size, so that one session writes at most 1 MB each second.
const SAVE_PAUSE_PER_BYTE: Duration = Duration::from_micros(1);

#[derive(Serialize, Deserialize)]
pub struct SessionRecord {
    pub owner: String,
    pub server: String,
    /// See `Launch::request_digest`.
    pub request: Digest,
    /// See `Launch::settings_digest`.
    pub settings: Digest,
    pub setup: ClientSetup,
    /// The generation of the instance whose state the client relies on, if it relies on any.
    pub stateful_generation: Option<u64>,
    /// How many instances the session has had.
    pub instance_count: u64,
    /// The last instance, if it is serving.
    pub instance: Option<InstanceRecord>,
    /// Whether the daemon wrote this record while it was stopping. An earlier one may list calls that have ended.
    pub is_final: bool,
}

#[derive(Serialize, Deserialize)]
pub struct InstanceRecord {
    /// See `Transport::handle`.
    pub handle: String,
    pub is_used: bool,
    pub server_requests: Vec<Id>,
    pub open_calls: Vec<OpenCall>,
}

/// A tool call that has been sent, and whose answer the next daemon can deliver.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenCall {
    pub responder: Responder,
    /// The audit entry of the call's start.
    pub audit_entry: AuditEntry,
    pub start_time: SystemTime,
    pub may_leave_state: bool,
}

impl Session {
    /// Writes the session's record, and returns its size. A failure is only logged, because the session works
    /// without a record for as long as this daemon runs.
    pub(super) async fn save(&self) -> usize {
        let _guard = self.save_lock.lock().await;
        let mut size = 0;
        let write = async {
            let record = serde_json::to_string(&self.to_record())?;
            size = record.len();
            self.shared.services.database.put_mcp_session(self.id(), record).await
        };
        if let Err(error) = write.await {
            tracing::warn!(session = self.id(), "cannot store the MCP session: {error:#}");
        }
        size
    }

    /// Saves the session after each change. Once it closes, this deletes its record and returns.
    pub(super) async fn keep_saved(self: Arc<Self>) {
        while self.closing.run_until_cancelled(self.shared.changed.notified()).await.is_some() {
            let pause = SAVE_PAUSE + SAVE_PAUSE_PER_BYTE * self.save().await as u32;
            self.closing.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
        if !self.shared.suspended.is_cancelled()
            && let Err(error) = self.shared.services.database.delete_mcp_session(self.id()).await
        {
            tracing::warn!(session = self.id(), "cannot delete the record of the MCP session: {error:#}");
        }
    }

    fn to_record(&self) -> SessionRecord {
        let launch = self.launch();
        let instance = self.serving().map(|server| {
            let traffic = lock(&server.traffic);
            InstanceRecord {
                handle: server.transport.handle(),
                is_used: traffic.is_used,
                server_requests: traffic.server_requests.iter().cloned().collect(),
                open_calls: traffic.open_calls.values().cloned().collect(),
            }
        });
        SessionRecord {
            owner: self.shared.log.owner.clone(),
            server: launch.name.clone(),
            request: launch.request_digest(),
            settings: launch.settings_digest(),
            setup: lock(&self.shared.setup).clone(),
            stateful_generation: self.state.stateful_generation(),
            instance_count: self.instance_count(),
            instance,
            is_final: self.shared.suspended.is_cancelled(),
        }
    }
}
