//! `[limits]`, which holds for each tenant, and the `[tenants.NAME]` tables, which are laid over it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::McpEntry;
use super::values::{self, Problem, Raw, duration, number, optional, size};
use crate::model::limits::{self, Bounds};
use crate::model::rate::Rate;
use crate::model::{Action, clip};

const COUNT: Bounds<u64> = Bounds { min: 0, max: i64::MAX as u64, show: |count| count.to_string() };

type Servers = BTreeMap<String, Arc<McpEntry>>;

/// What is absent has no limit, but for snapshots.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    /// By `SERVER/TOOL`, `SERVER/*`, an action, or `*` for all calls.
    pub rates: BTreeMap<String, Rate>,
    pub runs: Option<u64>,
    pub memory: Option<u64>,
    pub snapshots: Option<u64>,
    pub snapshot_size: Option<u64>,
    pub per_run: Budget,
    pub per_day: Budget,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    pub calls: Option<u64>,
    pub cpu: Option<Duration>,
    pub egress: Option<u64>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table of limits")]
pub struct LimitsTable {
    rates: BTreeMap<Spanned<String>, Raw>,
    runs: Option<Raw>,
    memory: Option<Raw>,
    snapshots: Option<Raw>,
    snapshot_size: Option<Raw>,
    per_run: BudgetTable,
    per_day: BudgetTable,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a table with `calls`, `cpu` or `egress`")]
struct BudgetTable {
    calls: Option<Raw>,
    cpu: Option<Raw>,
    egress: Option<Raw>,
}

impl LimitsTable {
    pub fn read(&self, base: &Limits, servers: &Servers) -> Result<Limits, Problem> {
        let mut rates = base.rates.clone();
        for (name, raw) in &self.rates {
            check_rate_name(name.get_ref(), servers)
                .map_err(|problem| Problem::at(name, "rates", problem))?;
            rates.insert(name.get_ref().clone(), values::read(raw, "rates", str::parse)?);
        }
        Ok(Limits {
            rates,
            runs: optional(&self.runs, "runs", |text| number(text, &COUNT))?.or(base.runs),
            memory: optional(&self.memory, "memory", |text| size(text, &limits::MEMORY))?.or(base.memory),
            snapshots: optional(&self.snapshots, "snapshots", |text| number(text, &COUNT))?
                .or(base.snapshots),
            snapshot_size: optional(&self.snapshot_size, "snapshot_size", |text| {
                size(text, &limits::TRANSFER)
            })?
            .or(base.snapshot_size),
            per_run: self.per_run.read(base.per_run)?,
            per_day: self.per_day.read(base.per_day)?,
        })
    }
}

impl BudgetTable {
    fn read(&self, base: Budget) -> Result<Budget, Problem> {
        Ok(Budget {
            calls: optional(&self.calls, "calls", |text| number(text, &COUNT))?.or(base.calls),
            cpu: optional(&self.cpu, "cpu", |text| duration(text, &limits::TIMEOUT))?.or(base.cpu),
            egress: optional(&self.egress, "egress", |text| size(text, &limits::TRANSFER))?.or(base.egress),
        })
    }
}

/// A misspelt one would limit nothing.
fn check_rate_name(name: &str, servers: &Servers) -> Result<(), String> {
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
