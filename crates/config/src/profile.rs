//! The `[profiles.NAME]` tables, and their defaults. An `[mcp.NAME]` table is validated here too, once `mcp`
//! has merged it with its profile.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;

use super::values::{
    ConfigError, DefaultAndMax, RawValue, duration, environment, number, read_default_and_max, read_list,
    read_optional, size, text,
};
use super::{Profile, SecretConfig};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::{GIB, MIB, TIB};
use sandboxd_model::{
    Allowance, BackendKind, CallDefaults, Caps, EgressRules, parse_absolute_path, parse_secret_name,
};

const HOUR: Duration = Duration::from_secs(3600);
const PORTS: Bounds<u16> = Bounds { min: 1, max: u16::MAX, show: |port| port.to_string() };

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [profiles.NAME] table")]
pub struct ProfileTable {
    callers: Option<Vec<RawValue>>,
    backend: Option<BackendKind>,
    image: Option<RawValue>,
    allow_root: Option<bool>,
    warm: Option<RawValue>,
    user: Option<RawValue>,
    workdir: Option<RawValue>,
    env: BTreeMap<String, RawValue>,
    cpus: Option<RawValue>,
    memory: Option<RawValue>,
    disk: Option<RawValue>,
    pids: Option<RawValue>,
    ttl: Option<RawValue>,
    timeout: Option<RawValue>,
    output: Option<RawValue>,
    mounts: Vec<RawValue>,
    allow: Vec<RawValue>,
    host_ports: Vec<RawValue>,
    connections: Option<RawValue>,
    transfer: Option<RawValue>,
    secrets: Vec<RawValue>,
    max: MaxTable,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [profiles.NAME.max] table")]
struct MaxTable {
    images: Option<Vec<RawValue>>,
    cpus: Option<RawValue>,
    memory: Option<RawValue>,
    disk: Option<RawValue>,
    pids: Option<RawValue>,
    ttl: Option<RawValue>,
    timeout: Option<RawValue>,
    output: Option<RawValue>,
    mounts: Vec<RawValue>,
    allow: Vec<RawValue>,
    host_ports: Vec<RawValue>,
    connections: Option<RawValue>,
    transfer: Option<RawValue>,
    secrets: Vec<RawValue>,
}

/// Validates a profile. `allows_exposed_secrets` is true only for the profile of an MCP entry.
pub fn profile(
    table: &ProfileTable,
    secrets: &BTreeMap<String, SecretConfig>,
    allows_exposed_secrets: bool,
) -> Result<Profile, ConfigError> {
    let max = &table.max;
    let cpus = read_default_and_max("cpus", [&table.cpus, &max.cpus], number, &limits::CPUS, [1.0, 16.0])?;
    let memory = read_default_and_max(
        "memory",
        [&table.memory, &max.memory],
        size,
        &limits::MEMORY,
        [512 * MIB, 16 * GIB],
    )?;
    let disk = read_default_and_max("disk", [&table.disk, &max.disk], size, &limits::DISK, [GIB, 64 * GIB])?;
    let pids = read_default_and_max("pids", [&table.pids, &max.pids], number, &limits::PIDS, [256, 4096])?;
    let ttl = read_default_and_max("ttl", [&table.ttl, &max.ttl], duration, &limits::TTL, [HOUR, 24 * HOUR])?;
    let timeout = read_default_and_max(
        "timeout",
        [&table.timeout, &max.timeout],
        duration,
        &limits::TIMEOUT,
        [HOUR / 60, 24 * HOUR],
    )?;
    let output = read_default_and_max(
        "output",
        [&table.output, &max.output],
        size,
        &limits::OUTPUT,
        [10 * MIB, 64 * MIB],
    )?;
    let mounts = read_default_and_max_lists("mounts", [&table.mounts, &max.mounts], str::parse)?;
    let egress = egress(table)?;
    let known_secret = |text: &str| match parse_secret_name(text)? {
        name if !allows_exposed_secrets && secrets.get(&name).is_some_and(|secret| secret.is_exposed) => {
            Err(format!("{name} is exposed, so only an [mcp.NAME] can list it"))
        }
        name if secrets.contains_key(&name) => Ok(name),
        name => Err(format!("there is no [secrets.{name}]; add it, or correct the name")),
    };
    let DefaultAndMax { default: secrets, max: max_secrets } =
        read_default_and_max_lists("secrets", [&table.secrets, &max.secrets], known_secret)?;
    let defaults = Allowance {
        caps: Caps { cpus: cpus.default, memory: memory.default, disk: disk.default, pids: pids.default },
        ttl: ttl.default,
        timeout: timeout.default,
        output: output.default,
        mounts: mounts.default,
        egress: egress.default,
    };
    let max = Allowance {
        caps: Caps { cpus: cpus.max, memory: memory.max, disk: disk.max, pids: pids.max },
        ttl: ttl.max,
        timeout: timeout.max,
        output: output.max,
        mounts: mounts.max,
        egress: egress.max,
    };

    Ok(Profile {
        callers: table.callers.as_ref().map(|rules| read_list(rules, "callers", str::parse)).transpose()?,
        backend: table.backend.unwrap_or(BackendKind::Jail),
        image: read_optional(&table.image, "image", str::parse)?,
        max_images: table
            .max
            .images
            .as_ref()
            .map(|rules| read_list(rules, "images", str::parse))
            .transpose()?,
        allow_root: table.allow_root.unwrap_or(true),
        warm: warm(table)?,
        call_defaults: call_defaults(table)?,
        defaults,
        max,
        secrets,
        max_secrets,
    })
}

fn warm(table: &ProfileTable) -> Result<usize, ConfigError> {
    let has_copied_mounts = table.backend == Some(BackendKind::Microvm) && !table.mounts.is_empty();
    let size = |text: &str| match number(text, &limits::WARM)? {
        1.. if has_copied_mounts => {
            Err("a microVM's mounts are copies, which would go stale in a pool; drop `warm` or `mounts`"
                .to_owned())
        }
        size => Ok(size as usize),
    };
    Ok(read_optional(&table.warm, "warm", size)?.unwrap_or(0))
}

/// Returns the default egress rules and the maximum ones.
fn egress(table: &ProfileTable) -> Result<DefaultAndMax<EgressRules>, ConfigError> {
    let (max, built_in) = (&table.max, EgressRules::default());
    for (key, items, limit) in
        [("allow", &table.allow, limits::RULES), ("host_ports", &table.host_ports, limits::HOST_PORTS)]
    {
        if let Some(raw) = items.get(limit) {
            return Err(ConfigError::at(raw, key, format!("a Run can have {limit}; drop some")));
        }
    }
    let allow = read_default_and_max_lists("allow", [&table.allow, &max.allow], str::parse)?;
    let host_ports =
        read_default_and_max_lists("host_ports", [&table.host_ports, &max.host_ports], |text| {
            number(text, &PORTS)
        })?;
    let connections = read_default_and_max(
        "connections",
        [&table.connections, &max.connections],
        number,
        &limits::CONNECTIONS,
        [built_in.connections, 1024],
    )?;
    let transfer = read_default_and_max(
        "transfer",
        [&table.transfer, &max.transfer],
        size,
        &limits::TRANSFER,
        [built_in.transfer, TIB],
    )?;
    Ok(DefaultAndMax {
        default: EgressRules {
            allow: allow.default,
            host_ports: BTreeSet::from_iter(host_ports.default),
            connections: connections.default,
            transfer: transfer.default,
        },
        max: EgressRules {
            allow: allow.max,
            host_ports: BTreeSet::from_iter(host_ports.max),
            connections: connections.max,
            transfer: transfer.max,
        },
    })
}

/// Reads a default list and its `max` list. The `max` list that is returned includes the default items.
fn read_default_and_max_lists<T: Clone>(
    key: &str,
    [default_items, max_items]: [&[RawValue]; 2],
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<DefaultAndMax<Vec<T>>, ConfigError> {
    let default = read_list(default_items, key, &parse)?;
    let max = [default.clone(), read_list(max_items, key, &parse)?].concat();
    Ok(DefaultAndMax { default, max })
}

fn call_defaults(table: &ProfileTable) -> Result<CallDefaults, ConfigError> {
    let workdir = read_optional(&table.workdir, "workdir", parse_absolute_path)?;
    Ok(CallDefaults {
        env: environment(&table.env)?,
        user: read_optional(&table.user, "user", text)?.unwrap_or_default(),
        workdir: workdir.unwrap_or_default().to_string_lossy().into(),
    })
}
