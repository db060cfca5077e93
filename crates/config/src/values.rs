//! Parses single values of the config file. The modules for the tables pass these parsers to the methods of
//! [`Table`]. A parser takes the text of a value, and its error says how to correct the value.

use std::time::Duration;

use nix::unistd::{Group, User};
use serde::de::DeserializeOwned;

use super::table::Table;
use sandboxd_model::Environment;
use sandboxd_model::limits::Bounds;
use sandboxd_model::units::{parse_duration, parse_size};

/// Parses free text. NUL is refused, and CRLF becomes LF.
pub fn text(text: &str) -> Result<String, String> {
    match text.contains('\0') {
        true => Err("it has a NUL in it; remove that".to_owned()),
        false => Ok(text.replace("\r\n", "\n")),
    }
}

/// Parses the name of a variant of an enum.
pub fn variant<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_value(text.into()).map_err(|error| error.to_string().replacen("variant", "value", 1))
}

pub fn variable_name(name: &str) -> Result<String, String> {
    match name.is_empty() || name.contains(['=', '\0']) {
        true => Err(format!("{name:?} cannot be the name of a variable")),
        false => Ok(name.into()),
    }
}

/// Reads the table `env` within `table`.
pub fn environment(table: &Table) -> Environment {
    let env = table.map("env");
    let read = |name| env.get(name, &|value| Ok((variable_name(name)?, text(value)?)));
    env.items.iter().filter_map(|item| read(item.name)).collect()
}

/// Validates the name of a profile or an MCP entry. A valid name is safe to use as a file name.
pub fn table_name(text: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    match (1..=64).contains(&text.len()) && text.chars().all(allowed) && !text.starts_with('.') {
        true => Ok(()),
        false => Err("a name is 1 to 64 letters, digits, `-`, `_` or `.`, with no dot first".into()),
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
