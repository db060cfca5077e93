//! Fetches and parses a server's lists of tools and prompts, for `tools`, `prompts` and `inspection`.

use std::sync::Arc;

use tokio::time::{Instant, timeout_at};

use super::server::{ServerInstance, WaitResult};
use super::session::{NotSent, Session};
use super::tools::ListItem;
use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MCP_TOOLS};
use sandboxd_model::{Error, Reason};
use sandboxd_parsers::jsonrpc::{LIST_PROMPTS, LIST_TOOLS, Message, json};

pub const TOOLS: ListKind = ListKind { method: LIST_TOOLS, member: "tools", parameters: "inputSchema" };
pub const PROMPTS: ListKind = ListKind { method: LIST_PROMPTS, member: "prompts", parameters: "arguments" };

/// Describes one kind of list: [`TOOLS`] or [`PROMPTS`].
pub struct ListKind {
    method: &'static str,
    /// The member of the result that holds the list.
    member: &'static str,
    /// The member of an item that describes its arguments.
    parameters: &'static str,
}

impl ListKind {
    /// Parses the items in one page of the list.
    pub fn parse_items(&self, result: &Message) -> Result<Vec<ListItem>, String> {
        let item = |definition: &str| {
            let [name, _] = json::members(definition, ["name", self.parameters])?;
            let name = name.and_then(json::string).ok_or("it has an item with no name")?;
            Ok(ListItem { name, definition: definition.into() })
        };
        let read = || -> Result<_, String> {
            let [list] = json::members(result.body(), [self.member])?;
            let list = list.ok_or_else(|| format!("it has no \"{}\"", self.member))?;
            json::elements(list, MCP_TOOLS)?.into_iter().map(item).collect()
        };
        read().map_err(|why| format!("the server's list of {} was refused: {why}", self.member))
    }

    /// Returns `result` with `items` in place of its list. [`Self::parse_items`] must have accepted `result`.
    pub fn replace_items(&self, result: Message, items: Vec<ListItem>) -> Message {
        let definitions: Vec<_> = items.into_iter().map(|item| item.definition).collect();
        match result.get(self.member) {
            Some(list) => result.replace(list, &format!("[{}]", definitions.join(","))),
            None => result,
        }
    }
}

impl Session {
    /// Requests every page of a list, and returns all the items, including those that clients may not see.
    pub(super) async fn fetch_list(
        &self,
        server: &Arc<ServerInstance>,
        listing: &ListKind,
        envelope: Option<&str>,
    ) -> Result<Vec<ListItem>, NotSent> {
        let plural = listing.member;
        let failed = |why: String| {
            Error::new(Reason::ServerFailed, format!("the server's {plural} cannot be listed: {why}"))
        };
        let entry = &self.shared.launch.entry;
        let limit = if server.has_answered() { entry.timeout() } else { entry.start_timeout };
        let (deadline, mut items, mut bytes, mut cursor) =
            (Instant::now() + limit, Vec::new(), 0, None::<String>);
        for _ in 0..MCP_TOOLS {
            let members = [("_meta", envelope), ("cursor", cursor.as_deref())];
            let members: Vec<_> =
                members.iter().filter_map(|(key, value)| Some(format!("\"{key}\":{}", (*value)?))).collect();
            let request =
                Message::request(listing.method, &format!("{{{}}}", members.join(","))).map_err(failed)?;
            let mut pending_request = server.request(request).await?;
            let page = match timeout_at(deadline, pending_request.wait()).await {
                Ok(WaitResult::Answer(answer)) => answer.message,
                Ok(WaitResult::Lost(why)) => return Err(failed(why).into()),
                _ if server.stop_if_never_answered(limit) => {
                    return Err(failed(server.ended().await.why).into());
                }
                _ => {
                    drop(pending_request);
                    return Err(
                        failed(self.handle_timeout(server, "the request for the list", limit).await).into()
                    );
                }
            };
            if !page.is_result() {
                return Err(NotSent::ListFailed(page.body().into()));
            }
            items.extend(listing.parse_items(&page).map_err(failed)?);
            bytes += page.size();
            cursor =
                page.get("nextCursor").filter(|cursor| !["null", "\"\""].contains(cursor)).map(Into::into);
            if items.len() > MCP_TOOLS || bytes > MCP_MESSAGE_BYTES {
                break;
            } else if cursor.is_none() {
                return Ok(items);
            }
        }
        Err(failed(format!(
            "it has more than {MCP_TOOLS} {plural} or pages, or more than one message may hold"
        ))
        .into())
    }
}
