//! The `[limits]` table, which applies to every tenant, and the `[tenants.NAME]` tables, which override it
//! for one tenant. The gate enforces these limits.

use std::collections::BTreeMap;
use std::time::Duration;

use super::callers::CallerDirectory;
use super::table::Table;
use super::values::{duration, number, size, variant};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::rate::Rate;
use sandboxd_model::units::GIB;
use sandboxd_model::{Action, clip};

const COUNT: Bounds<u64> = Bounds { min: 0, max: i64::MAX as u64, show: |count| count.to_string() };

const KEYS: &[&str] =
    &["rates", "runs", "memory", "snapshots", "snapshot_size", "image_size", "per_run", "per_day"];

/// The limits of one tenant. `None` means no limit.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The rate limits. A key is `SERVER/TOOL`, `SERVER/*`, an action, or `*` for all calls.
    pub rates: BTreeMap<String, Rate>,
    /// The most live Runs that the tenant may have.
    pub runs: Option<u64>,
    /// The most that the memory caps of the tenant's live Runs may add up to.
    pub memory: Option<u64>,
    pub snapshots: u64,
    pub snapshot_size: u64,
    /// The most bytes that the tenant's own images and cached build steps may take together.
    pub image_size: u64,
    pub per_run: Budget,
    pub per_day: Budget,
}

/// What may be spent by one Run, or by one tenant in a day. `None` means no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    pub calls: Option<u64>,
    pub cpu: Option<Duration>,
    /// Bytes of network traffic.
    pub egress: Option<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            rates: BTreeMap::new(),
            runs: None,
            memory: None,
            snapshots: 256,
            snapshot_size: 64 * GIB,
            image_size: 64 * GIB,
            per_run: Budget::default(),
            per_day: Budget::default(),
        }
    }
}

/// Returns the limits of `[limits]`, and those of each `[tenants.NAME]` by tenant.
pub fn read(root: &Table, directory: &CallerDirectory) -> (Limits, BTreeMap<String, Limits>) {
    let (base, servers) = (root.table("limits", KEYS), root.map("mcp"));
    let (limits, mut tenants) = (read_limits(&base, &servers), BTreeMap::new());
    for mut table in root.map("tenants").tables(KEYS) {
        table.inherit(&base, &|_| true);
        let limits = read_limits(&table, &servers);
        let Some(tenant) = table.parse_name(&|name| directory.resolve_tenant(name)) else { continue };
        if tenants.insert(tenant.clone(), limits).is_some() {
            table.error(&format!("{tenant} is listed twice; drop one"));
        } else if let Some((severity, problem)) = directory.check_tenant(&tenant) {
            table.report(severity, &problem);
        }
    }
    (limits, tenants)
}

fn read_limits(table: &Table, servers: &Table) -> Limits {
    let (rate_table, mut rates, built_in) = (table.map("rates"), BTreeMap::new(), Limits::default());
    for item in &rate_table.items {
        check_rate_name(item.name, servers).unwrap_or_else(|problem| item.error(&problem));
        rates.extend(rate_table.get(item.name, &str::parse).map(|rate| (item.name.into(), rate)));
    }
    Limits {
        rates,
        runs: table.quantity("runs", number, &COUNT),
        memory: table.quantity("memory", size, &limits::MEMORY),
        snapshots: table.quantity_or("snapshots", number, &COUNT, built_in.snapshots),
        snapshot_size: table.quantity_or("snapshot_size", size, &limits::TRANSFER, built_in.snapshot_size),
        image_size: table.quantity_or("image_size", size, &limits::TRANSFER, built_in.image_size),
        per_run: budget(table, "per_run"),
        per_day: budget(table, "per_day"),
    }
}

fn budget(parent: &Table, name: &'static str) -> Budget {
    let table = parent.table(name, &["calls", "cpu", "egress"]);
    Budget {
        calls: table.quantity("calls", number, &COUNT),
        cpu: table.quantity("cpu", duration, &limits::TIMEOUT),
        egress: table.quantity("egress", size, &limits::TRANSFER),
    }
}

/// Checks a key of `rates`, because a misspelt key would silently limit nothing.
fn check_rate_name(name: &str, servers: &Table) -> Result<(), String> {
    match name.split_once('/') {
        Some((server, _)) if servers.is_certainly_absent(server) => {
            Err(format!("there is no [mcp.{}]; add it, or correct the name", clip(server, 80)))
        }
        Some((_, tool)) if tool == "*" || !tool.contains('*') => Ok(()),
        None if name == "*" || variant::<Action>(name).is_ok() => Ok(()),
        _ => Err(format!(
            "\"{}\" is not SERVER/TOOL, SERVER/*, `*`, or an action such as exec",
            clip(name, 80)
        )),
    }
}
