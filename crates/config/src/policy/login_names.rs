//! Replaces the login names in a policy rule with `uid:N`, which is how the daemon identifies a local caller.
//! `Policy::parse` does this to each rule.
//!
//! The rule is rewritten, and requests are left alone. So a rule may use either spelling, and a remote caller
//! can never be mistaken for a local user of the same name.

use serde_json::{Value, json};

use super::attribute_usage::path_of;
use super::{Finding, Location};
use crate::callers::{self, CallerDirectory};

/// Rewrites the names in one rule, and collects warnings about them.
pub struct Resolver<'a> {
    directory: &'a CallerDirectory,
    pub warnings: Vec<Finding>,
}

impl<'a> Resolver<'a> {
    pub fn new(directory: &'a CallerDirectory) -> Self {
        Self { directory, warnings: Vec::new() }
    }

    /// Rewrites `rule`, which is in Cedar's JSON form.
    pub fn resolve(&mut self, rule: &mut Value) -> Result<(), Finding> {
        ["principal", "conditions"].into_iter().try_for_each(|part| self.visit(&mut rule[part]))
    }

    fn visit(&mut self, node: &mut Value) -> Result<(), Finding> {
        if let (Some(kind), Some(name)) = (node["type"].as_str(), node["id"].as_str()) {
            let resolved = match kind {
                "User" => self.resolve_caller(name)?,
                "Tenant" => self.resolve_tenant(name)?,
                _ => return Ok(()),
            };
            node["id"] = resolved.into();
            return Ok(());
        } else if let Some(comparison) = self.rewrite_comparison(node)? {
            *node = comparison;
            return Ok(());
        }
        self.check_pattern(&node["like"]);
        match node {
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.visit(item)),
            Value::Object(members) => members.values_mut().try_for_each(|member| self.visit(member)),
            _ => Ok(()),
        }
    }

    /// If `node` compares `principal.user` or `principal.tenant` with literal names, returns an equivalent
    /// expression that accepts every spelling of those names.
    fn rewrite_comparison(&mut self, node: &Value) -> Result<Option<Value>, Finding> {
        for operator in ["==", "!=", "contains"] {
            let (left, right) = (&node[operator]["left"], &node[operator]["right"]);
            let (attribute, literals) = match left["Set"].as_array() {
                Some(items) if operator == "contains" => (right, &items[..]),
                _ if operator == "contains" => continue,
                _ if left.get("Value").is_some() => (right, std::slice::from_ref(left)),
                _ => (left, std::slice::from_ref(right)),
            };
            let names: Option<Vec<_>> = literals.iter().map(|literal| literal["Value"].as_str()).collect();
            let (Some(field), Some(names)) = (field_of_principal(attribute), names) else { continue };
            let mut spellings = Vec::new();
            for name in names {
                match &field[..] {
                    "user" => spellings.extend(self.resolve_user(name)?),
                    _ => spellings.push(self.resolve_tenant(name)?),
                }
            }
            let set = Vec::from_iter(spellings.iter().map(|name| json!({"Value": name})));
            let test = json!({"contains": {"left": {"Set": set}, "right": attribute}});
            return Ok(Some(if operator == "!=" { json!({"!": {"arg": test}}) } else { test }));
        }
        Ok(None)
    }

    fn resolve_caller(&mut self, name: &str) -> Result<String, Finding> {
        let resolved = callers::name(name).map_err(|problem| {
            finding_at(
                name,
                format!("{problem}; write a login name, uid:N, or TENANT/USER for a remote caller"),
            )
        })?;
        if name.contains('/') && !self.directory.has_remote {
            self.warnings
                .push(finding_at(name, format!("{name:?} is a remote caller, and there is no [remote]")));
        }
        Ok(resolved)
    }

    fn resolve_tenant(&mut self, name: &str) -> Result<String, Finding> {
        let resolved = self.directory.resolve_tenant(name).map_err(|problem| finding_at(name, problem))?;
        self.warnings
            .extend(self.directory.check_tenant(&resolved).map(|(_, warning)| finding_at(name, warning)));
        Ok(resolved)
    }

    /// Returns the values of `principal.user` that `name` may mean. That attribute does not include the
    /// tenant, so the name may mean a remote user as well as a local one.
    fn resolve_user(&mut self, name: &str) -> Result<Vec<String>, Finding> {
        if name.starts_with("uid:") || !self.directory.has_remote {
            return Ok(vec![self.resolve_caller(name)?]);
        }
        let local = callers::name_for_login(name);
        if local.is_some() {
            let advice = format!("write principal == User::{name:?} for the local one alone");
            let warning =
                format!("{name:?} matches the local user, and a remote user of that name in any tenant");
            self.warnings.push(finding_at(name, format!("{warning}; {advice}")));
        }
        Ok(local.into_iter().chain([name.into()]).collect())
    }

    /// Warns about a `like` pattern that seems to be meant for login names. A pattern cannot be converted to
    /// uids, so it would match no local user.
    fn check_pattern(&mut self, like: &Value) {
        let pattern = like["pattern"].as_array().into_iter().flatten();
        let text = String::from_iter(pattern.filter_map(|part| part["Literal"].as_str()));
        if field_of_principal(&like["left"]).is_some_and(|field| field == "user")
            && !text.is_empty()
            && !text.starts_with("uid")
        {
            let warning =
                "`like` sees a local user as uid:N and not by login name, so this matches only remote users";
            self.warnings.push(Finding { location: Location::Text("like".into()), message: warning.into() });
        }
    }
}

/// Returns `user` or `tenant`, if the expression is that attribute of the principal.
fn field_of_principal(expression: &Value) -> Option<String> {
    let [variable, field] = <[String; 2]>::try_from(path_of(expression)?).ok()?;
    (variable == "principal" && ["user", "tenant"].contains(&&field[..])).then_some(field)
}

/// Returns a finding that points at the quoted `name` in the rule.
fn finding_at(name: &str, message: String) -> Finding {
    Finding { location: Location::Text(format!("{name:?}")), message }
}
