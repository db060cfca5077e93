//! The tools that the operator has seen, with the launch that they came from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use similar::TextDiff;

use super::client::{Client, Manner};
use super::tools::Tool;
use super::{Launch, Servers};
use crate::model::{Digest, Error, Inert, Reason, Result, clip, limits};

/// It is stored, so a new field needs a default.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Pin {
    launch: Origin,
    /// A tool may look different to different clients.
    tools: BTreeMap<String, Vec<Value>>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Origin {
    command: Vec<String>,
    image: String,
    variables: BTreeSet<String>,
    allow: BTreeSet<String>,
    host_ports: BTreeSet<u16>,
}

pub struct PinOutcome {
    pub is_pinned: bool,
    pub difference: String,
    pub digest: String,
    pub tools: Vec<String>,
}

impl Pin {
    pub fn origin_of(Launch { entry, spec, .. }: &Launch) -> Origin {
        let egress = &spec.granted.egress;
        Origin {
            command: entry.command.clone(),
            image: spec.image.clone(),
            variables: entry.variables.clone(),
            allow: egress.allow.iter().map(ToString::to_string).collect(),
            host_ports: egress.host_ports.clone(),
        }
    }

    /// Why the tool is to be withheld, if it is.
    pub fn objection(&self, origin: &Origin, tool: &Tool) -> Option<&'static str> {
        match self.tools.get(&tool.name) {
            _ if self.launch != *origin => Some("the server's entry has changed since it was pinned"),
            None => Some("it has appeared since the server was pinned"),
            Some(pinned) if read(tool).is_some_and(|definition| pinned.contains(&definition)) => None,
            Some(_) => Some("it has changed since the server was pinned"),
        }
    }

    /// One line for each value, with nothing hidden.
    fn show(&self) -> String {
        let text = serde_json::to_string_pretty(self).unwrap_or_default();
        text.lines().map(|line| format!("{}\n", Inert(line))).collect()
    }
}

fn read(tool: &Tool) -> Option<Value> {
    let text = Some(&tool.definition).filter(|text| text.len() <= limits::MCP_PINNED_TOOL_BYTES)?;
    let mut definition: Value = serde_json::from_str(text).ok()?;
    definition.sort_all_objects();
    Some(definition)
}

impl Servers {
    pub async fn pin(
        self: &Arc<Self>,
        owner: &str,
        launch: Launch,
        accept_digest: &str,
    ) -> Result<PinOutcome> {
        let new = self.survey(owner, &launch).await?;
        let (old, shown) = (self.host.shelf.pin(&launch.name).await?, new.show());
        let digest = Digest::of(&shown).to_string();
        let is_pinned = old.as_ref().is_none_or(|old| *old == new) || accept_digest == digest;
        let compare = move || {
            let old = old.as_ref().map(Pin::show).unwrap_or_default();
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
            self.host.shelf.put_pin(&launch.name, new).await?;
        }
        Ok(PinOutcome { is_pinned, difference, digest, tools })
    }

    /// Lists the tools as each kind of client would see them: with no capabilities and with all, in each era.
    async fn survey(self: &Arc<Self>, owner: &str, launch: &Launch) -> Result<Pin> {
        let able = json!({
            "roots": {"listChanged": true},
            "sampling": {"context": {}, "tools": {}},
            "elicitation": {"form": {}, "url": {}},
            "tasks": {"requests": {"sampling": {"createMessage": {}}, "elicitation": {"create": {}}}},
        });
        let (is_stateless, mut tools) = self.look(owner, launch, &Manner::default()).await?;
        tools.extend(
            self.look(owner, launch, &Manner { capabilities: able.clone(), probes: is_stateless }).await?.1,
        );
        for capabilities in [json!({}), able].into_iter().filter(|_| is_stateless) {
            // Such a server need not know the earlier revisions.
            let Ok((_, more)) = self.look(owner, launch, &Manner { capabilities, probes: false }).await
            else {
                break;
            };
            tools.extend(more);
        }

        let (mut pin, mut bytes) = (Pin { launch: Pin::origin_of(launch), tools: BTreeMap::new() }, 0);
        for tool in tools.iter().filter(|tool| launch.entry.exposes(&tool.name)) {
            let definition =
                read(tool).ok_or_else(|| unpinnable(&format!("\"{}\"", clip(&tool.name, 128))))?;
            let known = pin.tools.entry(tool.name.clone()).or_default();
            if !known.contains(&definition) {
                // As it is printed, which deep nesting makes far longer.
                bytes += format!("{definition:#}").len();
                known.push(definition);
            }
            if bytes > limits::MCP_PIN_BYTES {
                return Err(unpinnable("all the tools together"));
            }
        }
        Ok(pin)
    }

    /// Returns whether the revision was the stateless one, too.
    async fn look(
        self: &Arc<Self>,
        owner: &str,
        launch: &Launch,
        manner: &Manner,
    ) -> Result<(bool, Vec<Tool>)> {
        let (session, closer) = self.open(
            owner,
            Launch { session_id: self.host.runs.new_id().to_string(), ..launch.clone() },
            None,
        )?;
        let list = async {
            let client = Client::connect(session.clone(), manner).await?;
            Ok((client.is_stateless(), client.list_all_tools().await?))
        };
        let listed = list.await;
        drop(closer);
        session.wind_up().await;
        listed
    }
}

fn unpinnable(what: &str) -> Error {
    Error::new(
        Reason::ServerFailed,
        format!("{what} cannot be pinned: too large, or not plain JSON; narrow `tools`"),
    )
}
