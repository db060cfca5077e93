//! The `[keys]` and `[snapshots]` tables, which say how the daemon stores results and snapshots.

use std::time::Duration;

use super::table::{DefaultAndMax, Table};
use super::values::{duration, size};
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

/// The settings of the `[snapshots]` table: how long a snapshot is kept by default, and at most.
#[derive(Debug)]
pub struct SnapshotsConfig {
    pub ttl: Duration,
    pub max_ttl: Duration,
}

pub fn snapshots(root: &Table) -> SnapshotsConfig {
    let table = root.table("snapshots", &["ttl", "max_ttl"]);
    let built_in = [7, 30].map(|days| Duration::from_secs(days * 86_400));
    let DefaultAndMax { default: ttl, max: max_ttl } =
        table.default_and_max("ttl", (&table, "max_ttl"), duration, &limits::TTL, built_in);
    SnapshotsConfig { ttl, max_ttl }
}

pub fn keys(root: &Table) -> KeysConfig {
    let table = root.table("keys", &["retention", "output", "output_per_tenant"]);
    let output = Bounds { min: limits::HASHED_OUTPUT, ..limits::OUTPUT };
    KeysConfig {
        retention: table.quantity_or("retention", duration, &limits::TTL, Duration::from_secs(7 * 86_400)),
        output: table.quantity_or("output", size, &output, 2 * MIB),
        output_per_tenant: table.quantity_or("output_per_tenant", size, &limits::TRANSFER, 4 * GIB),
    }
}
