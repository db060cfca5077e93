//! Translates a loose input schema into a valid one of draft 2020-12, for `checker`'s helper process.
//!
//! Whatever can be understood is enforced, and each other keyword is skipped. The result must accept all the
//! arguments that the server's author meant to accept. Skipping a keyword usually makes a schema accept more,
//! but not always. Under `not` it would refuse more, and under `oneOf` two branches could match at once. So
//! the translation tracks which subschemas are *weakened*, and relaxes each keyword that depends on one.
//!
//! `loose_forms` reads the simple keywords, `pattern` reads regular expressions, and `references` follows
//! `$ref`. `surrogates` prepares the schema's text for parsing.

mod loose_forms;
mod pattern;
mod references;
mod surrogates;

use std::collections::{BTreeSet, HashSet};
use std::ptr;

use serde_json::{Map, Value, json};

use self::references::Target;
pub use self::surrogates::replace_lone_surrogates;
use sandboxd_model::clip;

/// The keywords whose subschemas apply to parts of a value. If such a subschema is weakened, that does not
/// change which parts count as evaluated.
const CHILD_KEYWORDS: [&str; 6] =
    ["properties", "additionalProperties", "propertyNames", "items", "prefixItems", "additionalItems"];
const UNEVALUATED_KEYWORDS: [&str; 2] = ["unevaluatedProperties", "unevaluatedItems"];

/// The translation of a schema.
pub struct Repaired {
    pub schema: Value,
    /// Describes each keyword that was skipped or relaxed.
    pub skipped: BTreeSet<String>,
    /// Whether the original has something that the validator would accept and then misread.
    pub would_be_misread: bool,
}

struct Translator<'a> {
    root: &'a Value,
    /// The targets of references, each with the text of its first reference. The translation of each goes in
    /// `$defs`, under its index.
    targets: Vec<(Target<'a>, String)>,
    /// The indexes of the targets that are known to be weakened.
    weakened_targets: HashSet<usize>,
    /// Counts the places that were weakened, so a subschema is weakened if translating it changes this.
    weakenings: usize,
    skipped: BTreeSet<String>,
    would_be_misread: bool,
}

/// One schema object while it is being translated.
struct Node<'a> {
    source: Target<'a>,
    path: String,
    keywords: Map<String, Value>,
    /// The further schemas that the value must match.
    all_of: Vec<Value>,
}

pub fn repair(root: &Value) -> Repaired {
    let mut translator = Translator {
        root,
        targets: vec![(Target { schema: root, base: root }, "#".into())],
        weakened_targets: HashSet::new(),
        weakenings: 0,
        skipped: BTreeSet::new(),
        would_be_misread: false,
    };
    // A target is translated after the references to it, so this repeats until all weakened ones are known.
    loop {
        let (known, mut definitions) = (translator.weakened_targets.len(), Map::new());
        while let Some((target, path)) = translator.targets.get(definitions.len()).cloned() {
            let index = definitions.len();
            let (schema, is_weakened) = translator.translate(target, path);
            translator.weakened_targets.extend(is_weakened.then_some(index));
            definitions.insert(index.to_string(), schema);
        }
        if translator.weakened_targets.len() == known {
            let Translator { skipped, would_be_misread, .. } = translator;
            let schema = json!({"$ref": "#/$defs/0", "$defs": definitions});
            return Repaired { schema, skipped, would_be_misread };
        }
    }
}

