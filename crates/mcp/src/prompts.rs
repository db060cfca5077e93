//! Enforces a pin on a server's prompts: both their definitions and the text that they return. `session`
//! calls it before it sends `prompts/get`, and `request` calls it for the server's answers.
//!
//! A prompt's text depends on its arguments, so a pin records the text for fixed sample arguments. Before a
//! client gets the prompt, those samples are requested from the server again and compared with the pin.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::list::{ListItem, PROMPTS};
use super::listing::fetch_list;
use super::pin::{self, LaunchSettings, Pin};
use super::server::ServerInstance;
use super::shared_state::SharedState;
use sandboxd_config::McpEntry;
use sandboxd_model::{Error, Reason, Result, clip};
use sandboxd_parsers::jsonrpc::{GET_PROMPT, Message, json};

/// The text that a pin allows as the answer to one request.
pub struct PinnedText {
    arguments: Value,
    samples: Vec<Value>,
}

impl PinnedText {
    pub fn check(&self, answer: &Message) -> Result<(), String> {
        match sample(&self.arguments, answer).is_some_and(|seen| self.samples.contains(&seen)) {
            true => Ok(()),
            false => {
                Err("the prompt is withheld, because its text has changed since the server was pinned".into())
            }
        }
    }
}

/// Removes the prompts that the pin does not allow from a result of `prompts/list`.
pub async fn filter(shared: &SharedState, result: Message) -> Result<Message, String> {
    let Some(pin) = shared.pin().await.map_err(|error| error.message)? else { return Ok(result) };
    let (mut prompts, settings) = (PROMPTS.parse_items(&result)?, Pin::launch_settings(&shared.launch));
    let count = prompts.len();
    prompts.retain(|prompt| {
        reason_to_withhold(shared, &pin, &settings, prompt)
            .map(|why| withhold(shared, &prompt.name, why))
            .is_none()
    });
    Ok(if prompts.len() < count { PROMPTS.replace_items(result, prompts) } else { result })
}

/// Checks a `prompts/get` request against the pin. If the pin has a sample with exactly the request's
/// arguments, returns the text that the server's answer must match.
pub async fn check_request(
    shared: &SharedState,
    server: &Arc<ServerInstance>,
    request: &Message,
) -> Result<Option<PinnedText>> {
    let Some(mut pin) = shared.pin().await? else { return Ok(None) };
    let [name, requested] =
        json::members(request.body(), ["name", "arguments"]).map_err(|why| Error::invalid("params", why))?;
    let name = name.and_then(json::string).ok_or_else(|| Error::invalid("params", "it names no prompt"))?;

    let (envelope, settings) = (request.envelope(), Pin::launch_settings(&shared.launch));
    let mut listed = fetch_list(server, &shared.launch.entry, &PROMPTS, envelope.as_deref()).await?;
    listed.retain(|prompt| prompt.name == name);
    if let Some(why) = listed.iter().find_map(|prompt| reason_to_withhold(shared, &pin, &settings, prompt)) {
        return Err(withhold(shared, &name, why));
    }
    let prompt = listed.pop().ok_or_else(|| withhold(shared, &name, "the server does not list it"))?;
    if shared.launch.entry.dynamic_prompts.contains(&name) {
        return Ok(None);
    }

    let samples = pin.prompt_texts.remove(&name).unwrap_or_default();
    let seen = fetch_samples(server, &shared.launch.entry, &prompt, envelope.as_deref()).await?;
    if !seen.is_some_and(|seen| seen.iter().all(|sample| samples.contains(sample))) {
        let why = "its text has changed since the server was pinned, and it is not in dynamic_prompts";
        return Err(withhold(shared, &name, why));
    }
    // An argument that the prompt does not declare must not exempt the answer from the check.
    let declared = sample_arguments(&prompt, false);
    let mut requested: Map<String, Value> =
        serde_json::from_str(requested.unwrap_or("{}")).unwrap_or_default();
    requested.retain(|name, _| declared.get(name).is_some());
    let arguments = Value::from(requested);
    let is_sampled = samples.iter().any(|sample| sample["arguments"] == arguments);
    Ok(is_sampled.then_some(PinnedText { arguments, samples }))
}

