//! Parses single values of the config file, and reports where a bad one is.
//!
//! The modules for the tables call [`read`], [`read_optional`] or [`read_list`] with a parser such as
//! [`number`], [`size`] or [`duration`]. A parser takes the text of a value, and its error says how to
//! correct the value.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use nix::unistd::{Group, User};
use toml::{Spanned, Value};

use sandboxd_model::limits::Bounds;
use sandboxd_model::units::{parse_duration, parse_size};
use sandboxd_model::{self as model, Environment};

/// A TOML value that has not been validated yet, with its position in the file.
pub type RawValue = Spanned<Value>;

/// An error in the config file.
pub struct ConfigError {
    /// The byte offset of the error in the file.
    pub offset: usize,
    pub message: String,
}

/// A setting's default, and the most that a request may ask for instead.
pub struct DefaultAndMax<T> {
    pub default: T,
    pub max: T,
}

impl ConfigError {
    /// Converts an error from the TOML parser. `other_keys` are valid keys of the same table that serde does
    /// not know about, and may be suggested in place of a misspelt key.
    pub fn from_toml(error: &toml::de::Error, other_keys: &[&str]) -> Self {
        let message = error.message().trim();
        Self {
            offset: error.span().map_or(0, |span| span.start),
            message: suggest_key(message, other_keys).unwrap_or_else(|| redact_value(message)),
        }
    }

    /// Returns an error about `key` that points at `value`.
    pub fn at<T>(value: &Spanned<T>, key: &str, message: impl std::fmt::Display) -> Self {
        Self { offset: value.span().start, message: format!("{key}: {message}") }
    }
}

