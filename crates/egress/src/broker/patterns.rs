//! Builds the patterns that `mask.rs` searches for: one for each encoding in which a server may echo a
//! secret.
//!
//! Each pattern covers a whole secret. With a pattern for part of a secret, a Run could have its guesses
//! echoed, see which are masked, and so learn the secret piece by piece.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The Base64 of a user name up to this length is so short that an ordinary word may start with it.
const MAX_TINY_USER_BYTES: usize = 4;
/// A user name up to this length may be a common one, such as `x-access-token`, which a Base64-encoded file
/// may contain.
const MAX_SHORT_USER_BYTES: usize = 16;

/// A text to search for, with the rules for what to hide where it is found.
pub struct Pattern {
    finder: Finder<'static>,
    /// Whether the text is only a marker that a secret follows. The marker itself is not hidden.
    is_marker: bool,
    /// Whether the text matches only where no Base64 character comes before it.
    must_start_word: bool,
    /// How many Base64 characters before and after the text may also hold bits of the secret.
    margins: [usize; 2],
}

/// Credentials for Basic authentication that the broker has put in a request.
pub struct BasicCredentials {
    /// The Base64 text after the scheme.
    pub token: String,
    /// The length of the user name if the Run chose it, and zero if it is a secret.
    pub chosen_user_bytes: usize,
}

impl Pattern {
    fn new(text: &str, margins: [usize; 2]) -> Self {
        Self { finder: Finder::new(text).into_owned(), is_marker: false, must_start_word: false, margins }
    }

    /// Returns the ranges of `bytes` that must be hidden.
    pub fn find_in(&self, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let is_base64 = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
        let starts = self.finder.find_iter(bytes).filter(move |&start| {
            !self.must_start_word || bytes[..start].last().is_none_or(|byte| !is_base64(&byte))
        });
        starts.map(move |start| {
            let end = start + self.finder.needle().len();
            // What follows a marker may be escaped for a URL or for JSON.
            let is_hidden = |byte: &&u8| is_base64(byte) || (self.is_marker && b"%\\".contains(byte));
            let before = bytes[..start].iter().rev().take(self.margins[0]).take_while(is_base64).count();
            let after = bytes[end..].iter().take(self.margins[1]).take_while(is_hidden).count();
            if self.is_marker { end..end + after } else { start - before..end + after }
        })
    }
}

/// Returns the patterns for a value: literal, URL-encoded, JSON-escaped, and at each of its three alignments
/// in both Base64 alphabets. No pattern is more than three times as long as the value.
pub fn for_value(value: &str) -> Vec<Pattern> {
    let json = value.replace('\\', "\\\\").replace('"', "\\\"");
    let in_url = utf8_percent_encode(value, ESCAPED_IN_URLS).to_string();
    let mut forms =
        [value.into(), in_url, json.replace('/', "\\/"), json].map(|text| (text, [0, 0])).to_vec();
    for offset in 0..3 {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], value.as_bytes()].concat());
        // A Base64 character holds six bits, so the one at each end may mix bits of the value with bits of
        // the surrounding text.
        let (first_bit, end_bit) = (8 * offset, 8 * (offset + value.len()));
        let unambiguous = &encoded[first_bit.div_ceil(6)..end_bit / 6];
        let margins = [first_bit, end_bit].map(|bit| usize::from(bit % 6 != 0));
        forms.push((unambiguous.replace('+', "-").replace('/', "_"), margins));
        forms.push((unambiguous.into(), margins));
    }
    forms.sort();
    forms.dedup();
    forms
        .iter()
        .filter(|(text, _)| !text.is_empty())
        .map(|(text, margins)| Pattern::new(text, *margins))
        .collect()
}

/// Returns the patterns for Basic credentials, which a server may echo as they are or encode again.
pub fn for_basic(BasicCredentials { token, chosen_user_bytes }: &BasicCredentials) -> Vec<Pattern> {
    let token = token.trim_end_matches('=');
    let mut patterns = for_value(token);
    if *chosen_user_bytes == 0 {
        return patterns;
    }
    // A long user name can push the end of the password past the point where a server truncates its echo. So
    // whatever follows the user name is hidden. The Run chose that name, so it learns nothing from this.
    let (known, rest) = token.split_at(8 * (chosen_user_bytes + 1) / 6);
    let markers = |text: &str, must_start_word| {
        let margins = [0, 3 * rest.len()];
        for_value(text).into_iter().map(move |form| Pattern {
            is_marker: true,
            must_start_word,
            margins,
            ..form
        })
    };
    patterns.extend(markers(&format!("Basic {known}"), false));
    if *chosen_user_bytes > MAX_TINY_USER_BYTES {
        patterns.extend(markers(known, *chosen_user_bytes <= MAX_SHORT_USER_BYTES));
    }
    patterns
}
