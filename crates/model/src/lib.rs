//! The domain types, which all other layers of the daemon use. This crate does no I/O and depends on no
//! other layer.
//!
//! `run`, `system`, `sharing`, `call`, `call_defaults`, `snapshot` and `image` describe the things that the API
//! manages. `caller`, `key`, `key_record`, `stdin`, `approval`, `audit_entry`, `rate` and `budget_usage` hold
//! what the gate works with. `egress`, `rule`, `host`, `address`, `name_pin` and `secret` describe network
//! access. This file has small shared helpers.
//!
//! Types that derive `Deserialize` are stored as JSON, and data from older releases must still load. So a new
//! field needs a default, and a renamed field needs `#[serde(rename)]` with its stored name.

#![forbid(unsafe_code)]

pub mod address;
mod approval;
mod audit_entry;
mod budget_usage;
mod call;
mod call_defaults;
mod caller;
mod content_filter;
mod digest;
mod egress;
mod error;
mod excerpt;
mod host;
mod id_prefix;
mod image;
mod key;
mod key_record;
pub mod limits;
mod microvm;
mod name_pin;
pub mod rate;
mod reference;
mod rule;
mod run;
mod secret;
mod sharing;
mod snapshot;
mod stdin;
mod system;
pub mod units;

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

pub use self::approval::*;
pub use self::audit_entry::*;
pub use self::budget_usage::*;
pub use self::call::*;
pub use self::call_defaults::*;
pub use self::caller::*;
pub use self::content_filter::*;
pub use self::digest::*;
pub use self::egress::*;
pub use self::error::*;
pub use self::excerpt::*;
pub use self::host::*;
pub use self::id_prefix::*;
pub use self::image::*;
pub use self::key::*;
pub use self::key_record::*;
pub use self::microvm::*;
pub use self::name_pin::*;
pub use self::reference::*;
pub use self::rule::*;
pub use self::run::*;
pub use self::secret::*;
pub use self::sharing::*;
pub use self::snapshot::*;
pub use self::stdin::*;
pub use self::system::*;

/// One page of a listing.
pub struct Page<T> {
    pub items: Vec<T>,
    /// Where the next page starts, if there is one.
    pub next: Option<i64>,
}

/// Displays untrusted text, such as text from a Run or from another caller, with its control characters
/// escaped. The text then cannot control a terminal or forge a line in a log.
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '"' | '\'' | '\\' => write!(formatter, "{character}"),
            _ => write!(formatter, "{}", character.escape_debug()),
        })
    }
}

/// Truncates `text` to `max_chars` characters and escapes it like [`Escaped`], for quoting in a message.
pub fn clip(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", Escaped(&text[..end])),
        None => Escaped(text).to_string(),
    }
}

/// Returns the name in `known` that `misspelled` is most likely a misspelling of.
pub fn closest_name<'a>(misspelled: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // The input is truncated because a caller's text can have any length, and the comparison is quadratic.
    let misspelled = misspelled.chars().take(64).collect::<String>().to_lowercase();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&misspelled, name), name));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// Returns the name that an enum variant has in JSON, which is also its name in the API, the policy and the
/// audit log.
pub fn variant_name(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

pub fn unix_seconds(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as i64
}

/// Locks a mutex and ignores poisoning, so that a panic in another thread does not spread. Use it only for
/// data that a panic cannot leave half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

const ID_ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const ID_LENGTH: usize = 16;

/// Returns an id with 80 random bits, written in letters and digits that are hard to confuse.
pub fn random_id() -> String {
    rand::random::<[u8; ID_LENGTH]>().iter().map(|byte| ID_ALPHABET[usize::from(byte % 32)] as char).collect()
}

pub fn is_random_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| ID_ALPHABET.contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_and_direction_characters_become_visible() {
        assert_eq!(Escaped("a\x1b[2J\n\u{202e}é\"").to_string(), r#"a\u{1b}[2J\n\u{202e}é""#);
        assert_eq!(clip("ééé", 2), "éé…");
    }
}
