//! Shell sessions: the directory and exported variables that one call leaves to the next.
//!
//! No shell stays alive between calls, so each keeps its own cgroup, timeout and ending. Instead, a trap is
//! put in front of a `sh -c` script, and it writes the shell's state to a memory file on exit.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{MemfdFlags, memfd_create};

pub const MAX_SESSIONS: usize = 256;
const MAX_STATE_BYTES: u64 = 128 << 10;
/// Far from the numbers that scripts pick for themselves.
const FIRST_STATE_FD: i32 = 731;

const SHELLS: [&str; 6] = ["ash", "bash", "dash", "ksh", "sh", "zsh"];
/// Commands that exist only inside a shell and are there to change its state.
const BUILTINS: [&str; 4] = [".", "cd", "export", "unset"];

pub type Environment = BTreeMap<Vec<u8>, Vec<u8>>;

/// A name and a uid: what one user exports must not steer another's calls.
pub type SessionKey = (String, u32);

#[derive(Clone, Default, Debug, PartialEq)]
pub struct State {
    pub directory: Option<Vec<u8>>,
    pub env: Option<Environment>,
}

#[derive(Default)]
pub struct Sessions(RefCell<HashMap<SessionKey, State>>);

impl Sessions {
    /// Returns a session's state, or nothing if it is new and there is no room for it.
    pub fn open(&self, key: &SessionKey) -> Option<State> {
        let mut sessions = self.0.borrow_mut();
        (sessions.len() < MAX_SESSIONS || sessions.contains_key(key))
            .then(|| sessions.entry(key.clone()).or_default().clone())
    }

    /// A shell that ran no trap, because it was replaced or set one of its own, changes nothing.
    pub fn save(&self, key: SessionKey, recorder: Recorder) {
        let mut dump = Vec::new();
        if recorder.0.take(MAX_STATE_BYTES).read_to_end(&mut dump).is_ok()
            && let Some(state) = parse(&dump)
        {
            self.0.borrow_mut().insert(key, state);
        }
    }

    pub fn forget_directory(&self, key: SessionKey) {
        self.0.borrow_mut().entry(key).and_modify(|state| state.directory = None);
    }
}

/// The file to which a shell writes its state.
pub struct Recorder(File);

impl Recorder {
    /// Rewrites `argv` so that it records its state, if it is a shell script or a builtin.
    pub fn install(argv: &mut Vec<String>) -> io::Result<Option<Self>> {
        if argv.first().is_some_and(|program| BUILTINS.contains(&program.as_str())) {
            argv.splice(..0, ["/bin/sh", "-c", "\"$@\"", "sh"].map(String::from));
        }
        let Some(script) = script_index(argv) else { return Ok(None) };
        let file =
            rustix::io::fcntl_dupfd_cloexec(memfd_create("session", MemfdFlags::CLOEXEC)?, FIRST_STATE_FD)?;
        // On the script's first line, so that the line numbers in its errors stay true. By path, because
        // dash takes only one digit after `>&`. The last NUL shows that the dump is whole.
        let dump = r#"set +x; printf "%s\0" "$PWD" && command -p env -0 && printf "\0""#;
        let trap =
            format!("trap '{{ {dump}; }} 2>/dev/null >|/proc/self/fd/{} || :' EXIT; ", file.as_raw_fd());
        argv[script].insert_str(0, &trap);
        Ok(Some(Self(file.into())))
    }
}

impl AsFd for Recorder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Where the script is in `sh [OPTIONS] -c SCRIPT ...`.
fn script_index(argv: &[String]) -> Option<usize> {
    argv.first()?.rsplit('/').next().filter(|name| SHELLS.contains(name))?;
    let (mut index, mut has_script) = (1, false);
    while let Some(option) = argv.get(index)?.strip_prefix(['-', '+']) {
        index += 1;
        if option == "-" {
            break;
        } else if !option.starts_with('-') {
            has_script |= option.contains('c');
            index += option.matches(['o', 'O']).count();
        }
    }
    (has_script && index < argv.len()).then_some(index)
}

fn parse(dump: &[u8]) -> Option<State> {
    let mut fields = dump.strip_suffix(b"\0\0")?.split(|byte| *byte == 0);
    let directory = fields.next().filter(|directory| directory.starts_with(b"/"))?.to_vec();
    let variables = fields.filter_map(|field| {
        let (name, value) = field.split_at(field.iter().position(|byte| *byte == b'=')?);
        // These two describe the shell that has just exited.
        (name != b"_" && name != b"SHLVL").then(|| (name.to_vec(), value[1..].to_vec()))
    });
    Some(State { directory: Some(directory), env: Some(variables.collect()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_is_found_behind_any_options() {
        let index = |line: &str| script_index(&line.split(' ').map(String::from).collect::<Vec<_>>());
        assert_eq!(index("sh -c x"), Some(2));
        assert_eq!(index("/bin/bash -lc x name"), Some(2));
        assert_eq!(index("bash --norc -euo pipefail -c -- x"), Some(6));
        for other in ["python3 -c x", "bash script.sh -c x", "bash --norc x", "sh -c", "sh -c --", "sh"] {
            assert_eq!(index(other), None, "{other}");
        }
    }

    #[test]
    fn only_a_whole_dump_is_taken() {
        let state = parse(b"/a b\0X=1=\n2\0SHLVL=3\0\0").unwrap();
        assert_eq!(state.directory.unwrap(), b"/a b");
        assert_eq!(state.env.unwrap(), [(b"X".to_vec(), b"1=\n2".to_vec())].into());
        for broken in [&b""[..], b"/a\0X=1\0", b"relative\0\0"] {
            assert_eq!(parse(broken), None);
        }
    }
}