impl<'a> Translator<'a> {
    /// Returns the translation of a subschema, and whether it is weakened.
    fn translate(&mut self, Target { schema, base }: Target<'a>, path: String) -> (Value, bool) {
        let Some(members) = schema.as_object() else {
            if !schema.is_boolean() {
                self.skip(&path, "is not a schema");
            }
            return (schema.as_bool().unwrap_or(true).into(), !schema.is_boolean());
        };
        let source = Target { schema, base: if references::is_base(schema) { schema } else { base } };
        let mut node = Node { source, path, keywords: Map::new(), all_of: Vec::new() };
        let only_reference =
            schema["$ref"].is_string() && loose_forms::ignores_siblings_of_references(self.root);
        let (at_start, mut evaluates_less) = (self.weakenings, false);
        for keyword in members.keys().map(String::as_str).filter(|name| !only_reference || *name == "$ref") {
            let before = self.weakenings;
            let is_understood = self.translate_keyword(&mut node, keyword).is_some();
            if !is_understood {
                self.skip(&format!("{}/{keyword}", node.path), "cannot be understood");
            }
            let is_harmless = UNEVALUATED_KEYWORDS.contains(&keyword)
                || loose_forms::is_assertion(keyword)
                || (is_understood && CHILD_KEYWORDS.contains(&keyword));
            evaluates_less |= self.weakenings != before && !is_harmless;
        }
        self.relax_dependents(&mut node, evaluates_less);
        if !node.all_of.is_empty() {
            node.keywords.insert("allOf".into(), node.all_of.into());
        }
        let mut translated = Value::Object(node.keywords);
        if schema["nullable"] == true {
            self.would_be_misread = true;
            translated = json!({"if": {"type": "null"}, "else": translated});
        }
        (translated, self.weakenings != at_start)
    }

