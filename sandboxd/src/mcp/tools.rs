//! Which of a server's tools a client may see and call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, timeout_at};

use super::Launch;
use super::pin::Pin;
use super::server::{Heard, Server};
use super::session::{NotSent, Session};
use super::shelf::PinStamp;
use super::tool_call::ToolCall;
use super::wire::{LIST_TOOLS, Message, json};
use crate::model::limits::{MCP_MESSAGE_BYTES, MCP_TOOLS};
use crate::model::{Error, Reason, Result, clip, lock};

pub struct Tool {
    pub name: String,
    /// As the server wrote it.
    pub definition: String,
}

#[derive(Clone)]
enum Verdict {
    /// With its input schema.
    Callable(Arc<str>),
    /// With a clause that starts with "it".
    Withheld(&'static str),
}

/// The verdicts on the tools that one start of a server has listed.
#[derive(Default)]
pub struct Catalog(Mutex<Known>);

#[derive(Default)]
struct Known {
    verdicts: HashMap<String, Verdict>,
    bytes: usize,
    /// The pin that they were judged by.
    pin: PinStamp,
    /// How often the server has said that its tools changed.
    changes: u64,
}

impl Catalog {
    pub fn forget(&self) {
        let mut known = lock(&self.0);
        *known = Known { changes: known.changes + 1, ..Known::default() };
    }

    fn changes(&self) -> u64 {
        lock(&self.0).changes
    }

    fn get(&self, name: &str, pin: PinStamp) -> Option<Verdict> {
        let known = lock(&self.0);
        known.verdicts.get(name).filter(|_| known.pin == pin).cloned()
    }

