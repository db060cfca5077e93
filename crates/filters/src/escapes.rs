//! Decodes backslash escapes, and maps positions in the decoded text back to the original.
//!
//! The decoder accepts any text. A JSON parser would refuse half of a surrogate pair, which clients accept,
//! and a string that could not be decoded could not be scanned.

use super::detectors::is_invisible;
use super::findings::Match;

/// A way to decode a text.
#[derive(Clone, Copy, PartialEq)]
pub enum Decoding {
    /// The escapes of a JSON string are decoded.
    Json,
    /// Invisible characters are also dropped, because a model reads a token that they interrupt.
    JsonAndVisible,
}

impl Decoding {
    pub fn decode(self, text: &str) -> String {
        let mut decoded = String::with_capacity(text.len());
        decoded.extend(self.characters(text).map(|(character, ..)| character));
        decoded
    }

    /// Moves `matches` from their positions in the decoded text to their positions in `text`.
    pub fn map_back(self, text: &str, matches: &mut [Match]) {
        let ends = matches
            .iter_mut()
            .flat_map(|found| [(&mut found.range.start, true), (&mut found.range.end, false)]);
        let mut ends: Vec<_> = ends.collect();
        ends.sort_by_key(|(position, is_start)| (**position, *is_start));
        let (mut characters, mut decoded_position, mut last_end) = (self.characters(text).peekable(), 0, 0);
        for (position, is_start) in ends {
            while decoded_position < *position
                && let Some((character, _, end)) = characters.next()
            {
                (decoded_position, last_end) = (decoded_position + character.len_utf8(), end);
            }
            let next_start = characters.peek().map(|(_, start, _)| *start);
            *position = next_start.filter(|_| is_start).unwrap_or(last_end);
        }
    }

    /// Returns each decoded character, with its start and its end in `text`.
    pub fn characters(self, text: &str) -> impl Iterator<Item = (char, usize, usize)> {
        let mut position = 0;
        let next = move || {
            let (rest, start) = (&text[position..], position);
            let first = rest.chars().next()?;
            let escape = if first == '\\' { decode_escape(rest) } else { None };
            let (character, length) = escape.unwrap_or((first, first.len_utf8()));
            position += length;
            Some((character, start, position))
        };
        std::iter::from_fn(next)
            .filter(move |(character, ..)| self == Self::Json || !is_invisible(*character))
    }
}

/// Decodes the escape at the start of `text`, and returns its length too.
fn decode_escape(text: &str) -> Option<(char, usize)> {
    let character = match text.as_bytes().get(1)? {
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        byte @ (b'"' | b'\\' | b'/') => char::from(*byte),
        _ => {
            let first = code_unit(text)?;
            let character = char::decode_utf16([first].into_iter().chain(code_unit(&text[6..]))).next()?;
            return Some(character.map_or((char::REPLACEMENT_CHARACTER, 6), |it| (it, 6 * it.len_utf16())));
        }
    };
    Some((character, 2))
}

/// Parses a `\uXXXX` at the start of `text`.
fn code_unit(text: &str) -> Option<u16> {
    let digits = text.strip_prefix("\\u")?.get(..4).filter(|digits| !digits.starts_with('+'))?;
    u16::from_str_radix(digits, 16).ok()
}