    /// Adds the translation of one keyword to `node`. Returns `None` if the keyword cannot be understood.
    fn translate_keyword(&mut self, node: &mut Node<'a>, keyword: &str) -> Option<()> {
        let schema = node.source.schema;
        let value = &schema[keyword];
        let (name, translated) = match keyword {
            "$ref" => (keyword, self.reference(value.as_str()?, node.source.base)?),
            "$dynamicRef" | "$recursiveRef" => return None,
            "pattern" => (keyword, self.pattern(value.as_str()?)?.into()),
            // PHP writes an empty object as an empty list.
            "properties" | "items" if *value == json!([]) => return Some(()),
            "properties" => {
                let required = loose_forms::required_by_flag(schema);
                node.all_of.extend((!required.is_empty()).then(|| json!({"required": required})));
                let members = value.as_object()?.iter();
                let translate = |(name, member): (&String, &'a Value)| {
                    (name.clone(), self.child(node, member, &format!("{keyword}/{name}")).0)
                };
                (keyword, members.map(translate).collect())
            }
            "patternProperties" => (keyword, self.pattern_properties(node, value.as_object()?)),
            "items" | "prefixItems" if value.is_array() => {
                ("prefixItems", self.children(node, keyword)?.0.into())
            }
            "prefixItems" => return None,
            "additionalItems" if schema["items"].is_array() => ("items", self.child(node, value, keyword).0),
            "items"
            | "additionalProperties"
            | "propertyNames"
            | "unevaluatedProperties"
            | "unevaluatedItems" => (keyword, self.child(node, value, keyword).0),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                return self.dependencies(node, keyword);
            }
            "allOf" | "anyOf" | "oneOf" | "not" | "if" | "contains" => {
                let combined = self.combination(node, keyword)?;
                node.all_of.push(combined);
                return Some(());
            }
            _ if loose_forms::is_assertion(keyword) => {
                match loose_forms::read_assertion(schema, keyword).ok()? {
                    Some(translated) => (keyword, translated),
                    None => return Some(()),
                }
            }
            // The rest are annotations, unknown keywords, or are read together with another keyword.
            _ => return Some(()),
        };
        node.keywords.insert(name.into(), translated);
        Some(())
    }

    /// Translates a keyword that combines subschemas, and returns a schema that stands for it.
    fn combination(&mut self, node: &Node<'a>, keyword: &str) -> Option<Value> {
        let (schema, path) = (node.source.schema, format!("{}/{keyword}", node.path));
        if keyword.ends_with("Of") {
            let (branches, is_weakened) = self.children(node, keyword)?;
            if is_weakened && keyword == "oneOf" {
                self.skip(&path, "has a skipped part, and is read as anyOf");
                return Some(json!({"anyOf": branches}));
            }
            return Some(json!({keyword: branches}));
        }
        let (inner, is_weakened) = self.child(node, &schema[keyword], keyword);
        if is_weakened {
            self.skip(&path, "has a skipped part, and is relaxed");
        }
        Some(match keyword {
            "not" if is_weakened => true.into(),
            "not" => json!({"not": inner}),
            "if" => {
                let [then, otherwise] = ["then", "else"].map(|name| {
                    schema.get(name).map_or(true.into(), |branch| self.child(node, branch, name).0)
                });
                match is_weakened {
                    true => json!({"anyOf": [{"allOf": [inner, then]}, otherwise]}),
                    false => json!({"if": inner, "then": then, "else": otherwise}),
                }
            }
            _ => {
                let mut contains = json!({"contains": inner});
                for name in ["minContains", "maxContains"].into_iter().take(if is_weakened { 1 } else { 2 }) {
                    match schema.get(name) {
                        Some(count) if count.is_u64() => contains[name] = count.clone(),
                        Some(_) => return None,
                        None => {}
                    }
                }
                contains
            }
        })
    }

    /// Removes the keywords that apply to whatever other keywords have left over, if one of those was
    /// skipped.
    fn relax_dependents(&mut self, node: &mut Node<'a>, evaluates_less: bool) {
        let schema = node.source.schema;
        let is_incomplete = |name: &str| {
            let count = |value: &Value| value.as_object().map(Map::len);
            let is_present = |value: &&Value| !value.is_null() && **value != json!([]);
            schema.get(name).filter(is_present).is_some_and(|given| {
                node.keywords.get(name).is_none_or(|translated| count(translated) != count(given))
            })
        };
        let dependents = [
            ("additionalProperties", is_incomplete("properties") || is_incomplete("patternProperties")),
            ("items", is_incomplete("prefixItems")),
        ];
        for (keyword, is_affected) in
            dependents.into_iter().chain(UNEVALUATED_KEYWORDS.map(|name| (name, evaluates_less)))
        {
            if is_affected && node.keywords.remove(keyword).is_some() {
                self.skip(&format!("{}/{keyword}", node.path), "depends on a skipped keyword");
            }
        }
    }

    fn pattern_properties(&mut self, node: &Node<'a>, members: &'a Map<String, Value>) -> Value {
        let mut translated = Map::new();
        for (pattern, member) in members {
            let step = format!("patternProperties/{pattern}");
            match self.pattern(pattern) {
                Some(pattern) => _ = translated.insert(pattern, self.child(node, member, &step).0),
                None => self.skip(&format!("{}/{step}", node.path), "cannot be understood"),
            }
        }
        translated.into()
    }

    fn dependencies(&mut self, node: &mut Node<'a>, keyword: &str) -> Option<()> {
        let schema = node.source.schema;
        for (name, dependency) in schema[keyword].as_object()? {
            let needed = match dependency.is_array() && loose_forms::is_valid("required", dependency) {
                true => json!({"dependentRequired": {name: dependency}}),
                false => {
                    let (translated, _) = self.child(node, dependency, &format!("{keyword}/{name}"));
                    json!({"dependentSchemas": {name: translated}})
                }
            };
            node.all_of.push(needed);
        }
        Some(())
    }

    fn reference(&mut self, reference: &str, base: &'a Value) -> Option<Value> {
        let target = references::resolve(reference, base, self.root)?;
        let known = self.targets.iter().position(|(known, _)| ptr::eq(known.schema, target.schema));
        let index = known.unwrap_or_else(|| {
            self.targets.push((target, reference.into()));
            self.targets.len() - 1
        });
        self.weakenings += usize::from(self.weakened_targets.contains(&index));
        Some(format!("#/$defs/{index}").into())
    }

    fn pattern(&mut self, pattern: &str) -> Option<String> {
        let repaired = pattern::repair(pattern);
        self.would_be_misread |= repaired.as_deref() != Some(pattern);
        repaired
    }

    fn child(&mut self, node: &Node<'a>, schema: &'a Value, step: &str) -> (Value, bool) {
        self.translate(Target { schema, base: node.source.base }, format!("{}/{step}", node.path))
    }

    /// Translates the list of subschemas in `keyword`. Returns `None` if it is empty or is not a list.
    fn children(&mut self, node: &Node<'a>, keyword: &str) -> Option<(Vec<Value>, bool)> {
        let (schema, before) = (node.source.schema, self.weakenings);
        let list = schema[keyword].as_array().filter(|list| !list.is_empty())?.iter().enumerate();
        let translated = list.map(|(index, child)| self.child(node, child, &format!("{keyword}/{index}")).0);
        Some((translated.collect(), self.weakenings != before))
    }

    fn skip(&mut self, path: &str, why: &str) {
        self.weakenings += 1;
        self.skipped.insert(format!("{} {why}", clip(path, 200)));
    }
}
