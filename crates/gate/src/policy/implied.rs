//! Decides an operation that has the effect of other actions too. Committing a Run reads all its files, for
//! example, so a policy that forbids reading them must not be bypassed that way. `admission` calls this file.

use cedar_policy::{ActionConstraint, Authorizer, Decision, RestrictedExpression as Expression};

use super::values::Converter;
use super::{ApprovalRequirement, PolicyInput, build_request, decide};
use crate::operation::{LinkedRun, Operation};
use sandboxd_config::Policy;
use sandboxd_model::{Action, Caller, Error, Result, variant_name};

/// Like [`decide`], but the policy must also permit each of the operation's implied requests, and the operation
/// for each linked Run. For an action on images, a matching `permit` that names it covers what it implies.
pub fn decide_with_implied(policy: &Policy, input: &PolicyInput) -> Result<Option<ApprovalRequirement>> {
    let (mut requirement, own) = (decide(policy, input)?, input.operation);
    if own.implied.is_empty() && own.linked_runs.is_empty() {
        return Ok(requirement);
    }
    let is_on_image = matches!(own.action, Action::BuildImage | Action::CommitImage | Action::ExportImage);
    if is_on_image && is_permitted_by_name(policy, input) {
        return Ok(requirement);
    }
    let base = Operation { implied: Vec::new(), linked_runs: Vec::new(), ..own.clone() };
    let implied = own.implied.iter().map(|(action, arguments)| {
        let [own_name, name] = [own.action, *action].map(variant_name);
        let effect = match own.action {
            Action::ReadFile | Action::WriteFile => {
                format!("this has the effect of {name} with the operation {}", arguments["operation"])
            }
            _ => format!("{own_name} has the effect of {name}"),
        };
        (Operation { action: *action, ..base.clone() }, arguments, effect)
    });
    let linked = own.linked_runs.iter().map(|LinkedRun { profile, labels, arguments }| {
        let effect = format!("this would give a linked Run of the profile {profile} more access");
        (Operation { profile: profile.clone(), labels: labels.clone(), ..base.clone() }, arguments, effect)
    });
    for (operation, arguments, effect) in implied.chain(linked) {
        let explain = |error: Error| Error { message: format!("{effect}, and {}", error.message), ..error };
        let implied = PolicyInput { operation: &operation, arguments: &arguments.to_string(), ..*input };
        requirement = match (requirement, decide(policy, &implied).map_err(explain)?) {
            (Some(one), Some(other)) if !has_all_rules(&one, &other) => Some(ApprovalRequirement {
                rules: format!("{}, {}", one.rules, other.rules),
                reason: format!("{}; {}", one.reason, other.reason),
            }),
            (one, other) => one.or(other),
        };
    }
    Ok(requirement)
}

fn has_all_rules(one: &ApprovalRequirement, of: &ApprovalRequirement) -> bool {
    of.rules.split(", ").all(|rule| one.rules.split(", ").any(|known| known == rule))
}

/// Returns whether a rule that reads a file's path applies to this caller's reads or writes in the Run of
/// `operation`.
pub fn has_rule_on_paths(policy: &Policy, caller: &Caller, operation: &Operation) -> bool {
    let decide_scopes = |action| {
        let operation = &Operation { action, ..operation.clone() };
        let input = PolicyInput { caller, operation, arguments: "{}", is_repeat: false };
        let (request, entities) = build_request(&input, Expression::new_record([]).ok()?).ok()?;
        Some(Authorizer::new().is_authorized(&request, &policy.path_rule_scopes, &entities).decision())
    };
    [Action::ReadFile, Action::WriteFile]
        .into_iter()
        .any(|action| decide_scopes(action) != Some(Decision::Deny))
}

fn is_permitted_by_name(policy: &Policy, input: &PolicyInput) -> bool {
    let arguments = Converter::new(&Default::default()).convert(input.arguments);
    let Ok((request, entities)) = build_request(input, arguments) else { return false };
    // The policy has not denied the operation, so the rules that decide it here are all permits.
    let response = Authorizer::new().is_authorized(&request, &policy.rules_without_asks, &entities);
    let mut permits = response.diagnostics().reason().filter_map(|id| policy.rules.policy(id));
    permits.any(|rule| rule.action_constraint() != ActionConstraint::Any)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operation::read_of_all_files;
    use sandboxd_model::Reason;

    const NO_ROOT_READS: &str = r#"forbid(principal, action == Action::"read_file", resource)
        when { context.arguments.user == "root" };"#;

    /// Returns whether an export needs an approval under a policy with these rules and a general permit.
    fn needs_approval(rules: &str) -> Result<bool, Reason> {
        let rules = format!("permit(principal, action, resource); {rules}");
        let policy = Policy::parse(rules.as_bytes(), &Default::default()).unwrap();
        let operation =
            Operation { implied: vec![read_of_all_files()], ..Operation::new(Action::ExportImage, "t", "p") };
        let input = PolicyInput {
            caller: &Caller::default(),
            operation: &operation,
            arguments: "{}",
            is_repeat: false,
        };
        decide_with_implied(&policy, &input).map(|asks| asks.is_some()).map_err(|error| error.reason)
    }

    #[test]
    fn a_rule_on_an_implied_action_applies_unless_a_permit_names_the_action() {
        let named = r#"permit(principal, action == Action::"export_image", resource == Profile::"p");"#;
        assert_eq!(needs_approval(""), Ok(false));
        assert_eq!(needs_approval(NO_ROOT_READS), Err(Reason::PolicyDenied));
        assert_eq!(needs_approval(&format!("@ask {NO_ROOT_READS}")), Ok(true));
        assert_eq!(needs_approval(&format!("{NO_ROOT_READS} {named}")), Ok(false));
        let for_another_profile = named.replace("\"p\"", "\"q\"");
        assert_eq!(
            needs_approval(&format!("{NO_ROOT_READS} {for_another_profile}")),
            Err(Reason::PolicyDenied)
        );
    }
}
