//! Recovers the ids from a line that is too long or is invalid, so that whoever waits for an answer can be
//! given an error at once. It scans the line in pieces, with bounded memory.

use serde_json::Value;

use super::id::{Id, MAX_ID_BYTES};

const MAX_BYTES: usize = 16 << 10;

/// The top level of a JSON text: a copy in which nested objects, nested arrays and long strings are emptied.
#[derive(Default)]
pub struct Outline {
    kept: Vec<u8>,
    depth: usize,
    /// The index in `kept` at which the current string begins, while the scan is inside a string.
    string: Option<usize>,
    is_escaped: bool,
}

impl Outline {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut outline = Self::default();
        outline.extend(bytes);
        outline
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let depth_before = self.depth;
            match (self.string, byte) {
                (Some(start), b'"') if !self.is_escaped => {
                    self.string = None;
                    if self.kept.len() - start > MAX_ID_BYTES {
                        self.kept.truncate(start + 1);
                    }
                }
                (Some(start), _) => {
                    self.is_escaped = byte == b'\\' && !self.is_escaped;
                    if self.kept.len() - start > MAX_ID_BYTES {
                        continue;
                    }
                }
                (None, b'"') => self.string = Some(self.kept.len()),
                (None, b'{' | b'[') => self.depth += 1,
                (None, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                (None, _) if byte.is_ascii_whitespace() => continue,
                // These may be a byte order mark.
                (None, 0x80..) if self.kept.is_empty() => continue,
                (None, _) => {}
            }
            // In a batch, the messages are one level down.
            let top = 1 + usize::from(self.kept.starts_with(b"["));
            if self.depth.min(depth_before) <= top && self.kept.len() < MAX_BYTES {
                self.kept.push(byte);
            }
        }
    }

    /// Returns the ids of the requests in the line, and the ids of the responses.
    pub fn ids(&self) -> [Vec<Id>; 2] {
        let messages = match serde_json::from_slice(&self.kept) {
            Ok(Value::Array(batch)) => batch,
            parsed => parsed.into_iter().collect(),
        };
        let ids = |keys: &[&str]| {
            let of_kind = messages.iter().filter(|message| keys.iter().any(|key| message.get(key).is_some()));
            of_kind.filter_map(|message| Id::parse(&message.get("id")?.to_string())).collect()
        };
        [ids(&["method"]), ids(&["result", "error"])]
    }
}
