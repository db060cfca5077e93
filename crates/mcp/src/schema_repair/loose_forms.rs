//! Reads the keywords that have no subschema, in the forms of every draft and of OpenAPI.

use serde_json::{Value, json};

/// The keywords that assert something about a value by themselves. `pattern` is read separately.
const ASSERTIONS: &str = "type enum const required multipleOf minimum maximum exclusiveMinimum \
    exclusiveMaximum minLength maxLength minItems maxItems uniqueItems minProperties maxProperties";

pub fn is_assertion(keyword: &str) -> bool {
    ASSERTIONS.split(' ').any(|known| known == keyword)
}

/// Returns the value that the assertion `keyword` of `schema` has in draft 2020-12. It is `Ok(None)` if the
/// keyword asserts nothing, and an error if it cannot be understood.
pub fn read_assertion(schema: &Value, keyword: &str) -> Result<Option<Value>, ()> {
    let value = match (keyword, &schema[keyword]) {
        // In draft 3 this marks a property as required, which `required_by_flag` reads.
        ("required", Value::Bool(_)) => return Ok(None),
        ("required", Value::Array(names)) => without_duplicates(names.iter().cloned()),
        ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(false)) => return Ok(None),
        ("exclusiveMinimum", Value::Bool(true)) => schema["minimum"].clone(),
        ("exclusiveMaximum", Value::Bool(true)) => schema["maximum"].clone(),
        ("type", types) => {
            let names = crate::key_case::one_or_many(types).iter();
            without_duplicates(names.map(|name| name.as_str().map(str::to_ascii_lowercase).into()))
        }
        (_, value) => value.clone(),
    };
    // A list of one type is unwrapped, because errors then read better.
    let value = match value {
        Value::Array(mut types) if keyword == "type" && types.len() == 1 => types.remove(0),
        value => value,
    };
    is_valid(keyword, &value).then_some(Some(value)).ok_or(())
}

/// Returns whether the validator accepts `value` for `keyword`.
pub fn is_valid(keyword: &str, value: &Value) -> bool {
    jsonschema::validator_for(&json!({keyword: value})).is_ok()
}

/// Returns the names of the properties that have `"required": true`.
pub fn required_by_flag(schema: &Value) -> Vec<&String> {
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties.filter(|(_, property)| property["required"] == true).map(|(name, _)| name).collect()
}

/// Returns whether the schema's draft ignores the keywords beside a `$ref`.
pub fn ignores_siblings_of_references(root: &Value) -> bool {
    root["$schema"].as_str().is_some_and(|draft| draft.contains("json-schema.org/draft-0"))
}

fn without_duplicates(values: impl Iterator<Item = Value>) -> Value {
    let mut seen = std::collections::HashSet::new();
    values.filter(|value| seen.insert(value.to_string())).collect()
}
