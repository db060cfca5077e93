//! The `[profiles.NAME]` tables, and their defaults. An `[mcp.NAME]` table is validated here too, once `mcp`
//! has merged it with its profile.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::callers::CallerDirectory;
use super::item::Parser;
use super::table::{DefaultAndMax, Table};
use super::values::{duration, environment, number, size, table_name, text, variant};
use super::{DEFAULT_PROFILE, Profile, SecretConfig, allowed_callers};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::{GIB, MIB, TIB};
use sandboxd_model::{
    Allowance, BackendKind, CallDefaults, Caps, EgressRules, default_max_pause, parse_absolute_path,
    parse_secret_name,
};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
pub const PORTS: Bounds<u16> = Bounds { min: 1, max: u16::MAX, show: |port| port.to_string() };

pub const KEYS: &[&str] = &[
    "callers",
    "backend",
    "image",
    "allow_root",
    "allow_32_bit",
    "allow_build",
    "warm",
    "user",
    "workdir",
    "env",
    "cpus",
    "memory",
    "disk",
    "pids",
    "ttl",
    "timeout",
    "output",
    "mounts",
    "allow",
    "host_ports",
    "connections",
    "transfer",
    "secrets",
    "max",
];
const MAX_KEYS: &[&str] = &[
    "images",
    "cpus",
    "memory",
    "disk",
    "pids",
    "ttl",
    "timeout",
    "output",
    "mounts",
    "allow",
    "host_ports",
    "connections",
    "transfer",
    "secrets",
    "pause",
];

/// The parts of the config that a profile refers to by name.
pub struct Definitions<'a> {
    pub secrets: &'a BTreeMap<String, SecretConfig>,
    /// The table `secrets`. A name that it has is defined, even if the definition has an error.
    pub secret_tables: &'a Table<'a>,
    pub directory: &'a CallerDirectory,
}

/// Reads the `[profiles.NAME]` tables, and adds the default profile if the file lacks it.
pub fn read_all(root: &Table, definitions: &Definitions) -> BTreeMap<String, Profile> {
    let tables = root.map("profiles");
    let default = (!tables.has(DEFAULT_PROFILE)).then(|| tables.table(DEFAULT_PROFILE, KEYS));
    let mut profiles = BTreeMap::new();
    for table in default.into_iter().chain(tables.tables(KEYS)) {
        table.parse_name(&table_name);
        let mut profile = read(&table, definitions, false);
        profile.allow_build = table.flag_or("allow_build", false);
        profile.warm = table.quantity_or("warm", number, &limits::WARM, 0) as usize;
        let has_copied_mounts =
            profile.backend == BackendKind::Microvm && !profile.defaults.mounts.is_empty();
        if let Some(item) = table.item("warm").filter(|_| profile.warm > 0 && has_copied_mounts) {
            item.error(
                "a microVM's mounts are copies, which would go stale in a pool; drop `warm` or `mounts`",
            );
        }
        profiles.insert(table.name().into(), profile);
    }
    profiles
}

