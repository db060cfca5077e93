//! Evaluates the operator's Cedar policy for `admission`. An operation is allowed, is denied, or needs an
//! approval. docs/policy.md describes what a rule can see, `values` converts the arguments for Cedar,
//! `implied` handles operations that have the effect of other actions, and `setuid` decides whether a Run or
//! a command may use setuid programs.

mod implied;
mod setuid;
mod values;

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use anyhow::Result as AnyResult;
use cedar_policy::{
    AuthorizationError, Authorizer, Context, Decision, Entities, Entity, EntityId, EntityTypeName, EntityUid,
    Request, RestrictedExpression as Expression,
};

pub use self::implied::{decide_with_implied, has_rule_on_paths};
pub use self::setuid::allows_setuid;
use self::values::Converter;
use super::operation::Operation;
use sandboxd_config::{ASK_ANNOTATION, Policy};
use sandboxd_model::{Action, Caller, Error, Marks, Reason, Result, clip, variant_name};

/// Everything that the policy is told about an operation.
pub struct PolicyInput<'a> {
    pub caller: &'a Caller,
    pub operation: &'a Operation,
    /// The operation's arguments, as JSON.
    pub arguments: &'a str,
    /// Whether an identical call that may have side effects was already made in the same Run or session.
    /// This is unrelated to idempotency keys: a request that replays a key never reaches the policy.
    pub is_repeat: bool,
}

/// The policy's decision that an operation needs an approval.
#[derive(Debug)]
pub struct ApprovalRequirement {
    /// The ids of the `@ask` rules that matched, separated by commas.
    pub rules: String,
    pub reason: String,
}

/// Returns `None` if the operation is allowed, the requirement if it needs an approval, and an error if it is
/// denied.
fn decide(policy: &Policy, input: &PolicyInput) -> Result<Option<ApprovalRequirement>> {
    // JSON keys that resemble one another matter only in a tool's arguments, because only those are parsed
    // again by another program.
    let no_keys = BTreeSet::new();
    let mut converter = Converter::new(if input.operation.action == Action::CallTool {
        &policy.argument_keys
    } else {
        &no_keys
    });
    let failed = |problem: String| {
        Error::new(Reason::PolicyFailed, format!("the policy cannot decide, and so denies: {problem}"))
    };
    let (request, entities) = build_request(input, converter.convert(input.arguments))
        .map_err(|error| failed(clip(&error.to_string(), 300)))?;

    // Comparing a record that holds an unconvertible value does not fail in Cedar. The comparison is simply
    // false, which could bypass a `forbid` rule.
    if policy.compares_records
        && input.operation.action == Action::CallTool
        && let Some(why) = converter.problem.take()
    {
        return Err(failed(why));
    }

    let authorizer = Authorizer::new();
    let response = authorizer.is_authorized(&request, &policy.rules, &entities);
    // Cedar skips a rule whose evaluation fails. That rule may be a `forbid`, so any failure denies.
    if let Some(AuthorizationError::PolicyEvaluationError(error)) = response.diagnostics().errors().next() {
        let (rule, why) = (
            error.policy_id().as_ref() as &str,
            converter.problem.unwrap_or_else(|| clip(&error.inner().to_string(), 300)),
        );
        return Err(failed(format!("in {rule}, {why}")).with("rule", rule));
    } else if response.decision() == Decision::Allow {
        return Ok(None);
    }

    let mut matched: Vec<_> =
        response.diagnostics().reason().filter_map(|id| policy.rules.policy(id)).collect();
    matched.sort_by_key(|rule| rule.id().as_ref() as &str);
    if let Some(rule) = matched.iter().find(|rule| rule.annotation(ASK_ANNOTATION).is_none()) {
        let (id, reason) =
            (rule.id().as_ref() as &str, rule.annotation("reason").map(|reason| format!(": {reason}")));
        return Err(Error::new(
            Reason::PolicyDenied,
            format!("the policy forbids this ({id}){}", reason.unwrap_or_default()),
        )
        .with("rule", id));
    } else if authorizer.is_authorized(&request, &policy.rules_without_asks, &entities).decision()
        == Decision::Deny
    {
        return Err(Error::new(Reason::PolicyDenied, "no rule of the policy permits this; ask the operator"));
    }
    let ids: Vec<&str> = matched.iter().map(|rule| rule.id().as_ref()).collect();
    let reasons = matched
        .iter()
        .zip(&ids)
        .map(|(rule, id)| rule.annotation(ASK_ANNOTATION).filter(|text| !text.is_empty()).unwrap_or(id));
    Ok(Some(ApprovalRequirement { rules: ids.join(", "), reason: reasons.collect::<Vec<_>>().join("; ") }))
}

