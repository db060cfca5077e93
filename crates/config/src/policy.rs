//! The `[policy]` table, and the Cedar file that it names. This module loads and checks the rules, and the
//! gate evaluates them.
//!
//! `validation` checks each rule against a schema, which `attribute_usage` completes for that rule.
//! `login_names` then replaces the login names in the rule with uids. `scopes` finds the scopes that the rule
//! tests for.

mod attribute_usage;
mod login_names;
mod scopes;
mod validation;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use cedar_policy::{Effect, ParseErrors, PolicyId, PolicySet};
use miette::Diagnostic;
use serde_json::Value;

use self::attribute_usage::AttributeUsage;
use self::login_names::Resolver;
use super::callers::CallerDirectory;
use super::findings::line_at;
use super::table::Table;
use super::values::duration;
use sandboxd_model::{Action, Digest, limits};

/// The annotation that makes a `forbid` rule ask for approval instead of denying the request.
pub const ASK_ANNOTATION: &str = "ask";
const APPROVAL_TTL: Duration = Duration::from_secs(3600);
const STEP_TTL: Duration = Duration::from_secs(3600);
const KEYS: &[&str] = &["file", "approval_ttl", "step_ttl"];
const ENTITY_TYPES: [&str; 7] = ["Action", "Json", "Profile", "Server", "Tenant", "Tool", "User"];

/// A validated Cedar policy, with what the gate needs to know about its rules.
#[derive(Debug)]
pub struct Policy {
    pub file: PathBuf,
    /// The hash of the file's contents.
    pub digest: Digest,
    /// All the rules. A rule's id is its `@id` annotation, or else `rule N` for its position in the file.
    pub rules: PolicySet,
    /// The rules that have no `@ask` annotation. They decide a request once it has been approved.
    pub rules_without_asks: PolicySet,
    /// A `permit` without conditions for each rule that can read the argument `user`. It matches every request
    /// in that rule's scope.
    pub user_rule_scopes: PolicySet,
    /// The same for each rule that can read the argument `path`.
    pub path_rule_scopes: PolicySet,
    /// The type and the name of each entity that a rule mentions.
    pub entities: BTreeSet<(String, String)>,
    /// The keys that a rule looks for, at any depth, in a tool's arguments.
    pub argument_keys: BTreeSet<String>,
    /// Whether a rule that reads arguments contains a record literal, which it may compare them with. The
    /// keys of such records are included in `argument_keys`.
    pub compares_records: bool,
    /// Whether any rule reads `context.is_repeat`.
    pub reads_repeats: bool,
    /// Whether any rule reads `context.marks` or `context.step_marks`.
    pub reads_marks: bool,
    /// The scopes that the rules test for. It is `None` if a rule may test for a scope that it does not name.
    pub(crate) scopes: Option<BTreeSet<String>>,
    /// The warnings about the rules. Each starts with a line number.
    pub warnings: Vec<String>,
}

/// An error or a warning about one rule.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Finding {
    location: Location,
    message: String,
}

/// Where in the policy file a [`Finding`] points.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Location {
    /// A byte offset from the start of the file.
    Offset(usize),
    /// The first occurrence of this text in the rule.
    Text(String),
    /// The start of the rule.
    Rule,
}

impl Finding {
    fn in_rule(message: impl ToString) -> Self {
        Self { location: Location::Rule, message: message.to_string() }
    }

    /// Formats the finding with its line number. `file` is the text of the policy file, and `name` is the
    /// rule's id.
    fn show(&self, file: &str, rule: &cedar_policy::Policy, name: &str) -> String {
        // A rule prints as the text that it was parsed from.
        let source = rule.to_string();
        let start = file.find(&source).unwrap_or(0);
        let offset = match &self.location {
            Location::Offset(offset) => *offset,
            Location::Text(text) => start + source.find(text).unwrap_or(0),
            Location::Rule => start,
        };
        format!("line {}: {name}: {}", line_at(file.as_bytes(), offset), self.message)
    }
}

/// Reads the table and the file that it names. Returns `None` if there is no file, or if it has an error.
pub fn read(root: &Table, directory: &CallerDirectory) -> Option<Policy> {
    let table = root.table("policy", KEYS);
    let ((file, bytes), item) = (table.file_contents("file")?, table.item("file")?);
    match Policy::parse(&bytes, directory) {
        Ok(policy) => Some(Policy { file, ..policy }),
        Err(errors) => {
            errors.iter().for_each(|error| item.error(&format!("{}: {error}", file.display())));
            None
        }
    }
}

/// Reads `approval_ttl` and `step_ttl`, which apply even if the table names no file.
pub fn lifetimes(root: &Table) -> [Duration; 2] {
    let table = root.table("policy", KEYS);
    [("approval_ttl", APPROVAL_TTL), ("step_ttl", STEP_TTL)]
        .map(|(key, default)| table.quantity_or(key, duration, &limits::TTL, default))
}

