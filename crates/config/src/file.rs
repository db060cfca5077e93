//! Parses the whole config file. It lists the top-level keys and their defaults, and passes each table to the
//! sibling module that validates it. [`Config::parse`] is the only caller.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

use super::allowed_callers::only_user;
use super::callers::{self, CallerDirectory, UserTable};
use super::egress::EgressTable;
use super::images::{self, ImagesTable, RegistryTable};
use super::mcp::{EntryTable, InstallTable};
use super::microvm::MicrovmTable;
use super::monitoring::MonitoringTable;
use super::policy::PolicyTable;
use super::profile::{ProfileTable, profile};
use super::remote::RemoteTable;
use super::secrets::SecretTable;
use super::storage::{AuditTable, KeysTable, SnapshotsTable};
use super::tenant_limits::{Limits, LimitsTable};
use super::values::{self, ConfigError, RawValue, number, read_list, read_optional};
use super::{Capacity, Config, DEFAULT_PROFILE, DEFAULT_SOCKET, DEFAULT_STATE_DIR};
use sandboxd_model::limits::Bounds;
use sandboxd_model::{self as model, parse_absolute_path};

const IMAGE_DIR: &str = "/usr/local/share/sandboxd/images";
const RUNS: Bounds<u64> = Bounds { min: 1, max: 4000, show: |runs| runs.to_string() };
const OVERCOMMIT: Bounds<f64> = Bounds { min: 0.01, max: 1000.0, show: |factor| factor.to_string() };

/// The config file as serde reads it, before any value is validated.
#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table")]
struct ConfigFile {
    node: Option<RawValue>,
    socket: Option<RawValue>,
    socket_group: Option<RawValue>,
    state_dir: Option<RawValue>,
    cgroup_root: Option<RawValue>,
    image_dir: Option<RawValue>,
    images: ImagesTable,
    registries: BTreeMap<Spanned<String>, RegistryTable>,
    admins: Vec<RawValue>,
    users: BTreeMap<Spanned<String>, UserTable>,
    remote: Option<Spanned<RemoteTable>>,
    policy: PolicyTable,
    limits: LimitsTable,
    tenants: BTreeMap<Spanned<String>, LimitsTable>,
    keys: KeysTable,
    snapshots: SnapshotsTable,
    audit: AuditTable,
    monitoring: MonitoringTable,
    capacity: CapacityTable,
    microvm: MicrovmTable,
    egress: EgressTable,
    secrets: BTreeMap<Spanned<String>, SecretTable>,
    profiles: BTreeMap<Spanned<String>, ProfileTable>,
    mcp: BTreeMap<Spanned<String>, EntryTable>,
    mcp_install: InstallTable,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [capacity] table")]
struct CapacityTable {
    max_runs: Option<RawValue>,
    disk_overcommit: Option<RawValue>,
    memory_overcommit: Option<RawValue>,
    mount_reserve: Option<RawValue>,
}

pub fn parse(text: &str) -> Result<Config, ConfigError> {
    let malformed = |error| ConfigError::from_toml(&error, &[]);
    let document = DeTable::parse(text).map_err(malformed)?;
    let file = ConfigFile::deserialize(Deserializer::from(document.clone())).map_err(malformed)?;

    let secrets = file.secrets.iter().map(|(name, table)| table.read(name)).collect::<Result<_, _>>()?;
    let mut profiles =
        BTreeMap::from([(DEFAULT_PROFILE.to_owned(), profile(&ProfileTable::default(), &secrets, false)?)]);
    for (name, table) in &file.profiles {
        profiles.insert(values::table_name(name, "profiles")?, profile(table, &secrets, false)?);
    }
    let mut mcp = BTreeMap::new();
    for (name, table) in &file.mcp {
        mcp.insert(values::table_name(name, "mcp")?, table.read(name, document.get_ref(), &secrets)?.into());
    }

    let users = callers::users(&file.users)?;
    let directory = CallerDirectory::new(&users, file.remote.is_some());
    let limits = file.limits.read(&Limits::default(), &mcp)?;
    let mut tenants = BTreeMap::new();
    for (name, table) in &file.tenants {
        let refuse = |problem| ConfigError::at(name, "tenants", problem);
        let tenant = directory.resolve_tenant(name.get_ref()).map_err(refuse)?;
        if tenants.insert(tenant.clone(), table.read(&limits, &mcp)?).is_some() {
            return Err(refuse(format!("{tenant} is listed twice; drop one")));
        }
    }

    let node = |name: &str| match model::is_node_name(name) {
        true => Ok(name.to_owned()),
        false => {
            Err("a name is 1 to 40 lower-case letters, digits or hyphens, with no hyphen first".to_owned())
        }
    };
    let factor = |raw, key| read_optional(raw, key, |text| number(text, &OVERCOMMIT));
    let socket_gid = read_optional(&file.socket_group, "socket_group", values::gid)?;
    Ok(Config {
        file: None,
        node: read_optional(&file.node, "node", node)?.unwrap_or("local".into()),
        socket: read_optional(&file.socket, "socket", parse_absolute_path)?.unwrap_or(DEFAULT_SOCKET.into()),
        socket_gid,
        state_dir: read_optional(&file.state_dir, "state_dir", parse_absolute_path)?
            .unwrap_or(DEFAULT_STATE_DIR.into()),
        cgroup_root: read_optional(&file.cgroup_root, "cgroup_root", parse_absolute_path)?,
        image_dir: read_optional(&file.image_dir, "image_dir", parse_absolute_path)?
            .unwrap_or(IMAGE_DIR.into()),
        images: file.images.read()?,
        registries: images::registries(&file.registries)?,
        admins: read_list(&file.admins, "admins", callers::name)?.into_iter().collect(),
        users,
        only_user: only_user(socket_gid).filter(|_| file.remote.is_none()),
        remote: file.remote.as_ref().map(RemoteTable::read).transpose()?,
        policy: file.policy.read(&directory)?.map(Into::into),
        limits,
        tenants,
        keys: file.keys.read()?,
        snapshots: file.snapshots.read()?,
        sync_audit: file.audit.sync,
        monitoring: file.monitoring.read()?,
        capacity: Capacity {
            max_runs: read_optional(&file.capacity.max_runs, "max_runs", |text| number(text, &RUNS))?
                .unwrap_or(1024),
            disk_overcommit: factor(&file.capacity.disk_overcommit, "disk_overcommit")?.unwrap_or(1.0),
            memory_overcommit: factor(&file.capacity.memory_overcommit, "memory_overcommit")?.unwrap_or(4.0),
            mount_reserve: read_optional(&file.capacity.mount_reserve, "mount_reserve", |text| {
                values::size(text, &model::limits::DISK)
            })?
            .unwrap_or(4 * model::units::GIB),
        },
        microvm: file.microvm.read()?,
        egress: file.egress.read()?,
        secrets,
        profiles,
        mcp,
        mcp_install: file.mcp_install.read()?,
    })
}
