use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What counts against a budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spent {
    /// For a tenant: the day in UTC that this is of, counted from 1970.
    pub day: i64,
    pub calls: u64,
    pub cpu: Duration,
    pub egress: u64,
}
