//! The `[mcp.NAME]` tables and `[mcp_install]`. Each `[mcp.NAME]` table is called an entry, and the entries
//! are the allowlist of MCP servers that callers may start.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::mcp_filters::{self, McpFilters};
use super::mcp_remote::{self, RemoteServer};
use super::profile::{self, Definitions};
use super::table::Table;
use super::values::{duration, environment, number, size, table_name, text, variable_name, variant};
use super::{DEFAULT_PROFILE, Profile, SecretConfig};
use sandboxd_model::units::GIB;
use sandboxd_model::{Environment, Mount, Rule, SideEffect, limits};

const MINUTE: Duration = Duration::from_secs(60);

/// The settings of one `[mcp.NAME]` table.
#[derive(Debug)]
pub struct McpEntry {
    /// The command of a stdio server. It is empty for a remote one.
    pub command: Vec<String>,
    pub remote: Option<RemoteServer>,
    pub profile_name: String,
    /// The profile `profile_name`, overridden by the entry's own keys. Its mounts include `launcher_mounts`.
    pub profile: Profile,
    /// Read-only mounts that provide the program that starts the server.
    pub launcher_mounts: Vec<Mount>,
    /// The folder that lasts between sessions, if the server has one.
    pub data_dir: Option<super::DataDirConfig>,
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
    pub filters: McpFilters,
    /// The tools that clients may see and call. `None` means all of them.
    tools: Option<BTreeSet<String>>,
    side_effects: BTreeMap<String, SideEffect>,
}

/// What to do when a request to a server times out.
#[derive(Clone, Copy, Debug)]
pub enum OnTimeout {
    /// Stop the server and all its processes.
    Kill,
    /// Only ask the server to cancel the request.
    Cancel,
}

