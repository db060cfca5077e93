//! The `[limits]` table, which applies to every tenant, and the `[tenants.NAME]` tables, which override it
//! for one tenant. The gate enforces these limits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::McpEntry;
use super::values::{self, ConfigError, RawValue, duration, number, read_optional, size};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::rate::Rate;
use sandboxd_model::{Action, clip};

const COUNT: Bounds<u64> = Bounds { min: 0, max: i64::MAX as u64, show: |count| count.to_string() };

type McpEntries = BTreeMap<String, Arc<McpEntry>>;

/// The limits of one tenant. `None` means no limit, except that the two snapshot limits have built-in
/// defaults.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    /// The rate limits. A key is `SERVER/TOOL`, `SERVER/*`, an action, or `*` for all calls.
    pub rates: BTreeMap<String, Rate>,
    /// The most live Runs that the tenant may have.
    pub runs: Option<u64>,
    /// The most that the memory caps of the tenant's live Runs may add up to.
    pub memory: Option<u64>,
    pub snapshots: Option<u64>,
    pub snapshot_size: Option<u64>,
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

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table of limits")]
pub struct LimitsTable {
    rates: BTreeMap<Spanned<String>, RawValue>,
    runs: Option<RawValue>,
    memory: Option<RawValue>,
    snapshots: Option<RawValue>,
    snapshot_size: Option<RawValue>,
    per_run: BudgetTable,
    per_day: BudgetTable,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table with `calls`, `cpu` or `egress`")]
struct BudgetTable {
    calls: Option<RawValue>,
    cpu: Option<RawValue>,
    egress: Option<RawValue>,
}

impl LimitsTable {
    /// Validates the table. A key that the table omits gets its value from `base`.
    pub fn read(&self, base: &Limits, servers: &McpEntries) -> Result<Limits, ConfigError> {
        let mut rates = base.rates.clone();
        for (name, raw) in &self.rates {
            check_rate_name(name.get_ref(), servers)
                .map_err(|problem| ConfigError::at(name, "rates", problem))?;
            rates.insert(name.get_ref().clone(), values::read(raw, "rates", str::parse)?);
        }
        Ok(Limits {
            rates,
            runs: read_optional(&self.runs, "runs", |text| number(text, &COUNT))?.or(base.runs),
            memory: read_optional(&self.memory, "memory", |text| size(text, &limits::MEMORY))?
                .or(base.memory),
            snapshots: read_optional(&self.snapshots, "snapshots", |text| number(text, &COUNT))?
                .or(base.snapshots),
            snapshot_size: read_optional(&self.snapshot_size, "snapshot_size", |text| {
                size(text, &limits::TRANSFER)
            })?
            .or(base.snapshot_size),
            per_run: self.per_run.read(base.per_run)?,
            per_day: self.per_day.read(base.per_day)?,
        })
    }
}

impl BudgetTable {
    fn read(&self, base: Budget) -> Result<Budget, ConfigError> {
        Ok(Budget {
            calls: read_optional(&self.calls, "calls", |text| number(text, &COUNT))?.or(base.calls),
            cpu: read_optional(&self.cpu, "cpu", |text| duration(text, &limits::TIMEOUT))?.or(base.cpu),
            egress: read_optional(&self.egress, "egress", |text| size(text, &limits::TRANSFER))?
                .or(base.egress),
        })
    }
}

/// Checks a key of `rates`, because a misspelt key would silently limit nothing.
fn check_rate_name(name: &str, servers: &McpEntries) -> Result<(), String> {
    match name.split_once('/') {
        Some((server, _)) if !servers.contains_key(server) => {
            Err(format!("there is no [mcp.{}]; add it, or correct the name", clip(server, 80)))
        }
        Some((_, tool)) if tool == "*" || !tool.contains('*') => Ok(()),
        None if name == "*" || serde_json::from_value::<Action>(name.into()).is_ok() => Ok(()),
        _ => Err(format!(
            "\"{}\" is not SERVER/TOOL, SERVER/*, `*`, or an action such as exec",
            clip(name, 80)
        )),
    }
}
