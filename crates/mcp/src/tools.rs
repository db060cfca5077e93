//! Decides which of a server's tools a client may see and call. A tool must be exposed by the server's entry
//! and match the pin if there is one, and a call's arguments must fit the tool's schema. `session` calls this
//! module before it sends a tool call, and `request` calls it for each result of `tools/list`.

use std::sync::Arc;

use super::list::{ListItem, TOOLS};
use super::listing::fetch_list;
use super::misspelt_tools;
use super::outcome::NotSent;
use super::pin::Pin;
use super::server::ServerInstance;
use super::server_store::PinStamp;
use super::shared_state::SharedState;
use super::tool_call::ToolCall;
use super::verdict_cache::Verdict;
use sandboxd_model::{Reason, Result, clip};
use sandboxd_parsers::jsonrpc::{Message, json};

/// Checks a call of an exposed tool against the pin and the tool's schema. `pin` identifies the current pin.
pub async fn check_call(
    shared: &SharedState,
    server: &Arc<ServerInstance>,
    call: &ToolCall,
    pin: PinStamp,
) -> Result<(), NotSent> {
    let (launch, name) = (&shared.launch, &call.tool);
    misspelt_tools::check(shared, server, call, pin).await?;
    if !launch.entry.check_arguments && pin.is_none() {
        return Ok(());
    }

    let refuse = |reason, what: &str| launch.refuse_tool(name, reason, what);
    let decide = async |verdict| match verdict {
        None => Err(launch.no_such_tool(name)),
        Some(Verdict::Withheld(why)) => Err(refuse(
            Reason::ToolWithheld,
            &format!("is withheld, because {why}; the operator must pin it"),
        )),
        Some(Verdict::Callable(_)) if !launch.entry.check_arguments => Ok(()),
        Some(Verdict::Callable(schema)) => {
            let note = |part: &str| {
                let name = clip(name, 128);
                shared
                    .log
                    .note(format_args!("part of the input schema of \"{name}\" is not enforced: {part}"));
            };
            let problem = server.checker.check(&schema, call.arguments(), note).await;
            problem.map_err(|problem| refuse(Reason::InvalidArguments, &format!("was not called: {problem}")))
        }
    };
    // A server may change its tools without announcing it, so a call is only refused after a fresh list.
    if decide(server.verdict_cache.get(name, pin)).await.is_err() {
        let change_count = server.verdict_cache.change_count();
        let tools = fetch_list(server, &launch.entry, &TOOLS, call.message.envelope().as_deref()).await?;
        let evaluated = evaluate(shared, server, tools, change_count).await?;
        decide(evaluated.into_iter().rfind(|(tool, _)| tool.name == *name).map(|(_, verdict)| verdict))
            .await?;
    }
    Ok(())
}

/// Removes the tools that the client may not see from a result of `tools/list`.
pub async fn filter(
    shared: &SharedState,
    server: &ServerInstance,
    result: Message,
) -> Result<Message, String> {
    let tools = TOOLS.parse_items(&result)?;
    let count = tools.len();
    let kept = keep_callable(shared, server, tools, server.verdict_cache.change_count())
        .await
        .map_err(|error| error.message)?;
    Ok(if kept.len() < count { TOOLS.replace_items(result, kept) } else { result })
}

/// Requests the server's tools, and returns those that a client may call.
pub async fn list_callable(
    shared: &SharedState,
    server: &Arc<ServerInstance>,
    envelope: Option<&str>,
) -> Result<Vec<ListItem>> {
    let change_count = server.verdict_cache.change_count();
    let tools = fetch_list(server, &shared.launch.entry, &TOOLS, envelope).await?;
    keep_callable(shared, server, tools, change_count).await
}

async fn keep_callable(
    shared: &SharedState,
    server: &ServerInstance,
    tools: Vec<ListItem>,
    change_count: u64,
) -> Result<Vec<ListItem>> {
    let evaluated = evaluate(shared, server, tools, change_count).await?.into_iter();
    Ok(evaluated
        .filter(|(_, verdict)| matches!(verdict, Verdict::Callable(_)))
        .map(|(tool, _)| tool)
        .collect())
}

/// Returns a verdict on each tool that the entry exposes, and caches the verdicts.
async fn evaluate(
    shared: &SharedState,
    server: &ServerInstance,
    mut tools: Vec<ListItem>,
    change_count: u64,
) -> Result<Vec<(ListItem, Verdict)>> {
    let launch = &shared.launch;
    tools.retain(|tool| launch.entry.exposes(&tool.name));
    // Read the stamp before the pin. If the pin is replaced in between, the verdicts then count as stale.
    let stamp = shared.services.store.pin_stamp(&launch.name)?;
    let (pin, settings) = (shared.services.store.pin(&launch.name).await?, Pin::launch_settings(launch));
    let verdict =
        |tool: &ListItem| match pin.as_ref().and_then(|pin| pin.reason_to_withhold_tool(&settings, tool)) {
            Some(why) => {
                shared.log.note(format_args!("withheld \"{}\", because {why}", clip(&tool.name, 128)));
                Verdict::Withheld(why)
            }
            None => Verdict::Callable(json::member(&tool.definition, "inputSchema").unwrap_or("{}").into()),
        };
    let verdicts: Vec<_> = tools.iter().map(verdict).collect();
    let evaluated: Vec<_> = tools.into_iter().zip(verdicts).collect();
    server.verdict_cache.record(&evaluated, stamp, change_count);
    Ok(evaluated)
}
