//! Finds credentials: the `tokens` of known issuers, private keys, passwords in URLs, and values whose name
//! says that they are secret.

use std::sync::LazyLock;

use regex::Regex;

use super::{Report, compile, tokens};

/// The endings of the names of secret values.
const NAMES: &str = "pass(?:word|wd|phrase)|[_.-]pass|pwd|secret|token|authorization|credentials?|\
                     (?:api|access|secret|private|auth|account|client|license|master|signing|\
                     encryption)[_ -]?key";
/// A token whose name has one of these words marks a position or a request, and grants nothing.
const NOT_SECRET: &str =
    r"(?i-u)(?:page|next|continuation|pagination|progress|sync|cursor|idempotency)[_-]?token";
/// How many bytes of other text may stand between two lines of a private key, such as a header, or a line
/// number and a file name.
const MAX_KEY_GAP: usize = 160;
/// A line of a private key, other than the last, has at least this many characters of base64.
const MIN_KEY_LINE: usize = 32;

static NAME: LazyLock<Regex> = LazyLock::new(|| compile(&format!("(?i-u)(?:{NAMES})$")));
static ASSIGNMENT: LazyLock<Regex> =
    LazyLock::new(|| compile(&format!(r#"(?i-u)(?:{NAMES})["']?[ \t]*(?::=|=>|[:=])[ \t]*|\bbearer "#)));
static PAGE_TOKEN: LazyLock<Regex> = LazyLock::new(|| compile(NOT_SECRET));
static URL_PASSWORD: LazyLock<Regex> = LazyLock::new(|| compile(r#"://[^ \t\r\n/:@"]*:[^ \t\r\n/"]+@"#));
static KEY_HEADER: LazyLock<Regex> =
    LazyLock::new(|| compile("-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----|Private-Lines: [0-9]+"));
static KEY_FOOTER: LazyLock<Regex> = LazyLock::new(|| compile("-----END [A-Z0-9 ]*-----"));

pub fn detect(key: &str, text: &str, report: Report) {
    tokens::detect(text, report);
    detect_private_keys(text, report);
    for found in URL_PASSWORD.find_iter(text) {
        let start = found.start() + 3 + found.as_str()[3..].find(':').unwrap_or(0) + 1;
        if !is_placeholder(&text[start..found.end() - 1]) {
            report(start..found.end() - 1);
        }
    }
    if NAME.is_match(key) && !PAGE_TOKEN.is_match(key) {
        let value = without_scheme(text);
        if !value.contains(char::is_whitespace) && is_secret(key, value) {
            report(text.len() - value.len()..text.len());
        }
    }
    detect_assignments(text, report);
}

/// Finds the likes of `API_KEY=...`, `"password": "..."` and `Authorization: Bearer ...`.
fn detect_assignments(text: &str, report: Report) {
    let mut position = 0;
    while let Some(name) = ASSIGNMENT.find_at(text, position) {
        let rest = &text[name.end()..];
        let is_quoted = rest.starts_with(['"', '\'', '`']);
        let rest = without_scheme(&rest[usize::from(is_quoted)..]);
        let ends_value =
            |c: char| c.is_whitespace() || "\"'`\\".contains(c) || (!is_quoted && ",;&<".contains(c));
        let (start, value) = (text.len() - rest.len(), rest.split(ends_value).next().unwrap_or_default());
        position = start + value.len();
        let is_code = !is_quoted && value.contains(['(', '[', '{']);
        let whole_name = &text[text.floor_char_boundary(name.start().saturating_sub(16))..name.end()];
        if !is_code && is_secret(name.as_str(), value) && !PAGE_TOKEN.is_match(whole_name) {
            report(start..position);
        }
    }
}

/// Removes the scheme from the value of an `Authorization` header.
fn without_scheme(value: &str) -> &str {
    let strip = |scheme: &str| {
        value.split_at_checked(scheme.len()).filter(|(start, _)| start.eq_ignore_ascii_case(scheme))
    };
    ["bearer ", "basic ", "token "].into_iter().find_map(strip).map_or(value, |(_, rest)| rest)
}

/// Whether a value that has a secret's name looks like a secret, and not like a word, a variable or a path.
fn is_secret(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let has = |test: fn(&u8) -> bool| value.as_bytes().iter().any(test);
    let has_letter_and_digit = has(u8::is_ascii_alphabetic) && has(u8::is_ascii_digit);
    let is_location =
        value.starts_with(['/', '.', '~']) && value.matches('/').count() > 1 || value.contains("://");
    if is_placeholder(value) || is_location || value.contains("::") {
        false
    } else if name.contains("pass") || name.contains("pwd") {
        let has_symbol = has(|byte| b"!@#$%^&*+?".contains(byte)) && has(u8::is_ascii_alphabetic);
        value.len() >= 6 && (has_letter_and_digit || has_symbol)
    } else {
        let is_identifier = value.split(['_', '.']).all(|word| {
            word.trim_end_matches(|c: char| c.is_ascii_digit()).bytes().all(|byte| byte.is_ascii_alphabetic())
        });
        value.len() >= 12 && has_letter_and_digit && !(is_identifier && value.contains(['_', '.']))
    }
}

/// Whether a value stands in for a secret, as `${TOKEN}`, `<password>`, `****` and a redaction do.
fn is_placeholder(value: &str) -> bool {
    let is_variable =
        |name: &str| name.bytes().all(|byte| byte.is_ascii_uppercase() || b"_0123456789".contains(&byte));
    value.starts_with(['{', '<', '[', '*'])
        || ["${", "$(", "%s", "%(", "#{"].iter().any(|start| value.starts_with(start))
        || value.strip_prefix('$').is_some_and(is_variable)
        || ["password", "pass", "passwd", "pwd"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// Finds a private key by its header. The key may lack its end, and its lines may have prefixes.
fn detect_private_keys(text: &str, report: Report) {
    let is_base64 = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/=".contains(byte);
    let run_at = |start: usize| text.as_bytes()[start..].iter().take_while(is_base64).count();
    let mut position = 0;
    while let Some(header) = KEY_HEADER.find_at(text, position) {
        let (mut end, mut next) = (header.end(), header.end());
        while next < text.len() && next - end <= MAX_KEY_GAP && !text.as_bytes()[next..].starts_with(b"-----")
        {
            let length = run_at(next);
            next += length.max(1);
            if length >= MIN_KEY_LINE {
                end = next;
            }
        }
        if end > header.end() {
            let window = &text[end..text.floor_char_boundary(end + MAX_KEY_GAP + 64)];
            let last_line = window.len() - window.trim_start().len();
            end += KEY_FOOTER.find(window).map_or_else(
                || {
                    Some(run_at(end + last_line))
                        .filter(|length| *length > 0)
                        .map_or(0, |length| last_line + length)
                },
                |footer| footer.end(),
            );
            report(header.start()..end);
        }
        position = end;
    }
}