/// Whether the config certainly names no policy.
pub fn is_absent(root: &Table) -> bool {
    root.table("policy", KEYS).is_certainly_absent("file")
}

impl Policy {
    /// Parses and checks a Cedar file. Unless the file has a syntax error, the errors cover every bad rule.
    pub fn parse(bytes: &[u8], directory: &CallerDirectory) -> Result<Self, Vec<String>> {
        let text = str::from_utf8(bytes).map_err(|_| ["not UTF-8; save the file as UTF-8".to_owned()])?;
        let text = text.trim_start_matches('\u{feff}');
        let parsed: PolicySet = text.parse().map_err(|errors| [describe_parse_errors(&errors, text)])?;
        let mut errors = Vec::<String>::new();
        if parsed.num_of_templates() > 0 {
            errors.push(
                "it has a template, which sandboxd does not support; name the principal and the resource"
                    .into(),
            );
        } else if !parsed.policies().any(|rule| rule.effect() == Effect::Permit) {
            errors.push(
                "it has no `permit`, so it would deny everything; add permit(principal, action, resource);"
                    .into(),
            );
        }
        let (mut rules, mut entities, mut attributes) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
        let (mut warnings, mut record_keys) = (Vec::new(), Vec::<String>::new());
        let (mut scopes, mut user_rule_scopes, mut path_rule_scopes) =
            (Some(BTreeSet::new()), Vec::new(), Vec::new());
        let mut add_rule = |rule: &cedar_policy::Policy| -> Result<(), String> {
            let position =
                rule.id().to_string().trim_start_matches("policy").parse::<usize>().unwrap_or(0) + 1;
            let name = rule.annotation("id").map_or(format!("rule {position}"), Into::into);
            let show = |finding: Finding| finding.show(text, rule, &name);
            entities.extend(check_rule(rule).map_err(Finding::in_rule).map_err(show)?);
            let json = rule.to_json().map_err(|error| error.to_string())?;
            collect_attributes(&json, &mut attributes);
            scopes::collect(&json, &mut scopes);
            if json.to_string().contains("\"arguments\"") {
                collect_record_keys(&json, &mut record_keys);
            }
            warnings.extend(validation::validate(rule, &json).map_err(show)?.map(show));

            let (mut resolver, mut resolved) = (Resolver::new(directory), json.clone());
            resolver.resolve(&mut resolved).map_err(show)?;
            warnings.extend(resolver.warnings.into_iter().map(show));
            let usage = AttributeUsage::analyze(&json);
            for (argument, rule_scopes) in [("user", &mut user_rule_scopes), ("path", &mut path_rule_scopes)]
            {
                if usage.can_read(&["context", "arguments", argument]) {
                    rule_scopes.push(permit_scope(&name, resolved.clone()).map_err(show)?);
                }
            }
            let rule = match resolved == json {
                true => rule.clone(),
                false => {
                    cedar_policy::Policy::from_json(None, resolved).map_err(Finding::in_rule).map_err(show)?
                }
            };
            match rules.insert(name.clone(), rule.new_id(PolicyId::new(&name))) {
                Some(_) => Err(format!("two rules have the id {name:?}; rename one")),
                None => Ok(()),
            }
        };
        errors.extend(parsed.policies().filter_map(|rule| add_rule(rule).err()));
        if !errors.is_empty() {
            return Err(errors);
        }
        let set = |with_asks: bool| {
            let wanted = rules.values().filter(|rule| with_asks || rule.annotation(ASK_ANNOTATION).is_none());
            PolicySet::from_policies(wanted.cloned()).map_err(|error| [error.to_string()])
        };
        Ok(Self {
            file: PathBuf::new(),
            digest: Digest::sha256(bytes),
            rules: set(true)?,
            rules_without_asks: set(false)?,
            user_rule_scopes: PolicySet::from_policies(user_rule_scopes)
                .map_err(|error| [error.to_string()])?,
            path_rule_scopes: PolicySet::from_policies(path_rule_scopes)
                .map_err(|error| [error.to_string()])?,
            entities,
            scopes,
            warnings,
            reads_repeats: attributes.iter().any(|(name, _)| name == "is_repeat"),
            reads_marks: attributes.iter().any(|(name, _)| name == "marks" || name == "step_marks"),
            compares_records: !record_keys.is_empty(),
            argument_keys: attributes
                .into_iter()
                .filter_map(|(name, is_argument)| is_argument.then_some(name))
                .chain(record_keys)
                .collect(),
        })
    }
}

/// Checks a rule's `@ask` annotation and its entities, and returns the type and the name of each entity.
/// Unknown actions and types are errors, because a `forbid` with a misspelt one would forbid nothing.
fn check_rule(rule: &cedar_policy::Policy) -> Result<Vec<(String, String)>, String> {
    if rule.effect() == Effect::Permit && rule.annotation(ASK_ANNOTATION).is_some() {
        return Err("@ask belongs on a `forbid`".into());
    }
    let known = |uid: cedar_policy::EntityUid| match (uid.type_name().to_string(), uid.id().unescaped()) {
        (kind, _) if !ENTITY_TYPES.contains(&&kind[..]) => {
            Err(format!("there is no type {kind}; use one of: {}", ENTITY_TYPES.join(", ")))
        }
        (kind, name) if kind == "Action" => match serde_json::from_value::<Action>(name.into()) {
            Ok(_) => Ok((kind, name.into())),
            Err(error) => Err(error.to_string().replace("variant", "action")),
        },
        (kind, name) => Ok((kind, name.into())),
    };
    rule.entity_literals().into_iter().map(known).collect()
}

