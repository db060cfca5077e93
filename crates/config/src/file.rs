//! Reads the whole config file. It lists the top-level keys and their defaults, and passes each table to the
//! sibling module that validates it. `load` is the only caller.

use std::path::Path;

use toml::de::DeTable;

use super::allowed_callers::only_user;
use super::findings::Report;
use super::profile::Definitions;
use super::table::Table;
use super::values::{self, number, size};
use super::{
    Capacity, Config, DEFAULT_SOCKET, DEFAULT_STATE_DIR, callers, egress, images, mcp, microvm, monitoring,
    policy, profile, remote, secrets, storage, tenant_limits,
};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::GIB;
use sandboxd_model::{is_node_name, parse_absolute_path};

const IMAGE_DIR: &str = "/usr/local/share/sandboxd/images";
const RUNS: Bounds<u64> = Bounds { min: 1, max: 4000, show: |runs| runs.to_string() };
const OVERCOMMIT: Bounds<f64> = Bounds { min: 0.01, max: 1000.0, show: |factor| factor.to_string() };

const KEYS: &[&str] = &[
    "node",
    "socket",
    "socket_group",
    "state_dir",
    "cgroup_root",
    "image_dir",
    "images",
    "registries",
    "admins",
    "users",
    "remote",
    "policy",
    "limits",
    "tenants",
    "keys",
    "snapshots",
    "audit",
    "monitoring",
    "capacity",
    "microvm",
    "egress",
    "secrets",
    "profiles",
    "mcp",
    "mcp_install",
];

/// Reads `document`, which came from the file at `path`. If this adds an error to `report`, the config has
/// defaults in place of the bad values and must not be used.
pub fn read<'a>(report: &'a Report, document: &'a DeTable<'a>, path: Option<&Path>) -> Config {
    let root = &Table::root(report, document, KEYS);
    let node = root.get_or("node", &node_name, "local");
    let socket = root.get_or("socket", &parse_absolute_path, DEFAULT_SOCKET);
    let socket_gid = root.get("socket_group", &values::gid);
    let state_dir = root.get_or("state_dir", &parse_absolute_path, DEFAULT_STATE_DIR);
    let cgroup_root = root.get("cgroup_root", &parse_absolute_path);
    let image_dir = root.get_or("image_dir", &parse_absolute_path, IMAGE_DIR);
    let admins = root.list("admins", &callers::name).into_iter().collect();

    let (users, directory) = callers::users(root);
    let [approval_ttl, step_ttl] = policy::lifetimes(root);
    let policy = policy::read(root, &directory);
    // The policy defines the operator's own scopes, so they are unknown if it could not be loaded.
    match &policy {
        Some(policy) => policy.scopes.iter().for_each(|scopes| callers::check_scopes(root, scopes)),
        None if policy::is_absent(root) => callers::check_scopes(root, &Default::default()),
        None => {}
    }
    let secrets = secrets::read(root);
    let definitions =
        Definitions { secrets: &secrets, secret_tables: &root.map("secrets"), directory: &directory };
    let (profiles, mcp) = (profile::read_all(root, &definitions), mcp::entries(root, &definitions));
    let (limits, tenants) = tenant_limits::read(root, &directory);
    Config {
        file: None,
        findings: Vec::new(),
        node,
        socket,
        socket_gid,
        state_dir,
        cgroup_root,
        image_dir,
        admins,
        users,
        only_user: only_user(socket_gid).filter(|_| !directory.has_remote),
        remote: remote::read(root),
        policy: policy.map(Into::into),
        approval_ttl,
        step_ttl,
        limits,
        tenants,
        capacity: capacity(root),
        images: images::limits(root),
        registries: images::registries(root),
        keys: storage::keys(root),
        snapshots: storage::snapshots(root),
        sync_audit: root.table("audit", &["sync"]).flag_or("sync", false),
        monitoring: monitoring::read(root),
        microvm: microvm::read(root),
        egress: egress::read(root, path),
        secrets,
        profiles,
        mcp,
        mcp_install: mcp::install(root),
    }
}

fn node_name(name: &str) -> Result<String, String> {
    match is_node_name(name) {
        true => Ok(name.into()),
        false => Err("a name is 1 to 40 lower-case letters, digits or hyphens, with no hyphen first".into()),
    }
}

fn capacity(root: &Table) -> Capacity {
    let table =
        root.table("capacity", &["max_runs", "disk_overcommit", "memory_overcommit", "mount_reserve"]);
    Capacity {
        max_runs: table.quantity_or("max_runs", number, &RUNS, 1024),
        disk_overcommit: table.quantity_or("disk_overcommit", number, &OVERCOMMIT, 1.0),
        memory_overcommit: table.quantity_or("memory_overcommit", number, &OVERCOMMIT, 4.0),
        mount_reserve: table.quantity_or("mount_reserve", size, &limits::DISK, 4 * GIB),
    }
}
