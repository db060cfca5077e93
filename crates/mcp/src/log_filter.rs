//! Redacts the lines of a session's log, if its entry filters results. A client may show the log to its
//! model, and errors quote it. Unlike a message, the log arrives in pieces, so a match can span several of
//! them.

use super::filtering::SessionFilter;
use super::log::MAX_LINE_BYTES;
use sandboxd_filters::placeholder;
use sandboxd_model::Filter;

/// The most bytes of an unfinished line that wait for its next piece.
const MAX_CARRIED_BYTES: usize = 2 << 10;
/// A private key without an end hides no more lines than this.
const MAX_KEY_LINES: usize = 200;

/// What is remembered from one piece of the log to the next.
#[derive(Default)]
pub struct LogFilter {
    /// The end of the last piece of stderr, if that piece did not end its line.
    carried: Vec<u8>,
    /// How many more lines are taken for a part of a private key.
    key_lines: usize,
}

impl LogFilter {
    /// Returns the text to log for one piece.
    pub fn redact(&mut self, filter: &SessionFilter, source: &str, piece: &[u8]) -> String {
        // The text is cut only after it has been redacted, so that no part of a match is left at its end.
        let mut bytes = piece[..piece.len().min(2 * MAX_LINE_BYTES)].to_vec();
        if source == "stderr" {
            bytes.splice(..0, std::mem::take(&mut self.carried));
            if !bytes.ends_with(b"\n") {
                let end = bytes.len().saturating_sub(MAX_CARRIED_BYTES);
                let separator = bytes[end..].iter().position(|byte| b"\t ,{}[]".contains(byte)).unwrap_or(0);
                self.carried = bytes.split_off(if end == 0 { 0 } else { end + separator });
            }
        }
        let text = String::from_utf8_lossy(&bytes);
        // The beginning of a message cannot be scanned as the whole would be, with its base64 decoded.
        if source == "stdout" && text.trim_start_matches([' ', '\t', '\u{feff}', '[']).starts_with('{') {
            return format!("({} bytes of JSON, which the content filters keep out of the log)", piece.len());
        }
        if source != "sandboxd" && filter.entry().filters.results.contains_key(&Filter::Credentials) {
            let was_in_key = self.key_lines > 0;
            self.key_lines = match text.rsplit_once("PRIVATE KEY") {
                Some((before, _)) if before.rfind("-----BEGIN") > before.rfind("-----END") => MAX_KEY_LINES,
                Some(_) => 0,
                None => self.key_lines.saturating_sub(1),
            };
            if was_in_key {
                return placeholder(Filter::Credentials);
            }
        }
        filter.redact_text("log", text.into_owned())
    }

    pub fn has_unfinished_line(&self) -> bool {
        !self.carried.is_empty()
    }
}
