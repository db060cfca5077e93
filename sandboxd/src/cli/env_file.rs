//! Reads the files of `--env-file`, in the format of `docker run --env-file`.
//!
//! Such a file often holds credentials, and any line may be part of one. So a message gives a line's number,
//! and never its text, except for a name that is set in this process's environment.
//!
//! The file may come from the code that the Run confines. So the user is told which variables it copies from
//! the environment, and it cannot copy one that looks like a credential.

use std::fs::File;
use std::io::Read;

use super::credentials::is_credential;
use sandboxd_model::units::{MIB, format_size};

/// The size of the largest file. It is more than the daemon accepts for all of a call's variables.
const MAX_BYTES: u64 = 2 * MIB;

/// The contents of one file.
#[derive(Clone)]
pub struct EnvFile {
    /// The variables, in the order of their lines.
    pub variables: Vec<(String, String)>,
    /// What to tell the user about the file, once the whole command line has been accepted.
    pub notes: Vec<String>,
}

impl EnvFile {
    pub fn read(path: &str) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| format!("cannot read it: {error}"))? as u64 > MAX_BYTES {
            return Err(format!("it is larger than {}", format_size(MAX_BYTES)));
        }
        let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8")?;

        let (mut variables, mut copied, mut first_quoted) = (Vec::new(), Vec::new(), None);
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let variable = parse_line(line).map_err(|problem| format!("line {number} {problem}"))?;
            let Some((name, value)) = variable else { continue };
            let is_copied = !line.contains('=');
            if is_copied && is_credential(&name, &value) {
                return Err(format!(
                    "line {number} would copy {name} from your environment, and it looks like a credential; \
                     remove the line, and pass --secret {name}@HOST, or --env {name} to let the Run read it"
                ));
            } else if is_copied {
                copied.push(name.clone());
            } else if is_quoted(&value) {
                first_quoted.get_or_insert(number);
            }
            variables.push((name, value));
        }
        let mut notes = Vec::new();
        if let Some(number) = first_quoted {
            notes.push(format!("{path}, line {number}: as in Docker, quotes are part of the value"));
        }
        if !copied.is_empty() {
            notes.push(format!("{path} copies these from your environment: {}", copied.join(", ")));
        }
        Ok(Self { variables, notes })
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
