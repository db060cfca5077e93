//! Splits valid JSON into its keys, strings and numbers, and tracks where in the document each one is.

use std::ops::Range;

/// The members of a message's body that a client hands back to the server, or matches with its own request.
/// The protocol would break if they were changed.
const OPAQUE_MEMBERS: [&str; 5] = ["requestState", "nextCursor", "progressToken", "requestId", "taskId"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Key,
    String,
    Number,
}

pub struct Token<'a> {
    pub kind: Kind,
    /// The position of the token, without the quotes of a key or a string.
    pub range: Range<usize>,
    /// The key of the nearest enclosing member, as it is written. It is empty for a key.
    pub key: &'a str,
    /// How many objects and arrays enclose the token.
    pub depth: usize,
}

impl Token<'_> {
    /// Whether the token is the id or the version, if the document is a JSON-RPC message.
    pub fn is_message_id(&self) -> bool {
        self.depth == 1 && matches!(self.key, "id" | "jsonrpc")
    }

    /// Whether the token belongs to the protocol, if the document is a JSON-RPC message.
    pub fn is_opaque_in_message(&self) -> bool {
        self.is_message_id() || (self.depth == 2 && OPAQUE_MEMBERS.contains(&self.key))
    }

    /// Whether MCP uses the token's key for base64, and its text has only the characters of base64.
    pub fn is_base64(&self, json: &str) -> bool {
        // Some encoders of JSON escape the slash.
        let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte);
        matches!(self.key, "data" | "blob")
            && self.kind == Kind::String
            && json[self.range.clone()].split("\\/").all(|part| part.bytes().all(is_valid))
    }
}

pub fn tokens(json: &str) -> impl Iterator<Item = Token<'_>> {
    let (bytes, mut position, mut key, mut outer_keys) = (json.as_bytes(), 0, "", Vec::new());
    std::iter::from_fn(move || {
        loop {
            let (start, depth) = (position, outer_keys.len());
            position += 1;
            match bytes.get(start)? {
                b'{' | b'[' => outer_keys.push(key),
                b'}' | b']' => key = outer_keys.pop().unwrap_or_default(),
                b'"' => {
                    let range = position..closing_quote(bytes, position);
                    position = range.end + 1;
                    if bytes.get(position..)?.trim_ascii_start().starts_with(b":") {
                        key = &json[range.clone()];
                        return Some(Token { kind: Kind::Key, range, key: "", depth });
                    }
                    return Some(Token { kind: Kind::String, range, key, depth });
                }
                b'-' | b'0'..=b'9' => {
                    let is_in_number = |byte: &&u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
                    position += bytes[position..].iter().take_while(is_in_number).count();
                    return Some(Token { kind: Kind::Number, range: start..position, key, depth });
                }
                _ => {}
            }
        }
    })
}

fn closing_quote(bytes: &[u8], mut position: usize) -> usize {
    while let Some(distance) = bytes.get(position..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        position += distance;
        if bytes[position] == b'"' {
            return position;
        }
        position += 2;
    }
    bytes.len()
}
