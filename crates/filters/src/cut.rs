//! Shortens a message that is over an entry's `max_size`. Each cut leaves a note that says how much is
//! missing.

use super::escapes::Decoding;
use super::tokens::{Kind, tokens};

/// No string is cut to fewer bytes, so that names, URIs and types stay whole.
const MIN_KEPT_BYTES: usize = 256;
/// The most that the note of one cut adds.
const NOTE_BYTES: usize = 32;

/// Cuts the longest strings of a JSON-RPC message to one length, so that the message has at most `max_bytes`
/// and keeps its structure. Returns `None` if that is impossible, because the bulk of the message is binary
/// data or many small values.
pub fn cut_strings(message: &str, max_bytes: usize) -> Option<String> {
    let long = tokens(message).filter(|token| {
        token.kind == Kind::String
            && token.range.len() > MIN_KEPT_BYTES
            && !token.is_opaque_in_message()
            && !token.is_base64(message)
    });
    let ranges: Vec<_> = long.map(|token| token.range).collect();
    let mut lengths: Vec<_> = ranges.iter().map(|range| range.len()).collect();
    lengths.sort_unstable();
    // The shortest strings stay whole while they fit in an equal share of the space that is left.
    let mut space = max_bytes.checked_sub(message.len() - lengths.iter().sum::<usize>())?;
    let mut share = usize::MAX;
    for (index, length) in lengths.iter().enumerate() {
        share = space / (lengths.len() - index);
        if *length > share {
            break;
        }
        space -= length;
    }
    if share < MIN_KEPT_BYTES {
        return None;
    }
    let (mut cut, mut copied) = (String::with_capacity(max_bytes), 0);
    for range in ranges.into_iter().filter(|range| range.len() > share) {
        cut.push_str(&message[copied..range.start]);
        copied = range.end;
        cut.push_str(&cut_text(&message[range], share));
    }
    Some(cut + &message[copied..])
}

/// Cuts the inside of a JSON string to at most `max_bytes`, without splitting a character or an escape.
pub fn cut_text(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.into();
    }
    let ends = Decoding::Json.characters(text).map(|(_, _, end)| end);
    let kept = ends.take_while(|end| end + NOTE_BYTES <= max_bytes).last().unwrap_or(0);
    format!("{}[CUT {} more bytes]", &text[..kept], text.len() - kept)
}
