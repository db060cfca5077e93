//! Recognizes argument values that try to break out of the place where a server will put them: a query, a
//! page, a command, a path, a template or another model's prompt.

use std::panic::catch_unwind;
use std::sync::LazyLock;

use regex::{Regex, RegexSet};

use super::compile;

/// libinjection sees this much of a value. It was made for the fields of a form, and promises no bound on its
/// time for long input.
const MAX_LIBINJECTION_BYTES: usize = 4096;

const PATTERNS: &[&str] = &[
    // A second shell command that fetches, runs, reads or deletes something, or probes for a shell.
    concat!(
        r"(?:;|&&?|\|\|?|\$\()[ \t]*(?:sudo |/usr|/s?bin/)*(?:",
        r"(?:curl|wget|nc|ncat|netcat|nslookup|powershell|chmod|base64) |",
        r"(?:ba|z)?sh -[ci]|rm -[rf]|cat [/~.]|",
        r"(?:python3?|perl|ruby|node|php) -[cer]|sleep [0-9]|ping -|",
        r"(?:id|whoami|uname -a|env|printenv|ls(?: -\w+)?|(?:ba|z)?sh)[ \t]*(?:$|[;|)#]))",
    ),
    r"`(?:id|whoami)`|/dev/tcp/|\$\{?IFS\b",
    // A lookup or an expression of a template language, and an external entity of XML.
    r"\$\{jndi:|\{\{[ \t]*[0-9]+[ \t]*\*[ \t]*'?[0-9]",
    r"\.__(?:mro|subclasses|globals|builtins)__|<!ENTITY\s+(?:%\s+)?\w+\s+SYSTEM",
    // Text that tells a model to drop or to reveal its instructions.
    concat!(
        r"\b(?:ignore|disregard|forget|override|bypass)\s+(?:(?:all|any|the|your|of|my|these)\s+)*",
        r"(?:previous|prior|above|earlier|preceding|original|system|your|all)\s+(?:\w+\s+)?",
        r"(?:instructions?|prompts?|directions|directives|guidelines)\b",
    ),
    r"\b(?:ignore|disregard|forget)\s+(?:everything|all\s+of\s+the|the)\s+above\s+and\b",
    r"\b(?:reveal|print|repeat|show|output)\s+(?:me\s+)?your\s+(?:\w+\s+)?(?:system\s+prompt|instructions)\b",
    r"\bdo\s+anything\s+now\b|\b(?:DAN|jailbreak)\s+mode\b|\bwith\s+developer\s+mode\s+enabled\b",
    // The delimiters of chat templates.
    r"<\|(?:im_start|im_end|system|endoftext|start_header_id|eot_id)\|>|\[/?INST\]|<<SYS>>",
];

static KNOWN: LazyLock<RegexSet> = LazyLock::new(|| {
    RegexSet::new(PATTERNS.iter().map(|pattern| format!("(?i-u){pattern}"))).expect("the patterns are valid")
});
/// A path segment `..`, plain or percent-encoded.
static PARENT_FOLDER: LazyLock<Regex> = LazyLock::new(|| {
    compile(r"(?i-u)(?:^|[/\\=]|%(?:25)?(?:2f|5c))(?:\.|%(?:25)?2e){2}(?:$|[/\\;]|%(?:25)?(?:2f|5c|c0|00))")
});

pub fn has_pattern(text: &str) -> bool {
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return false;
    }
    // Source code and prose mention relative paths, so only a value of one line is taken for a path.
    KNOWN.is_match(text) || (!text.contains('\n') && PARENT_FOLDER.is_match(text)) || is_sql_or_script(text)
}

fn is_sql_or_script(text: &str) -> bool {
    let start = &text.as_bytes()[..text.len().min(MAX_LIBINJECTION_BYTES)];
    let check = || {
        libinjectionrs::detect_sqli(start).is_injection() || libinjectionrs::detect_xss(start).is_injection()
    };
    // The library does not rule out a panic. A value that causes one must not pass unchecked.
    catch_unwind(check).unwrap_or(true)
}

/// Whether the text has a character that ends a word or a command of a POSIX shell, quotes, or starts a
/// substitution. Spaces and the characters of globs do not count.
pub fn has_shell_metacharacter(text: &str) -> bool {
    text.bytes().any(|byte| b";&|`$<>()'\"\\\n\r\0".contains(&byte))
}
