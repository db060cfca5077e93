//! The `[keys]`, `[snapshots]` and `[audit]` tables, which say how the daemon stores results, snapshots and
//! audit records.

use std::time::Duration;

use serde::Deserialize;

use super::values::{
    ConfigError, DefaultAndMax, RawValue, duration, read_default_and_max, read_optional, size,
};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::{GIB, MIB};

/// The settings of the `[keys]` table, for the results that are stored under idempotency keys.
#[derive(Debug)]
pub struct KeysConfig {
    /// How long a key and its result are kept.
    pub retention: Duration,
    /// The most bytes of each output stream that are stored under one key.
    pub output: u64,
    /// The most bytes of output that are stored under all the keys of one tenant.
    pub output_per_tenant: u64,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [keys] table")]
pub struct KeysTable {
    retention: Option<RawValue>,
    output: Option<RawValue>,
    output_per_tenant: Option<RawValue>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "an [audit] table")]
pub struct AuditTable {
    pub sync: bool,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [snapshots] table")]
pub struct SnapshotsTable {
    ttl: Option<RawValue>,
    max_ttl: Option<RawValue>,
}

/// The settings of the `[snapshots]` table: how long a snapshot is kept by default, and at most.
#[derive(Debug)]
pub struct SnapshotsConfig {
    pub ttl: Duration,
    pub max_ttl: Duration,
}

impl SnapshotsTable {
    pub fn read(&self) -> Result<SnapshotsConfig, ConfigError> {
        let built_in = [7, 30].map(|days| Duration::from_secs(days * 86_400));
        let DefaultAndMax { default: ttl, max: max_ttl } =
            read_default_and_max("ttl", [&self.ttl, &self.max_ttl], duration, &limits::TTL, built_in)?;
        Ok(SnapshotsConfig { ttl, max_ttl })
    }
}

impl KeysTable {
    pub fn read(&self) -> Result<KeysConfig, ConfigError> {
        let (week, output) =
            (Duration::from_secs(7 * 86_400), Bounds { min: limits::HASHED_OUTPUT, ..limits::OUTPUT });
        Ok(KeysConfig {
            retention: read_optional(&self.retention, "retention", |text| duration(text, &limits::TTL))?
                .unwrap_or(week),
            output: read_optional(&self.output, "output", |text| size(text, &output))?.unwrap_or(2 * MIB),
            output_per_tenant: read_optional(&self.output_per_tenant, "output_per_tenant", |text| {
                size(text, &limits::TRANSFER)
            })?
            .unwrap_or(4 * GIB),
        })
    }
}
