//! The HTTP headers that repeat parts of an MCP request, so that a proxy can route it without reading its
//! body: `Mcp-Name`, and an `Mcp-Param-*` header for each argument that the tool's schema marks with
//! `x-mcp-header`.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use sandboxd_parsers::jsonrpc::{CALL_TOOL, GET_PROMPT, SUBSCRIBE, UNSUBSCRIBE, json};

pub const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
pub const PROTOCOL_VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub const NAME: HeaderName = HeaderName::from_static("mcp-name");

const ANNOTATION: &str = "x-mcp-header";
const BASE64_START: &str = "=?base64?";
const BASE64_END: &str = "?=";
/// The keywords whose values are data, in which an annotation means nothing.
const DATA_KEYWORDS: [&str; 5] = ["const", "default", "dependentRequired", "enum", "examples"];
/// The keywords, besides `properties`, whose values map names to schemas.
const MAP_KEYWORDS: [&str; 5] =
    ["$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties"];
const MAX_SAFE_INTEGER: f64 = ((1u64 << 53) - 1) as f64;

/// Returns the text of a header that carries `value`. That is Base64 unless HTTP leaves the value unchanged.
pub fn encode_value(value: &str) -> String {
    let is_plain = value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) && value.trim() == value;
    match is_plain && !(value.starts_with(BASE64_START) && value.ends_with(BASE64_END)) {
        true => value.into(),
        false => format!("{BASE64_START}{}{BASE64_END}", BASE64_STANDARD.encode(value)),
    }
}

/// Reverses [`encode_value`]. Returns `None` if the Base64 form does not hold UTF-8.
pub fn decode_value(text: &str) -> Option<String> {
    match text.strip_prefix(BASE64_START).and_then(|rest| rest.strip_suffix(BASE64_END)) {
        Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok(),
        None => Some(text.into()),
    }
}

/// Returns the value of `Mcp-Name` for a request, before it is encoded. `params` is JSON.
pub fn name_of(method: &str, params: &str) -> Option<String> {
    let key = match method {
        CALL_TOOL | GET_PROMPT => "name",
        "resources/read" | SUBSCRIBE | UNSUBSCRIBE => "uri",
        "tasks/get" | "tasks/update" | "tasks/cancel" => "taskId",
        _ => return None,
    };
    json::member(params, key).and_then(json::string)
}

/// The `Mcp-Param-*` headers of one tool. Each has the path of property names that leads to its argument.
#[derive(Debug, Default)]
pub struct ParamHeaders(Vec<(HeaderName, Vec<String>)>);

impl ParamHeaders {
    /// Reads the annotations in the JSON of an input schema. An error says why the tool is not valid.
    pub fn from_schema(schema: &str) -> Result<Self, String> {
        let mut headers = Self::default();
        if schema.contains(ANNOTATION) {
            let schema =
                serde_json::from_str(schema).map_err(|error| format!("its schema is not valid: {error}"))?;
            headers.collect(&schema, Some(&[]))?;
        }
        Ok(headers)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns each header with its value for the JSON `arguments`, before it is encoded. A header whose
    /// argument is absent or null has no value.
    pub fn values<'a>(
        &'a self,
        arguments: &'a str,
    ) -> impl Iterator<Item = (&'a HeaderName, Option<String>)> {
        let find =
            move |path: &[String]| path.iter().try_fold(arguments, |object, key| json::member(object, key));
        self.0.iter().map(move |(name, path)| (name, find(path).and_then(to_text)))
    }

    /// Returns the first header of a request that does not agree with the JSON `arguments`.
    pub fn find_mismatch(&self, headers: &HeaderMap, arguments: &str) -> Option<&HeaderName> {
        let is_wrong = |name: &HeaderName, path: &[String]| {
            let argument = path.iter().try_fold(Some(arguments), |parent, key| match parent {
                Some(object) if object.starts_with('{') => {
                    json::members(object, [key.as_str()]).map(|[it]| it)
                }
                _ => Ok(None),
            });
            // If a key differs from the argument's only in case, the server could read either value.
            let Ok(argument) = argument else { return true };
            match Vec::from_iter(headers.get_all(name))[..] {
                [] => argument.and_then(to_text).is_some(),
                [header] => !argument.is_some_and(|argument| carries(header, argument)),
                _ => true,
            }
        };
        self.0.iter().find(|(name, path)| is_wrong(name, path)).map(|(name, _)| name)
    }

