//! Requests a server's whole list of tools or prompts, for `tools`, `prompts` and `inspection`. `list` parses
//! each page.

use std::sync::Arc;

use tokio::time::Instant;

use super::list::{ListItem, ListKind};
use super::outcome::NotSent;
use super::server::ServerInstance;
use sandboxd_config::McpEntry;
use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MCP_TOOLS};
use sandboxd_model::{Error, Reason};
use sandboxd_parsers::jsonrpc::Message;

/// Requests every page of a list, and returns all the items, including those that clients may not see.
pub async fn fetch_list(
    server: &Arc<ServerInstance>,
    entry: &McpEntry,
    kind: &ListKind,
    envelope: Option<&str>,
) -> Result<Vec<ListItem>, NotSent> {
    let plural = kind.member;
    let failed = |why: String| {
        Error::new(Reason::ServerFailed, format!("the server's {plural} cannot be listed: {why}"))
    };
    let limit = if server.has_answered() { entry.timeout() } else { entry.start_timeout };
    let (deadline, mut items, mut bytes, mut cursor) =
        (Instant::now() + limit, Vec::new(), 0, None::<String>);
    for _ in 0..MCP_TOOLS {
        let members = [("_meta", envelope), ("cursor", cursor.as_deref())];
        let members: Vec<_> =
            members.iter().filter_map(|(key, value)| Some(format!("\"{key}\":{}", (*value)?))).collect();
        let request = Message::request(kind.method, &format!("{{{}}}", members.join(","))).map_err(failed)?;
        let mut pending_request = server.request(request).await?;
        let remaining = deadline.saturating_duration_since(Instant::now());
        let page = match pending_request.answer_within(remaining, failed).await {
            Some(answer) => answer?,
            None if server.stop_if_never_answered(limit) => {
                return Err(failed(server.ended().await.why).into());
            }
            None => {
                drop(pending_request);
                let why = server.handle_timeout(entry, "the request for the list", limit).await;
                return Err(failed(why).into());
            }
        };
        if !page.is_result() {
            return Err(NotSent::ListFailed { list: plural, error: page.body().into() });
        }
        items.extend(kind.parse_items(&page).map_err(failed)?);
        bytes += page.size();
        cursor = page.get("nextCursor").filter(|cursor| !["null", "\"\""].contains(cursor)).map(Into::into);
        if items.len() > MCP_TOOLS || bytes > MCP_MESSAGE_BYTES {
            break;
        } else if cursor.is_none() {
            return Ok(items);
        }
    }
    Err(failed(format!("it has more than {MCP_TOOLS} {plural} or pages, or more than one message may hold"))
        .into())
}