    /// `changes` is the count from before the tools were listed.
    fn record(&self, judged: &[(Tool, Verdict)], pin: PinStamp, changes: u64) {
        let mut known = lock(&self.0);
        if known.pin != pin || known.bytes > MCP_MESSAGE_BYTES || known.verdicts.len() > MCP_TOOLS {
            *known = Known { pin, changes: known.changes, ..Known::default() };
        }
        if known.changes == changes {
            known.bytes += judged.iter().map(|(tool, _)| tool.definition.len()).sum::<usize>();
            known.verdicts.extend(judged.iter().map(|(tool, verdict)| (tool.name.clone(), verdict.clone())));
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
    /// Returns the server that may be sent this tool call.
    pub(super) async fn admit_call(&self, call: &ToolCall) -> Result<Arc<Server>, NotSent> {
        let (launch, name) = (&self.shared.launch, &call.tool);
        let (refuse, unknown) =
            (|reason, what: &str| launch.refuse_tool(name, reason, what), || launch.no_such_tool(name));
        if !launch.entry.exposes(name) {
            return Err(unknown().into());
        }
        let (server, pin) = (self.server().await?, self.host.shelf.pin_stamp(&launch.name)?);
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
        // A server may change its tools without a word, so nothing is refused on an old list's account.
        if decide(server.catalog.get(name, pin)).await.is_err() {
            let changes = server.catalog.changes();
            let tools = self.fetch_tools(&server, call.message.envelope().as_deref()).await?;
            let judged = self.judge(&server, tools, changes).await?;
            decide(judged.into_iter().rfind(|(tool, _)| tool.name == *name).map(|(_, verdict)| verdict))
                .await?;
        }
        Ok(server)
    }

    /// Takes what the client may not see out of a result of `tools/list`.
    pub(super) async fn sift(&self, server: &Server, result: Message) -> Result<Message, String> {
        let tools = tools_in(&result)?;
        let count = tools.len();
        let kept =
            self.callable(server, tools, server.catalog.changes()).await.map_err(|error| error.message)?;
        Ok(match result.get("tools").filter(|_| kept.len() < count) {
            Some(list) => {
                let definitions: Vec<_> = kept.into_iter().map(|tool| tool.definition).collect();
                result.replace(list, &format!("[{}]", definitions.join(",")))
            }
            None => result,
        })
    }

    pub(super) async fn list_callable(&self, envelope: Option<&str>) -> Result<Vec<Tool>> {
        let server = self.server().await?;
        let changes = server.catalog.changes();
        self.callable(&server, self.fetch_tools(&server, envelope).await?, changes).await
    }

    /// Every page, and every tool.
    pub(super) async fn fetch_tools(
        &self,
        server: &Arc<Server>,
        envelope: Option<&str>,
    ) -> Result<Vec<Tool>, NotSent> {
        let failed = |why: String| {
            Error::new(Reason::ServerFailed, format!("the server's tools cannot be listed: {why}"))
        };
        let entry = &self.shared.launch.entry;
        let limit = if server.has_answered() { entry.timeout() } else { entry.start_timeout };
        let (deadline, mut tools, mut bytes, mut cursor) =
            (Instant::now() + limit, Vec::new(), 0, None::<String>);
        for _ in 0..MCP_TOOLS {
            let members = [("_meta", envelope), ("cursor", cursor.as_deref())];
            let members: Vec<_> =
                members.iter().filter_map(|(key, value)| Some(format!("\"{key}\":{}", (*value)?))).collect();
            let request =
                Message::request(LIST_TOOLS, &format!("{{{}}}", members.join(","))).map_err(failed)?;
            let mut ticket = server.request(request).await?;
            let page = match timeout_at(deadline, ticket.hear()).await {
                Ok(Heard::Answer(answer)) => answer.message,
                Ok(Heard::Lost(why)) => return Err(failed(why).into()),
                _ if server.stop_if_mute(limit) => return Err(failed(server.ended().await.why).into()),
                _ => {
                    drop(ticket);
                    return Err(failed(self.give_up(server, "the request for that", limit).await).into());
                }
            };
            if !page.is_result() {
                return Err(NotSent::Unlisted(page.body().into()));
            }
            tools.extend(tools_in(&page).map_err(failed)?);
            bytes += page.size();
            cursor =
                page.get("nextCursor").filter(|cursor| !["null", "\"\""].contains(cursor)).map(Into::into);
            if tools.len() > MCP_TOOLS || bytes > MCP_MESSAGE_BYTES {
                break;
            } else if cursor.is_none() {
                return Ok(tools);
            }
        }
        Err(failed(format!("it has more than {MCP_TOOLS} tools or pages, or more than one message may hold"))
            .into())
    }

    async fn callable(&self, server: &Server, tools: Vec<Tool>, changes: u64) -> Result<Vec<Tool>> {
        let judged = self.judge(server, tools, changes).await?.into_iter();
        Ok(judged
            .filter(|(_, verdict)| matches!(verdict, Verdict::Callable(_)))
            .map(|(tool, _)| tool)
            .collect())
    }

    /// Leaves out those that the entry does not expose.
    async fn judge(
        &self,
        server: &Server,
        mut tools: Vec<Tool>,
        changes: u64,
    ) -> Result<Vec<(Tool, Verdict)>> {
        let launch = &self.shared.launch;
        tools.retain(|tool| launch.entry.exposes(&tool.name));
        // The stamp first: if the pin is replaced meanwhile, these verdicts pass for old ones.
        let stamp = self.host.shelf.pin_stamp(&launch.name)?;
        let (pin, origin) = (self.host.shelf.pin(&launch.name).await?, Pin::origin_of(launch));
        let verdict = |tool: &Tool| match pin.as_ref().and_then(|pin| pin.objection(&origin, tool)) {
            Some(why) => {
                self.shared.log.note(format_args!("withheld \"{}\", because {why}", clip(&tool.name, 128)));
                Verdict::Withheld(why)
            }
            None => Verdict::Callable(json::member(&tool.definition, "inputSchema").unwrap_or("{}").into()),
        };
        let verdicts: Vec<_> = tools.iter().map(verdict).collect();
        let judged: Vec<_> = tools.into_iter().zip(verdicts).collect();
        server.catalog.record(&judged, stamp, changes);
        Ok(judged)
    }
}

fn tools_in(result: &Message) -> Result<Vec<Tool>, String> {
    let tool = |definition: &str| {
        let [name, _] = json::members(definition, ["name", "inputSchema"])?;
        let name = name.and_then(json::string).ok_or("it has a tool with no name")?;
        Ok(Tool { name, definition: definition.into() })
    };
    let read = || -> Result<_, String> {
        let [list] = json::members(result.body(), ["tools"])?;
        json::elements(list.ok_or("it has no \"tools\"")?, MCP_TOOLS)?.into_iter().map(tool).collect()
    };
    read().map_err(|why| format!("the server's list of tools was refused: {why}"))
}
