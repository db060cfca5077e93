//! Resolves the `$ref`s of a schema that the validator cannot read. Nothing is ever fetched.

use serde_json::Value;

use crate::key_case::descendants;

/// A subschema, and the nearest schema around it that has an id. Pointers in the subschema start at that one.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub schema: &'a Value,
    pub base: &'a Value,
}

pub fn id_of(schema: &Value) -> Option<&str> {
    schema["$id"].as_str().or(schema["id"].as_str()).map(|id| id.trim_end_matches('#'))
}

/// Returns whether pointers inside `schema` start at it. An id such as `#name` is only an anchor.
pub fn is_base(schema: &Value) -> bool {
    id_of(schema).is_some_and(|id| !id.is_empty() && !id.starts_with('#'))
}

/// Returns what `reference` names, or `None` if that is not a schema within `root`.
pub fn resolve<'a>(reference: &str, base: &'a Value, root: &'a Value) -> Option<Target<'a>> {
    let (id, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    let bases = match id {
        // Many generators write pointers from the root even below an id.
        "" => vec![base, root],
        _ => descendants(root).into_iter().filter(|schema| id_of(schema) == Some(id)).take(1).collect(),
    };
    let has_anchor = |schema: &&Value| {
        schema["$anchor"] == fragment || id_of(schema).and_then(|id| id.strip_prefix('#')) == Some(fragment)
    };
    bases.into_iter().find_map(|base| {
        let schema = match fragment.is_empty() || fragment.starts_with('/') {
            true => base.pointer(&percent_encoding::percent_decode_str(fragment).decode_utf8_lossy()),
            false => descendants(base).into_iter().find(has_anchor),
        };
        schema
            .filter(|schema| schema.is_object() || schema.is_boolean())
            .map(|schema| Target { schema, base })
    })
}
