//! A pin records the tools, prompts and instructions of a server that the operator has reviewed, and the
//! settings that the server was started with. Anything that differs from the pin is withheld from clients.
//!
//! `inspection` builds a pin, `server_store` saves it, and `tools` and `prompts` enforce it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use similar::TextDiff;

use super::session::Session;
use super::tools::ListItem;
use super::{Launch, Servers};
use sandboxd_model::{Digest, Escaped, Result, limits};
use sandboxd_parsers::jsonrpc::{Message, json};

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
}

/// The result of a request to pin a server.
pub struct PinOutcome {
    /// Whether the new pin was saved.
    pub is_pinned: bool,
    /// A unified diff from the old pin to the new one.
    pub difference: String,
    /// The hash of the new pin, which the operator passes back in order to accept the changes.
    pub digest: String,
    pub tools: Vec<String>,
    /// The prompts whose text could not be recorded.
    pub withheld_prompts: Vec<String>,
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
        let egress = &spec.granted.egress;
        LaunchSettings {
            command: entry.command.clone(),
            image: spec.image.clone(),
            variables: entry.variables.clone(),
            allow: egress.allow.iter().map(ToString::to_string).collect(),
            host_ports: egress.host_ports.clone(),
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
    fn to_review_text(&self) -> String {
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

/// Returns the JSON of the instructions in a result of `initialize` or `server/discover`, unless they are
/// absent or empty.
pub fn instructions_in(greeting: &str) -> Result<Option<&str>, String> {
    let [text] = json::members(greeting, ["instructions"])
        .map_err(|why| format!("the server's answer was refused: {why}"))?;
    Ok(text.filter(|text| !["null", "\"\""].contains(text)))
}

impl Session {
    /// Returns the pin that applies to this session, if there is one.
    pub(super) async fn pin(&self) -> Result<Option<Pin>> {
        if self.launch().is_inspection {
            Ok(None)
        } else {
            self.services.store.pin(&self.launch().name).await
        }
    }

    /// Removes the instructions from a result of `initialize` or `server/discover`, if they differ from the
    /// pin.
    pub(super) async fn filter_instructions(&self, result: Message) -> Result<Message, String> {
        let Some(pin) = self.pin().await.map_err(|error| error.message)? else { return Ok(result) };
        let settings = Pin::launch_settings(self.launch());
        let reason_to_withhold = |seen| pin.compare(&settings, Some(&pin.instructions), seen);
        let Some(why) = instructions_in(result.body())?.and_then(reason_to_withhold) else {
            return Ok(result);
        };
        self.shared.log.note(format_args!(
            "withheld the text of `instructions`, because {why}; `sandboxd mcp pin {}` shows it",
            self.launch().name
        ));
        let without_instructions = || {
            let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(result.body())?;
            members.remove("instructions");
            serde_json::to_string(&members)
        };
        let body =
            without_instructions().map_err(|error| format!("the server's answer was refused: {error}"))?;
        Ok(result.replace(result.body(), &body))
    }
}

impl Servers {
    /// Inspects the server and builds a new pin. The pin is saved if it is the server's first, if nothing has
    /// changed, or if `accept_digest` is its hash.
    pub async fn pin(
        self: &Arc<Self>,
        owner: &str,
        launch: Launch,
        accept_digest: &str,
    ) -> Result<PinOutcome> {
        let (new, withheld_prompts) = self.inspect(owner, &launch).await?;
        let (old, shown) = (self.services.store.pin(&launch.name).await?, new.to_review_text());
        let digest = Digest::sha256(&shown).to_string();
        let is_pinned = old.as_ref().is_none_or(|old| *old == new) || accept_digest == digest;
        let compare = move || {
            let old = old.as_ref().map(Pin::to_review_text).unwrap_or_default();
            let mut config = TextDiff::configure();
            config
                .timeout(Duration::from_secs(5))
                .diff_lines(&old, &shown)
                .unified_diff()
                .context_radius(6)
                .to_string()
        };
        let difference = tokio::task::spawn_blocking(compare).await.map_err(anyhow::Error::from)?;
        let tools = new.tools.keys().cloned().collect();
        if is_pinned {
            self.services.store.save_pin(&launch.name, new).await?;
        }
        Ok(PinOutcome { is_pinned, difference, digest, tools, withheld_prompts })
    }
}
