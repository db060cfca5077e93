//! Secrets, which are credentials that a Run can use but cannot read. The Run sees only a placeholder. The
//! credential broker in `egress` replaces it with the value in requests that are within the secret's scope.
//! This file has the types and validates each part of a secret.

use std::collections::BTreeSet;
use std::fmt;

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

use super::{Host, Rule, clip, random_id};

pub const MAX_SECRET_BYTES: usize = 8 << 10;
const MIN_BROKERED_BYTES: usize = 12;
/// A value of this length is neither a single word nor a number that a Run could guess.
const MIN_UNGUESSABLE_BYTES: usize = 20;
const MIN_DISTINCT_BYTES: usize = 5;
/// A value of this length does not occur in a response by chance, even if it is repetitive.
const MIN_REPETITIVE_BYTES: usize = 256;

/// The headers that can carry any secret. Servers expect credentials in these headers, so they do not store
/// or echo them.
const CREDENTIAL_HEADERS: [&str; 7] =
    ["authorization", "api-key", "apikey", "private-token", "x-api-key", "x-auth-token", "x-goog-api-key"];
/// These headers route or delimit a request, so a secret's scope may not name them.
const TRANSPORT_HEADERS: [&str; 7] =
    ["connection", "content-length", "host", "te", "trailer", "transfer-encoding", "upgrade"];
/// The authentication schemes that may precede a secret in a header. The list is fixed, because a Run that
/// could choose the scheme could use it as padding, to make a server's truncated echo of the header end
/// inside the secret.
const SCHEMES: [&str; 9] = ["api-key", "apikey", "basic", "bearer", "bot", "key", "oauth", "ssws", "token"];
/// Marks the place of the secret in a header's template.
pub const TEMPLATE_SLOT: &str = "{}";

/// Everything about one of a Run's secrets except its value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Secret {
    pub name: String,
    /// The random text that the Run sees instead of the value.
    pub placeholder: String,
    pub scope: SecretScope,
    /// Whether the caller supplied the value. Otherwise the value comes from the operator's config.
    #[serde(rename = "is_callers")]
    pub is_caller_supplied: bool,
}

impl Secret {
    pub fn new(name: String, scope: SecretScope, is_caller_supplied: bool) -> Self {
        // The placeholder has only characters that need no escaping in a URL, a shell or a header.
        Self {
            name,
            placeholder: format!("sandboxd_placeholder_{}{}", random_id(), random_id()),
            scope,
            is_caller_supplied,
        }
    }
}

/// The value of a secret. It cannot be serialized or displayed, so it cannot end up in a record or a log by
/// mistake.
#[derive(Clone)]
pub struct SecretValue(String);