/// Returns a `permit` with the id `name`, the scope of `rule` and no conditions. `rule` is in Cedar's JSON form.
fn permit_scope(name: &str, mut rule: Value) -> Result<cedar_policy::Policy, Finding> {
    (rule["effect"], rule["conditions"]) = ("permit".into(), Value::Array(Vec::new()));
    cedar_policy::Policy::from_json(Some(PolicyId::new(name)), rule).map_err(Finding::in_rule)
}

/// Collects each attribute name that follows a `.` or a `has`, and whether the attribute is inside
/// `arguments`. `node` is part of a rule in Cedar's JSON form.
fn collect_attributes(node: &Value, found: &mut Vec<(String, bool)>) {
    let path: Vec<_> = match &node["attr"] {
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        name => name.as_str().into_iter().collect(),
    };
    let mut is_argument = !path.is_empty() && node["left"].to_string().contains("\"arguments\"");
    for name in path {
        found.push((name.into(), is_argument));
        is_argument |= name == "arguments";
    }
    let members = node.as_object().into_iter().flat_map(|object| object.values());
    members.chain(node.as_array().into_iter().flatten()).for_each(|child| collect_attributes(child, found));
}

/// Collects the keys of each record literal. `node` is part of a rule in Cedar's JSON form.
fn collect_record_keys(node: &Value, found: &mut Vec<String>) {
    found.extend(node["Record"].as_object().into_iter().flat_map(|record| record.keys().cloned()));
    let members = node.as_object().into_iter().flat_map(|object| object.values());
    members.chain(node.as_array().into_iter().flatten()).for_each(|child| collect_record_keys(child, found));
}

fn describe_parse_errors(errors: &ParseErrors, text: &str) -> String {
    let label = errors.labels().into_iter().flatten().next();
    let line = line_at(text.as_bytes(), label.as_ref().map_or(0, |label| label.offset()));
    let hint =
        errors.help().map(|help| help.to_string()).or(label.and_then(|label| label.label().map(Into::into)));
    format!("line {line}: {errors}{}", hint.map(|hint| format!("; {hint}")).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rules: &str) -> Result<Policy, Vec<String>> {
        Policy::parse(
            format!("permit(principal, action, resource);\n{rules}").as_bytes(),
            &CallerDirectory::default(),
        )
    }

    #[test]
    fn a_rule_that_could_not_do_what_it_seems_to_is_refused() {
        for (rule, expected) in [
            ("forbid(principal, action, resource)\nwhen { 1 + };", "line 3: unexpected token"),
            (
                "forbid(principal, action == Action::\"exce\", resource);",
                "line 2: rule 2: unknown action `exce`",
            ),
            (
                "@id(\"a\") forbid(principal == Usr::\"a\", action, resource);",
                "line 2: a: there is no type Usr",
            ),
            ("@ask permit(principal, action, resource);", "line 2: rule 2: @ask belongs on"),
            ("forbid(principal == ?principal, action, resource);", "it has a template"),
            ("@id(\"rule 1\") forbid(principal, action, resource);", "two rules have the id"),
        ] {
            let errors = parse(rule).unwrap_err();
            assert!(errors.len() == 1 && errors[0].starts_with(expected), "{errors:?}");
        }
        assert!(Policy::parse(b"", &CallerDirectory::default()).unwrap_err()[0].contains("no `permit`"));
    }

    #[test]
    fn the_scopes_are_known_only_if_every_rule_names_those_that_it_tests_for() {
        let scopes = |condition: &str| {
            let policy = parse(&format!("forbid(principal, action, resource) when {{ {condition} }};"));
            policy.unwrap().scopes.map(|scopes| Vec::from_iter(scopes).join(" "))
        };
        let named = r#"principal.scopes.contains("a") || ["b", "c"].containsAny(principal["scopes"])"#;
        assert_eq!(scopes(named).unwrap(), "a b c");
        assert_eq!(scopes("principal.scopes.contains(principal.tenant)"), None);
        assert_eq!(scopes("principal.scopes.isEmpty()"), None);
    }

    #[test]
    fn the_keys_of_arguments_are_found_in_every_spelling() {
        let condition = r#"context has arguments.a.b && context.arguments["c d"].e == principal.user"#;
        let policy =
            parse(&format!("forbid(principal, action, resource is Tool) when {{ {condition} }};")).unwrap();
        assert_eq!(Vec::from_iter(policy.argument_keys), ["a", "b", "c d", "e"]);
    }
}
