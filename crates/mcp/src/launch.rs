//! Describes how one session's server is started. The gate builds a [`Launch`], and the session keeps it for
//! every instance of the server.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use super::pin::Pin;
use sandboxd_config::McpEntry;
use sandboxd_model::{Caller, Caps, Digest, Environment, Error, Reason, RunSpec, clip};

/// Everything that is needed to start a server for one session, as the gate has approved it.
#[derive(Clone)]
pub struct Launch {
    /// The name of the server's `[mcp.NAME]` entry.
    pub name: String,
    pub entry: Arc<McpEntry>,
    /// The Run that each instance of the server gets.
    pub spec: RunSpec,
    /// The caller, as it was when the session began.
    pub caller: Caller,
    /// The environment variables that the caller has passed.
    pub env: Environment,
    /// The user for whom the caller acts. It is empty if the caller acts for itself.
    pub subject: String,
    /// Whether every tool call of the session is a dry run.
    pub dry_run: bool,
    pub session_id: String,
    /// Whether the session only inspects the server in order to pin it. If so, the existing pin withholds
    /// nothing from it.
    pub is_inspection: bool,
}

impl Launch {
    /// Identifies the caller and the subject together, in a form that can be a file's name.
    pub fn user_key(&self) -> String {
        Self::key_of(&self.caller.name, &self.subject)
    }

    pub(super) fn key_of(caller: &str, subject: &str) -> String {
        Digest::sha256_parts(&[caller.as_bytes(), subject.as_bytes()]).to_string()
    }

    /// Hashes what the caller has chosen. A session is resumed only with the same choices.
    pub(super) fn request_digest(&self) -> Digest {
        let env = BTreeMap::from_iter(&self.env);
        Digest::sha256(json!([env, self.subject, self.dry_run]).to_string())
    }

    /// Hashes what the operator has chosen. An instance survives a restart of the daemon only if this stays the
    /// same, so that no server keeps what the new config has taken from it.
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

    pub fn no_such_tool(&self, tool: &str) -> Error {
        self.refuse_tool(tool, Reason::ToolNotFound, "does not exist; call one that is listed")
    }

    pub(super) fn refuse_tool(&self, tool: &str, reason: Reason, what: &str) -> Error {
        Error::new(reason, format!("the tool \"{}\" of server {} {what}", clip(tool, 128), self.name))
    }
}
