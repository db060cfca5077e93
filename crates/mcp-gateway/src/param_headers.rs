//! Checks the `Mcp-Param-*` headers of a tool call. A tool's schema marks with `x-mcp-header` the arguments
//! that a client repeats in such headers, so the gateway has to list the tools itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use sandboxd_mcp_remote::headers::ParamHeaders;
use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MCP_TOOLS};
use sandboxd_parsers::jsonrpc::{LIST_TOOLS, Message, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::headers;
use crate::refusal::{Refusal, Result};
use crate::session::Session;
use crate::stateless::ask;

const PREFIX: &str = "mcp-param-";
/// A server announces changes only to clients that listen, so the list is used for this long at most.
const MAX_LIST_AGE: Duration = Duration::from_secs(60);

/// The marked arguments of each of a server's tools, and when they were listed.
#[derive(Default)]
pub struct ToolHeaders(Mutex<Option<(Instant, ParamsByTool)>>);

type ParamsByTool = HashMap<String, ParamHeaders>;

impl ToolHeaders {
    pub async fn check(&self, session: &Arc<Session>, headers: &HeaderMap, call: &Message) -> Result<()> {
        let tool = call.get("name").and_then(json::string).unwrap_or_default();
        let check = |params: &ParamHeaders| compare(params, headers, call);
        let mut cache = self.0.lock().await;
        let known = cache.as_ref().filter(|(time, _)| time.elapsed() < MAX_LIST_AGE);
        if known.and_then(|(_, tools)| tools.get(&tool)).is_some_and(|params| check(params).is_ok()) {
            return Ok(());
        }
        // The tool may be new or changed, so only a current list can justify a refusal.
        match list(session).await? {
            Some(tools) => cache.insert((Instant::now(), tools)).1.get(&tool).map_or(Ok(()), check),
            None if headers.keys().any(|name| name.as_str().starts_with(PREFIX)) => {
                let message =
                    "the server's tools cannot be listed, so the Mcp-Param headers cannot be checked";
                Err(Refusal::new(StatusCode::BAD_GATEWAY, message))
            }
            // The daemon lists the tools too, and tells the model why it cannot.
            None => Ok(()),
        }
    }
}

async fn list(session: &Arc<Session>) -> Result<Option<ParamsByTool>> {
    let (mut tools, mut cursor, mut bytes) = (ParamsByTool::new(), None::<String>, 0);
    for _ in 0..MCP_TOOLS {
        let page = ask(session, LIST_TOOLS, cursor.as_deref()).await?;
        let Some(Ok(definitions)) = page.get("tools").map(|list| json::elements(list, MCP_TOOLS)) else {
            break;
        };
        for definition in definitions {
            let name = json::member(definition, "name").and_then(json::string).unwrap_or_default();
            let schema = json::member(definition, "inputSchema").unwrap_or("{}");
            // Clients must ignore a tool whose marks are not valid, so no proxy can rely on its headers.
            tools.insert(name, ParamHeaders::from_schema(schema).unwrap_or_default());
        }
        bytes += page.size();
        cursor = page.get("nextCursor").filter(|cursor| !["null", "\"\""].contains(cursor)).map(Into::into);
        if tools.len() > MCP_TOOLS || bytes > MCP_MESSAGE_BYTES {
            break;
        } else if cursor.is_none() {
            return Ok(Some(tools));
        }
    }
    Ok(None)
}

fn compare(params: &ParamHeaders, headers: &HeaderMap, call: &Message) -> Result<()> {
    let mismatch = params.find_mismatch(headers, call.get("arguments").unwrap_or("{}"));
    mismatch.map_or(Ok(()), |name| Err(headers::mismatch(name.as_str())))
}
