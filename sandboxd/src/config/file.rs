//! The keys of the config file, and their defaults.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::microvm::MicrovmTable;
use super::values::{self, Problem, Raw, duration, number, optional, read, size};
use super::{Capacity, Config, DEFAULT_PROFILE, DEFAULT_SOCKET, DEFAULT_STATE_DIR, Profile};
use crate::model::limits::{self, Bounds};
use crate::model::units::{GIB, MIB};
use crate::model::{
    self, Allowance, BackendKind, CallDefaults, Caps, Mount, check_image_name, plain_absolute_path,
};

const IMAGE_DIR: &str = "/usr/local/share/sandboxd/images";
const HOUR: Duration = Duration::from_secs(3600);
const RUNS: Bounds<u64> = Bounds { min: 1, max: 4000, show: |runs| runs.to_string() };
const OVERCOMMIT: Bounds<f64> = Bounds { min: 0.01, max: 1000.0, show: |factor| factor.to_string() };

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table")]
struct File {
    node: Option<Raw>,
    socket: Option<Raw>,
    socket_group: Option<Raw>,
    state_dir: Option<Raw>,
    cgroup_root: Option<Raw>,
    image_dir: Option<Raw>,
    admins: Vec<Raw>,
    capacity: CapacityTable,
    microvm: MicrovmTable,
    profiles: BTreeMap<Spanned<String>, ProfileTable>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [capacity] table")]
struct CapacityTable {
    max_runs: Option<Raw>,
    disk_overcommit: Option<Raw>,
    memory_overcommit: Option<Raw>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [profiles.NAME] table")]
struct ProfileTable {
    backend: Option<BackendKind>,
    image: Option<Raw>,
    allow_root: Option<bool>,
    user: Option<Raw>,
    workdir: Option<Raw>,
    env: BTreeMap<String, Raw>,
    cpus: Option<Raw>,
    memory: Option<Raw>,
    disk: Option<Raw>,
    pids: Option<Raw>,
    ttl: Option<Raw>,
    timeout: Option<Raw>,
    output: Option<Raw>,
    mounts: Vec<Raw>,
    max: MaxTable,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [profiles.NAME.max] table")]
struct MaxTable {
    cpus: Option<Raw>,
    memory: Option<Raw>,
    disk: Option<Raw>,
    pids: Option<Raw>,
    ttl: Option<Raw>,
    timeout: Option<Raw>,
    output: Option<Raw>,
    mounts: Vec<Raw>,
}

pub fn parse(text: &str) -> Result<Config, Problem> {
    let file: File = toml::from_str(text).map_err(|error| Problem {
        offset: error.span().map_or(0, |span| span.start),
        message: suggest_key(error.message()).unwrap_or_else(|| error.message().trim().into()),
    })?;

    let mut profiles = BTreeMap::from([(DEFAULT_PROFILE.to_owned(), profile(&ProfileTable::default())?)]);
    for (name, table) in &file.profiles {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=64).contains(&name.get_ref().len()) || !name.get_ref().chars().all(allowed) {
            return Err(Problem::at(name, "profiles", "a name is 1 to 64 letters, digits, `-`, `_` or `.`"));
        }
        profiles.insert(name.get_ref().clone(), profile(table)?);
    }

