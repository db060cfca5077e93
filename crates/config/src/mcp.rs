//! The `[mcp.NAME]` tables and `[mcp_install]`. Each `[mcp.NAME]` table is called an entry, and the entries
//! are the allowlist of MCP servers that callers may start.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;
use toml::de::{DeTable, DeValue, Deserializer};
use toml::{Spanned, Value};

use super::profile::{ProfileTable, profile};
use super::values::{
    self, ConfigError, RawValue, duration, read_list, read_optional, size, text, variable_name,
};
use super::{DEFAULT_PROFILE, Profile, SecretConfig};
use sandboxd_model::units::GIB;
use sandboxd_model::{Environment, Mount, Rule, SideEffect, limits};

const MINUTE: Duration = Duration::from_secs(60);

/// The settings of one `[mcp.NAME]` table.
#[derive(Debug)]
pub struct McpEntry {
    pub command: Vec<String>,
    pub profile_name: String,
    /// The profile `profile_name`, overridden by the entry's own keys. Its mounts include `launcher_mounts`.
    pub profile: Profile,
    /// Read-only mounts that provide the program that starts the server.
    pub launcher_mounts: Vec<Mount>,
    /// The environment variables that a caller may set. They include `require_env`.
    pub pass_env: BTreeSet<String>,
    /// The environment variables that a caller must set.
    pub require_env: BTreeSet<String>,
    /// The names of all the environment variables that the entry, its secrets or a caller may set.
    pub variables: BTreeSet<String>,
    /// The secrets whose real values the server gets in its environment, by name.
    pub exposed_secrets: BTreeMap<String, SecretConfig>,
    pub read_only_root: bool,
    pub on_timeout: OnTimeout,
    pub start_timeout: Duration,
    pub idle_timeout: Duration,
    /// Whether the server may hold state that its client relies on. It is true by default.
    pub keeps_state: bool,
    /// Whether a tool call's arguments are validated against the tool's input schema.
    pub check_arguments: bool,
    /// The prompts whose text may change, and so is left out of the server's pin.
    pub dynamic_prompts: BTreeSet<String>,
    /// The tools that clients may see and call. `None` means all of them.
    tools: Option<BTreeSet<String>>,
    side_effects: BTreeMap<String, SideEffect>,
}

/// What to do when a request to a server times out.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    /// Stop the server and all its processes.
    #[default]
    Kill,
    /// Only ask the server to cancel the request.
    Cancel,
}

/// The settings of `[mcp_install]`, for the Run that fetches a server's package.
#[derive(Debug)]
pub struct InstallConfig {
    /// The hosts that the Run may reach. `None` means only the launcher's registry or the configured mirrors.
    pub allow: Option<Vec<Rule>>,
    pub env: Environment,
    pub memory: u64,
    pub disk: u64,
    pub timeout: Duration,
}

impl McpEntry {
    /// Whether the entry lets clients see and call `tool`.
    pub fn exposes(&self, tool: &str) -> bool {
        self.tools.as_ref().is_none_or(|tools| tools.contains(tool))
    }

    /// Returns the side effect that the operator has declared for `tool`. The server's own annotations are
    /// not trusted.
    pub fn side_effect(&self, tool: &str) -> SideEffect {
        self.side_effects.get(tool).copied().unwrap_or_default()
    }

    /// Returns the timeout of one tool call.
    pub fn timeout(&self) -> Duration {
        self.profile.defaults.timeout
    }
}

