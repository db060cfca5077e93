//! Rewrites a schema's regular expression that only lenient engines accept, such as `^[\w-.]+$`, into one
//! that means the same to the validator.

use serde_json::json;

use super::surrogates::SUBSTITUTE;

/// Returns the pattern as the validator needs it, or `None` if its meaning is unknown or depends on the
/// engine.
pub fn repair(pattern: &str) -> Option<String> {
    // Only some engines have POSIX classes. A pattern in slashes is a JavaScript literal that was copied
    // whole. A lone surrogate matches half of an emoji in JavaScript, and nothing in most other engines.
    if pattern.starts_with("/^")
        || pattern.contains(SUBSTITUTE)
        || pattern.split("[:").skip(1).any(begins_posix_class)
    {
        return None;
    }
    let repaired = rewrite(pattern);
    jsonschema::validator_for(&json!({"pattern": repaired})).is_ok().then_some(repaired)
}

fn begins_posix_class(text: &str) -> bool {
    text.split_once(":]")
        .is_some_and(|(name, _)| name.len() > 3 && name.bytes().all(|c| c.is_ascii_lowercase()))
}

fn rewrite(pattern: &str) -> String {
    let (mut rewritten, mut rest) = (String::new(), pattern);
    let (mut is_in_class, mut previous) = (false, "");
    while !rest.is_empty() {
        let token;
        (token, rest) = rest.split_at(token_length(rest, is_in_class));
        let is_inner_hyphen = token == "-" && !["[", "[^"].contains(&previous) && !rest.starts_with(']');
        rewritten.push_str(match token {
            // A class such as `\w` cannot be the end of a range, so a hyphen beside it is literal.
            _ if is_in_class
                && is_inner_hyphen
                && (begins_with_class(previous) || begins_with_class(rest)) =>
            {
                r"\-"
            }
            r"\Z" if !is_in_class => "$",
            "[^]" => r"[\s\S]",
            // Engines disagree on `{,3}`, so it is left for the validator to refuse.
            "{" if !is_in_class && !rest.starts_with(|c: char| c.is_ascii_digit() || c == ',') => r"\{",
            r"\<" | r"\>" => &token[1..],
            _ if token.starts_with('\\') && !token.is_ascii() => &token[1..],
            _ => token,
        });
        is_in_class = ["[", "[^"].contains(&token) || (is_in_class && token != "]");
        previous = token;
    }
    rewritten
}

/// Returns the length of the first token of `text`, which is an escape, the start of a class or one
/// character.
fn token_length(text: &str, is_in_class: bool) -> usize {
    let length_of = |count| text.chars().take(count).map(char::len_utf8).sum();
    match text.as_bytes() {
        [b'\\', b'p' | b'P' | b'u' | b'x', b'{', ..] => text.find('}').map_or(2, |end| end + 1),
        [b'\\', ..] => length_of(2),
        [b'[', b'^', b']', ..] if !is_in_class => 3,
        [b'[', b'^', ..] if !is_in_class => 2,
        _ => length_of(1),
    }
}

fn begins_with_class(text: &str) -> bool {
    matches!(text.as_bytes(), [b'\\', letter, ..] if b"dDsSwWpP".contains(letter))
}
