//! Reads single values of the config file, and says where a bad one is.

use std::time::Duration;

use nix::unistd::{Group, User};
use toml::{Spanned, Value};

use crate::model::limits::Bounds;
use crate::model::units::{parse_duration, parse_size};

/// A value that has not been checked yet.
pub type Raw = Spanned<Value>;

pub struct Problem {
    /// Where in the file.
    pub offset: usize,
    pub message: String,
}

impl Problem {
    pub fn at<T>(value: &Spanned<T>, key: &str, message: impl std::fmt::Display) -> Self {
        Self { offset: value.span().start, message: format!("{key}: {message}") }
    }
}

/// Parses the text of a value, so that `cpus = 2` and `cpus = "2"` are the same.
pub fn read<T>(raw: &Raw, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Problem> {
    let parsed = match raw.get_ref() {
        Value::String(text) => parse(text),
        Value::Integer(number) => parse(&number.to_string()),
        Value::Float(number) => parse(&number.to_string()),
        other => Err(format!("expected a string or a number, but found a TOML {}", other.type_str())),
    };
    parsed.map_err(|message| Problem::at(raw, key, message))
}

pub fn optional<T>(
    raw: &Option<Raw>,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Problem> {
    raw.as_ref().map(|raw| read(raw, key, parse)).transpose()
}

pub fn each<T>(
    raws: &[Raw],
    key: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, Problem> {
    raws.iter().map(|raw| read(raw, key, &parse)).collect()
}

pub fn number<T: std::str::FromStr + PartialOrd + Copy>(text: &str, bounds: &Bounds<T>) -> Result<T, String> {
    bounds.check(text.trim().parse().map_err(|_| bounds.refuse(text))?)
}

pub fn size(text: &str, bounds: &Bounds<u64>) -> Result<u64, String> {
    bounds.check(parse_size(text)?)
}

pub fn duration(text: &str, bounds: &Bounds<Duration>) -> Result<Duration, String> {
    bounds.check(parse_duration(text)?)
}

/// A name, a number, or `uid:` and a number, as the API shows callers.
pub fn uid(text: &str) -> Result<u32, String> {
    let by_name = || User::from_name(text).ok().flatten().map(|user| user.uid.as_raw());
    let by_number = text.strip_prefix("uid:").unwrap_or(text).parse().ok();
    by_number.or_else(by_name).ok_or_else(|| format!("there is no user {text:?} on this host"))
}

pub fn gid(text: &str) -> Result<u32, String> {
    let by_name = || Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
    text.parse().ok().or_else(by_name).ok_or_else(|| format!("there is no group {text:?} on this host"))
}