/// Builds Cedar's request, and the entities that the request refers to.
fn build_request(
    PolicyInput { caller, operation, is_repeat, .. }: &PolicyInput,
    arguments: Expression,
) -> AnyResult<(Request, Entities)> {
    let text = |text: &str| Expression::new_string(text.into());
    let attributes = [
        ("tenant", text(&caller.tenant)),
        ("user", text(&caller.user)),
        ("scopes", Expression::new_set(caller.scopes.iter().map(|scope| text(scope)))),
        ("is_admin", Expression::new_bool(caller.is_admin)),
    ];
    let (principal, attributes) =
        (uid("User", &caller.name)?, HashMap::from(attributes.map(|(name, value)| (name.into(), value))));
    let mut entities =
        vec![Entity::new(principal.clone(), attributes, [uid("Tenant", &caller.tenant)?].into())?];

    // The resource is the most specific of profile, server and tool. Each is a child of the previous entity.
    let mut resource = uid("Profile", &operation.profile)?;
    let server = (!operation.server.is_empty()).then(|| uid("Server", &operation.server));
    for inner in server
        .into_iter()
        .chain(operation.tool.iter().map(|tool| uid("Tool", &format!("{}/{tool}", operation.server))))
    {
        let outer = std::mem::replace(&mut resource, inner?);
        entities.push(Entity::new_no_attrs(resource.clone(), [outer].into()));
    }

    let context = [
        ("arguments", arguments),
        ("profile", text(&operation.profile)),
        (
            "labels",
            Expression::new_record(operation.labels.iter().map(|(key, value)| (key.clone(), text(value))))?,
        ),
        ("side_effect", text(&variant_name(operation.side_effect))),
        ("is_repeat", Expression::new_bool(*is_repeat)),
    ];
    let flags = matches!(operation.action, Action::CreateRun | Action::Exec)
        .then_some([("allows_setuid", operation.allow_setuid), ("in_build", operation.in_build)]);
    let flags = flags.into_iter().flatten().map(|(name, value)| (name, Expression::new_bool(value)));
    let marks = (operation.action == Action::CallTool)
        .then_some([("marks", &operation.marks), ("step_marks", &operation.step_marks)]);
    let to_set = |marks: &Marks| Expression::new_set(marks.iter().map(|mark| text(&variant_name(mark))));
    let marks = marks.into_iter().flatten().map(|(name, marks)| (name, to_set(marks)));
    let context = context.into_iter().chain(flags).chain(marks);
    let context = Context::from_pairs(context.map(|(name, value)| (name.into(), value)))?;
    let request =
        Request::new(principal, uid("Action", &variant_name(operation.action))?, resource, context, None)?;
    Ok((request, Entities::from_entities(entities, None)?))
}

fn uid(kind: &str, name: &str) -> AnyResult<EntityUid> {
    // The type names are parsed once, because parsing them takes longer than a decision does.
    static KINDS: LazyLock<HashMap<&str, EntityTypeName>> = LazyLock::new(|| {
        let kinds = ["Action", "Json", "Profile", "Server", "Tenant", "Tool", "User"];
        kinds.into_iter().filter_map(|kind| Some((kind, kind.parse().ok()?))).collect()
    });
    let kind = KINDS.get(kind).ok_or_else(|| anyhow::anyhow!("{kind} is no kind of entity"))?;
    Ok(EntityUid::from_type_name_and_id(kind.clone(), EntityId::new(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const REFUNDS: &str = include_str!("../../../../deploy/policy.cedar");

    fn verdict(policy: &str, arguments: &str) -> Result<bool, Reason> {
        let operation = Operation {
            server: "payments".into(),
            tool: Some("refund".into()),
            ..Operation::new(Action::CallTool, "t", "default")
        };
        let input =
            PolicyInput { caller: &Caller::default(), operation: &operation, arguments, is_repeat: false };
        let asks = decide(&Policy::parse(policy.as_bytes(), &Default::default()).unwrap(), &input)
            .map(|requirement| requirement.is_some());
        asks.map_err(|error| error.reason)
    }

    #[test]
    fn no_notation_of_a_large_refund_avoids_approval() {
        let refund = |amount: &str| verdict(REFUNDS, &format!(r#"{{"amount":{amount}}}"#));
        for small in ["100", "100.0", "99.99", "1e2", "0.00001E7", "100.000000000000000000000"] {
            assert_eq!(refund(small), Ok(false), "{small}");
        }
        for large in ["100.01", "100.0001", "101", "1.001e2", "922337203685477"] {
            assert_eq!(refund(large), Ok(true), "{large}");
        }
        let unreadable = [
            "100.00001",
            "100.00000000000000000001",
            "1e999",
            "1e99999999999999999999",
            "18446744073709551616",
        ];
        for invalid in unreadable.into_iter().chain([
            "\"500\"",
            "null",
            "[500]",
            "1,\"Amount\":500",
            r#"{"__extn":{"fn":"decimal","arg":"1.0"}}"#,
        ]) {
            assert_eq!(refund(invalid), Err(Reason::PolicyFailed), "{invalid}");
        }
    }

    #[test]
    fn padding_cannot_hide_an_argument_and_fails_only_a_rule_that_reads_it() {
        let allow = "permit(principal, action, resource);";
        let guard =
            format!("{allow} forbid(principal, action, resource) when {{ context has arguments.force }};");
        let padded = format!(r#"{{"a":[{}0],"force":true}}"#, "0,".repeat(10_000));
        assert_eq!(
            [verdict(allow, &padded), verdict(&guard, &padded)],
            [Ok(false), Err(Reason::PolicyFailed)]
        );
        assert_eq!(verdict(&guard, r#"{"FORCE":true}"#), Err(Reason::PolicyFailed));
        assert_eq!(verdict(&guard, r#"{"force":null}"#), Err(Reason::PolicyDenied));
    }

    #[test]
    fn approval_is_required_only_for_what_would_otherwise_be_allowed() {
        let ask = "@ask forbid(principal, action, resource);";
        for (rest, expected) in [
            (r#"permit(principal, action, resource in Profile::"default");"#, Ok(true)),
            (r#"permit(principal, action, resource in Server::"other");"#, Err(Reason::PolicyDenied)),
            (
                "permit(principal, action, resource); forbid(principal, action, resource);",
                Err(Reason::PolicyDenied),
            ),
        ] {
            assert_eq!(verdict(&format!("{ask} {rest}"), "{}"), expected, "{rest}");
        }
    }
}
