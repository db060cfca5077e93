//! Implements `sandboxd mcp pin`. A server may offer different things to different clients, so it is started
//! once for each kind of client. All that it offers is collected into a new pin, which is compared with the
//! old one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use similar::TextDiff;
use tokio::time::timeout;

use super::client::{Client, ClientOptions};
use super::launch::Launch;
use super::list::{PROMPTS, TOOLS};
use super::listing::fetch_list;
use super::outcome::NotSent;
use super::pin::{self, Pin};
use super::prompts::fetch_samples;
use super::{Servers, instructions};
use sandboxd_model::{Digest, Error, Reason, Result, clip, limits};
use sandboxd_parsers::jsonrpc::json::member;

/// How long to wait for the prompts of a server that does not announce any. Such a server may ignore methods
/// that it does not know.
const UNANNOUNCED_PROMPTS_TIMEOUT: Duration = Duration::from_secs(3);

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

/// A pin that is being built.
struct Inspection {
    pin: Pin,
    /// The size of the pin when it is pretty-printed. With deep nesting, that is far more than its compact
    /// size.
    bytes: usize,
    /// The prompts that gave no text for their sample arguments.
    refused_prompts: BTreeSet<String>,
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
        let compare =
            move || unified_diff(&old.as_ref().map(Pin::to_review_text).unwrap_or_default(), &shown);
        let difference = tokio::task::spawn_blocking(compare).await.map_err(anyhow::Error::from)?;
        let tools = new.tools.keys().cloned().collect();
        if is_pinned {
            self.services.store.save_pin(&launch.name, new).await?;
        }
        Ok(PinOutcome { is_pinned, difference, digest, tools, withheld_prompts })
    }

    /// Inspects the server as a client with no capabilities and as one with all of them, in both the
    /// stateless and the handshake revisions. Returns the pin, and the names of the prompts whose text it
    /// could not record.
    async fn inspect(self: &Arc<Self>, owner: &str, launch: &Launch) -> Result<(Pin, Vec<String>)> {
        let all_capabilities = json!({
            "roots": {"listChanged": true},
            "sampling": {"context": {}, "tools": {}},
            "elicitation": {"form": {}, "url": {}},
            "tasks": {"requests": {"sampling": {"createMessage": {}}, "elicitation": {"create": {}}}},
        });
        let mut inspection =
            Inspection { pin: Pin::empty(launch), bytes: 0, refused_prompts: BTreeSet::new() };
        let is_stateless =
            self.inspect_once(owner, launch, &ClientOptions::default(), &mut inspection).await?;
        let options = ClientOptions { capabilities: all_capabilities.clone(), tries_stateless: is_stateless };
        self.inspect_once(owner, launch, &options, &mut inspection).await?;
        for capabilities in [json!({}), all_capabilities].into_iter().filter(|_| is_stateless) {
            // A server that speaks the stateless revision need not support the handshake, so this may fail.
            if self
                .inspect_once(
                    owner,
                    launch,
                    &ClientOptions { capabilities, tries_stateless: false },
                    &mut inspection,
                )
                .await
                .is_err()
            {
                break;
            }
        }
        inspection.check_size()?;
        let Inspection { mut pin, refused_prompts, .. } = inspection;
        pin.prompt_texts.retain(|name, _| !refused_prompts.contains(name));
        Ok((pin, refused_prompts.into_iter().collect()))
    }

    /// Starts the server in a new session, and adds what it offers to `inspection`. Returns whether the
    /// session used the stateless revision.
    async fn inspect_once(
        self: &Arc<Self>,
        owner: &str,
        launch: &Launch,
        options: &ClientOptions,
        inspection: &mut Inspection,
    ) -> Result<bool> {
        let session_id = self.services.runs.new_id().to_string();
        let (session, close_guard) =
            self.open(owner, Launch { session_id, is_inspection: true, ..launch.clone() }, None)?;
        let collect_all = async {
            let client = Client::connect(session.clone(), options).await?;
            inspection.add_all(&client).await.map(|()| client.is_stateless())
        };
        let outcome = collect_all.await;
        drop(close_guard);
        session.shut_down().await;
        outcome
    }
}

impl Inspection {
    async fn add_all(&mut self, client: &Client) -> Result<()> {
        let (session, envelope) = (&client.session, client.envelope.as_deref());
        let _busy = session.shared.activity.begin();
        let (server, entry) = (session.server().await?, &session.launch().entry);
        let announces =
            |kind| member(&client.greeting, "capabilities").and_then(|all| member(all, kind)).is_some();

        let instructions =
            instructions::find(&client.greeting).map_err(|why| Error::new(Reason::ServerFailed, why))?;
        if let Some(text) = instructions {
            self.add(parse_for_pin(text, "instructions")?, |pin| &mut pin.instructions)?;
        }
        let tools = match fetch_list(&server, entry, &TOOLS, envelope).await {
            Err(NotSent::ListFailed { .. }) if !announces("tools") => Vec::new(),
            listed => listed?,
        };
        for tool in tools.into_iter().filter(|tool| entry.exposes(&tool.name)) {
            self.add(parse_for_pin(&tool.definition, &tool.name)?, |pin| {
                pin.tools.entry(tool.name).or_default()
            })?;
        }
        // Prompts come last, because a server that has none may exit when it is asked for them.
        let list_prompts = fetch_list(&server, entry, &PROMPTS, envelope);
        let prompts = if announces("prompts") {
            match list_prompts.await {
                Err(NotSent::ListFailed { .. }) => Vec::new(),
                listed => listed?,
            }
        } else {
            timeout(UNANNOUNCED_PROMPTS_TIMEOUT, list_prompts)
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default()
        };
        for prompt in prompts {
            let name = &prompt.name;
            self.add(parse_for_pin(&prompt.definition, name)?, |pin| {
                pin.prompts.entry(name.clone()).or_default()
            })?;
            if !entry.dynamic_prompts.contains(name) {
                let Some(samples) = fetch_samples(&server, entry, &prompt, envelope).await? else {
                    self.refused_prompts.insert(name.clone());
                    continue;
                };
                for sample in samples {
                    self.add(sample, |pin| pin.prompt_texts.entry(name.clone()).or_default())?;
                }
            }
        }
        Ok(())
    }

    /// Adds `value` to the list in the pin that `select_list` returns, unless the list has it already.
    fn add(&mut self, value: Value, select_list: impl FnOnce(&mut Pin) -> &mut Vec<Value>) -> Result<()> {
        let known = select_list(&mut self.pin);
        if !known.contains(&value) {
            self.bytes += format!("{value:#}").len();
            known.push(value);
        }
        self.check_size()
    }

    fn check_size(&self) -> Result<()> {
        match self.bytes <= limits::MCP_PIN_BYTES {
            true => Ok(()),
            false => Err(unpinnable("all the tools, prompts and instructions together")),
        }
    }
}

fn parse_for_pin(text: &str, name: &str) -> Result<Value> {
    pin::parse_value(text).ok_or_else(|| unpinnable(&format!("\"{}\"", clip(name, 128))))
}

fn unpinnable(what: &str) -> Error {
    let advice = "narrow `tools`, or list large prompts in `dynamic_prompts`";
    Error::new(
        Reason::ServerFailed,
        format!("{what} cannot be pinned: too large, or not plain JSON; {advice}"),
    )
}

/// Returns the difference between two texts. After 5 s, the search for the shortest difference stops and gives a
/// longer one.
fn unified_diff(old: &str, new: &str) -> String {
    let diff = TextDiff::configure().timeout(Duration::from_secs(5)).diff_lines(old, new);
    diff.unified_diff().context_radius(6).to_string()
}
