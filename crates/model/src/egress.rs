//! The rules that say where a Run may connect, and the record of what it was denied. The `egress` crate
//! enforces the rules and reports the denials.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::units::GIB;
use super::{Host, Rule};

/// A Run's network allowlist and network limits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EgressRules {
    pub allow: Vec<Rule>,
    /// The ports on the host's loopback interface that the Run may connect to.
    pub host_ports: BTreeSet<u16>,
    /// The most connections that can be open at the same time.
    pub connections: u64,
    /// The most bytes that the Run may send and receive in total over its lifetime.
    pub transfer: u64,
}

impl Default for EgressRules {
    fn default() -> Self {
        Self { allow: Vec::new(), host_ports: BTreeSet::new(), connections: 256, transfer: 64 * GIB }
    }
}

impl EgressRules {
    pub fn permits(&self, host: &Host, port: u16) -> bool {
        self.allow.iter().any(|rule| rule.permits(host, port))
    }

    /// Returns whether `host` is allowed on at least one port.
    pub fn matches_host(&self, host: &Host) -> bool {
        self.allow.iter().any(|rule| rule.matches_host(host))
    }

    pub fn add(&mut self, rule: Rule) {
        if !self.allow.contains(&rule) {
            self.allow.push(rule);
        }
    }
}

/// A DNS lookup, a connection or an HTTP request that was blocked or that failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub host: Host,
    /// Absent for a DNS lookup.
    pub port: Option<u16>,
    pub reason: DenialReason,
    /// The explanation, as a clause in which "it" refers to the host.
    pub why: String,
    /// The rule that would have allowed the attempt, if there is such a rule.
    pub missing_rule: Option<Rule>,
    /// How many times the same denial occurred.
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DenialReason {
    NotAllowed,
    InternalAddress,
    NameMismatch,
    Malformed,
    Limit,
    Unreachable,
    SecretRefused,
}

impl Denial {
    pub fn destination(&self) -> String {
        self.port.map_or(self.host.to_string(), |port| self.host.with_port(port))
    }

    /// Describes the denial, and names the flag that would have prevented it, if there is one.
    pub fn with_advice(&self) -> String {
        match &self.missing_rule {
            Some(rule) => format!("{self}; --allow {rule} would permit it"),
            None => self.to_string(),
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let verdict = if self.reason == DenialReason::Unreachable { "could not reach" } else { "denied" };
        write!(formatter, "{verdict} {}: {}", self.destination(), self.why)
    }
}

/// A list of denials with a bounded length.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Denials {
    /// The most recent distinct denials, ordered by their first occurrence.
    pub listed: Vec<Denial>,
    /// How many denials were dropped from `listed` to keep it within [`Denials::MAX_LISTED`].
    pub unlisted: u64,
}

impl Denials {
    pub const MAX_LISTED: usize = 32;

    /// Adds a denial, or adds its count to the listed denial with the same host, port and reason. Returns
    /// whether the list had no such denial yet.
    pub fn add(&mut self, new: &Denial) -> bool {
        let is_same =
            |old: &&mut Denial| (&old.host, old.port, old.reason) == (&new.host, new.port, new.reason);
        if let Some(old) = self.listed.iter_mut().find(is_same) {
            old.count += new.count;
            return false;
        }
        self.listed.push(new.clone());
        if self.listed.len() > Self::MAX_LISTED {
            self.unlisted += self.listed.remove(0).count;
        }
        true
    }
}

/// What a Run has used of the network so far.
#[derive(Clone, Debug, Default)]
pub struct EgressUsage {
    pub connections: u64,
    pub transferred: u64,
    pub denials: Denials,
}