    let node = |name: &str| match model::is_node_name(name) {
        true => Ok(name.to_owned()),
        false => {
            Err("a name is 1 to 40 lower-case letters, digits or hyphens, with no hyphen first".to_owned())
        }
    };
    let factor = |raw, key| optional(raw, key, |text| number(text, &OVERCOMMIT));
    Ok(Config {
        node: optional(&file.node, "node", node)?.unwrap_or("local".into()),
        socket: optional(&file.socket, "socket", plain_absolute_path)?.unwrap_or(DEFAULT_SOCKET.into()),
        socket_gid: optional(&file.socket_group, "socket_group", values::gid)?,
        state_dir: optional(&file.state_dir, "state_dir", plain_absolute_path)?
            .unwrap_or(DEFAULT_STATE_DIR.into()),
        cgroup_root: optional(&file.cgroup_root, "cgroup_root", plain_absolute_path)?,
        image_dir: optional(&file.image_dir, "image_dir", plain_absolute_path)?.unwrap_or(IMAGE_DIR.into()),
        admin_uids: file
            .admins
            .iter()
            .map(|raw| read(raw, "admins", values::uid))
            .collect::<Result<_, _>>()?,
        capacity: Capacity {
            max_runs: optional(&file.capacity.max_runs, "max_runs", |text| number(text, &RUNS))?
                .unwrap_or(1024),
            disk_overcommit: factor(&file.capacity.disk_overcommit, "disk_overcommit")?.unwrap_or(1.0),
            memory_overcommit: factor(&file.capacity.memory_overcommit, "memory_overcommit")?.unwrap_or(4.0),
        },
        microvm: file.microvm.read()?,
        profiles,
    })
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`".
fn suggest_key(message: &str) -> Option<String> {
    let (wrong, known) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected ")?;
    let nearest = model::nearest(wrong, known.split('`').skip(1).step_by(2))?;
    Some(format!("unknown key `{}`; did you mean `{nearest}`?", model::Inert(wrong)))
}

fn profile(table: &ProfileTable) -> Result<Profile, Problem> {
    let max = &table.max;
    let cpus = pair("cpus", [&table.cpus, &max.cpus], number, &limits::CPUS, [1.0, 16.0])?;
    let memory = pair("memory", [&table.memory, &max.memory], size, &limits::MEMORY, [512 * MIB, 16 * GIB])?;
    let disk = pair("disk", [&table.disk, &max.disk], size, &limits::DISK, [GIB, 64 * GIB])?;
    let pids = pair("pids", [&table.pids, &max.pids], number, &limits::PIDS, [256, 4096])?;
    let ttl = pair("ttl", [&table.ttl, &max.ttl], duration, &limits::TTL, [HOUR, 24 * HOUR])?;
    let timeout =
        pair("timeout", [&table.timeout, &max.timeout], duration, &limits::TIMEOUT, [HOUR / 60, 24 * HOUR])?;
    let output = pair("output", [&table.output, &max.output], size, &limits::OUTPUT, [10 * MIB, 64 * MIB])?;
    let own_mounts = mounts(&table.mounts)?;
    let mounts = [own_mounts.clone(), [own_mounts, mounts(&max.mounts)?].concat()];
    let [defaults, max] = [0, 1].map(|i| Allowance {
        caps: Caps { cpus: cpus[i], memory: memory[i], disk: disk[i], pids: pids[i] },
        ttl: ttl[i],
        timeout: timeout[i],
        output: output[i],
        mounts: mounts[i].clone(),
    });

    Ok(Profile {
        backend: table.backend.unwrap_or(BackendKind::Jail),
        image: optional(&table.image, "image", check_image_name)?,
        allow_root: table.allow_root.unwrap_or(true),
        call_defaults: call_defaults(table)?,
        defaults,
        max,
    })
}

/// Reads a default and its `max`. A built-in value gives way to one that the operator set.
fn pair<T: PartialOrd + Copy>(
    key: &str,
    [raw_default, raw_max]: [&Option<Raw>; 2],
    parse: fn(&str, &Bounds<T>) -> Result<T, String>,
    bounds: &Bounds<T>,
    [built_in_default, built_in_max]: [T; 2],
) -> Result<[T; 2], Problem> {
    let default = optional(raw_default, key, |text| parse(text, bounds))?.unwrap_or(built_in_default);
    let max = optional(raw_max, key, |text| parse(text, bounds))?.unwrap_or(built_in_max);
    match (raw_default, raw_max) {
        _ if default <= max => Ok([default, max]),
        (None, _) => Ok([max, max]),
        (_, None) => Ok([default, default]),
        (Some(raw), Some(_)) => {
            let (default, max) = ((bounds.show)(default), (bounds.show)(max));
            Err(Problem::at(
                raw,
                key,
                format!("{default} is above the profile's max of {max}; lower it or raise that"),
            ))
        }
    }
}

fn mounts(raws: &[Raw]) -> Result<Vec<Mount>, Problem> {
    raws.iter().map(|raw| read(raw, "mounts", str::parse)).collect()
}

fn call_defaults(table: &ProfileTable) -> Result<CallDefaults, Problem> {
    let text = |text: &str| match text.contains('\0') {
        true => Err("it has a NUL in it; remove that".to_owned()),
        false => Ok(text.replace("\r\n", "\n")),
    };
    let variable = |(name, raw): (&String, &Raw)| match name.is_empty() || name.contains(['=', '\0']) {
        true => Err(Problem::at(raw, "env", format!("{name:?} cannot be the name of a variable"))),
        false => Ok((name.clone(), read(raw, "env", text)?)),
    };
    let workdir = optional(&table.workdir, "workdir", plain_absolute_path)?;
    Ok(CallDefaults {
        env: table.env.iter().map(variable).collect::<Result<_, _>>()?,
        user: optional(&table.user, "user", text)?.unwrap_or_default(),
        workdir: workdir.unwrap_or_default().to_string_lossy().into(),
    })
}
