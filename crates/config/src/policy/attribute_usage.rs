//! Finds the attributes that a policy rule reads, and infers the type that each must have.
//!
//! A Cedar schema lists every key of a record, but labels, variables and a tool's arguments have keys that
//! the caller chooses. So `validation` has their types generated here, from the way that each rule uses them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// A variable and the attributes that follow it, such as `["context", "arguments", "amount"]`.
pub type Path = Vec<String>;

/// Stands for a type that cannot be inferred from the expression around a value.
const UNKNOWN: &str = "?";

/// How one rule uses attributes.
#[derive(Default)]
pub struct AttributeUsage {
    /// The types that the rule requires each path to have. A path that is only tested with `has` has none.
    required_types: BTreeMap<Path, BTreeSet<String>>,
    /// Each `has` test, as its path and its expression.
    pub presence_tests: Vec<(Path, Value)>,
    /// Whether a tool argument was left out of the schema, because no single type fits all its uses.
    pub has_untyped_argument: bool,
}

impl AttributeUsage {
    /// Analyzes `rule`, which is in Cedar's JSON form.
    pub fn analyze(rule: &Value) -> Self {
        let mut usage = Self::default();
        for condition in rule["conditions"].as_array().into_iter().flatten() {
            usage.visit(&condition["body"], Some("Bool"));
        }
        usage
    }

    /// Returns whether the rule's result can depend on the value at `path`. That includes a rule which uses an
    /// enclosing record as a whole, but not one which only tests for that record with `has`.
    pub fn can_read(&self, path: &[&str]) -> bool {
        self.required_types.iter().any(|(used, types)| {
            let is_prefix = path.get(..used.len()).is_some_and(|start| used == start);
            is_prefix && (used.len() == path.len() || !types.is_empty())
        })
    }

    /// Returns declarations of the three types that `schema.cedarschema` uses but does not declare.
    pub fn type_declarations(&mut self) -> String {
        let keys_of = |paths: &[&str], kind: &str| {
            let paths = paths.iter().map(|path| Vec::from_iter(path.split('.').map(String::from)));
            let keys = BTreeSet::from_iter(paths.flat_map(|path| self.keys_in(&path)));
            record_type(keys.into_iter().map(|key| (key, kind.into())))
        };
        let strings = keys_of(
            &[
                "context.labels",
                "context.arguments.labels",
                "context.arguments.env",
                "context.arguments.build_args",
            ],
            "String",
        );
        let secrets = keys_of(&["context.arguments.own_secrets"], "SecretScope");
        let arguments = self.record_type_at(&["context".into(), "arguments".into()]);
        format!(
            "type Strings = {strings};\ntype OwnSecrets = {secrets};\ntype ToolArguments = {arguments};\n"
        )
    }

    /// Returns the keys that the rule uses directly under `path`.
    fn keys_in(&self, path: &[String]) -> BTreeSet<String> {
        self.required_types.keys().filter_map(|known| known.strip_prefix(path)?.first().cloned()).collect()
    }

    /// Returns the Cedar type of the record at `path`.
    fn record_type_at(&mut self, path: &[String]) -> String {
        let mut members = Vec::new();
        for key in self.keys_in(path) {
            let path = [path, std::slice::from_ref(&key)].concat();
            let required_types = Vec::from_iter(self.required_types.get(&path).cloned().unwrap_or_default());
            match (&required_types[..], self.keys_in(&path).is_empty()) {
                ([], _) => members.push((key, self.record_type_at(&path))),
                ([kind], true) if !kind.contains(UNKNOWN) => members.push((key, kind.clone())),
                _ => self.has_untyped_argument = true,
            }
        }
        record_type(members.into_iter())
    }

    /// Records the paths in `expression`. `required_type` is the type that the enclosing expression requires.
    fn visit(&mut self, expression: &Value, required_type: Option<&str>) {
        if let Some(path) = path_of(expression) {
            self.required_types.entry(path).or_default().extend(required_type.map(String::from));
            return;
        }
        let Some((operator, operands)) = expression.as_object().and_then(|object| object.iter().next())
        else {
            return;
        };
        let (left, right) = (&operands["left"], &operands["right"]);
        let required_type = match &operator[..] {
            "Value" => return,
            "has" => {
                if let Some(mut path) = path_of(left) {
                    let names = operands["attr"]
                        .as_array()
                        .map_or(std::slice::from_ref(&operands["attr"]), Vec::as_slice);
                    path.extend(names.iter().filter_map(Value::as_str).map(String::from));
                    self.required_types.entry(path.clone()).or_default();
                    self.presence_tests.push((path, expression.clone()));
                    return;
                }
                UNKNOWN
            }
            "==" | "!=" | "containsAll" | "containsAny" => {
                self.visit(left, type_of(right).as_deref());
                return self.visit(right, type_of(left).as_deref());
            }
            "contains" => {
                self.visit(left, Some(&format!("Set<{}>", type_of(right).as_deref().unwrap_or(UNKNOWN))));
                return self.visit(right, type_of(&left["Set"][0]).as_deref());
            }
            "if-then-else" => {
                self.visit(&operands["if"], Some("Bool"));
                self.visit(&operands["then"], required_type);
                return self.visit(&operands["else"], required_type);
            }
            "&&" | "||" | "!" => "Bool",
            "like" | "decimal" => "String",
            "isEmpty" => "Set<String>",
            "lessThan" | "lessThanOrEqual" | "greaterThan" | "greaterThanOrEqual" => "decimal",
            // These need integers. Every number in a request is a decimal, so the validator refuses them.
            "<" | "<=" | ">" | ">=" | "+" | "-" | "*" | "neg" => "decimal",
            _ => UNKNOWN,
        };
        let members = operands.as_object().into_iter().flat_map(|object| object.values());
        members
            .chain(operands.as_array().into_iter().flatten())
            .for_each(|operand| self.visit(operand, Some(required_type)));
    }
}

/// Returns the expression as a path, if it is a variable followed by any number of attributes.
pub fn path_of(expression: &Value) -> Option<Path> {
    if let Some(variable) = expression["Var"].as_str() {
        return Some(vec![variable.into()]);
    }
    let access = expression.get(".")?;
    let mut path = path_of(&access["left"])?;
    path.push(access["attr"].as_str()?.into());
    Some(path)
}

/// Returns the type that an argument must have in order to equal this expression. An entity requires no type,
/// because any argument may be the entity `Json::"null"`.
fn type_of(expression: &Value) -> Option<String> {
    Some(match &expression["Value"] {
        Value::String(_) => "String".into(),
        Value::Bool(_) => "Bool".into(),
        Value::Number(_) => "decimal".into(),
        Value::Object(value) if value.contains_key("__entity") => return None,
        _ if expression.get("decimal").is_some() => "decimal".into(),
        _ if expression.get("Set").is_some() => {
            format!("Set<{}>", type_of(&expression["Set"][0]).as_deref().unwrap_or(UNKNOWN))
        }
        _ => UNKNOWN.into(),
    })
}

/// Formats a Cedar record type in which every key is optional.
fn record_type(members: impl Iterator<Item = (String, String)>) -> String {
    let members = Vec::from_iter(members.map(|(key, kind)| format!("{key:?}?: {kind}")));
    format!("{{ {} }}", members.join(", "))
}
