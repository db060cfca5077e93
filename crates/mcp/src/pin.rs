//! A pin records the tools, prompts and instructions of a server that the operator has reviewed, and the
//! settings that the server was started with. Anything that differs from the pin is withheld from clients.
//!
//! `inspection` builds a pin, `server_store` saves it, and `tools`, `prompts` and `instructions` enforce it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::launch::Launch;
use super::list::ListItem;
use sandboxd_model::{Digest, Escaped, limits};

/// What the operator has accepted from one server. Pins are stored on disk, so a new field needs a default.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Pin {
    launch: LaunchSettings,
    /// The accepted definitions of each tool. There can be several, because a server may show different
    /// clients different definitions.
    pub(super) tools: BTreeMap<String, Vec<Value>>,
    /// The accepted instructions. Older pins lack this field and the next two, and so allow no instructions
    /// and no prompts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) instructions: Vec<Value>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) prompts: BTreeMap<String, Vec<Value>>,
    /// What each prompt returned for its sample arguments.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) prompt_texts: BTreeMap<String, Vec<Value>>,
}

/// The settings of a launch that a pin covers. If any of them changes, the pin allows nothing.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct LaunchSettings {
    command: Vec<String>,
    image: String,
    variables: BTreeSet<String>,
    allow: BTreeSet<String>,
    host_ports: BTreeSet<u16>,
    /// A remote server's URL. A hash stands for its query, which may hold a key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    url: Option<String>,
    /// The names of the headers that a remote server is sent.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    headers: BTreeSet<String>,
}

impl Pin {
    /// Returns a pin that allows nothing yet.
    pub fn empty(launch: &Launch) -> Self {
        Self {
            launch: Self::launch_settings(launch),
            tools: BTreeMap::new(),
            instructions: Vec::new(),
            prompts: BTreeMap::new(),
            prompt_texts: BTreeMap::new(),
        }
    }

    pub fn launch_settings(Launch { entry, spec, .. }: &Launch) -> LaunchSettings {
        let (egress, remote) = (&spec.granted.egress, entry.remote.as_ref());
        let url = remote.map(|remote| match remote.url.query() {
            Some(query) => format!("{}?{}", remote.display_url(), Digest::sha256(query)),
            None => remote.display_url().into(),
        });
        LaunchSettings {
            command: entry.command.clone(),
            image: if remote.is_some() { String::new() } else { spec.image.clone() },
            variables: entry.variables.clone(),
            allow: egress.allow.iter().map(ToString::to_string).collect(),
            host_ports: egress.host_ports.clone(),
            url,
            headers: remote
                .iter()
                .flat_map(|remote| &remote.headers)
                .map(|header| header.name.clone())
                .collect(),
        }
    }

    /// Returns why the tool must be withheld, or `None` if the pin allows it.
    pub fn reason_to_withhold_tool(
        &self,
        settings: &LaunchSettings,
        tool: &ListItem,
    ) -> Option<&'static str> {
        self.compare(settings, self.tools.get(&tool.name), &tool.definition)
    }

    /// Returns why the prompt must be withheld, or `None` if the pin allows its definition.
    pub fn reason_to_withhold_prompt(
        &self,
        settings: &LaunchSettings,
        prompt: &ListItem,
    ) -> Option<&'static str> {
        self.compare(settings, self.prompts.get(&prompt.name), &prompt.definition)
    }

    /// Returns why the server's instructions must be withheld, or `None` if the pin allows them.
    pub fn reason_to_withhold_instructions(
        &self,
        settings: &LaunchSettings,
        instructions: &str,
    ) -> Option<&'static str> {
        self.compare(settings, Some(&self.instructions), instructions)
    }

    fn compare(
        &self,
        settings: &LaunchSettings,
        pinned: Option<&Vec<Value>>,
        seen: &str,
    ) -> Option<&'static str> {
        match pinned.filter(|pinned| !pinned.is_empty()) {
            _ if self.launch != *settings => Some("the server's entry has changed since it was pinned"),
            None => Some("it has appeared since the server was pinned"),
            Some(pinned) if parse_value(seen).is_some_and(|seen| pinned.contains(&seen)) => None,
            Some(_) => Some("it has changed since the server was pinned"),
        }
    }

    /// Formats the pin for the operator to review, with one value on each line and invisible characters
    /// escaped.
    pub fn to_review_text(&self) -> String {
        let text = serde_json::to_string_pretty(self).unwrap_or_default();
        text.lines().map(|line| format!("{}\n", Escaped(line))).collect()
    }
}

/// Parses JSON into the form that a pin stores, with sorted keys. Returns `None` if the text is too large to
/// pin or cannot be parsed.
pub fn parse_value(text: &str) -> Option<Value> {
    let text = Some(text).filter(|text| text.len() <= limits::MCP_PINNED_TOOL_BYTES)?;
    let mut definition: Value = serde_json::from_str(text).ok()?;
    definition.sort_all_objects();
    Some(definition)
}