impl SecretValue {
    /// Validates a value, after trimming a byte-order mark and surrounding whitespace such as a file's last
    /// newline. The error never quotes the value.
    pub fn new(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if !(1..=MAX_SECRET_BYTES).contains(&text.len()) {
            Err(format!("its value has {} bytes; give 1 to {MAX_SECRET_BYTES}", text.len()))
        } else if text.contains(char::is_control) {
            Err("its value has a line break or a control character, which no header can carry".into())
        } else {
            Ok(Self(text.into()))
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Returns the part that must be hidden from a Run. That is the whole value, or only `TOKEN` if the value
    /// has the form `Bearer TOKEN`.
    pub fn without_scheme(&self) -> &str {
        split_scheme(&self.0).map_or(&self.0, |(_, credential)| credential)
    }

    /// Rejects a value that is too short or too simple for the broker to hide. Masking such a value would
    /// change ordinary text in responses, which would also show the Run what the value is.
    pub fn check_for_broker(self) -> Result<Self, String> {
        let bytes = self.without_scheme().as_bytes();
        let is_word = bytes[0].is_ascii_alphabetic() && bytes[1..].iter().all(u8::is_ascii_lowercase);
        let has_one_character_class =
            is_word || bytes.iter().all(u8::is_ascii_uppercase) || bytes.iter().all(u8::is_ascii_digit);
        let is_weak = bytes.len() < MIN_BROKERED_BYTES
            || (bytes.len() < MIN_UNGUESSABLE_BYTES && has_one_character_class)
            || (bytes.len() < MIN_REPETITIVE_BYTES && BTreeSet::from_iter(bytes).len() < MIN_DISTINCT_BYTES);
        if is_weak {
            return Err(format!(
                "its value is too short or too simple to tell apart from ordinary text in a response; use a random one \
                 of at least {MIN_BROKERED_BYTES} bytes, or {MIN_UNGUESSABLE_BYTES} if it has only digits or letters of \
                 one case"
            ));
        }
        Ok(self)
    }

    /// Returns whether the value is so random that it can appear in a response only if the server echoed it.
    pub fn looks_random(&self) -> bool {
        let bytes = self.without_scheme().as_bytes();
        bytes.len() >= MIN_UNGUESSABLE_BYTES
            && bytes.iter().any(u8::is_ascii_digit)
            && bytes.iter().any(u8::is_ascii_alphabetic)
    }
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}

/// The requests that may carry a secret. An empty `methods` or `paths` allows every method or path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SecretScope {
    pub hosts: Vec<Rule>,
    pub methods: Vec<String>,
    pub paths: Vec<String>,
    /// The headers that can carry the secret in addition to the built-in ones, in the form that
    /// [`parse_secret_header`] returns.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<String>,
}

impl SecretScope {
    /// Returns whether the secret may be sent to this host and port.
    pub fn is_bound_to(&self, host: &Host, port: u16) -> bool {
        self.hosts.iter().any(|rule| rule.is_bound_to(host, port))
    }

    /// Returns whether the header `name`, which must be in lower case, may carry the secret.
    pub fn has_header(&self, name: &str) -> bool {
        CREDENTIAL_HEADERS.contains(&name)
            || self.headers.iter().any(|entry| entry.split(':').next() == Some(name))
    }

    /// Returns the templates that the secret's owner has given for the value of the header `name`.
    pub fn templates(&self, name: &str) -> impl Iterator<Item = &str> {
        self.headers.iter().filter_map(move |entry| entry.strip_prefix(name)?.strip_prefix(": "))
    }

    /// Returns whether the scope allows only certain methods or paths.
    pub fn restricts_requests(&self) -> bool {
        !(self.methods.is_empty() && self.paths.is_empty())
    }

    /// Returns whether a request with this method and path may carry the secret. `path` must not include the
    /// query.
    pub fn permits(&self, method: &str, path: &str) -> bool {
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(path == pattern, |start| path.starts_with(start))
        };
        (self.methods.is_empty() || self.methods.iter().any(|allowed| allowed == method))
            && (self.paths.is_empty() || (self.paths.iter().any(matches) && !may_have_parent_segment(path)))
    }
}

/// Splits a text such as "Bearer TOKEN" if it begins with a known authentication scheme.
pub fn split_scheme(text: &str) -> Option<(&str, &str)> {
    let (scheme, credential) = text.split_once(' ')?;
    let is_known = SCHEMES.iter().any(|known| known.eq_ignore_ascii_case(scheme));
    is_known.then_some((scheme, credential.trim_start_matches(' ')))
}

/// Returns whether any server could read a `..` segment in `path`. Servers differ in what they
/// percent-decode, and in how many times they do so.
fn may_have_parent_segment(path: &str) -> bool {
    let decode = |bytes: &[u8]| percent_decode(bytes).collect::<Vec<_>>();
    let decoded = decode(&decode(path.as_bytes()));
    decoded != decode(&decoded)
        || decoded.split(|byte| b"/\\".contains(byte)).any(|segment| segment.starts_with(b".."))
}

pub fn parse_secret_name(text: &str) -> Result<String, String> {
    let is_valid = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match is_valid && (1..=128).contains(&text.len()) && !text.starts_with(|c: char| c.is_ascii_digit()) {
        true => Ok(text.into()),
        // The error does not quote the text, which may be a secret's value that was put in the wrong place.
        false => {
            Err("a secret's name is that of its environment variable: 1 to 128 letters, digits and `_`, with no digit first"
                .into())
        }
    }
}

