//! A parsed `tools/call` request. `relay` and the API create one, the gate checks it, and `session` sends it.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::value::RawValue;

use sandboxd_model::{Error, Result};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, Id, Message, json};

/// A `tools/call` request. It keeps the original text, with the positions of the parts that the gate reads.
#[derive(Clone)]
pub struct ToolCall {
    pub tool: String,
    pub(super) message: Message,
    /// The position of `arguments` in the message's `params`.
    arguments: Option<Range<usize>>,
    /// The position of `_meta`.
    meta: Option<Range<usize>>,
    /// The positions of `inputResponses` and `requestState`.
    follow_up_input: [Option<Range<usize>>; 2],
}

fn invalid(why: String) -> Error {
    Error::invalid("params", why)
}

impl ToolCall {
    /// Builds a call from a tool's name and the JSON text of its arguments.
    pub fn new(tool: &str, arguments: &str) -> Result<Self> {
        let invalid = |why| Error::invalid("arguments_json", why);
        // Check the arguments on their own first. Otherwise they could close the object that they are
        // inserted into, and add members to it.
        json::check_syntax(arguments).map_err(invalid)?;
        if !arguments.trim_start().starts_with('{') {
            return Err(invalid("it is not an object".into()));
        }
        let params = format!(r#"{{"name":{},"arguments":{arguments}}}"#, json::quote(tool));
        Self::read(Message::request(CALL_TOOL, &params).map_err(invalid)?)
    }

    pub(super) fn read(message: Message) -> Result<Self> {
        let params = message.body();
        let [name, rest @ ..] =
            json::members(params, ["name", "arguments", "_meta", "inputResponses", "requestState"])
                .map_err(invalid)?;
        let tool = name.and_then(json::string).ok_or_else(|| invalid("it names no tool".into()))?;
        let [arguments, meta, follow_up_input @ ..] =
            rest.map(|part| part.map(|part| json::range_of(part, params)));
        Ok(Self { tool, message, arguments, meta, follow_up_input })
    }

    pub fn size(&self) -> usize {
        self.message.size()
    }

    pub fn arguments(&self) -> &str {
        self.part(&self.arguments).unwrap_or("{}")
    }

    /// Returns the JSON of `inputResponses` and `requestState`, with which a call continues an earlier one
    /// that asked for input. Both are empty in a first call.
    pub fn follow_up_input(&self) -> [&str; 2] {
        self.follow_up_input.each_ref().map(|range| self.part(range).unwrap_or_default())
    }

    /// Returns the JSON of the named members of the call's `_meta`.
    pub fn meta<const N: usize>(&self, names: [&str; N]) -> Result<[Option<&str>; N]> {
        json::members(self.part(&self.meta).unwrap_or("{}"), names)
            .map_err(|why| Error::invalid("params._meta", why))
    }

    /// Merges the JSON object `members` into the call's `_meta`.
    pub fn with_meta(self, members: &str) -> Result<Self> {
        let parse = |text| serde_json::from_str::<BTreeMap<String, &RawValue>>(text);
        let merge = || {
            let mut meta = parse(self.part(&self.meta).unwrap_or("{}"))?;
            meta.extend(parse(members)?);
            serde_json::to_string(&meta)
        };
        let meta = merge().map_err(|_| Error::invalid("params._meta", "it is not a plain JSON object"))?;
        let params = self.message.body();
        Self::read(match self.meta.clone() {
            Some(old) => self.message.replace(&params[old], &meta),
            None => self.message.replace(&params[..1], &format!(r#"{{"_meta":{meta},"#)),
        })
    }

    /// Replaces the request's id with a random one, so that the client cannot cancel the call.
    pub fn with_random_id(self) -> Self {
        Self { message: self.message.with_id(Id::random()), ..self }
    }

    fn part(&self, range: &Option<Range<usize>>) -> Option<&str> {
        range.clone().map(|range| &self.message.body()[range]).filter(|text| *text != "null")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_meta_keeps_the_rest_of_it_and_the_arguments_as_they_were() {
        let arguments = r#"{"b": 1e999, "a": "\ud83d"}"#;
        let call = ToolCall::new("t", arguments).unwrap().with_meta(r#"{"x":1.50,"y":1}"#).unwrap();
        let call = call.with_meta(r#"{"y":"2"}"#).unwrap().with_random_id();
        assert_eq!(
            (call.arguments(), call.meta(["x", "y"]).unwrap()),
            (arguments, [Some("1.50"), Some("\"2\"")])
        );
    }
}
