//! What the store holds of a resumable session, and the task that keeps it up to date. `resume` reads the
//! records when the next daemon starts.
//!
//! No request waits for a write. So after a crash, a record may lack what happened in the last moments, and a
//! tool call that it lacks gets an error.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::client_setup::ClientSetup;
use super::launch::Launch;
use super::open_call::OpenCall;
use super::pin::Pin;
use super::session::Session;
use sandboxd_model::{Caps, Digest, lock};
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
    /// Whether the daemon wrote this record while it was stopping. An earlier one may list calls that have
    /// ended.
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

impl Launch {
    /// Hashes what the caller has chosen. A session is resumed only with the same choices.
    pub(super) fn request_digest(&self) -> Digest {
        let env = BTreeMap::from_iter(&self.env);
        Digest::sha256(json!([env, self.subject, self.dry_run]).to_string())
    }

    /// Hashes what the operator has chosen. An instance survives a restart of the daemon only if this stays
    /// the same, so that no server keeps what the new config has taken from it.
    pub(super) fn settings_digest(&self) -> Digest {
        let (entry, spec) = (&self.entry, &self.spec);
        let mounts = spec.granted.mounts.iter();
        let mounts = mounts.map(|mount| (&mount.source, &mount.target, mount.writable, mount.allow_commits));
        let Caps { cpus, memory, disk, pids } = spec.granted.caps;
        let settings = json!({
            "launch": Pin::launch_settings(self),
            "tenant": spec.tenant,
            "env": BTreeMap::from_iter(&entry.profile.call_defaults.env),
            "user": spec.defaults.user,
            "workdir": spec.defaults.workdir,
            "mounts": Vec::from_iter(mounts),
            "data_dir": entry.data_dir.as_ref().map(|data_dir| &data_dir.path),
            "secrets": entry.profile.secrets,
            "exposed_secrets": Vec::from_iter(entry.exposed_secrets.keys()),
            "sandbox": (spec.backend, entry.read_only_root, spec.allow_root, spec.allow_32_bit),
            "caps": (cpus, memory, disk, pids),
            "egress_caps": (spec.granted.egress.connections, spec.granted.egress.transfer),
        });
        Digest::sha256(settings.to_string())
    }
}
