//! Decides which of a server's tools a client may see and call. A tool must be exposed by the server's entry
//! and match the pin if there is one, and a call's arguments must fit the tool's schema. `session` calls this
//! module for `tools/list` and `tools/call`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::Launch;
use super::listing::TOOLS;
use super::pin::Pin;
use super::server::ServerInstance;
use super::server_store::PinStamp;
use super::session::{NotSent, Session};
use super::tool_call::ToolCall;
use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MCP_TOOLS};
use sandboxd_model::{Error, Reason, Result, clip, lock};
use sandboxd_parsers::jsonrpc::{Message, json};

/// One tool or prompt from a server's list.
pub struct ListItem {
    pub name: String,
    /// The item's JSON, exactly as the server wrote it.
    pub definition: String,
}

/// Whether the pin allows a tool.
#[derive(Clone)]
enum Verdict {
    /// The tool may be called. This holds its input schema.
    Callable(Arc<str>),
    /// The tool is withheld. This holds the reason, as a clause that can follow "because".
    Withheld(&'static str),
}

/// Caches the verdicts on the tools that one server instance has listed.
#[derive(Default)]
pub struct VerdictCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    verdicts: HashMap<String, Verdict>,
    bytes: usize,
    /// Identifies the pin that the verdicts are based on.
    pin: PinStamp,
    /// How many times the server has announced that its tools have changed.
    change_count: u64,
}

impl VerdictCache {
    /// Discards all the verdicts, because the server's tools have changed.
    pub fn invalidate(&self) {
        let mut cache = lock(&self.0);
        *cache = CacheState { change_count: cache.change_count + 1, ..CacheState::default() };
    }

    fn change_count(&self) -> u64 {
        lock(&self.0).change_count
    }

    fn get(&self, name: &str, pin: PinStamp) -> Option<Verdict> {
        let cache = lock(&self.0);
        cache.verdicts.get(name).filter(|_| cache.pin == pin).cloned()
    }

    /// Caches the verdicts, unless the tools have changed since they were listed. `change_count` is the count
    /// from before the list was requested.
    fn record(&self, evaluated: &[(ListItem, Verdict)], pin: PinStamp, change_count: u64) {
        let mut cache = lock(&self.0);
        if cache.pin != pin || cache.bytes > MCP_MESSAGE_BYTES || cache.verdicts.len() > MCP_TOOLS {
            *cache = CacheState { pin, change_count: cache.change_count, ..CacheState::default() };
        }
        if cache.change_count == change_count {
            cache.bytes += evaluated.iter().map(|(tool, _)| tool.definition.len()).sum::<usize>();
            cache
                .verdicts
                .extend(evaluated.iter().map(|(tool, verdict)| (tool.name.clone(), verdict.clone())));
        }
    }
}

impl Launch {
    pub fn no_such_tool(&self, tool: &str) -> Error {
        self.refuse_tool(tool, Reason::ToolNotFound, "does not exist; call one that is listed")
    }

    fn refuse_tool(&self, tool: &str, reason: Reason, what: &str) -> Error {
        Error::new(reason, format!("the tool \"{}\" of server {} {what}", clip(tool, 128), self.name))
    }
}

impl Session {
    /// Checks a tool call, and returns the instance that it may be sent to.
    pub(super) async fn check_call(&self, call: &ToolCall) -> Result<Arc<ServerInstance>, NotSent> {
        let (launch, name) = (&self.shared.launch, &call.tool);
        let (refuse, unknown) =
            (|reason, what: &str| launch.refuse_tool(name, reason, what), || launch.no_such_tool(name));
        if !launch.entry.exposes(name) {
            return Err(unknown().into());
        }
        let (server, pin) = (self.server().await?, self.services.store.pin_stamp(&launch.name)?);
        self.state.check(&server, &call.message).await?;
        if !launch.entry.check_arguments && pin.is_none() {
            return Ok(server);
        }

        let decide = async |verdict| match verdict {
            None => Err(unknown()),
            Some(Verdict::Withheld(why)) => Err(refuse(
                Reason::ToolWithheld,
                &format!("is withheld, because {why}; the operator must pin it"),
            )),
            Some(Verdict::Callable(_)) if !launch.entry.check_arguments => Ok(()),
            Some(Verdict::Callable(schema)) => {
                let problem = server.checker.check(&schema, call.arguments()).await;
                problem.map_err(|problem| {
                    refuse(Reason::InvalidArguments, &format!("was not called: {problem}"))
                })
            }
        };
        // A server may change its tools without announcing it, so a call is only refused after a fresh list.
        if decide(server.verdict_cache.get(name, pin)).await.is_err() {
            let change_count = server.verdict_cache.change_count();
            let tools = self.fetch_list(&server, &TOOLS, call.message.envelope().as_deref()).await?;
            let evaluated = self.evaluate_tools(&server, tools, change_count).await?;
            decide(evaluated.into_iter().rfind(|(tool, _)| tool.name == *name).map(|(_, verdict)| verdict))
                .await?;
        }
        Ok(server)
    }

    /// Removes the tools that the client may not see from a result of `tools/list`.
    pub(super) async fn filter_tools(
        &self,
        server: &ServerInstance,
        result: Message,
    ) -> Result<Message, String> {
        let tools = TOOLS.parse_items(&result)?;
        let count = tools.len();
        let kept = self
            .callable_tools(server, tools, server.verdict_cache.change_count())
            .await
            .map_err(|error| error.message)?;
        Ok(if kept.len() < count { TOOLS.replace_items(result, kept) } else { result })
    }

    pub(super) async fn list_callable(&self, envelope: Option<&str>) -> Result<Vec<ListItem>> {
        let server = self.server().await?;
        let change_count = server.verdict_cache.change_count();
        self.callable_tools(&server, self.fetch_list(&server, &TOOLS, envelope).await?, change_count).await
    }

    async fn callable_tools(
        &self,
        server: &ServerInstance,
        tools: Vec<ListItem>,
        change_count: u64,
    ) -> Result<Vec<ListItem>> {
        let evaluated = self.evaluate_tools(server, tools, change_count).await?.into_iter();
        Ok(evaluated
            .filter(|(_, verdict)| matches!(verdict, Verdict::Callable(_)))
            .map(|(tool, _)| tool)
            .collect())
    }

    /// Returns a verdict on each tool that the entry exposes, and caches the verdicts.
    async fn evaluate_tools(
        &self,
        server: &ServerInstance,
        mut tools: Vec<ListItem>,
        change_count: u64,
    ) -> Result<Vec<(ListItem, Verdict)>> {
        let launch = &self.shared.launch;
        tools.retain(|tool| launch.entry.exposes(&tool.name));
        // Read the stamp before the pin. If the pin is replaced in between, the verdicts then count as stale.
        let stamp = self.services.store.pin_stamp(&launch.name)?;
        let (pin, settings) = (self.services.store.pin(&launch.name).await?, Pin::launch_settings(launch));
        let verdict = |tool: &ListItem| match pin
            .as_ref()
            .and_then(|pin| pin.reason_to_withhold_tool(&settings, tool))
        {
            Some(why) => {
                self.shared.log.note(format_args!("withheld \"{}\", because {why}", clip(&tool.name, 128)));
                Verdict::Withheld(why)
            }
            None => Verdict::Callable(json::member(&tool.definition, "inputSchema").unwrap_or("{}").into()),
        };
        let verdicts: Vec<_> = tools.iter().map(verdict).collect();
        let evaluated: Vec<_> = tools.into_iter().zip(verdicts).collect();
        server.verdict_cache.record(&evaluated, stamp, change_count);
        Ok(evaluated)
    }
}
