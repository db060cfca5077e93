//! The detectors, one for each filter. A detector reports the range of each match in a decoded text.

mod credentials;
mod email;
mod hidden_unicode;
mod injection;
mod numbers;
mod tokens;

use std::ops::Range;

use regex::Regex;

pub use self::hidden_unicode::is_invisible;
use sandboxd_model::Filter;

/// Receives the range of each match.
type Report<'a> = &'a mut dyn FnMut(Range<usize>);

/// No credential, address or number is shorter. Most keys and many values are, and so need no search.
const MIN_DATA_BYTES: usize = 6;

/// Whether the filter finds data that must not be seen, as opposed to text that could do harm.
pub fn is_sensitive_data(filter: Filter) -> bool {
    !matches!(
        filter,
        Filter::HiddenUnicode | Filter::Injection | Filter::ShellMetacharacters | Filter::Oversize
    )
}

/// Runs one filter's detector. `key` is the name under which `text` stands in a JSON object, or else is
/// empty.
pub fn detect(filter: Filter, key: &str, text: &str, report: Report) {
    match filter {
        _ if is_sensitive_data(filter) && text.len() < MIN_DATA_BYTES => {}
        Filter::Credentials => credentials::detect(key, text, report),
        Filter::EmailAddresses => email::detect(text, report),
        Filter::PhoneNumbers => numbers::detect_phones(key, text, report),
        Filter::CardNumbers => numbers::detect_cards(text, report),
        Filter::AccountNumbers => numbers::detect_accounts(text, report),
        Filter::HiddenUnicode => hidden_unicode::detect(text, report),
        Filter::Injection if injection::has_pattern(text) => report(0..text.len()),
        Filter::ShellMetacharacters if injection::has_shell_metacharacter(text) => report(0..text.len()),
        Filter::Injection | Filter::ShellMetacharacters | Filter::Oversize => {}
    }
}

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a built-in pattern is valid")
}
