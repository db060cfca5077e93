//! Enforces a pin on the instructions that a server gives when a client connects. `request` calls this module
//! for each result of `initialize` and `server/discover`.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::pin::Pin;
use super::shared_state::SharedState;
use sandboxd_parsers::jsonrpc::{Message, json};

/// Returns the JSON of the instructions in a result of `initialize` or `server/discover`, unless they are
/// absent or empty.
pub fn find(greeting: &str) -> Result<Option<&str>, String> {
    let [text] = json::members(greeting, ["instructions"])
        .map_err(|why| format!("the server's answer was refused: {why}"))?;
    Ok(text.filter(|text| !["null", "\"\""].contains(text)))
}

/// Removes the instructions from a result of `initialize` or `server/discover`, if they differ from the pin.
pub async fn filter(shared: &SharedState, result: Message) -> Result<Message, String> {
    let Some(pin) = shared.pin().await.map_err(|error| error.message)? else { return Ok(result) };
    let settings = Pin::launch_settings(&shared.launch);
    let reason_to_withhold = |seen| pin.reason_to_withhold_instructions(&settings, seen);
    let Some(why) = find(result.body())?.and_then(reason_to_withhold) else {
        return Ok(result);
    };
    shared.log.note(format_args!(
        "withheld the text of `instructions`, because {why}; `sandboxd mcp pin {}` shows it",
        shared.launch.name
    ));
    let without_instructions = || {
        let mut members: BTreeMap<String, &RawValue> = serde_json::from_str(result.body())?;
        members.remove("instructions");
        serde_json::to_string(&members)
    };
    let body = without_instructions().map_err(|error| format!("the server's answer was refused: {error}"))?;
    Ok(result.replace(result.body(), &body))
}
