//! Validation of single request fields, and the paging fields, which the gate and the API share. Each error
//! names the field and says how to correct it.

use bytes::Bytes;

use sandboxd_model::limits::Bounds;
use sandboxd_model::units::format_size;
use sandboxd_model::{Caller, Environment, Error, Labels, Reason, Result, clip};

/// The kernel's limit on the length of one argument or variable, not counting its NUL.
const MAX_STRING_BYTES: usize = (128 << 10) - 1;
/// The limit on all of the variables that a caller gives to a Run or to an MCP server.
pub(super) const MAX_ENV_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 256;
const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

/// Checks `value` against `bounds`, which apply to every caller, and then against the profile's `max`, which
/// does not apply to an admin.
pub fn within_max<T: PartialOrd + Copy>(
    field: &str,
    value: T,
    bounds: &Bounds<T>,
    max: T,
    caller: &Caller,
) -> Result<T> {
    bounds.check(value).map_err(|problem| Error::invalid(field, problem))?;
    if value > max && !caller.is_admin {
        let (value, max) = ((bounds.show)(value), (bounds.show)(max));
        let problem =
            format!("{value} is above the profile's max of {max}; ask for less, or use another profile");
        return Err(Error::for_field(Reason::AboveProfileMax, field, problem));
    }
    Ok(value)
}

fn text(field: &str, text: &str, max_bytes: usize, advice: &str) -> Result<()> {
    match text.find('\0') {
        Some(at) => Err(Error::invalid(
            field,
            format!("it has a NUL at byte {at}, which Linux cannot pass; {advice}"),
        )),
        None if text.len() > max_bytes => Err(Error::invalid(
            field,
            format!("it has {} bytes, and the limit is {max_bytes}; {advice}", text.len()),
        )),
        None => Ok(()),
    }
}

pub fn argument(field: &str, argument: &str) -> Result<()> {
    text(field, argument, MAX_STRING_BYTES, "send such data on stdin or in a file")
}

pub fn path(field: &str, path: &str) -> Result<()> {
    text(field, path, libc::PATH_MAX as usize - 1, "give another path")
}

pub fn name(field: &str, name: &str) -> Result<()> {
    text(field, name, MAX_NAME_BYTES, "give another name")
}

pub fn labels(field: &str, labels: &Labels, max: usize) -> Result<()> {
    if labels.len() > max {
        return Err(Error::invalid(field, format!("there can be {max}; drop some")));
    }
    for (key, value) in labels {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
        if !(1..=128).contains(&key.len()) || !key.chars().all(allowed) {
            let problem =
                format!("\"{}\" cannot be a key; use 1 to 128 letters, digits and `-_./`", clip(key, 60));
            return Err(Error::invalid(field, problem));
        }
        name(&format!("{field}[{key}]"), value)?;
    }
    Ok(())
}

pub fn environment(field: &str, env: &Environment) -> Result<()> {
    env.iter().try_for_each(|(name, value)| {
        let shown = clip(name, 60);
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(Error::invalid(
                field,
                format!("\"{shown}\" cannot be a name; give one with no `=` or NUL"),
            ));
        }
        argument(&format!("{field}[{shown}]"), &format!("{name}={value}"))
    })
}

/// Returns the space that these arguments and variables take on a new program's stack. Each string also needs
/// a NUL and an 8-byte pointer.
pub fn stack_bytes<'a>(argv: &'a [String], env: impl IntoIterator<Item = (&'a String, &'a String)>) -> usize {
    let variables = env.into_iter().map(|(name, value)| name.len() + 1 + value.len());
    argv.iter().map(String::len).chain(variables).map(|length| length + 9).sum()
}

pub fn total_size(field: &str, bytes: usize, max_bytes: usize) -> Result<()> {
    if bytes > max_bytes {
        let limit = format_size(max_bytes as u64);
        let problem = format!(
            "it comes to {bytes} bytes, and the limit is {limit}; send large data on stdin or in a file"
        );
        return Err(Error::invalid(field, problem));
    }
    Ok(())
}

/// The paging fields of a request. A token is a position in the listing, in hex. It is opaque to clients.
pub struct Paging {
    pub size: i32,
    pub token: String,
}

impl Paging {
    pub fn size(&self) -> Result<usize> {
        match usize::try_from(self.size) {
            Ok(0) => Ok(DEFAULT_PAGE_SIZE),
            Ok(size) => Ok(size.min(MAX_PAGE_SIZE)),
            Err(_) => Err(Error::invalid("page_size", "it is negative; leave it out for the default")),
        }
    }

    pub fn token_for(position: &[u8]) -> String {
        position.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Returns the bytes that the token encodes. They are empty for the first page.
    pub fn decode_token(&self) -> Result<Bytes> {
        let byte = |at| u8::from_str_radix(self.token.get(at..at + 2)?, 16).ok();
        (0..self.token.len()).step_by(2).map(byte).collect::<Option<_>>().ok_or_else(bad_token)
    }

    /// Decodes the token of a listing whose positions are sequence numbers. The first page starts at 0.
    pub fn position(&self) -> Result<i64> {
        match &self.decode_token()?[..] {
            [] => Ok(0),
            bytes => bytes.try_into().map(i64::from_be_bytes).map_err(|_| bad_token()),
        }
    }
}

fn bad_token() -> Error {
    Error::invalid("page_token", "it did not come from this listing; pass next_page_token as it was returned")
}
