//! Rewrites a message of the server for the filters that redact, and says in the message what was changed: in
//! `_meta` for programs, and in a tool's `content` for the model.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use sandboxd_filters::{Counts, cut_strings, cut_text, describe};
use sandboxd_parsers::jsonrpc::{Kind, Line, Message, json};

const META_KEY: &str = "sandboxd/filtered";
/// The most that a notice adds to a message.
const NOTICE_BYTES: usize = 1024;
/// A result with more items in its `content` cannot be cut. That bounds the memory for the list of them.
const MAX_ITEMS: usize = 100_000;

/// What the filters have changed. It is the value of [`META_KEY`].
#[derive(Default, Serialize)]
pub struct Notice {
    #[serde(skip_serializing_if = "Counts::is_empty")]
    pub redacted: Counts,
    #[serde(skip_serializing_if = "Counts::is_empty")]
    pub redacted_arguments: Counts,
    /// The size of the message before it was cut.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut_from_bytes: Option<usize>,
    /// Whether the cut has dropped everything but the text of a tool's result.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub only_text: bool,
}

impl Notice {
    /// Builds the message from its redacted `text`, cuts it to `max_bytes`, and adds this notice. Returns
    /// `None` if the message cannot be cut, or would not be valid.
    pub fn apply(&mut self, mut text: String, max_bytes: Option<usize>) -> Option<Message> {
        if let Some(room) = max_bytes.map(|max| max - NOTICE_BYTES).filter(|room| text.len() > *room) {
            self.cut_from_bytes = Some(text.len());
            let cut = cut_strings(&text, room);
            self.only_text = cut.is_none();
            text = cut.or_else(|| keep_only_text(&parse(text)?, room))?;
        }
        let mut message = parse(text)?;
        if message.is_result()
            && let Some(content) =
                message.get("content").and_then(|list| list.strip_prefix('[')?.strip_suffix(']'))
        {
            let separator = if content.trim().is_empty() { "" } else { "," };
            let item = json!({"type": "text", "text": self.for_model()});
            message = message.replace(content, &format!("{content}{separator}{item}"));
        }
        parse(self.add_to_meta(message)?.text().into())
    }

    fn for_model(&self) -> String {
        let redacted =
            [(&self.redacted_arguments, "the call before the tool got it"), (&self.redacted, "this result")];
        let redacted = redacted.into_iter().filter(|(counts, _)| !counts.is_empty());
        let mut sentences: Vec<_> = redacted
            .map(|(counts, place)| format!("A content filter redacted {} in {place}.", describe(counts)))
            .collect();
        if let Some(bytes) = self.cut_from_bytes {
            let dropped = if self.only_text { ", and only its text was kept" } else { "" };
            sentences.push(format!(
                "The call has run, but its result of {bytes} bytes was cut to the server's \
                 max_size{dropped}. Ask for less at a time."
            ));
        }
        format!("[sandboxd] {}", sentences.join(" "))
    }

    /// An error has no `_meta`, so its notice goes in `data`, unless that is something other than an object.
    fn add_to_meta(&self, message: Message) -> Option<Message> {
        let name = if matches!(message.kind, Kind::Error(_)) { "data" } else { "_meta" };
        let (body, notice) = (message.body(), serde_json::value::to_raw_value(self).ok()?);
        let Some(old) = message.get(name) else {
            let has_members = body.strip_prefix('{').is_some_and(|rest| rest.trim() != "}");
            let start = || message.replace(&body[..1], &format!(r#"{{"{name}":{{"{META_KEY}":{notice}}},"#));
            return Some(if has_members { start() } else { message.clone() });
        };
        let Ok(mut members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(old) else {
            return Some(message.clone());
        };
        members.insert(META_KEY.into(), &notice);
        Some(message.replace(old, &serde_json::to_string(&members).ok()?))
    }
}

/// Builds a tool result from the start of the text of another one. If that one had `structuredContent`, the
/// new one is an error, because clients refuse a success that lacks what the tool's output schema promises.
fn keep_only_text(result: &Message, max_bytes: usize) -> Option<String> {
    let items = json::elements(result.get("content").filter(|_| result.is_result())?, MAX_ITEMS).ok()?;
    let texts =
        items.iter().filter_map(|item| json::member(item, "text")?.strip_prefix('"')?.strip_suffix('"'));
    let is_error = result.get("structuredContent").is_some() || result.get("isError") == Some("true");
    let kind = if result.get("resultType").is_some() { r#""resultType":"complete","# } else { "" };
    let id = result.id()?;
    let build = |text: &str| {
        format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{{kind}"isError":{is_error},"content":[{text}]}}}}"#)
    };
    let item = |text: &str| format!(r#"{{"type":"text","text":"{text}"}}"#);
    let text = cut_text(&texts.collect::<Vec<_>>().join("\\n"), max_bytes - build(&item("")).len());
    Some(build(&if text.is_empty() { text } else { item(&text) }))
}

fn parse(text: String) -> Option<Message> {
    Message::parse(&Line::Whole(text.into_bytes())).ok()
}
