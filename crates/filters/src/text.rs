//! Runs the detectors on one text. Servers often return JSON or a log line inside a string, so the detectors
//! for sensitive data also see the text with its own escapes decoded.

use super::detectors::{detect, is_invisible, is_sensitive_data};
use super::escapes::Decoding;
use super::findings::Findings;
use sandboxd_model::{Filter, FilterActions};

/// How many levels of escapes are decoded, beyond those of the message itself.
const MAX_NESTING: usize = 2;

/// Scans plain text, such as a line of a log.
pub fn scan_text(text: &str, filters: &FilterActions) -> Findings {
    scan_value("", text, filters)
}

/// Scans a decoded value. `key` is the name that it has in its JSON object, or else is empty.
pub fn scan_value(key: &str, text: &str, filters: &FilterActions) -> Findings {
    let mut findings = scan_level(key, text, &filters.keys().copied(), 0);
    findings.normalize();
    findings
}

fn scan_level(
    key: &str,
    text: &str,
    filters: &(impl Iterator<Item = Filter> + Clone),
    level: usize,
) -> Findings {
    let mut findings = Findings::default();
    for filter in filters.clone().filter(|filter| level == 0 || is_sensitive_data(*filter)) {
        detect(filter, key, text, &mut |range| findings.add(filter, range));
    }
    let may_hide_data = || text.contains('\\') || (!text.is_ascii() && text.chars().any(is_invisible));
    if level < MAX_NESTING && filters.clone().any(is_sensitive_data) && may_hide_data() {
        let decoded = Decoding::JsonAndVisible.decode(text);
        if decoded.len() < text.len() {
            let mut nested = scan_level(key, &decoded, filters, level + 1);
            Decoding::JsonAndVisible.map_back(text, &mut nested.matches);
            // A match that starts with the letter of an escape, as in `\nann@example.com`, would take that
            // letter away from its backslash. The decoded text has given the right range for it.
            let splits_escape = |start: usize| start > 0 && text.as_bytes()[start - 1] == b'\\';
            let mut ends: Vec<_> =
                nested.matches.iter().map(|found| (found.filter, found.range.end)).collect();
            ends.sort_unstable();
            if !findings.is_incomplete() {
                findings.matches.retain(|found| {
                    !(splits_escape(found.range.start)
                        && ends.binary_search(&(found.filter, found.range.end)).is_ok())
                });
            }
            findings.matches.append(&mut nested.matches);
        }
    }
    findings
}
