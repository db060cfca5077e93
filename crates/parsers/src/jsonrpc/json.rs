//! Checks JSON text and extracts parts of it as slices, without building a tree. Each error is a clause that
//! starts with "it", for use in a longer message.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use sandboxd_model::{clip, limits};

/// The prefix of the keys that serde_json treats specially: it parses the string under such a key as more
/// JSON, and uses that in place of the whole object.
const RESERVED_KEY_PREFIX: &str = "$serde_json::private::";

pub fn check_syntax(text: &str) -> Result<(), String> {
    serde_json::from_str::<IgnoredAny>(text).map(drop).map_err(|error| format!("it is not JSON: {error}"))
}

/// Refuses deep nesting, duplicate keys and reserved keys. `text` must have passed [`check_syntax`].
pub fn check_structure(text: &str) -> Result<(), String> {
    let (bytes, hasher) = (text.as_bytes(), RandomState::new());
    let (mut open, mut keys, mut last_string, mut at) = (Vec::new(), HashSet::new(), "", 0);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'{' | b'[' if open.len() == limits::MCP_DEPTH => {
                return Err(format!("it is nested more than {} deep", limits::MCP_DEPTH));
            }
            b'{' | b'[' => open.push(at),
            b'}' | b']' => _ = open.pop(),
            b'"' => {
                let start = at;
                at = closing_quote(bytes, at + 1);
                last_string = &text[start..=at];
            }
            b':' => {
                let decoded = last_string.contains('\\').then(|| string(last_string)).flatten();
                let key = decoded.as_deref().unwrap_or(&last_string[1..last_string.len() - 1]);
                if !keys.insert(hasher.hash_one((open.last(), key))) {
                    return Err(format!("it has the key \"{}\" twice in one object", clip(key, 60)));
                } else if key.starts_with(RESERVED_KEY_PREFIX) {
                    return Err(format!("it has the reserved key \"{}\"", clip(key, 60)));
                }
            }
            _ => {}
        }
        at += 1;
    }
    Ok(())
}

/// Returns the index of the quote that ends a string. `at` is the index after the opening quote.
fn closing_quote(bytes: &[u8], mut at: usize) -> usize {
    while let Some(distance) = memchr::memchr2(b'"', b'\\', &bytes[at..]) {
        at += distance;
        if bytes[at] == b'"' {
            break;
        }
        at += 2;
    }
    at
}

/// Decodes a JSON string. Returns `None` if `text` is anything else.
pub fn string(text: &str) -> Option<String> {
    serde_json::from_str(text).ok()
}

/// Encodes `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Whether `other` differs from `name`, but some JSON parser would treat the two as the same key. Go's parser
/// ignores case, and parsers written in C stop at a NUL.
pub fn resembles(other: &str, name: &str) -> bool {
    other != name && folded(other).eq(folded(name))
}

/// Returns a form of `key` that is the same for all the keys that resemble each other.
pub fn fold_case(key: &str) -> String {
    folded(key).collect()
}

/// Folds the case of `key`, up to its first NUL. It is lowercased first, because the capital sharp s (U+1E9E)
/// only becomes "ss" by way of the small one. The dotted capital I (U+0130) becomes `i`, because Java and
/// .NET can treat it as a plain I.
fn folded(key: &str) -> impl Iterator<Item = char> {
    let letters = key.chars().take_while(|c| *c != '\0').map(|c| if c == '\u{130}' { 'i' } else { c });
    letters.flat_map(char::to_lowercase).flat_map(char::to_uppercase).flat_map(char::to_lowercase)
}

/// Returns the JSON text of each named member of an object. A key that only [`resembles`] a name is an error.
pub fn members<'a, const N: usize>(
    object: &'a str,
    names: [&str; N],
) -> Result<[Option<&'a str>; N], String> {
    struct MemberVisitor<'n, const N: usize>([&'n str; N]);

    impl<'a, const N: usize> Visitor<'a> for MemberVisitor<'_, N> {
        type Value = [Option<&'a str>; N];

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut found = [None; N];
            while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
                if let Some(index) = self.0.iter().position(|name| *name == key) {
                    found[index] = Some(value.get());
                } else if let Some(name) = self.0.iter().find(|name| resembles(&key, name)) {
                    let key = clip(&key, 60);
                    return Err(de::Error::custom(format!(
                        "the key \"{key}\" could be taken for \"{name}\""
                    )));
                }
            }
            Ok(found)
        }
    }

    if !object.trim_start().starts_with('{') {
        return Err("it has something else where an object belongs".into());
    }
    serde_json::Deserializer::from_str(object)
        .deserialize_map(MemberVisitor(names))
        .map_err(describe_parse_error)
}

/// Like [`members`] for one name, but returns `None` in place of an error.
pub fn member<'a>(object: &'a str, name: &str) -> Option<&'a str> {
    members(object, [name]).ok()?[0]
}

/// Returns the JSON text of each element of an array. More than `max` elements are an error.
pub fn elements(array: &str, max: usize) -> Result<Vec<&str>, String> {
    struct ElementVisitor(usize);

    impl<'a> Visitor<'a> for ElementVisitor {
        type Value = Vec<&'a str>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'a>>(self, mut array: A) -> Result<Self::Value, A::Error> {
            let mut found = Vec::new();
            while let Some(element) = array.next_element::<&RawValue>()? {
                if found.len() == self.0 {
                    return Err(de::Error::custom(format!("a list has more than {} items", self.0)));
                }
                found.push(element.get());
            }
            Ok(found)
        }
    }

    if !array.starts_with('[') {
        return Err("it has something else where an array belongs".into());
    }
    serde_json::Deserializer::from_str(array)
        .deserialize_seq(ElementVisitor(max))
        .map_err(describe_parse_error)
}

/// Returns the position of `part`, which must be a slice of `whole`.
pub fn range_of(part: &str, whole: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

/// Returns a canonical form that is the same for all JSON texts that differ only in whitespace, escapes and
/// the order of keys. Numbers stay as they were written.
pub fn canonical(text: &str) -> Option<String> {
    let text = text.trim();
    Some(match text.as_bytes().first()? {
        b'{' => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(text).ok()?;
            let member = |(key, value): (&String, &&RawValue)| {
                Some(format!("{}:{}", quote(key), canonical(value.get())?))
            };
            format!("{{{}}}", members.iter().map(member).collect::<Option<Vec<_>>>()?.join(","))
        }
        b'[' => {
            let elements = elements(text, usize::MAX).ok()?.into_iter().map(canonical);
            format!("[{}]", elements.collect::<Option<Vec<_>>>()?.join(","))
        }
        b'"' => quote(&string(text)?),
        _ => text.into(),
    })
}

fn describe_parse_error(error: serde_json::Error) -> String {
    // Drop the error's position. It is relative to a part of the message, and so would mislead.
    let error = error.to_string();
    format!("it is malformed: {}", error.rsplit_once(" at line ").map_or(&error[..], |(what, _)| what))
}