    /// Adds the annotations in `schema`. `path` is `None` unless only `properties` keywords lead to it.
    fn collect(&mut self, schema: &Value, path: Option<&[String]>) -> Result<(), String> {
        for item in schema.as_array().into_iter().flatten() {
            self.collect(item, None)?;
        }
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            let mut members = value.as_object().into_iter().flatten();
            match &keyword[..] {
                ANNOTATION => self.add(value, &schema["type"], path.filter(|path| !path.is_empty()))?,
                "properties" => members.try_for_each(|(name, property)| {
                    let path = path.map(|path| [path, std::slice::from_ref(name)].concat());
                    self.collect(property, path.as_deref())
                })?,
                keyword if MAP_KEYWORDS.contains(&keyword) => {
                    members.try_for_each(|(_, schema)| self.collect(schema, None))?
                }
                keyword if DATA_KEYWORDS.contains(&keyword) => {}
                _ => self.collect(value, None)?,
            }
        }
        Ok(())
    }

    fn add(&mut self, annotation: &Value, types: &Value, path: Option<&[String]>) -> Result<(), String> {
        let invalid = |problem| format!("its {ANNOTATION} {annotation} {problem}");
        let path = path.ok_or_else(|| invalid("is not on a property that `properties` alone leads to"))?;
        let suffix = annotation.as_str().filter(|suffix| !suffix.is_empty());
        let name = suffix.and_then(|suffix| HeaderName::try_from(format!("mcp-param-{suffix}")).ok());
        let name = name.ok_or_else(|| invalid("cannot be part of a header's name"))?;
        let types = types.as_array().map_or(std::slice::from_ref(types), Vec::as_slice);
        let types = Vec::from_iter(types.iter().map(Value::as_str).filter(|name| *name != Some("null")));
        if types.is_empty()
            || !types.iter().all(|name| matches!(name, Some("string" | "integer" | "boolean")))
        {
            return Err(invalid("is not on a string, an integer or a boolean"));
        } else if self.0.iter().any(|(other, _)| *other == name) {
            return Err(invalid("is used twice"));
        }
        self.0.push((name, path.into()));
        Ok(())
    }
}

/// Returns whether a header has the value of the JSON `argument`. Numbers are compared by their values.
fn carries(header: &HeaderValue, argument: &str) -> bool {
    let Some(text) = header.to_str().ok().and_then(decode_value) else { return false };
    let is_number = |text: &str| serde_json::from_str::<serde_json::Number>(text).is_ok();
    to_text(argument) == if is_number(argument) && is_number(&text) { to_text(&text) } else { Some(text) }
}

/// Converts the JSON of a string, a number or a boolean to text.
fn to_text(value: &str) -> Option<String> {
    match value.parse::<f64>() {
        // JSON Schema takes 1.0 and 1e3 for integers, and the header must have their plain form.
        Ok(number) if number.fract() == 0.0 && number.abs() <= MAX_SAFE_INTEGER => {
            Some((number as i64).to_string())
        }
        Ok(_) => Some(value.into()),
        Err(_) if ["true", "false"].contains(&value) => Some(value.into()),
        Err(_) => json::string(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_survives_a_header() {
        for value in
            ["", "plain text", " padded", "tab\t", "a\r\nB: c", "世界", "=?base64?YQ==?=", "=?base64?="]
        {
            let encoded = encode_value(value);
            assert!(encoded.is_ascii() && http::HeaderValue::try_from(&encoded).is_ok(), "{value}");
            assert_eq!(decode_value(encoded.trim()).as_deref(), Some(value));
        }
    }

    #[test]
    fn nested_arguments_are_found_and_null_ones_have_no_header() {
        let schema = r#"{"properties": {
            "a": {"properties": {"n": {"type": "integer", "x-mcp-header": "N"}}},
            "s": {"type": ["string", "null"], "x-mcp-header": "S"},
            "x-mcp-header": {"default": {"x-mcp-header": ""}}}}"#;
        let headers = ParamHeaders::from_schema(schema).unwrap();
        let values =
            headers.values(r#"{"a": {"n": 1e3}, "s": null}"#).map(|(name, value)| (name.as_str(), value));
        assert_eq!(Vec::from_iter(values), [("mcp-param-n", Some("1000".into())), ("mcp-param-s", None)]);
    }

    #[test]
    fn an_annotation_that_properties_alone_do_not_lead_to_is_refused() {
        let property = r#"{"type": "string", "x-mcp-header": "A"}"#;
        for schema in [
            "@",
            r#"{"properties": {"a": {"items": @}}}"#,
            r#"{"anyOf": [{"properties": {"a": @}}]}"#,
            r#"{"$defs": {"default": @}}"#,
        ] {
            assert!(ParamHeaders::from_schema(&schema.replace('@', property)).is_err(), "{schema}");
        }
    }
}
