//! The operator's settings, read from one TOML file. Every key has a safe default, so no file is needed.
//!
//! `file` parses the document, and passes each table to the module that is named after it. In those modules,
//! a type such as `EgressTable` is the table as serde reads it, and its `read` method validates it and fills
//! in the defaults. `values` parses single values and locates errors, `warnings` finds valid but risky
//! settings, and `live` holds the config that is in force and reloads it.

mod allowed_callers;
mod callers;
mod egress;
mod file;
mod images;
mod live;
mod mcp;
mod microvm;
mod monitoring;
mod pem;
mod policy;
mod profile;
mod remote;
mod secrets;
mod storage;
mod tenant_limits;
mod values;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow};

use self::allowed_callers::CallerRule;
use self::callers::LocalUser;
pub use self::callers::name as caller_name;
pub use self::egress::{EgressConfig, Proxy};
pub use self::images::{ImageLimits, RegistryConfig};
pub use self::live::{ConfigSource, LiveConfig};
pub use self::mcp::{InstallConfig, McpEntry, OnTimeout};
pub use self::monitoring::Collector;
use self::monitoring::Monitoring;
pub use self::policy::{ASK_ANNOTATION, Policy};
pub use self::remote::{CRYPTO_PROVIDER, RemoteConfig, TokenConfig};
pub use self::secrets::{SecretConfig, SecretSource};
pub use self::storage::{KeysConfig, SnapshotsConfig};
pub use self::tenant_limits::{Budget, Limits};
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
    /// How many pooled sandboxes are kept ready.
    pub warm: usize,
    pub call_defaults: CallDefaults,
    /// What a Run gets if its request does not say otherwise.
    pub defaults: Allowance,
    /// The most that a request may ask for. Its mounts, egress rules and host ports include those of
    /// `defaults`.
    pub max: Allowance,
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
    /// Reads `path`, or else the default file if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let file = path.unwrap_or(DEFAULT_FILE.as_ref());
        let bytes = match fs::read(file) {
            Err(error) if path.is_none() && error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("read {}", file.display()))?,
        };
        let config = Self::parse(&bytes).map_err(|problem| anyhow!("{}, {problem}", file.display()))?;
        if config.egress.proxy.as_ref().is_some_and(|proxy| proxy.basic_credentials.is_some()) {
            secrets::check_hidden_from_jails(file)
                .map_err(|problem| anyhow!("it has a password, and {problem}"))?;
        }
        // Resolve `..`. Otherwise a path such as ../sandboxd.toml would seem to be inside the current folder,
        // which a Run may mount.
        let has_parent_component = file.components().any(|part| part == std::path::Component::ParentDir);
        let file = if has_parent_component { file.canonicalize()? } else { std::path::absolute(file)? };
        Ok(Self { file: Some(file), ..config })
    }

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

    /// Parses the contents of a config file. An error starts with the number of the line at fault.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let at = |offset: usize, problem: &str| format!("line {}: {problem}", values::line_at(bytes, offset));
        let text = str::from_utf8(bytes)
            .map_err(|error| at(error.valid_up_to(), "not UTF-8; save the file as UTF-8"))?;
        // Replace a byte order mark with three spaces, so that byte offsets still match the file.
        let text = text.strip_prefix('\u{feff}').map_or(text.into(), |rest| format!("   {rest}"));
        file::parse(&text).map_err(|problem| at(problem.offset, &problem.message))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use sandboxd_model::units::{GIB, MIB};

    fn error(text: &str) -> String {
        Config::parse(text.as_bytes()).unwrap_err()
    }

    #[test]
    fn the_example_is_valid_and_states_the_defaults() {
        let example = include_str!("../../../deploy/sandboxd.toml");
        let parsed = |text: &str| format!("{:?}", Config::parse(text.as_bytes()).unwrap());
        assert_eq!(parsed(example), parsed(""));
    }

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        let clean = "[profiles.a]\nmemory = \"1G\"\nenv = { A = \"\"\"x\ny\"\"\" }\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let parsed = |text: &str| format!("{:?}", Config::parse(text.as_bytes()).unwrap());
        assert_eq!(parsed(&windows), parsed(clean));
    }

    #[test]
    fn a_typo_names_its_line_and_the_nearest_key() {
        assert_eq!(
            error("\n[profiles.a]\nmemroy = \"1G\""),
            "line 3: unknown key `memroy`; did you mean `memory`?"
        );
        assert_eq!(error("[profile.a]"), "line 1: unknown key `profile`; did you mean `profiles`?");
    }

    #[test]
    fn a_bad_value_names_its_line_and_the_fix() {
        for (text, expected) in [
            ("[profiles.a]\ncpus = 0", "line 2: cpus: 0 is out of range; give 0.01 to 1024"),
            ("[profiles.a]\nmemory = 512", "line 2: memory: 512 bytes is out of range; give 16MiB to 16TiB"),
            ("[profiles.a]\npids = -1", "line 2: pids: -1 is out of range; give 1 to 65536"),
            ("[profiles.a]\nttl = \"soon\"", "line 2: ttl: \"soon\" is not a duration"),
            (
                "[profiles.a]\nmounts = [\n\"data\"]",
                "line 3: mounts: the source \"data\" must be an absolute",
            ),
            ("[profiles.a]\nmemory = \"2G\"\nmax.memory = \"1G\"", "line 2: memory: 2GiB is above its max"),
            ("[profiles.a]\nwarm = 257", "line 2: warm: 257 is out of range; give 0 to 256"),
            ("[profiles.a]\nbackend = 'microvm'\nmounts = ['/a']\nwarm = 1", "line 4: warm: a microVM"),
            ("[mcp.a]\ncommand = ['a']\nwarm = 1", "line 1: warm: a server's Run"),
            ("admins = [\"no-such-user\"]", "line 1: admins: there is no user"),
            ("node = \"A B\"", "line 1: node:"),
            ("[profiles.a]\nallow = [\n'*a.test']", "line 3: allow: \"*a.test\" is not a rule; write"),
            ("[profiles.a]\nhost_ports = [0]", "line 2: host_ports: 0 is out of range"),
            ("[profiles.a]\nmax.secrets = ['A']", "line 2: secrets: there is no [secrets.A]"),
            ("[secrets.A]\nfile = '/a'", "line 1: secrets: A needs `hosts`"),
            ("[secrets.A]\nhosts = ['a.test']", "line 1: secrets: A needs either"),
            ("[secrets.A]\nfile = '/a'\nhosts = ['*']", "line 3: hosts: \"*\" is too wide"),
            ("[secrets.A]\nfile = '/a'\nhosts = ['a.test']\npaths = []", "line 1: secrets: A has empty"),
            (
                "[secrets.A]\nfile = '/a'\nexpose = true\nhosts = ['a.test']",
                "line 1: secrets: A is exposed, so",
            ),
            (
                "secrets.A = { file = '/a', expose = true }\nprofiles.a.secrets = ['A']",
                "line 2: secrets: A is exposed",
            ),
            ("[mcp.a]\ntimeout = 1", "line 1: command: it is missing"),
            ("[mcp.a]\ncommand = 'npx -y a'", "line 2: command: give a list"),
            ("[mcp.'..']\ncommand = ['a']", "line 1: mcp: a name is"),
            (
                "[mcp.a]\ncommand = ['a']\npass_evn = []",
                "line 3: unknown key `pass_evn`; did you mean `pass_env`?",
            ),
            ("[mcp.a]\ncommand = ['a']\nmemory = 1", "line 3: memory: 1 byte"),
            ("[mcp.a]\ncommand = ['a']\nprofile = 'b'", "line 3: profile: there is no"),
            (
                "[mcp.a]\ncommand = ['a']\nlauncher_mounts = ['/a:rw']",
                "line 3: launcher_mounts: a launcher is",
            ),
            (
                "secrets.A = { file = '/a', expose = true }\n[mcp.a]\ncommand = ['a']\nsecrets = ['A']\npass_env = ['A']",
                "line 2: mcp: A is the variable of a secret",
            ),
            ("[egress]\ninternal_networks = ['lan']", "line 2: internal_networks: \"lan\" is not a range"),
            ("admins = ['a:b/c']", "line 1: admins: \"a:b\" cannot be a tenant"),
            ("[users.root]\ntenant = 'a/b'", "line 2: tenant: \"a/b\" cannot be a tenant"),
            ("[users.root]\n[users.0]", "line 1: users: uid 0 is listed twice"),
            ("[limits.rates]\nexec = 5", "line 2: rates: \"5\" is not a rate"),
            ("[limits.rates]\nexce = '5/s'", "line 2: rates: \"exce\" is not"),
            ("[limits.rates]\n'a/b' = '5/s'", "line 2: rates: there is no [mcp.a]"),
            ("[tenants.a]\nper_day.cals = 1", "line 2: unknown key `cals`; did you mean `calls`?"),
            ("[mcp.a]\ncommand = ['a']\nside_effects.b = 'read'", "line 3: unknown variant `read`"),
            ("[keys]\nretention = 0", "line 2: retention: 0s is out of range"),
            ("[policy]\nfile = '/nonexistent'", "line 2: file: /nonexistent: No such file"),
            ("[remote]\nlisten = '127.0.0.1:1'", "line 1: remote: it needs `client_ca` or [remote.tokens]"),
            ("[profiles.a]\nimage = \"../x\"", "line 2: image: there is no image"),
            ("[profiles.a]\nmax.images = ['*']", "line 2: images: \"*\" is not a rule"),
            ("[images]\nmax_size = 1", "line 2: max_size: 1 byte"),
            ("[registries.'https://a.test']", "line 1: registries: \"https://a.test\" is not a registry"),
            ("[registries.'a.test']\nusername = 'a'", "line 1: registries: a.test needs both"),
            ("[microvm]\nkernel = \"vmlinux\"", "line 2: kernel: \"vmlinux\" must be an absolute"),
            ("[microvm]\nkernel_args = \"a\\nb\"", "line 2: kernel_args: give one line"),
        ] {
            assert!(error(text).starts_with(expected), "{}", error(text));
        }
    }

    #[test]
    fn another_kernel_does_not_get_the_modules_of_the_default_one() {
        let initramfs = |text: &str| Config::parse(text.as_bytes()).unwrap().microvm.initramfs;
        assert_eq!(initramfs(""), Some("/usr/local/share/sandboxd/initramfs".into()));
        assert_eq!(initramfs("microvm.kernel = '/k'"), None);
        assert_eq!(initramfs("microvm = { kernel = '/k', initramfs = '/i' }"), Some("/i".into()));
    }

    #[test]
    fn a_built_in_value_is_adjusted_to_fit_what_the_operator_set() {
        let config =
            Config::parse(b"[profiles.a]\nmemory = \"32G\"\nmax.timeout = 5\nmax.disk = \"64M\"").unwrap();
        let profile = &config.profiles["a"];
        assert_eq!(profile.max.caps.memory, 32 * GIB);
        assert_eq!(
            (profile.defaults.timeout, profile.defaults.caps.disk),
            (Duration::from_secs(5), 64 * MIB)
        );
    }
}
