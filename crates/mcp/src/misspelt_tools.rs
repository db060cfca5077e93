//! Notices when an entry misspells a tool's name in its marks or its argument filters. The real tool would
//! otherwise run without them, and nothing would show it. `tools` calls this before each tool call.
//!
//! A name that the server does not list is no error by itself, because a server may offer different tools to
//! different clients. So only a tool with nearly that name is withheld.

use std::sync::Arc;

use super::list::TOOLS;
use super::listing::fetch_list;
use super::outcome::NotSent;
use super::server::ServerInstance;
use super::server_store::PinStamp;
use super::shared_state::SharedState;
use super::tool_call::ToolCall;
use sandboxd_model::Reason;

/// The most characters that may be wrong, missing, added or swapped in a misspelt name.
const MAX_EDITS: usize = 2;

/// Refuses a call if the entry has a setting for a tool of nearly its name, which the server does not list.
pub async fn check(
    shared: &SharedState,
    server: &Arc<ServerInstance>,
    call: &ToolCall,
    pin: PinStamp,
) -> Result<(), NotSent> {
    let (launch, config) = (&shared.launch, shared.services.config.get());
    let Some(entry) = config.mcp.get(&launch.name) else { return Ok(()) };
    for (key, names) in entry.filters.named_tools() {
        if names.contains(&call.tool.as_str()) {
            continue;
        }
        for name in names
            .into_iter()
            .filter(|name| is_nearly(name, &call.tool) && server.verdict_cache.get(name, pin).is_none())
        {
            let tools = fetch_list(server, &launch.entry, &TOOLS, call.message.envelope().as_deref()).await?;
            if !tools.iter().any(|tool| tool.name == name) {
                let why = format!(
                    "is withheld, because `{key}` names \"{name}\", which the server does not list; the operator \
                     must correct that name, or add this tool to `{key}`"
                );
                let error = launch.refuse_tool(&call.tool, Reason::ToolWithheld, &why);
                shared.log.note(&error.message);
                return Err(error.into());
            }
        }
    }
    Ok(())
}

fn is_nearly(name: &str, tool: &str) -> bool {
    let plain = |name: &str| name.replace(['-', '_'], "").to_lowercase();
    // The lengths are compared first, because the distance takes quadratic time.
    tool.len() <= 2 * name.len()
        && strsim::osa_distance(&plain(name), &plain(tool)) <= MAX_EDITS.min(name.len() / 4)
}