/// The keys that only an entry has. Any other key in an entry must be a valid key of a profile.
const ENTRY_KEYS: [&str; 14] = [
    "command",
    "profile",
    "launcher_mounts",
    "pass_env",
    "require_env",
    "read_only_root",
    "on_timeout",
    "start_timeout",
    "idle_timeout",
    "keeps_state",
    "check_arguments",
    "dynamic_prompts",
    "tools",
    "side_effects",
];
/// The keys that an entry inherits from the default profile if it names no profile. None of them gives access
/// to the host's files, network or secrets.
const KEYS_FROM_DEFAULT_PROFILE: [&str; 13] = [
    "backend",
    "image",
    "allow_root",
    "user",
    "cpus",
    "memory",
    "disk",
    "pids",
    "ttl",
    "timeout",
    "output",
    "connections",
    "transfer",
];

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an [mcp.NAME] table")]
pub struct EntryTable {
    command: Option<RawValue>,
    profile: Option<RawValue>,
    launcher_mounts: Vec<RawValue>,
    pass_env: Vec<RawValue>,
    require_env: Vec<RawValue>,
    read_only_root: Option<bool>,
    on_timeout: OnTimeout,
    start_timeout: Option<RawValue>,
    idle_timeout: Option<RawValue>,
    keeps_state: Option<bool>,
    check_arguments: Option<bool>,
    dynamic_prompts: Vec<RawValue>,
    tools: Option<Vec<RawValue>>,
    side_effects: BTreeMap<String, SideEffect>,
}

impl EntryTable {
    pub fn read(
        &self,
        name: &Spanned<String>,
        document: &DeTable,
        secrets: &BTreeMap<String, SecretConfig>,
    ) -> Result<McpEntry, ConfigError> {
        let command = self.command(name)?;
        let known_profile =
            |name: &str| match name == DEFAULT_PROFILE || table_at(document, "profiles", name).is_some() {
                true => Ok(name.to_owned()),
                false => Err(format!("there is no [profiles.{name}]; add it, or correct the name")),
            };
        let profile_name = read_optional(&self.profile, "profile", known_profile)?;
        let keys = Deserializer::from(Spanned::new(
            name.span(),
            merged_profile_keys(document, name.get_ref(), &profile_name),
        ));
        let keys =
            ProfileTable::deserialize(keys).map_err(|error| ConfigError::from_toml(&error, &ENTRY_KEYS))?;
        let mut profile = profile(&keys, secrets, true)?;
        if profile.warm > 0 {
            return Err(ConfigError::at(name, "warm", "a server's Run comes from no pool; drop it"));
        }

        let launcher_mount = |text: &str| match text.parse::<Mount>()? {
            mount if mount.writable => Err("a launcher is always read-only; drop `:rw`".to_owned()),
            mount => Ok(mount),
        };
        let launcher_mounts = read_list(&self.launcher_mounts, "launcher_mounts", launcher_mount)?;
        profile.defaults.mounts.extend(launcher_mounts.clone());

        let require_env = BTreeSet::from_iter(read_list(&self.require_env, "require_env", variable_name)?);
        let pass_env =
            &BTreeSet::from_iter(read_list(&self.pass_env, "pass_env", variable_name)?) | &require_env;
        let mut variables: BTreeSet<_> =
            pass_env.iter().chain(profile.call_defaults.env.keys()).cloned().collect();
        let own_secrets: BTreeMap<_, _> =
            profile.secrets.iter().map(|name| (name.clone(), secrets[name].clone())).collect();
        if let Some(duplicate) =
            own_secrets.values().find(|secret| !variables.insert(secret.variable.clone()))
        {
            let problem = format!(
                "{} is the variable of a secret, and is set in another way too; drop one",
                duplicate.variable
            );
            return Err(ConfigError::at(name, "mcp", problem));
        }

        let read_timeout = |raw, key| read_optional(raw, key, |text| duration(text, &limits::TIMEOUT));
        Ok(McpEntry {
            command,
            profile_name: profile_name.unwrap_or(DEFAULT_PROFILE.into()),
            profile,
            launcher_mounts,
            pass_env,
            require_env,
            variables,
            exposed_secrets: own_secrets.into_iter().filter(|(_, secret)| secret.is_exposed).collect(),
            read_only_root: self.read_only_root.unwrap_or(true),
            on_timeout: self.on_timeout,
            start_timeout: read_timeout(&self.start_timeout, "start_timeout")?.unwrap_or(MINUTE),
            idle_timeout: read_timeout(&self.idle_timeout, "idle_timeout")?.unwrap_or(30 * MINUTE),
            keeps_state: self.keeps_state.unwrap_or(true),
            check_arguments: self.check_arguments.unwrap_or(true),
            dynamic_prompts: BTreeSet::from_iter(read_list(&self.dynamic_prompts, "dynamic_prompts", text)?),
            tools: self
                .tools
                .as_ref()
                .map(|tools| read_list(tools, "tools", text).map(BTreeSet::from_iter))
                .transpose()?,
            side_effects: self.side_effects.clone(),
        })
    }