pub fn parse_secret_host(text: &str) -> Result<Rule, String> {
    let too_wide = || format!("\"{}\" is too wide for a secret; name its hosts", clip(text, 100));
    Some(Rule::for_secret(text)?).filter(Rule::can_bind_a_secret).ok_or_else(too_wide)
}

/// Parses `NAME` or `NAME: TEMPLATE`, and returns it with the name in lower case. The error does not quote
/// the text, which may have a real credential where [`TEMPLATE_SLOT`] should be.
pub fn parse_secret_header(text: &str) -> Result<String, String> {
    let (name, template) =
        text.split_once(':').map_or((text, None), |(name, rest)| (name, Some(rest.trim())));
    let name = name.trim().to_ascii_lowercase();
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_name || !(1..=64).contains(&name.len()) {
        return Err(
            "a header's name is 1 to 64 letters, digits, `-`, `_` and `.`, as in X-Service-Key".into()
        );
    } else if TRANSPORT_HEADERS.contains(&&name[..]) {
        return Err(format!("the header {name} is part of HTTP itself, and cannot carry a secret"));
    }
    let Some(template) = template else { return Ok(name) };
    let is_printable = template.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
    match is_printable && template.len() <= 256 && template.matches(TEMPLATE_SLOT).count() == 1 {
        true => Ok(format!("{name}: {template}")),
        false => Err(format!(
            "a header's template is up to 256 ASCII characters with one {TEMPLATE_SLOT} for the secret, as in \
             \"Cookie: session={TEMPLATE_SLOT}\""
        )),
    }
}

pub fn parse_method(text: &str) -> Result<String, String> {
    let method = text.trim().to_ascii_uppercase();
    match (1..=32).contains(&method.len())
        && method.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-')
    {
        true => Ok(method),
        false => Err(format!("\"{}\" is not an HTTP method; write one such as GET", clip(text, 40))),
    }
}

pub fn parse_path_pattern(text: &str) -> Result<String, String> {
    let pattern = text.trim();
    let start = pattern.strip_suffix('*').unwrap_or(pattern);
    let is_plain = start.bytes().all(|byte| byte.is_ascii_graphic() && !b"*?#".contains(&byte));
    match start.starts_with('/') && start.len() <= 1024 && is_plain && !may_have_parent_segment(start) {
        true => Ok(pattern.into()),
        false => Err(format!(
            "\"{}\" is not a path; write /v1/items, or /v1/items/* for every path with that prefix",
            clip(text, 100)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_parent_leaves_a_path_rule() {
        let scope = SecretScope {
            paths: vec!["/repos/mine/*".into(), "/user".into()],
            methods: vec!["GET".into()],
            ..Default::default()
        };
        for path in ["/repos/mine/a", "/repos/mine/@scope%2fname", "/repos/mine/compare/a..b", "/user"] {
            assert!(scope.permits("GET", path) && !scope.permits("POST", path), "{path}");
        }
        let traversals =
            ["../x", "%2e%2E/x", ".%2e%2fx", "%252e%252e/x", "%25252e%25252e/x", "..;/x", "a\\..\\..\\x"];
        for path in traversals
            .map(|rest| format!("/repos/mine/{rest}"))
            .into_iter()
            .chain(["/users".into(), "/repos/mines".into()])
        {
            assert!(!scope.permits("GET", &path), "{path}");
        }
    }

    #[test]
    fn a_value_is_neither_shown_nor_quoted() {
        assert_eq!(format!("{:?}", SecretValue::new("hunter2\r\n").unwrap()), "(secret)");
        assert!(!SecretValue::new("hunter2\nx").unwrap_err().contains("hunter2"));
        assert!(SecretValue::new(&"x".repeat(MAX_SECRET_BYTES)).is_ok());
        assert!(
            SecretValue::new(&"x".repeat(MAX_SECRET_BYTES + 1)).is_err() && SecretValue::new("\n").is_err()
        );
    }
}
