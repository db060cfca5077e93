//! The settings of a sandbox that a Run has no field for. They are kept in the Run's labels.
//!
//! E2B's metadata can have any keys and long values, and a label cannot. So the settings are one JSON text,
//! which is cut into the labels `e2b.00`, `e2b.01` and so on.

use std::collections::BTreeMap;

use sandboxd_proto::v1::Run;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The label that has the name of the key to which a Run belongs.
pub const KEY_LABEL: &str = "e2b.key";
/// The daemon's limit on a label's value.
const MAX_PART_BYTES: usize = 256;
/// The daemon allows 64 labels.
const MAX_PARTS: usize = 60;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Settings {
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    #[serde(flatten)]
    pub ports: PortSettings,
}

/// The settings that decide how a request to one of the sandbox's ports is served.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PortSettings {
    /// Whether the ports of the sandbox's own programs need no token.
    pub public: bool,
    /// Whether a request resumes the sandbox if it is paused.
    pub auto_resume: bool,
    /// The `Host` header that the sandbox's programs get, in which `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

impl Settings {
    pub fn of(run: &Run) -> Self {
        Self::from_labels(&run.labels)
    }

    fn from_labels(labels: &BTreeMap<String, String>) -> Self {
        let text: String =
            (0..).map_while(|index| labels.get(&part_label(index)).map(String::as_str)).collect();
        // A copy of a snapshot inherits the saved Run's labels, so parts of a longer text may follow.
        Self::deserialize(&mut serde_json::Deserializer::from_str(&text)).unwrap_or_default()
    }

    pub fn to_labels(&self, key_name: &str) -> Result<BTreeMap<String, String>> {
        let text = serde_json::json!(self).to_string();
        let mut labels = BTreeMap::from([(KEY_LABEL.into(), key_name.into())]);
        let mut rest = text.as_str();
        for index in 0..MAX_PARTS {
            let part;
            (part, rest) = rest.split_at(rest.floor_char_boundary(MAX_PART_BYTES));
            labels.insert(part_label(index), part.into());
            if rest.is_empty() {
                return Ok(labels);
            }
        }
        Err(Error::invalid("the metadata is too large; as JSON, it can have up to 14 KiB"))
    }
}

fn part_label(index: usize) -> String {
    format!("e2b.{index:02}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_replace_the_longer_ones_that_a_copy_inherits() {
        let with =
            |value: String| Settings { metadata: [("a b".into(), value)].into(), ..Default::default() };
        let mut labels = with("€".repeat(4000)).to_labels("alice").unwrap();
        assert!(labels.values().all(|value| value.len() <= MAX_PART_BYTES));
        assert_eq!(Settings::from_labels(&labels).metadata["a b"], "€".repeat(4000));
        labels.extend(with("\0".into()).to_labels("alice").unwrap());
        assert_eq!(Settings::from_labels(&labels).metadata["a b"], "\0");
        assert!(with("x".repeat(16 << 10)).to_labels("alice").is_err());
    }
}
