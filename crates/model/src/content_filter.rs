//! The names of the content filters for MCP, of their actions, and of the marks that describe what a tool
//! does with data. The config, the policy and the audit log all spell them in snake case.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// One kind of content that an entry can have filtered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    Credentials,
    EmailAddresses,
    PhoneNumbers,
    CardNumbers,
    AccountNumbers,
    HiddenUnicode,
    Injection,
    ShellMetacharacters,
    /// A result that is larger than the entry's `max_size`.
    Oversize,
}

/// What happens to a message that a filter matches. The later variants are the stricter ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FilterAction {
    Redact,
    Ask,
    Block,
}

/// The filters that are turned on, each with its action.
pub type FilterActions = BTreeMap<Filter, FilterAction>;

/// What the operator says that a tool can do. A prompt injection needs all three in order to steal data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    /// The tool reads private data.
    PrivateData,
    /// The tool returns content that an attacker could have written.
    UntrustedContent,
    /// The tool can send data to a place where an attacker could read it.
    SendsData,
}

pub type Marks = BTreeSet<Mark>;
