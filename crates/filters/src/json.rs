//! Scans the keys, strings and numbers of a JSON document. Each string is decoded first, so that an escape
//! hides nothing. The matches have positions in the document, and redacting them leaves it valid JSON.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::escapes::Decoding;
use super::findings::{Findings, placeholder};
use super::text::scan_value;
use super::tokens::{Kind, Token, tokens};
use sandboxd_model::{Filter, FilterAction, FilterActions};

/// A shorter string is also scanned as it stands, because some credentials consist of base64's characters.
const MIN_BINARY_BYTES: usize = 256;

/// Scans all of a valid JSON document, such as a tool's arguments.
pub fn scan_json(json: &str, filters: &FilterActions) -> Findings {
    collect(tokens(json), |token| scan_token(json, token, filters))
}

/// Scans a valid JSON-RPC message of MCP. Its id and binary data are left alone, but text that is encoded in
/// base64 is scanned. Cursors and their like are scanned only for hidden characters, which they never need.
pub fn scan_message(message: &str, filters: &FilterActions) -> Findings {
    let mut for_opaque = filters.clone();
    for_opaque.retain(|filter, _| *filter == Filter::HiddenUnicode);
    collect(tokens(message).filter(|token| !token.is_message_id()), |token| {
        if token.is_opaque_in_message() {
            return scan_token(message, token, &for_opaque);
        } else if !token.is_base64(message) {
            return scan_token(message, token, filters);
        }
        let findings = scan_base64(&message[token.range.clone()], filters);
        match findings.is_empty() && token.range.len() < MIN_BINARY_BYTES {
            true => scan_token(message, token, filters),
            false => findings,
        }
    })
}

/// Joins what `scan` finds in each token. It returns positions within the token.
fn collect<'a>(tokens: impl Iterator<Item = Token<'a>>, scan: impl Fn(&Token) -> Findings) -> Findings {
    let mut findings = Findings::default();
    for token in tokens {
        for mut found in scan(&token).matches {
            found.range = token.range.start + found.range.start..token.range.start + found.range.end;
            if token.kind == Kind::Key {
                // The number keeps two redacted keys of one object distinct.
                found.replacement =
                    Some(format!("{}#{}", placeholder(found.filter), findings.matches.len() + 1));
            } else if token.kind == Kind::Number {
                found.range = token.range.clone();
                found.replacement = Some(format!("\"{}\"", placeholder(found.filter)));
            }
            findings.matches.push(found);
        }
        if findings.is_incomplete() {
            break;
        }
    }
    findings
}

fn scan_token(json: &str, token: &Token, filters: &FilterActions) -> Findings {
    // A long key names nothing, and would be read again for each element of its array.
    let key = Some(token.key).filter(|key| key.len() <= 256).unwrap_or_default();
    let decoded_key = key.contains('\\').then(|| Decoding::Json.decode(key));
    let (key, text) = (decoded_key.as_deref().unwrap_or(key), &json[token.range.clone()]);
    if !text.contains('\\') {
        return scan_value(key, text, filters);
    }
    let mut findings = scan_value(key, &Decoding::Json.decode(text), filters);
    Decoding::Json.map_back(text, &mut findings.matches);
    findings
}

/// Scans the text that `encoded` holds, if it holds text. Each match covers all of `encoded`. The first one
/// of a filter that redacts replaces it with the encoding of the text without the matches of such filters.
fn scan_base64(encoded: &str, filters: &FilterActions) -> Findings {
    let decoded = BASE64_STANDARD.decode(encoded.replace('\\', "")).ok();
    let Some(text) = decoded.and_then(|bytes| String::from_utf8(bytes).ok()) else {
        return Findings::default();
    };
    let mut findings = scan_value("", &text, filters);
    let is_redacted = |filter: Filter| filters.get(&filter) == Some(&FilterAction::Redact);
    let mut replacement =
        (!findings.is_empty()).then(|| BASE64_STANDARD.encode(findings.redact(&text, is_redacted)));
    for found in &mut findings.matches {
        found.replacement = replacement.take_if(|_| is_redacted(found.filter));
        found.range = 0..encoded.len();
    }
    findings
}