/// Reads every key of a profile but `warm` and `allow_build`. `allows_exposed_secrets` is true only for an
/// MCP entry.
pub fn read(table: &Table, definitions: &Definitions, allows_exposed_secrets: bool) -> Profile {
    let callers = allowed_callers::read(table, definitions.directory);
    let backend = table.get_or("backend", &variant, "jail");
    let image = table.get("image", &str::parse);
    let allow_root = table.flag_or("allow_root", true);
    let allow_32_bit = table.flag_or("allow_32_bit", false);
    if let Some(item) = table.item("allow_32_bit").filter(|_| allow_32_bit && !cfg!(target_arch = "x86_64")) {
        item.error("32-bit programs can run only on x86-64; drop this key");
    }
    let call_defaults = CallDefaults {
        user: table.get("user", &text).unwrap_or_default(),
        workdir: table.get("workdir", &parse_absolute_path).unwrap_or_default().to_string_lossy().into(),
        env: environment(table),
    };

    let max = &table.table("max", MAX_KEYS);
    let count = |key, bounds, built_in| table.default_and_max(key, (max, key), number, bounds, built_in);
    let bytes = |key, bounds, built_in| table.default_and_max(key, (max, key), size, bounds, built_in);
    let time = |key, bounds, built_in| table.default_and_max(key, (max, key), duration, bounds, built_in);
    let cpus = table.default_and_max("cpus", (max, "cpus"), number, &limits::CPUS, [1.0, 16.0]);
    let memory = bytes("memory", &limits::MEMORY, [512 * MIB, 16 * GIB]);
    let disk = bytes("disk", &limits::DISK, [GIB, 64 * GIB]);
    let pids = count("pids", &limits::PIDS, [256, 4096]);
    let ttl = time("ttl", &limits::TTL, [HOUR, DAY]);
    let timeout = time("timeout", &limits::TIMEOUT, [HOUR / 60, DAY]);
    let output = bytes("output", &limits::OUTPUT, [10 * MIB, 64 * MIB]);
    let mounts = lists("mounts", [table, max], &str::parse);

    for (key, limit) in [("allow", limits::RULES), ("host_ports", limits::HOST_PORTS)] {
        if let Some(element) = table.elements(key).get(limit) {
            element.error(&format!("a Run can have {limit}; drop some"));
        }
    }
    let allow = lists("allow", [table, max], &str::parse);
    let host_ports = lists("host_ports", [table, max], &|text| number(text, &PORTS));
    let connections = count("connections", &limits::CONNECTIONS, [EgressRules::default().connections, 1024]);
    let transfer = bytes("transfer", &limits::TRANSFER, [EgressRules::default().transfer, TIB]);

    let is_exposed = |name: &str| definitions.secrets.get(name).is_some_and(|secret| secret.is_exposed);
    let secrets = lists("secrets", [table, max], &|text| match parse_secret_name(text)? {
        name if !allows_exposed_secrets && is_exposed(&name) => {
            Err(format!("{name} is exposed, so only an [mcp.NAME] can list it"))
        }
        name if definitions.secret_tables.is_certainly_absent(&name) => {
            Err(format!("there is no [secrets.{name}]; add it, or correct the name"))
        }
        name => Ok(name),
    });

    Profile {
        callers,
        backend,
        image,
        max_images: max.optional_list("images", &str::parse),
        allow_root,
        allow_32_bit,
        allow_build: false,
        warm: 0,
        call_defaults,
        defaults: Allowance {
            caps: Caps { cpus: cpus.default, memory: memory.default, disk: disk.default, pids: pids.default },
            ttl: ttl.default,
            timeout: timeout.default,
            output: output.default,
            mounts: mounts.default,
            egress: EgressRules {
                allow: allow.default,
                host_ports: BTreeSet::from_iter(host_ports.default),
                connections: connections.default,
                transfer: transfer.default,
            },
        },
        max: Allowance {
            caps: Caps { cpus: cpus.max, memory: memory.max, disk: disk.max, pids: pids.max },
            ttl: ttl.max,
            timeout: timeout.max,
            output: output.max,
            mounts: mounts.max,
            egress: EgressRules {
                allow: allow.max,
                host_ports: BTreeSet::from_iter(host_ports.max),
                connections: connections.max,
                transfer: transfer.max,
            },
        },
        max_pause: max.quantity_or("pause", duration, &limits::TTL, default_max_pause()),
        secrets: secrets.default,
        max_secrets: secrets.max,
    }
}

/// Reads a default list and its `max` list. The `max` list that is returned includes the default items.
fn lists<T: Clone>(key: &str, [table, max]: [&Table; 2], parse: Parser<T>) -> DefaultAndMax<Vec<T>> {
    let default = table.list(key, parse);
    DefaultAndMax { max: [default.clone(), max.list(key, parse)].concat(), default }
}
