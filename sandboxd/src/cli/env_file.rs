//! Reads the files of `--env-file`, in the format of `docker run --env-file`.
//!
//! Such a file often holds credentials, and any line may be part of one. So a message gives a line's number,
//! and never its text.

use std::fs::File;
use std::io::Read;

use super::print_notice;
use sandboxd_model::units::{MIB, format_size};

/// The size of the largest file. It is more than the daemon accepts for all of a call's variables.
const MAX_BYTES: u64 = 2 * MIB;

/// The variables of one file, in the order of its lines.
#[derive(Clone)]
pub struct EnvFile(pub Vec<(String, String)>);

impl EnvFile {
    /// Reads the file at `path`, and warns once if it has a value in quotes.
    pub fn read(path: &str) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > MAX_BYTES {
            return Err(format!("it is larger than {}", format_size(MAX_BYTES)));
        }
        let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8")?;

        let (mut variables, mut first_quoted) = (Vec::new(), None);
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let variable = parse_line(line).map_err(|problem| format!("line {number} {problem}"))?;
            if variable.as_ref().is_some_and(|(_, value)| line.contains('=') && is_quoted(value)) {
                first_quoted.get_or_insert(number);
            }
            variables.extend(variable);
        }
        if let Some(number) = first_quoted {
            print_notice(&format!("note: {path}, line {number}: as in Docker, quotes are part of the value"));
        }
        Ok(Self(variables))
    }
}

/// Returns the variable that a line sets, if any. A bare name takes its value from this process's
/// environment, and is left out if it is not set there.
fn parse_line(line: &str) -> Result<Option<(String, String)>, &'static str> {
    let line = line.trim_start();
    let (name, value) = line.split_once('=').map_or((line, None), |(name, value)| (name, Some(value)));
    if line.contains('\0') {
        Err("has a NUL byte; save the file as UTF-8")
    } else if line.contains('\r') {
        Err("has a carriage return inside it; end each line with LF or CRLF")
    } else if line.is_empty() || line.starts_with('#') {
        Ok(None)
    } else if name.is_empty() {
        Err("has no name before its `=`")
    } else if name.starts_with("export ") {
        Err("starts with `export`; write only NAME=VALUE")
    } else if name.contains(char::is_whitespace) {
        Err("has a space in or after its name; write NAME=VALUE, all on one line")
    } else {
        Ok(value.map(String::from).or_else(|| std::env::var(name).ok()).map(|value| (name.into(), value)))
    }
}

fn is_quoted(value: &str) -> bool {
    matches!(value.trim().as_bytes(), [b'"', .., b'"'] | [b'\'', .., b'\''])
}
