//! The operator's settings, read from one TOML file. Every key has a safe default, so no file is needed.
//!
//! `load` parses the document, and `file` passes each of its tables to the module that is named after it.
//! Those modules read their keys through `table` and `item`, which collect the errors and the effective
//! values in `findings`. `values` parses single values, `referenced_files` reads the files that keys name,
//! `warnings` finds valid but risky settings, and `live` holds the config that is in force and reloads it.

mod allowed_callers;
mod callers;
mod egress;
mod file;
mod findings;
mod images;
mod item;
mod live;
mod load;
mod mcp;
mod mcp_data;
mod mcp_filters;
mod mcp_remote;
mod microvm;
mod monitoring;
mod pem;
mod policy;
mod profile;
mod referenced_files;
mod remote;
mod secrets;
mod storage;
mod table;
mod tenant_limits;
mod values;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use self::allowed_callers::CallerRule;
use self::callers::LocalUser;
pub use self::callers::name as caller_name;
pub use self::egress::{EgressConfig, Proxy};
pub use self::findings::ConfigErrors;
pub use self::images::{ImageLimits, Mirror, RegistryConfig};
pub use self::live::{ConfigSource, LiveConfig};
pub use self::load::Inspection;
pub use self::mcp::{InstallConfig, McpEntry, OnTimeout};
pub use self::mcp_data::DataDirConfig;
pub use self::mcp_filters::McpFilters;
pub use self::mcp_remote::{HeaderPart, OAuthClient, RemoteHeader, RemoteServer, parse_scope};
pub use self::monitoring::Collector;
use self::monitoring::Monitoring;
pub use self::policy::{ASK_ANNOTATION, Policy};
pub use self::remote::{CRYPTO_PROVIDER, RemoteConfig, TokenConfig};
pub use self::secrets::{SecretConfig, SecretSource};
pub use self::storage::{KeysConfig, SnapshotsConfig};
pub use self::tenant_limits::{Budget, Limits};
pub use self::values::table_name;
use sandboxd_model::{Allowance, BackendKind, CallDefaults, ImageName, ImageRule, MicrovmConfig};

pub const DEFAULT_FILE: &str = "/etc/sandboxd/sandboxd.toml";
pub const DEFAULT_SOCKET: &str = "/run/sandboxd/sandboxd.sock";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/sandboxd";
pub const DEFAULT_PROFILE: &str = "default";

/// The validated settings. docs/configuration.md describes the keys.
#[derive(Debug)]
pub struct Config {
    /// The absolute path of the config file.
    pub file: Option<PathBuf>,
    /// The problems in the file that did not stop it from loading. [`Self::warnings`] includes them.
    findings: Vec<String>,
    pub node: String,
    pub socket: PathBuf,
    pub socket_gid: Option<u32>,
    pub state_dir: PathBuf,
    pub cgroup_root: Option<PathBuf>,
    pub image_dir: PathBuf,
    pub images: ImageLimits,
    pub registries: BTreeMap<String, RegistryConfig>,
    /// The caller names of the admins, as `uid:N` or `TENANT/USER`.
    pub admins: BTreeSet<String>,
    /// The `[users.NAME]` tables, by uid.
    pub users: BTreeMap<u32, LocalUser>,
    /// The only caller besides root who can connect, if there is exactly one. This caller may use every
    /// profile and MCP entry that has no `callers` key.
    only_user: Option<String>,
    pub remote: Option<RemoteConfig>,
    pub policy: Option<Arc<Policy>>,
    /// How long an approval stays valid. Content filters ask for approvals even if there is no policy.
    pub approval_ttl: std::time::Duration,
    /// How long a step that has no label keeps its marks after its last session has ended.
    pub step_ttl: std::time::Duration,
    /// The limits of each tenant that is not in `tenants`.
    limits: Limits,
    tenants: BTreeMap<String, Limits>,
    pub keys: KeysConfig,
    pub snapshots: SnapshotsConfig,
    /// Whether each audit record reaches the disk before its action starts.
    pub sync_audit: bool,
    pub monitoring: Monitoring,
    pub capacity: Capacity,
    pub microvm: MicrovmConfig,
    pub egress: EgressConfig,
    pub secrets: BTreeMap<String, SecretConfig>,
    /// The profiles, by name. There is always one named [`DEFAULT_PROFILE`].
    pub profiles: BTreeMap<String, Profile>,
    pub mcp: BTreeMap<String, Arc<McpEntry>>,
    pub mcp_install: InstallConfig,
}

/// The settings of the `[capacity]` table, which limit what all Runs together may take of the host.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub max_runs: u64,
    /// The disk caps of all Runs may add up to this many times the free space on the state disk.
    pub disk_overcommit: f64,
    /// The memory caps of all Runs may add up to this many times the host's memory.
    pub memory_overcommit: f64,
    /// The bytes that a Run must leave free on the filesystem behind a writable mount.
    pub mount_reserve: u64,
}

/// A named set of defaults for a Run, with the maximums that a request may ask for.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Who may use the profile. [`Config::may_use`] decides for a profile that does not say.
    callers: Option<Vec<CallerRule>>,
    pub backend: BackendKind,
    /// The default image. If it is `None`, the Run gets the default image of its backend.
    pub image: Option<ImageName>,
    /// The other images that a caller may ask for. `None` allows any local image name.
    pub max_images: Option<Vec<ImageRule>>,
    pub allow_root: bool,
    pub allow_32_bit: bool,
    /// Whether callers other than admins may build and commit images, under their tenant's names.
    pub allow_build: bool,
    /// How many pooled sandboxes are kept ready.
    pub warm: usize,
    pub call_defaults: CallDefaults,
    /// What a Run gets if its request does not say otherwise.
    pub defaults: Allowance,
    /// The most that a request may ask for. Its mounts, egress rules and host ports include those of
    /// `defaults`.
    pub max: Allowance,
    /// How long a Run may stay paused with its deadline stopped.
    pub max_pause: std::time::Duration,
    /// The names of the secrets that a Run gets by default.
    pub secrets: Vec<String>,
    /// The names of the secrets that a request may ask for. They include `secrets`.
    pub max_secrets: Vec<String>,
}

impl Profile {
    pub fn image_for(&self, backend: BackendKind) -> ImageName {
        self.image.clone().unwrap_or(ImageName::Local(backend.default_image().into()))
    }
}

impl Config {
    pub fn limits(&self, tenant: &str) -> &Limits {
        self.tenants.get(tenant).unwrap_or(&self.limits)
    }

    /// Returns the files that no Run may be able to read. They include the config file, which can hold the
    /// proxy's password, and the default config file, which may belong to another daemon on this host.
    pub fn secret_files(&self) -> Vec<PathBuf> {
        let passwords = self.registries.values().filter_map(|registry| Some(&registry.login.as_ref()?.1));
        let sources = self.secrets.values().map(|secret| &secret.source).chain(passwords);
        let secrets = sources.filter_map(|source| source.path().ok());
        let configs = self.file.iter().cloned().chain([DEFAULT_FILE.into()]).filter(|file| file.exists());
        secrets.chain(configs).chain(self.remote.iter().map(|remote| remote.key_file.clone())).collect()
    }

    /// Returns the files that decide who may do what. No Run may be able to write them.
    pub fn access_control_files(&self) -> Vec<PathBuf> {
        let remote = self.remote.iter().flat_map(|remote| remote.trust_files.clone());
        remote.chain(self.policy.iter().map(|policy| policy.file.clone())).collect()
    }
}