/// The settings of `[mcp_install]`, for the Run that fetches a server's package.
#[derive(Debug)]
pub struct InstallConfig {
    /// The hosts that the Run may reach. `None` means only the launcher's registry or the configured mirrors.
    pub allow: Option<Vec<Rule>>,
    /// The host ports that the Run may reach, in addition to those of mirrors on the host's loopback.
    pub host_ports: Vec<u16>,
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
const ENTRY_KEYS: [&str; 17] = [
    "command",
    "profile",
    "launcher_mounts",
    "data_dir",
    "data_size",
    "max_data_dirs",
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

/// Reads the `[mcp.NAME]` tables.
pub fn entries(root: &Table, definitions: &Definitions) -> BTreeMap<String, Arc<McpEntry>> {
    let (profiles, mut entries) = (root.map("profiles"), BTreeMap::new());
    for mut table in root
        .map("mcp")
        .tables(&[&ENTRY_KEYS[..], &mcp_filters::KEYS, &mcp_remote::KEYS[..], profile::KEYS].concat())
    {
        table.parse_name(&table_name);
        let profile_name = table.get("profile", &|name| match name != DEFAULT_PROFILE
            && profiles.is_certainly_absent(name)
        {
            true => Err(format!("there is no [profiles.{name}]; add it, or correct the name")),
            false => Ok(name.to_owned()),
        });
        inherit_profile(&mut table, &profiles, profile_name.as_deref());
        let profile_name = profile_name.unwrap_or(DEFAULT_PROFILE.into());
        entries.insert(table.name().into(), entry(&table, profile_name, definitions).into());
    }
    entries
}

/// Gives an entry the keys of its profile. A key of the entry replaces the profile's value, except that a
/// table such as `env` is merged with it.
fn inherit_profile<'a>(entry: &mut Table<'a>, profiles: &Table<'a>, name: Option<&str>) {
    let Some(base) = profiles.item(name.unwrap_or(DEFAULT_PROFILE)) else { return };
    // A profile's `callers` were chosen for what the profile grants, and not for what an entry adds to it.
    let has_own_grants = ["secrets", "mounts", "launcher_mounts"]
        .iter()
        .any(|key| entry.list_len(key).is_some_and(|len| len > 0));
    entry.inherit(&profiles.table(base.name, profile::KEYS), &|key| match key {
        // These keys serve callers who create Runs. Only the operator sets a server's caps.
        "max" | "warm" | "allow_build" => false,
        "callers" if has_own_grants => false,
        _ => name.is_some() || KEYS_FROM_DEFAULT_PROFILE.contains(&key),
    });
}

fn entry(table: &Table, profile_name: String, definitions: &Definitions) -> McpEntry {
    let command = command(table);
    let mut profile = profile::read(table, definitions, true);
    if let Some(warm) = table.item("warm")
        && warm.parse(&|text| number(text, &limits::WARM)).is_some_and(|size| size > 0)
    {
        warm.error("a server's Run comes from no pool; drop it");
    }
    if let Some(item) = table.item("allow_build") {
        item.error("a server builds no images; drop it");
    }

    let launcher_mounts = table.list("launcher_mounts", &|text| match text.parse::<Mount>()? {
        mount if mount.writable => Err("a launcher is always read-only; drop `:rw`".to_owned()),
        mount => Ok(mount),
    });
    profile.defaults.mounts.extend(launcher_mounts.clone());

    let require_env = BTreeSet::from_iter(table.list("require_env", &variable_name));
    let pass_env = &BTreeSet::from_iter(table.list("pass_env", &variable_name)) | &require_env;
    let mut variables: BTreeSet<_> =
        pass_env.iter().chain(profile.call_defaults.env.keys()).cloned().collect();
    let mut exposed_secrets = BTreeMap::new();
    for (name, secret) in definitions.secrets.iter().filter(|(name, _)| profile.secrets.contains(name)) {
        let variable = &secret.variable;
        if !variables.insert(variable.clone()) {
            table.error(&format!(
                "{variable} is the variable of a secret, and is set in another way too; drop one"
            ));
        }
        if secret.is_exposed {
            exposed_secrets.insert(name.clone(), secret.clone());
        }
    }

    let effects = table.map("side_effects");
    let side_effects =
        effects.items.iter().filter_map(|tool| Some((tool.name.into(), effects.get(tool.name, &variant)?)));
    McpEntry {
        remote: mcp_remote::read(table, &profile, definitions),
        data_dir: super::mcp_data::read(table, &profile, &command),
        command,
        profile_name,
        profile,
        launcher_mounts,
        pass_env,
        require_env,
        variables,
        exposed_secrets,
        read_only_root: table.flag_or("read_only_root", true),
        on_timeout: table.get_or(
            "on_timeout",
            &on_timeout,
            if table.item("url").is_some() { "cancel" } else { "kill" },
        ),
        start_timeout: table.quantity_or("start_timeout", duration, &limits::TIMEOUT, MINUTE),
        idle_timeout: table.quantity_or("idle_timeout", duration, &limits::TIMEOUT, 30 * MINUTE),
        keeps_state: table.flag_or("keeps_state", true),
        check_arguments: table.flag_or("check_arguments", true),
        dynamic_prompts: BTreeSet::from_iter(table.list("dynamic_prompts", &text)),
        tools: table.optional_list("tools", &text).map(BTreeSet::from_iter),
        side_effects: side_effects.collect(),
        filters: mcp_filters::read(table),
    }
}

fn command(table: &Table) -> Vec<String> {
    let example = r#"such as ["npx", "-y", "PACKAGE"]"#;
    if let Some(item) = table.item("command") {
        let argv = item.value.as_array().map_or(&[][..], |list| &list[..]);
        let has_program = argv.first().is_some_and(|program| program.get_ref().as_str() != Some(""));
        if has_program && argv.iter().all(|word| word.get_ref().is_str()) {
            return table.list("command", &text);
        }
        item.error(&format!("give a list of strings, {example}; no shell splits it"));
    } else if table.is_certainly_absent("command") && table.is_certainly_absent("url") {
        table.error(&format!("it needs `command`, or the `url` of a remote server; give a list, {example}"));
    }
    Vec::new()
}

fn on_timeout(text: &str) -> Result<OnTimeout, String> {
    match text {
        "kill" => Ok(OnTimeout::Kill),
        "cancel" => Ok(OnTimeout::Cancel),
        _ => Err(format!("unknown value `{text}`, expected `kill` or `cancel`")),
    }
}

pub fn install(root: &Table) -> InstallConfig {
    let table = root.table("mcp_install", &["allow", "host_ports", "env", "memory", "disk", "timeout"]);
    InstallConfig {
        allow: table.optional_list("allow", &str::parse),
        host_ports: table.list("host_ports", &|text| number(text, &profile::PORTS)),
        env: environment(&table),
        memory: table.quantity_or("memory", size, &limits::MEMORY, GIB),
        disk: table.quantity_or("disk", size, &limits::DISK, 2 * GIB),
        timeout: table.quantity_or("timeout", duration, &limits::TIMEOUT, 10 * MINUTE),
    }
}