    fn command(&self, name: &Spanned<String>) -> Result<Vec<String>, ConfigError> {
        let example = r#"such as ["npx", "-y", "PACKAGE"]"#;
        let raw = self.command.as_ref().ok_or_else(|| {
            ConfigError::at(name, "command", format!("it is missing; give a list, {example}"))
        })?;
        let argv = raw
            .get_ref()
            .as_array()
            .and_then(|list| list.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
        let argv = argv.filter(|argv| argv.first().is_some_and(|program| !program.is_empty()));
        let argv = argv.ok_or(format!("give a list of strings, {example}; no shell splits it"));
        argv.and_then(|argv| argv.into_iter().map(text).collect())
            .map_err(|problem| ConfigError::at(raw, "command", problem))
    }
}

fn table_at<'a, 'i>(document: &'a DeTable<'i>, section: &str, name: &str) -> Option<&'a DeTable<'i>> {
    document.get(section)?.get_ref().as_table()?.get(name)?.get_ref().as_table()
}

/// Returns the keys of the entry's profile, overridden by the entry's own. A key of the entry replaces the
/// profile's value, except that a table such as `env` is merged with it.
fn merged_profile_keys<'i>(document: &DeTable<'i>, entry: &str, profile: &Option<String>) -> DeTable<'i> {
    let table = |section, name| table_at(document, section, name).cloned().unwrap_or_default().into_iter();
    // A profile's `callers` were chosen for what the profile grants, and not for what an entry adds to it.
    let has_own_grants = table("mcp", entry).any(|(key, value)| {
        ["secrets", "mounts", "launcher_mounts"].contains(&&key.get_ref()[..])
            && value.get_ref().as_array().is_some_and(|items| !items.is_empty())
    });
    // A profile's `max` and `warm` serve callers who create Runs. The operator alone sets a server's caps.
    let is_inherited = |key: &str| match key {
        "max" | "warm" => false,
        "callers" if has_own_grants => false,
        _ => profile.is_some() || KEYS_FROM_DEFAULT_PROFILE.contains(&key),
    };
    let base = table("profiles", profile.as_deref().unwrap_or(DEFAULT_PROFILE));
    let mut keys: DeTable = base.filter(|(key, _)| is_inherited(key.get_ref())).collect();
    for (key, value) in table("mcp", entry).filter(|(key, _)| !ENTRY_KEYS.contains(&&key.get_ref()[..])) {
        match (keys.get_mut(&key).map(Spanned::get_mut), value.get_ref()) {
            (Some(DeValue::Table(inherited)), DeValue::Table(own)) => inherited.extend(own.clone()),
            _ => _ = keys.insert(key, value),
        }
    }
    keys
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "an [mcp_install] table")]
pub struct InstallTable {
    allow: Option<Vec<RawValue>>,
    env: BTreeMap<String, RawValue>,
    memory: Option<RawValue>,
    disk: Option<RawValue>,
    timeout: Option<RawValue>,
}

impl InstallTable {
    pub fn read(&self) -> Result<InstallConfig, ConfigError> {
        Ok(InstallConfig {
            allow: self.allow.as_ref().map(|rules| read_list(rules, "allow", str::parse)).transpose()?,
            env: values::environment(&self.env)?,
            memory: read_optional(&self.memory, "memory", |text| size(text, &limits::MEMORY))?.unwrap_or(GIB),
            disk: read_optional(&self.disk, "disk", |text| size(text, &limits::DISK))?.unwrap_or(2 * GIB),
            timeout: read_optional(&self.timeout, "timeout", |text| duration(text, &limits::TIMEOUT))?
                .unwrap_or(10 * MINUTE),
        })
    }
}
