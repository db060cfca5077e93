//! Type-checks a policy rule against `schema.cedarschema`, so that a mistake is reported when the policy is
//! loaded. `Policy::parse` does this to each rule.

use cedar_policy::{
    Policy, PolicySet, Schema, ValidationError, ValidationMode, ValidationResult, ValidationWarning,
    Validator,
};
use miette::Diagnostic;
use serde_json::{Value, json};

use super::attribute_usage::AttributeUsage;
use super::{Finding, Location};

const SCHEMA: &str = include_str!("schema.cedarschema");

/// Returns the rule's first error, or else a warning if it has one. `json` is the same rule in Cedar's JSON
/// form.
pub fn validate(rule: &Policy, json: &Value) -> Result<Option<Finding>, Finding> {
    let (result, usage) = check(rule.clone(), json)?;
    let errors = result.validation_errors().filter(|error| !is_false_positive(error)).map(describe);
    if let Some(first) = errors.min() {
        return Err(first);
    }
    if result
        .validation_warnings()
        .any(|warning| matches!(warning, ValidationWarning::InvalidActionApplication(_)))
    {
        return Err(Finding::in_rule(
            "it can never apply: the principal is a User, and the resource is a Tool for call_tool, \
             a Server for start_server, and a Profile for every other action",
        ));
    }

    // A `has` with a misspelt name is not a type error. It is always false, so its rule would silently do
    // nothing. Validating each `has` test as a rule of its own finds such a name.
    for (path, test) in &usage.presence_tests {
        let mut probe = json.clone();
        probe["conditions"] = json!([{"kind": "when", "body": test}]);
        let (result, _) = check(Policy::from_json(None, probe.clone()).map_err(Finding::in_rule)?, &probe)?;
        if is_impossible(&result) {
            return Err(Finding {
                location: Location::Text(path.last().cloned().unwrap_or_default()),
                message: format!("no request that the rule applies to has `{}`", path.join(".")),
            });
        }
    }
    // The validator assumes that an argument which is not in the schema is always absent, which is not true.
    let never_matches = is_impossible(&result) && !usage.has_untyped_argument;
    Ok(never_matches.then(|| Finding::in_rule("no request can match it")))
}

fn check(rule: Policy, json: &Value) -> Result<(ValidationResult, AttributeUsage), Finding> {
    let mut usage = AttributeUsage::analyze(json);
    let (schema, _) = Schema::from_cedarschema_str(&format!("{SCHEMA}{}", usage.type_declarations()))
        .map_err(|error| Finding::in_rule(format!("it cannot be checked: {error}")))?;
    let rules = PolicySet::from_policies([rule]).map_err(Finding::in_rule)?;
    Ok((Validator::new(schema).validate(&rules, ValidationMode::Strict), usage))
}

fn is_impossible(result: &ValidationResult) -> bool {
    result.validation_warnings().any(|warning| matches!(warning, ValidationWarning::ImpossiblePolicy(_)))
}

/// Whether the error is about a construct that Cedar's strict mode rejects but that works as written. The
/// errors have no accessors for their details, so some are recognized by their text.
fn is_false_positive(error: &ValidationError) -> bool {
    let text = error.to_string();
    match error {
        // As in `mounts == []`, and in `decimal(context.arguments.amount)` for an amount that is a string.
        ValidationError::EmptySetForbidden(_) | ValidationError::NonLitExtConstructor(_) => true,
        // If a request lacks the key, the rule fails and the request is denied, as documented. But nearly
        // every command lacks `stdin_base64`, so a rule must test for that key with `has` before it reads it.
        ValidationError::UnsafeOptionalAttributeAccess(_) => !text.contains("`arguments.stdin_base64`"),
        // A tool may have any arguments.
        ValidationError::UnsafeAttributeAccess(_) => {
            text.contains(r#"in context for Action::"call_tool""#)
                && ["attribute `arguments.", "attribute `arguments["].iter().any(|start| text.contains(start))
        }
        // Any value may be `Json::"null"`, and a record with keys of the caller's choice may equal any
        // record.
        ValidationError::IncompatibleTypes(_) => {
            let has_open_record = text.contains("{}") || text.contains("?:");
            text.contains("Json") || (text.contains("} and {") && has_open_record)
        }
        _ => false,
    }
}

fn describe(error: &ValidationError) -> Finding {
    let cause = error.to_string();
    let help = match cause.contains("decimal") && cause.contains("Long") {
        true => Some(r#"every number is a decimal, so write as in .greaterThan(decimal("100.0"))"#.into()),
        false => error.help().map(|help| help.to_string()),
    };
    let mut message = help.map_or(cause.clone(), |help| format!("{cause}; {help}"));
    // Cedar's own id for the rule, and its names for the types of literals, mean nothing to the reader.
    for separator in [", ", ": "] {
        message = message.replace(&format!("for policy `{}`{separator}", error.policy_id()), "");
    }
    for literal in ["__cedar::internal::True", "__cedar::internal::False"] {
        message = message.replace(literal, "Bool");
    }
    let offset = error.labels().into_iter().flatten().next().map(|label| label.offset());
    Finding { location: offset.map_or(Location::Rule, Location::Offset), message }
}
