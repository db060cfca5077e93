//! Finds the scopes that a rule tests for. They define which scopes `[users]` may give, besides the built-in
//! ones.

use std::collections::BTreeSet;

use serde_json::Value;

/// Adds each name that `node` compares with the attribute `scopes`. Sets `found` to `None` if `node` uses
/// that attribute in any other way, because any scope may then matter. `node` is part of a rule in Cedar's
/// JSON form.
pub fn collect(node: &Value, found: &mut Option<BTreeSet<String>>) {
    let is_scopes = |expression: &Value| expression["."]["attr"] == "scopes";
    for (side, other) in [(&node["left"], &node["right"]), (&node["right"], &node["left"])] {
        if is_scopes(side)
            && let Some(names) = literal_names(other)
        {
            if let Some(found) = found {
                found.extend(names);
            }
            return;
        }
    }
    if is_scopes(node) {
        *found = None;
    }
    let members = node.as_object().into_iter().flat_map(|object| object.values());
    members.chain(node.as_array().into_iter().flatten()).for_each(|child| collect(child, found));
}

/// Returns the strings of an expression that is a string literal or a set of them.
fn literal_names(expression: &Value) -> Option<Vec<String>> {
    let literals = expression["Set"].as_array().map_or(std::slice::from_ref(expression), Vec::as_slice);
    literals.iter().map(|literal| literal["Value"].as_str().map(Into::into)).collect()
}
