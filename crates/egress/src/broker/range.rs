//! Handles HTTP range requests for `exchange.rs`. A Run could use a range to get only part of an echoed
//! secret, which the mask would not recognize. The broker therefore asks the server for a wider range, masks
//! it, and forwards only the part that the Run asked for.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};

/// The range that the Run asked for.
#[derive(Clone, Copy)]
pub enum ByteRange {
    Between { first: u64, last: Option<u64> },
    Suffix { length: u64 },
}

/// Cuts the body of the wider range down to the range that the Run asked for.
pub struct Trim {
    skip: u64,
    remaining: u64,
    /// The final piece, which is held until the server's body ends. Once the client has this piece, nothing
    /// would read the rest of that body, and the connection to the server could not be reused.
    last: Bytes,
}

/// Widens the request's range by `margin` bytes on each side, and returns the original range. A header with
/// several ranges or a malformed range is removed. The server then sends the whole content, as HTTP allows.
pub fn widen(headers: &mut HeaderMap, margin: u64) -> Option<ByteRange> {
    let values = headers.get_all(RANGE).iter();
    let texts: Vec<_> =
        values.map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase()).collect();
    if !texts.iter().any(|text| text.contains("bytes")) {
        return None;
    }
    headers.remove(RANGE);
    let [text] = &texts[..] else { return None };
    let (range, wider) = match text.trim().strip_prefix("bytes=")?.split_once('-')? {
        ("", length) => {
            let length: u64 = length.parse().ok().filter(|length| *length > 0)?;
            (ByteRange::Suffix { length }, format!("-{}", widened(length, margin)))
        }
        (first, last) => {
            let first: u64 = first.parse().ok()?;
            let last =
                if last.is_empty() { None } else { Some(last.parse().ok().filter(|last| *last >= first)?) };
            let end = last.map_or(String::new(), |last| widened(last, margin).to_string());
            (ByteRange::Between { first, last }, format!("{}-{end}", first.saturating_sub(margin)))
        }
    };
    headers.insert(RANGE, format!("bytes={wider}").try_into().ok()?);
    Some(range)
}

/// Adds `margin`, but stays within `i64`, because many servers parse a position as a signed number.
fn widened(position: u64, margin: u64) -> u64 {
    position.saturating_add(margin).min(i64::MAX as u64)
}

impl ByteRange {
    /// Rewrites the status and headers of the response to the wider range, so that they describe this range.
    /// Returns `None` if the response is not partial, or does not say which bytes it contains.
    pub fn narrow(self, head: &mut Parts) -> Option<Trim> {
        let sent = head.headers.get(CONTENT_RANGE).filter(|_| head.status == StatusCode::PARTIAL_CONTENT)?;
        let (unit, position) = sent.to_str().ok()?.split_once(' ')?;
        let (span, total) = position.split_once('/')?;
        let (start, end) = span.split_once('-')?;
        let (start, end): (u64, u64) = (start.trim().parse().ok()?, end.parse().ok()?);
        if !unit.eq_ignore_ascii_case("bytes") || end < start {
            return None;
        }
        let (first, last) = match self {
            Self::Between { first, last } => (first.max(start), last.unwrap_or(end).min(end)),
            Self::Suffix { length } => (end.saturating_sub(length - 1).max(start), end),
        };
        let length = last.checked_sub(first).map_or(0, |distance| distance.saturating_add(1));
        let span = if length == 0 { "*".into() } else { format!("{first}-{last}") };
        let content_range = HeaderValue::try_from(format!("bytes {span}/{total}")).ok()?;
        if length == 0 {
            head.status = StatusCode::RANGE_NOT_SATISFIABLE;
        }
        head.headers.insert(CONTENT_RANGE, content_range);
        head.headers.insert(CONTENT_LENGTH, length.into());
        // These headers describe the untrimmed body.
        for name in ["content-digest", "content-md5", "transfer-encoding"] {
            head.headers.remove(name);
        }
        Some(Trim { skip: first - start, remaining: length, last: Bytes::new() })
    }
}

impl Trim {
    /// Takes the next bytes of the wider body, and returns the bytes to send to the client.
    pub fn apply(&mut self, data: Bytes, is_end: bool) -> Bytes {
        let skipped = self.skip.min(data.len() as u64);
        let taken = self.remaining.min(data.len() as u64 - skipped);
        (self.skip, self.remaining) = (self.skip - skipped, self.remaining - taken);
        let piece = data.slice(skipped as usize..(skipped + taken) as usize);
        if self.remaining > 0 {
            return piece;
        } else if taken > 0 {
            self.last = piece;
        }
        if is_end { std::mem::take(&mut self.last) } else { Bytes::new() }
    }
}
