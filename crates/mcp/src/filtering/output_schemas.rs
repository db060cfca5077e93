//! Replaces the output schemas in a list of tools whose results may be redacted. A placeholder is not a
//! number or an email address, and clients refuse a whole result that does not fit its tool's schema.

use serde_json::json;

use sandboxd_parsers::jsonrpc::{Message, json};

const DESCRIPTION: &str = "sandboxd has removed this schema, because a content filter may redact any value.";

/// Returns the answer to `tools/list` with schemas that every redacted result fits.
pub fn loosen(answer: Message) -> Message {
    let Some(list) = answer.get("tools").filter(|_| answer.is_result()) else { return answer };
    let tools = json::elements(list, usize::MAX).unwrap_or_default();
    let (mut loosened, mut copied) = (String::new(), 0);
    for schema in tools.iter().filter_map(|tool| json::member(tool, "outputSchema")) {
        let replacement = match json::member(schema, "type") {
            _ if schema == "null" => continue,
            // The revisions before 2026-07-28 require this type.
            Some(r#""object""#) => json!({"type": "object", "description": DESCRIPTION}),
            _ => json!({"description": DESCRIPTION}),
        };
        let range = json::range_of(schema, list);
        loosened.push_str(&list[copied..range.start]);
        loosened.push_str(&replacement.to_string());
        copied = range.end;
    }
    answer.replace(list, &(loosened + &list[copied..]))
}
