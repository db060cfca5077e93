//! The usage that counts against a budget. The gate updates it, and the store saves it across restarts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How much a Run or an MCP session has used in its lifetime, or a tenant in one day.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BudgetUsage {
    /// For a tenant, the UTC day that the usage belongs to, as the number of days since 1970.
    pub day: i64,
    pub calls: u64,
    pub cpu: Duration,
    /// The bytes that were transferred over the network.
    pub egress: u64,
}
