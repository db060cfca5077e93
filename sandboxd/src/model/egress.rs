//! Where a Run may connect, and what it was denied.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::units::GIB;
use super::{Host, Rule};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EgressRules {
    pub allow: Vec<Rule>,
    /// Of the host's loopback.
    pub host_ports: BTreeSet<u16>,
    /// Open at once.
    pub connections: u64,
    /// Bytes in both directions, over the Run's life.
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

    /// Whether `host` is allowed on some port.
    pub fn names(&self, host: &Host) -> bool {
        self.allow.iter().any(|rule| rule.names(host))
    }

    pub fn add(&mut self, rule: Rule) {
        if !self.allow.contains(&rule) {
            self.allow.push(rule);
        }
    }
}

/// A lookup, a connection or a request that did not get through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub host: Host,
    /// A lookup has none.
    pub port: Option<u16>,
    pub reason: DenialReason,
    /// A clause in which "it" is the host.
    pub why: String,
    /// The one that would have let it through, if one would.
    pub missing_rule: Option<Rule>,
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
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let verdict = if self.reason == DenialReason::Unreachable { "could not reach" } else { "denied" };
        write!(formatter, "{verdict} {}: {}", self.destination(), self.why)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Denials {
    /// The latest distinct ones, in the order of their first time.
    pub listed: Vec<Denial>,
    pub unlisted: u64,
}

impl Denials {
    pub const MAX_LISTED: usize = 32;

    /// Returns whether it is the first of its kind in the list.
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

#[derive(Clone, Debug, Default)]
pub struct EgressUsage {
    pub connections: u64,
    pub transferred: u64,
    pub denials: Denials,
}
