//! Finds argument keys that a server could read differently from the schema's validator.
//!
//! A validator compares keys exactly, but many servers ignore case, as Go's JSON decoder does. Such a server
//! reads `PATH` as `path`, although the validator never checked that value against the schema of `path`.
//! `checker` runs this check in its helper process, after the arguments have passed validation.

use std::collections::{HashMap, HashSet};
use std::ptr;

use jsonschema::Validator;
use serde_json::{Map, Value, json};

use sandboxd_model::clip;
use sandboxd_parsers::jsonrpc::json::fold_case;

/// The keywords whose subschemas apply to the same value as the schema that contains them.
const IN_PLACE_KEYWORDS: [&str; 7] = ["allOf", "anyOf", "oneOf", "not", "if", "then", "else"];
/// The keywords that map the name of a property to a schema, or to a list of other names.
const DEPENDENCY_KEYWORDS: [&str; 3] = ["dependencies", "dependentRequired", "dependentSchemas"];
/// The keywords whose subschemas apply to the elements of an array.
const ARRAY_KEYWORDS: [&str; 5] = ["items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"];

/// Walks a tool's arguments together with its input schema.
pub struct KeyCheck<'a> {
    root: &'a Value,
    /// Whether a subschema has an `$id`. That changes what the references inside it mean, so none is
    /// followed.
    has_nested_ids: bool,
    /// A cache of compiled patterns. Each has a case-sensitive validator and a case-insensitive one.
    patterns: HashMap<&'a str, Option<[Validator; 2]>>,
}

/// The parts of the schema that may apply to one value in the arguments. Every branch of `anyOf`, `if` and
/// similar keywords is included, whether or not the value matches it.
#[derive(Default)]
struct Scope<'a> {
    schemas: Vec<&'a Map<String, Value>>,
    /// The values of `const` and `enum` that the value is compared with.
    constants: Vec<&'a Value>,
    /// Whether a reference could not be followed. If so, any part of the whole schema may apply.
    has_unresolved_ref: bool,
}

/// The property names and name patterns that a [`Scope`] mentions.
#[derive(Default)]
struct Names<'a> {
    exact: HashSet<&'a str>,
    patterns: Vec<&'a str>,
}

impl<'a> KeyCheck<'a> {
    /// Checks every key in `arguments`. An error is a clause about the first ambiguous key.
    pub fn run(schema: &'a Value, arguments: &Value) -> Result<(), String> {
        let has_id = |value: &Value| value["$id"].is_string() || value["id"].is_string();
        let has_nested_ids = descendants(schema).into_iter().skip(1).any(has_id);
        let mut check = Self { root: schema, has_nested_ids, patterns: HashMap::new() };
        let scope = check.build_scope(vec![schema], Vec::new(), false);
        check.check_value(arguments, &scope)
    }

