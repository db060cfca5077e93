//! A credential that a Run can use but not read.

use std::fmt;

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

use super::{Host, Rule, clip, random_id};

pub const MAX_SECRET_BYTES: usize = 8 << 10;

/// All about a secret of a Run's but its value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Secret {
    pub name: String,
    pub placeholder: String,
    pub scope: SecretScope,
    /// The caller gave its value. Otherwise it is in the operator's config.
    pub is_callers: bool,
}

impl Secret {
    pub fn new(name: String, scope: SecretScope, is_callers: bool) -> Self {
        // Of characters that need no escaping in a URL, a shell or a header.
        Self {
            name,
            placeholder: format!("sandboxd_placeholder_{}{}", random_id(), random_id()),
            scope,
            is_callers,
        }
    }
}

/// It cannot be serialized or shown, so it cannot end up in a record or a log by mistake.
#[derive(Clone)]
pub struct SecretValue(String);

impl SecretValue {
    /// Drops the space around it, such as a file's last newline. An error never quotes it.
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
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}

/// The requests that may carry a secret. No methods, or no paths, means any.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SecretScope {
    pub hosts: Vec<Rule>,
    pub methods: Vec<String>,
    pub paths: Vec<String>,
}

impl SecretScope {
    pub fn binds(&self, host: &Host, port: u16) -> bool {
        self.hosts.iter().any(|rule| rule.binds(host, port))
    }

    pub fn is_narrowed(&self) -> bool {
        !(self.methods.is_empty() && self.paths.is_empty())
    }

    /// `path` has no query.
    pub fn permits(&self, method: &str, path: &str) -> bool {
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(path == pattern, |start| path.starts_with(start))
        };
        (self.methods.is_empty() || self.methods.iter().any(|allowed| allowed == method))
            && (self.paths.is_empty() || (self.paths.iter().any(matches) && !may_climb(path)))
    }
}

/// Whether some server could read a `..` in it. Servers differ in what they decode, and how often.
fn may_climb(path: &str) -> bool {
    let decode = |bytes: &[u8]| percent_decode(bytes).collect::<Vec<_>>();
    let decoded = decode(&decode(path.as_bytes()));
    decoded != decode(&decoded)
        || decoded.split(|byte| b"/\\".contains(byte)).any(|segment| segment.starts_with(b".."))
}

pub fn parse_secret_name(text: &str) -> Result<String, String> {
    let is_sound = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match is_sound && (1..=128).contains(&text.len()) && !text.starts_with(|c: char| c.is_ascii_digit()) {
        true => Ok(text.into()),
        // It is not quoted, because it may be a value that was put in the wrong place.
        false => {
            Err("a secret is named as its variable is: 1 to 128 letters, digits and `_`, with no digit first"
                .into())
        }
    }
}

pub fn parse_secret_host(text: &str) -> Result<Rule, String> {
    let too_wide = || format!("\"{}\" is too wide for a secret; name its hosts", clip(text, 100));
    Some(text.parse()?).filter(Rule::can_bind_a_secret).ok_or_else(too_wide)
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
    match start.starts_with('/') && start.len() <= 1024 && is_plain && !may_climb(start) {
        true => Ok(pattern.into()),
        false => Err(format!(
            "\"{}\" is not a path; write /v1/items, or /v1/items/* for all that begin so",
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
            hosts: vec![],
        };
        for path in ["/repos/mine/a", "/repos/mine/@scope%2fname", "/repos/mine/compare/a..b", "/user"] {
            assert!(scope.permits("GET", path) && !scope.permits("POST", path), "{path}");
        }
        let climbs =
            ["../x", "%2e%2E/x", ".%2e%2fx", "%252e%252e/x", "%25252e%25252e/x", "..;/x", "a\\..\\..\\x"];
        for path in climbs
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
