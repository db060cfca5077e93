//! The `[keys]`, `[snapshots]` and `[audit]` tables.

use std::time::Duration;

use serde::Deserialize;

use super::values::{Problem, Raw, duration, optional, pair, size};
use crate::model::limits::{self, Bounds};
use crate::model::units::{GIB, MIB};

#[derive(Debug)]
pub struct KeysConfig {
    pub retention: Duration,
    pub output: u64,
    pub output_per_tenant: u64,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [keys] table")]
pub struct KeysTable {
    retention: Option<Raw>,
    output: Option<Raw>,
    output_per_tenant: Option<Raw>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "an [audit] table")]
pub struct AuditTable {
    pub sync: bool,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [snapshots] table")]
pub struct SnapshotsTable {
    ttl: Option<Raw>,
    max_ttl: Option<Raw>,
}

#[derive(Debug)]
pub struct SnapshotsConfig {
    pub ttl: Duration,
    pub max_ttl: Duration,
}

impl SnapshotsTable {
    pub fn read(&self) -> Result<SnapshotsConfig, Problem> {
        let built_in = [7, 30].map(|days| Duration::from_secs(days * 86_400));
        let [ttl, max_ttl] = pair("ttl", [&self.ttl, &self.max_ttl], duration, &limits::TTL, built_in)?;
        Ok(SnapshotsConfig { ttl, max_ttl })
    }
}

impl KeysTable {
    pub fn read(&self) -> Result<KeysConfig, Problem> {
        let (week, output) =
            (Duration::from_secs(7 * 86_400), Bounds { min: limits::HASHED_OUTPUT, ..limits::OUTPUT });
        Ok(KeysConfig {
            retention: optional(&self.retention, "retention", |text| duration(text, &limits::TTL))?
                .unwrap_or(week),
            output: optional(&self.output, "output", |text| size(text, &output))?.unwrap_or(2 * MIB),
            output_per_tenant: optional(&self.output_per_tenant, "output_per_tenant", |text| {
                size(text, &limits::TRANSFER)
            })?
            .unwrap_or(4 * GIB),
        })
    }
}