    fn check_value(&mut self, value: &Value, scope: &Scope<'a>) -> Result<(), String> {
        let is_container = |value: &Value| value.is_object() || value.is_array();
        match value {
            Value::Object(object) => {
                self.check_keys(object, scope)?;
                for (key, member) in object.iter().filter(|(_, member)| is_container(member)) {
                    self.check_value(member, &self.member_scope(scope, key))?;
                }
            }
            Value::Array(elements) => {
                let schemas = scope.keywords(&ARRAY_KEYWORDS).flat_map(one_or_many).collect();
                let constants = scope.constants.iter().filter_map(|list| list.as_array()).flatten().collect();
                let scope = self.build_scope(schemas, constants, scope.has_unresolved_ref);
                for element in elements {
                    self.check_value(element, &scope)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn check_keys(&mut self, object: &Map<String, Value>, scope: &Scope<'a>) -> Result<(), String> {
        let names = if scope.has_unresolved_ref { self.all_names() } else { scope.names() };
        // A map, such as one of environment variables, applies the same schema to all its values, so the case
        // of its keys cannot bypass a check.
        let is_map = !scope.has_unresolved_ref
            && names.exact.is_empty()
            && names.patterns.is_empty()
            && scope.keywords(&["additionalProperties"]).next().is_some();
        if is_map {
            return Ok(());
        }
        let mut spellings = HashMap::<String, Vec<&str>>::new();
        for name in names.exact.iter().copied().chain(object.keys().map(String::as_str)) {
            spellings.entry(fold_case(name)).or_default().push(name);
        }
        for key in object.keys() {
            // An exact match is safe: if the schema has both `n` and `N` here, the server tells them apart.
            if !scope.has_unresolved_ref && names.exact.contains(key.as_str()) {
                continue;
            }
            let shown = clip(key, 60);
            if let Some(other) = spellings[&fold_case(key)].iter().find(|other| **other != key.as_str()) {
                return Err(format!("the key \"{shown}\" could be taken for \"{}\"", clip(other, 60)));
            }
            if let Some(pattern) =
                names.patterns.iter().find(|pattern| self.matches_only_ignoring_case(pattern, key))
            {
                let pattern = clip(pattern, 60);
                return Err(format!("the key \"{shown}\" could be taken for one that matches \"{pattern}\""));
            }
        }
        Ok(())
    }

    /// Whether `key` matches `pattern` only if case is ignored.
    fn matches_only_ignoring_case(&mut self, pattern: &'a str, key: &str) -> bool {
        let compile = |pattern: String| jsonschema::validator_for(&json!({"pattern": pattern})).ok();
        let both = || Some([compile(pattern.into())?, compile(format!("(?i){pattern}"))?]);
        self.patterns.entry(pattern).or_insert_with(both).as_ref().is_some_and(|[exact, lenient]| {
            !exact.is_valid(&key.into())
                && (lenient.is_valid(&key.into()) || lenient.is_valid(&fold_case(key).into()))
        })
    }

    /// Returns the scope of the member `key` of an object that has the scope `scope`.
    fn member_scope(&self, scope: &Scope<'a>, key: &str) -> Scope<'a> {
        let mut schemas = Vec::new();
        for &schema in &scope.schemas {
            match schema.get("properties").and_then(|properties| properties.get(key)) {
                Some(property) => schemas.push(property),
                None => schemas.extend(
                    ["additionalProperties", "unevaluatedProperties"]
                        .iter()
                        .filter_map(|name| schema.get(*name)),
                ),
            }
        }
        schemas.extend(scope.keywords(&["patternProperties"]).flat_map(members).map(|(_, schema)| schema));
        let constants = scope.constants.iter().filter_map(|constant| constant.get(key)).collect();
        self.build_scope(schemas, constants, scope.has_unresolved_ref)
    }

    /// Builds a scope from the schemas in `pending`, and all the schemas that they refer to or combine.
    fn build_scope(
        &self,
        mut pending: Vec<&'a Value>,
        constants: Vec<&'a Value>,
        has_unresolved_ref: bool,
    ) -> Scope<'a> {
        let (mut scope, mut seen) =
            (Scope { schemas: Vec::new(), constants, has_unresolved_ref }, HashSet::new());
        while let Some(schema) = pending.pop() {
            let Some(keywords) = schema.as_object().filter(|_| seen.insert(ptr::from_ref(schema))) else {
                continue;
            };
            scope.schemas.push(keywords);
            for (keyword, value) in keywords {
                match keyword.as_str() {
                    "$ref" => match self.resolve_ref(value) {
                        Some(target) => pending.push(target),
                        None => scope.has_unresolved_ref = true,
                    },
                    "$dynamicRef" | "$recursiveRef" => scope.has_unresolved_ref = true,
                    "propertyNames" => {
                        scope.has_unresolved_ref |=
                            descendants(value).iter().any(|part| part.get("$ref").is_some());
                    }
                    "const" => scope.constants.push(value),
                    "enum" => scope.constants.extend(one_or_many(value)),
                    name if IN_PLACE_KEYWORDS.contains(&name) => pending.extend(one_or_many(value)),
                    name if DEPENDENCY_KEYWORDS.contains(&name) => {
                        pending.extend(members(value).map(|(_, schema)| schema))
                    }
                    _ => {}
                }
            }
        }
        scope
    }

    /// Resolves a `$ref`, if it is a plain JSON pointer into the root schema.
    fn resolve_ref(&self, reference: &Value) -> Option<&'a Value> {
        let pointer = reference.as_str()?.strip_prefix('#')?;
        self.root.pointer(pointer).filter(|_| !self.has_nested_ids && !pointer.contains('%'))
    }

    /// Returns the names that any part of the root schema mentions.
    fn all_names(&self) -> Names<'a> {
        let schemas = descendants(self.root).into_iter().filter_map(Value::as_object).collect();
        let mut scope = Scope { schemas, ..Scope::default() };
        scope.constants = scope.keywords(&["const", "enum"]).flat_map(descendants).collect();
        let mut names = scope.names();
        if scope.keywords(&["propertyNames"]).next().is_some() {
            names.exact.extend(scope.constants.iter().filter_map(|constant| constant.as_str()));
            names.patterns.extend(scope.keywords(&["pattern"]).filter_map(Value::as_str));
        }
        names
    }
}

impl<'a> Scope<'a> {
    /// Returns the values that these keywords have in any of the scope's schemas.
    fn keywords(&self, names: &[&str]) -> std::vec::IntoIter<&'a Value> {
        let mut values = Vec::new();
        for &schema in &self.schemas {
            values.extend(names.iter().filter_map(|name| schema.get(*name)));
        }
        values.into_iter()
    }

    fn names(&self) -> Names<'a> {
        let mut names = Names::default();
        let objects = self.keywords(&["properties"]).chain(self.keywords(&DEPENDENCY_KEYWORDS));
        names
            .exact
            .extend(objects.chain(self.constants.iter().copied()).flat_map(members).map(|(name, _)| name));
        names.patterns.extend(self.keywords(&["patternProperties"]).flat_map(members).map(|(name, _)| name));

        let mut lists: Vec<_> = self.keywords(&["required"]).collect();
        lists.extend(self.keywords(&DEPENDENCY_KEYWORDS).flat_map(members).map(|(_, list)| list));
        for schema in self.keywords(&["propertyNames"]).flat_map(descendants) {
            lists.extend([&schema["const"], &schema["enum"]]);
            names.patterns.extend(schema["pattern"].as_str());
        }
        names.exact.extend(lists.into_iter().flat_map(one_or_many).filter_map(Value::as_str));
        names
    }
}

pub fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn members(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    value.as_object().into_iter().flatten().map(|(name, member)| (name.as_str(), member))
}

/// Returns `value` itself, followed by every value that is nested in it.
pub fn descendants(value: &Value) -> Vec<&Value> {
    let (mut found, mut next) = (vec![value], 0);
    while let Some(&value) = found.get(next) {
        found.extend(members(value).map(|(_, member)| member).chain(value.as_array().into_iter().flatten()));
        next += 1;
    }
    found
}
