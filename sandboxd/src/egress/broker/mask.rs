//! Overwrites a secret that a server echoes. The stars are as long as it is, so a response keeps its length.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::model::SecretValue;

const ESCAPED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A shorter piece of Base64 would match by chance.
const MIN_BASE64_BYTES: usize = 8;

/// A message may well end in this much of a secret by chance, and its reader must not wait for ever.
const MAX_CHANCE_BYTES: usize = 3;

pub struct Mask {
    /// Each spelling of each secret.
    needles: Vec<Finder<'static>>,
    held: BytesMut,
    /// How much of that is the rest of a match whose beginning has been released.
    matched: usize,
    /// How much of it has been released already, and is held only to find the rest.
    given: usize,
    has_paused: bool,
}

impl Mask {
    pub fn new<'a>(values: impl Iterator<Item = &'a SecretValue>, also: Vec<String>) -> Self {
        let mut needles: Vec<_> = values.flat_map(|value| spellings(value.expose())).chain(also).collect();
        needles.sort();
        needles.dedup();
        let needles = needles.iter().map(|needle| Finder::new(needle).into_owned()).collect();
        Self { needles, held: BytesMut::new(), matched: 0, given: 0, has_paused: false }
    }

    pub fn hide_in_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.matches(value.as_bytes()).for_each(|range| bytes[range].fill(b'*'));
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// Returns what can be passed on. How much is held back does not depend on whether that begins a secret,
    /// or a Run could guess one byte by byte from where its response is cut.
    pub fn on_data(&mut self, data: &[u8]) -> Bytes {
        self.held.extend_from_slice(data);
        self.has_paused = false;
        let longest = self.needles.iter().map(|needle| needle.needle().len()).max().unwrap_or(0);
        self.release(self.held.iter().rev().take(longest).take_while(|byte| !byte.is_ascii_control()).count())
    }

    pub fn awaits_pause(&self) -> bool {
        !self.held.is_empty() && !self.has_paused
    }

    /// Holds back only what does begin a secret.
    pub fn on_pause(&mut self) -> Bytes {
        self.has_paused = true;
        let begins_one = |start: &usize| {
            self.needles.iter().any(|needle| {
                needle.needle().strip_prefix(&self.held[*start..]).is_some_and(|rest| !rest.is_empty())
            })
        };
        let released =
            self.release((0..self.held.len()).find(begins_one).map_or(0, |start| self.held.len() - start));
        if self.held.len() > MAX_CHANCE_BYTES || self.matched > 0 {
            return released;
        }
        [&released, &self.held[std::mem::replace(&mut self.given, self.held.len())..]].concat().into()
    }

    pub fn on_end(&mut self) -> Bytes {
        self.release(0)
    }

    fn release(&mut self, keep: usize) -> Bytes {
        let ranges: Vec<_> = self.matches(&self.held).chain(std::iter::once(0..self.matched)).collect();
        let length = self.held.len() - keep;
        let mut released = self.held.split_to(length);
        self.matched = 0;
        for range in ranges.into_iter().filter(|range| range.start <= length) {
            released[range.start..range.end.min(length)].fill(b'*');
            self.matched = self.matched.max(range.end.saturating_sub(length));
        }
        let again = self.given.min(length);
        self.given -= again;
        released.freeze().slice(again..)
    }

    fn matches(&self, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
        self.needles
            .iter()
            .flat_map(|needle| needle.find_iter(bytes).map(|start| start..start + needle.needle().len()))
    }
}

/// As it is, in a URL, in JSON, and at each of the three places that it can have in Base64.
fn spellings(value: &str) -> impl Iterator<Item = String> {
    let json = value.replace('\\', "\\\\").replace('"', "\\\"");
    let base64 = (0..3).map(move |skip| {
        let rest = value.as_bytes().get(skip..).unwrap_or_default();
        BASE64_STANDARD_NO_PAD.encode(&rest[..rest.len() / 3 * 3])
    });
    let texts = [
        value.into(),
        utf8_percent_encode(value, ESCAPED_IN_URLS).to_string(),
        json.replace('/', "\\/"),
        json,
    ];
    texts.into_iter().chain(base64.filter(|piece| piece.len() >= MIN_BASE64_BYTES))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECRET: &str = "tok/en+\"0123456789";

    fn through_mask(secret: &str, text: &str, step: usize, pauses: bool) -> Vec<String> {
        let mut mask = Mask::new([SecretValue::new(secret).unwrap()].iter(), Vec::new());
        let mut pieces = Vec::new();
        for chunk in text.as_bytes().chunks(step) {
            pieces.push(mask.on_data(chunk));
            pieces.extend(pauses.then(|| mask.on_pause()));
        }
        pieces
            .into_iter()
            .chain([mask.on_end()])
            .map(|piece| String::from_utf8(piece.into()).unwrap())
            .collect()
    }

    proptest! {
        #[test]
        fn a_secret_is_masked_wherever_it_is_cut(before in "([a-z\n]{0,40} )?", after in "[a-z\n]{0,40}", step in 1..50usize, pauses: bool) {
            let masked = through_mask(SECRET, &format!("{before}{SECRET}{SECRET}{after}"), step, pauses).concat();
            let masked = if pauses { masked.replace("tok*", "****").replace("to*", "***").replace("t*", "**") } else { masked };
            prop_assert_eq!(masked, format!("{before}{}{after}", "*".repeat(2 * SECRET.len())));
        }

        #[test]
        fn a_secret_is_masked_anywhere_in_base64(before in "[a-z]{0,5}", step in 1..50usize) {
            let masked = through_mask(SECRET, &BASE64_STANDARD_NO_PAD.encode(format!("{before}{SECRET}")), step, false).concat();
            prop_assert!(masked.contains(&"*".repeat(20)), "{}", masked);
        }
    }

    #[test]
    fn escaped_forms_are_masked() {
        for form in ["tok%2Fen%2B%220123456789", r#"tok/en+\"0123456789"#, r#"tok\/en+\"0123456789"#] {
            assert_eq!(through_mask(SECRET, form, 5, false).concat(), "*".repeat(form.len()));
        }
    }

    #[test]
    fn a_right_guess_is_cut_where_a_wrong_one_is() {
        let cuts = |guess| {
            through_mask(SECRET, &format!("{:>100}", guess), 100, false)
                .iter()
                .map(String::len)
                .collect::<Vec<_>>()
        };
        assert_eq!(cuts("tok"), cuts("xyz"));
    }

    #[test]
    fn a_whole_line_is_never_held_and_nor_is_a_chance_match_after_a_pause() {
        assert_eq!(through_mask(SECRET, "a message, to", 100, true)[..2].concat(), "a message, to");
        assert_eq!(through_mask(SECRET, "data: tok\n\n", 100, false)[0], "data: tok\n\n");
    }
}