/// Returns why the prompt must be withheld, as far as that is known without requesting its text.
fn reason_to_withhold(
    shared: &SharedState,
    pin: &Pin,
    settings: &LaunchSettings,
    prompt: &ListItem,
) -> Option<&'static str> {
    let is_covered = pin.prompt_texts.contains_key(&prompt.name)
        || shared.launch.entry.dynamic_prompts.contains(&prompt.name);
    pin.reason_to_withhold_prompt(settings, prompt)
        .or((!is_covered).then_some("the pin has no text for it, and it is not in dynamic_prompts"))
}

/// Requests the prompt with only its required arguments, and then with all of them. Returns `None` if the
/// server refuses either request, because then there is no text to compare.
pub async fn fetch_samples(
    server: &Arc<ServerInstance>,
    entry: &McpEntry,
    prompt: &ListItem,
    envelope: Option<&str>,
) -> Result<Option<Vec<Value>>> {
    let failed = |why: String| {
        let problem =
            format!("the text of the prompt \"{}\" cannot be checked: {why}", clip(&prompt.name, 128));
        Error::new(Reason::ServerFailed, problem + "; dynamic_prompts leaves it out of the pin")
    };
    let mut all_arguments = vec![sample_arguments(prompt, true), sample_arguments(prompt, false)];
    all_arguments.dedup();
    let (limit, mut samples) = (entry.timeout(), Vec::new());
    for arguments in all_arguments {
        let meta = envelope.map(|envelope| format!(",\"_meta\":{envelope}")).unwrap_or_default();
        let params = format!(r#"{{"name":{},"arguments":{arguments}{meta}}}"#, json::quote(&prompt.name));
        let mut pending_request =
            server.request(Message::request(GET_PROMPT, &params).map_err(failed)?).await?;
        let timed_out = || Err(failed("the server did not answer within its timeout".into()));
        let answer = pending_request.answer_within(limit, failed).await.unwrap_or_else(timed_out)?;
        let cannot_pin = || failed("it is too large, or not plain JSON".into());
        let seen = sample(&arguments, &answer).ok_or_else(cannot_pin)?;
        if seen["messages"].as_array().is_none_or(Vec::is_empty) {
            return Ok(None);
        }
        samples.push(seen);
    }
    Ok(Some(samples))
}

/// Logs that the prompt is withheld, and returns the error for a client that asked for it.
fn withhold(shared: &SharedState, name: &str, why: &str) -> Error {
    let (name, server) = (clip(name, 128), &shared.launch.name);
    shared.log.note(format_args!("withheld the prompt \"{name}\", because {why}"));
    let problem = format!(
        "the prompt \"{name}\" of server {server} is withheld, because {why}; the operator must pin it"
    );
    Error::new(Reason::PromptWithheld, problem)
}

/// Returns arguments in which each value is the argument's name in braces, so that the prompt's text reads as
/// a template.
fn sample_arguments(prompt: &ListItem, only_required: bool) -> Value {
    let definition = pin::parse_value(&prompt.definition).unwrap_or_default();
    let declared = definition["arguments"].as_array().into_iter().flatten();
    let wanted = declared.filter(|argument| !only_required || argument["required"] == true);
    let names = wanted.filter_map(|argument| argument["name"].as_str());
    Value::Object(names.map(|name| (name.to_owned(), format!("{{{name}}}").into())).collect())
}

/// Returns what a pin records of an answer to `prompts/get`. An error, as when the server refuses the sample
/// arguments, gives a sample with no text.
fn sample(arguments: &Value, answer: &Message) -> Option<Value> {
    let body = if answer.is_result() { answer.body() } else { "{}" };
    let [description, messages] = json::members(body, ["description", "messages"]).ok()?;
    let [description, messages] =
        [description, messages].map(|part| pin::parse_value(part.unwrap_or("null")));
    Some(json!({"arguments": arguments, "description": description?, "messages": messages?}))
}