/// Returns the number of the line that contains the byte at `offset`. The first line is number 1.
pub fn line_at(file: &[u8], offset: usize) -> usize {
    1 + file.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

/// Passes a string or a number to `parse` as text, so that `cpus = 2` and `cpus = "2"` mean the same.
pub fn read<T>(
    raw: &RawValue,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, ConfigError> {
    let parsed = match raw.get_ref() {
        Value::String(text) => parse(text),
        Value::Integer(number) => parse(&number.to_string()),
        Value::Float(number) => parse(&number.to_string()),
        other => Err(format!("expected a string or a number, but found a TOML {}", other.type_str())),
    };
    parsed.map_err(|message| ConfigError::at(raw, key, message))
}

/// Like [`read`], for a key that may be absent.
pub fn read_optional<T>(
    raw: &Option<RawValue>,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, ConfigError> {
    raw.as_ref().map(|raw| read(raw, key, parse)).transpose()
}

/// Like [`read`], for each item of a list.
pub fn read_list<T>(
    items: &[RawValue],
    key: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, ConfigError> {
    items.iter().map(|raw| read(raw, key, &parse)).collect()
}

/// Reads a default and its maximum. If the operator has set only one of the two and it conflicts with the
/// other's built-in value, both get the operator's value.
pub fn read_default_and_max<T: PartialOrd + Copy>(
    key: &str,
    [raw_default, raw_max]: [&Option<RawValue>; 2],
    parse: fn(&str, &Bounds<T>) -> Result<T, String>,
    bounds: &Bounds<T>,
    [built_in_default, built_in_max]: [T; 2],
) -> Result<DefaultAndMax<T>, ConfigError> {
    let default = read_optional(raw_default, key, |text| parse(text, bounds))?.unwrap_or(built_in_default);
    let max = read_optional(raw_max, key, |text| parse(text, bounds))?.unwrap_or(built_in_max);
    match (raw_default, raw_max) {
        _ if default <= max => Ok(DefaultAndMax { default, max }),
        (None, _) => Ok(DefaultAndMax { default: max, max }),
        (_, None) => Ok(DefaultAndMax { default, max: default }),
        (Some(raw), Some(_)) => {
            let (default, max) = ((bounds.show)(default), (bounds.show)(max));
            Err(ConfigError::at(
                raw,
                key,
                format!("{default} is above its max of {max}; lower it or raise the max"),
            ))
        }
    }
}

/// Parses free text. NUL is refused, and CRLF becomes LF.
pub fn text(text: &str) -> Result<String, String> {
    match text.contains('\0') {
        true => Err("it has a NUL in it; remove that".to_owned()),
        false => Ok(text.replace("\r\n", "\n")),
    }
}

/// Reads the file at the path `text`, and parses its contents. An error is prefixed with the path.
pub fn file<T>(text: &str, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Result<(PathBuf, T), String> {
    let path = model::parse_absolute_path(text)?;
    // Reading a named pipe would block the daemon.
    let read =
        || if path.metadata()?.is_file() { fs::read(&path) } else { Err(io::Error::other("not a file")) };
    match read().map_err(|error| error.to_string()).and_then(|bytes| parse(&bytes)) {
        Ok(parsed) => Ok((path, parsed)),
        Err(problem) => Err(format!("{}: {problem}", path.display())),
    }
}

pub fn variable_name(name: &str) -> Result<String, String> {
    match name.is_empty() || name.contains(['=', '\0']) {
        true => Err(format!("{name:?} cannot be the name of a variable")),
        false => Ok(name.into()),
    }
}

pub fn environment(table: &BTreeMap<String, RawValue>) -> Result<Environment, ConfigError> {
    table
        .iter()
        .map(|(name, raw)| read(raw, "env", |value| Ok((variable_name(name)?, text(value)?))))
        .collect()
}

/// Validates the name of a profile or an MCP entry. A valid name is safe to use as a file name.
pub fn table_name(name: &Spanned<String>, key: &str) -> Result<String, ConfigError> {
    let (text, allowed) = (name.get_ref(), |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c));
    match (1..=64).contains(&text.len()) && text.chars().all(allowed) && !text.starts_with('.') {
        true => Ok(text.clone()),
        false => Err(ConfigError::at(
            name,
            key,
            "a name is 1 to 64 letters, digits, `-`, `_` or `.`, with no dot first",
        )),
    }
}

pub fn number<T: std::str::FromStr + PartialOrd + Copy>(text: &str, bounds: &Bounds<T>) -> Result<T, String> {
    bounds.check(text.trim().parse().map_err(|_| bounds.out_of_range_message(text))?)
}

pub fn size(text: &str, bounds: &Bounds<u64>) -> Result<u64, String> {
    bounds.check(parse_size(text)?)
}

pub fn duration(text: &str, bounds: &Bounds<Duration>) -> Result<Duration, String> {
    bounds.check(parse_duration(text)?)
}

/// Parses a login name, a uid, or `uid:N`, which is how the API shows a local caller.
pub fn uid(text: &str) -> Result<u32, String> {
    let by_name = || User::from_name(text).ok().flatten().map(|user| user.uid.as_raw());
    let by_number = text.strip_prefix("uid:").unwrap_or(text).parse().ok();
    by_number.or_else(by_name).ok_or_else(|| format!("there is no user {text:?} on this host"))
}

pub fn address(text: &str) -> Result<std::net::SocketAddr, String> {
    text.trim().parse().map_err(|_| "write an address and a port, such as 127.0.0.1:7443".into())
}

pub fn gid(text: &str) -> Result<u32, String> {
    let by_name = || Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
    text.parse().ok().or_else(by_name).ok_or_else(|| format!("there is no group {text:?} on this host"))
}

/// Removes the string that serde quotes in a type error. The string may be a secret, as in
/// `secrets.NAME = "VALUE"`.
fn redact_value(message: &str) -> String {
    match message.strip_prefix("invalid type: string \"").and_then(|rest| rest.rsplit_once("\", expected ")) {
        Some((_, expected)) => format!("invalid type: a string, expected {expected}"),
        None => message.into(),
    }
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`" to suggest the most similar valid key.
fn suggest_key(message: &str, other_keys: &[&str]) -> Option<String> {
    let (wrong, known) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected ")?;
    let nearest =
        model::closest_name(wrong, known.split('`').skip(1).step_by(2).chain(other_keys.iter().copied()))?;
    Some(format!("unknown key `{}`; did you mean `{nearest}`?", model::Escaped(wrong)))
}
