//! The hard limits, which apply to every caller, including admins, and to the config file. docs/limits.md
//! lists them.

use std::time::Duration;

use super::Error;
use super::units::{GIB, MIB, TIB, format_duration, format_size};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// The allowed range of a quantity that a profile or a request sets.
pub struct Bounds<T> {
    pub min: T,
    pub max: T,
    /// Formats a value for an error message.
    pub show: fn(T) -> String,
}

/// Fails if the repeated `field` of a request has more than `max` entries.
pub fn check_count(field: &str, count: usize, max: usize) -> Result<(), Error> {
    let too_many = || Error::invalid(field, format!("it has {count} entries, and the limit is {max}"));
    if count > max { Err(too_many()) } else { Ok(()) }
}

pub const CPUS: Bounds<f64> = Bounds { min: 0.01, max: 1024.0, show: |cpus| cpus.to_string() };
pub const MEMORY: Bounds<u64> = Bounds { min: 16 * MIB, max: 16 * TIB, show: format_size };
pub const DISK: Bounds<u64> = Bounds { min: 8 * MIB, max: 8 * TIB, show: format_size };
pub const PIDS: Bounds<u64> = Bounds { min: 1, max: 65536, show: |pids| pids.to_string() };
pub const TTL: Bounds<Duration> = Bounds { min: Duration::from_secs(1), max: YEAR, show: format_duration };
pub const TIMEOUT: Bounds<Duration> =
    Bounds { min: Duration::from_millis(1), max: YEAR, show: format_duration };
pub const KILL_GRACE: Bounds<Duration> =
    Bounds { min: Duration::ZERO, max: Duration::from_secs(60), show: format_duration };
/// How many bytes the agent keeps of each output stream of one call.
pub const OUTPUT: Bounds<u64> = Bounds { min: 1, max: OUTPUT_PER_RUN / 2, show: format_size };
pub const CONNECTIONS: Bounds<u64> = Bounds { min: 1, max: 16384, show: |count| count.to_string() };
/// How many sandboxes one profile's warm pool holds.
pub const WARM: Bounds<u64> = Bounds { min: 0, max: 256, show: |count| count.to_string() };
pub const TRANSFER: Bounds<u64> = Bounds { min: 1, max: 1024 * TIB, show: format_size };

/// How many bytes of output an agent keeps for all of its calls together.
pub const OUTPUT_PER_RUN: u64 = GIB / 8;
pub const MESSAGE_BYTES: usize = 4 << 20;
pub const MOUNTS: usize = 32;
/// The most private networks that one Run can join.
pub const NETWORKS: usize = 8;
/// The most aliases that a Run can have on one network.
pub const ALIASES: usize = 64;
pub const VOLUMES: usize = 8;
pub const EXTRA_HOSTS: usize = 256;
/// The most git paths that can be protected in one writable mount. Each path is a separate mount in the Run.
pub const PROTECTED_GIT_PATHS: usize = 4096;
pub const RULES: usize = 1024;
pub const HOST_PORTS: usize = 64;
pub const SECRETS: usize = 16;
pub const MCP_MESSAGE_BYTES: usize = 32 << 20;
/// The deepest JSON nesting in an MCP message. serde_json fails at a depth of 128, and storing a definition
/// in a pin adds some levels.
pub const MCP_DEPTH: usize = 100;
/// The most unanswered requests in each direction of one MCP session.
pub const MCP_OPEN_REQUESTS: usize = 1024;
pub const MCP_TOOLS: usize = 4096;
/// The most MCP sessions of one caller.
pub const MCP_SESSIONS: usize = 1024;
pub const MCP_SUBJECT_BYTES: usize = 256;
pub const MCP_PINNED_TOOL_BYTES: usize = 256 << 10;
pub const MCP_PIN_BYTES: usize = 2 << 20;
/// How many bytes of each output stream of a command, taken from the head and the tail, are hashed for the
/// audit log.
pub const HASHED_OUTPUT: u64 = 64 << 10;
/// The most vCPUs that Firecracker supports.
pub const MICROVM_CPUS: f64 = 32.0;

impl<T: PartialOrd + Copy> Bounds<T> {
    pub fn check(&self, value: T) -> Result<T, String> {
        if (self.min..=self.max).contains(&value) {
            Ok(value)
        } else {
            Err(self.out_of_range_message((self.show)(value)))
        }
    }

    pub fn out_of_range_message(&self, shown: impl std::fmt::Display) -> String {
        format!("{shown} is out of range; give {} to {}", (self.show)(self.min), (self.show)(self.max))
    }
}

/// The most byte-range locks that a jail may hold. Each lock takes about 200 bytes of the host's memory,
/// which no cap covers.
pub const FILE_LOCKS: usize = 16_384;
