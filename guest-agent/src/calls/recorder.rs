//! Rewrites a session's `sh -c` script so that the shell reports its working directory and exported variables
//! as it exits. `command` installs the recorder, and saves the report in the session.
//!
//! An `EXIT` trap writes the report to a memfd. A script can replace that trap with `trap`, or replace the
//! shell with `exec`. So a script that contains either word also reports at each `exit`, at each `exec`, and
//! after its last line. Each report overwrites the previous one.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{MemfdFlags, memfd_create};

use super::session::{Report, State};

const MAX_REPORT_BYTES: u64 = 128 << 10;
/// The lowest descriptor number for the report file. It is far from the numbers that scripts choose for
/// themselves.
const FIRST_REPORT_FD: i32 = 731;

const SHELLS: [&str; 6] = ["ash", "bash", "dash", "ksh", "sh", "zsh"];
/// The commands that exist only inside a shell and whose purpose is to change its state.
const BUILTINS: [&str; 4] = [".", "cd", "export", "unset"];

/// The memfd to which one call's shell writes its report.
pub struct Recorder {
    file: File,
    may_set_trap: bool,
}

impl Recorder {
    /// Rewrites `argv` so that it reports its state, if it is a `sh -c` script or one of the [`BUILTINS`].
    /// Returns `None` for any other command.
    pub fn install(argv: &mut Vec<String>) -> io::Result<Option<Self>> {
        if argv.first().is_some_and(|program| BUILTINS.contains(&program.as_str())) {
            argv.splice(..0, ["/bin/sh", "-c", "\"$@\"", "sh"].map(String::from));
        }
        let Some(index) = script_index(argv) else { return Ok(None) };
        let file =
            rustix::io::fcntl_dupfd_cloexec(memfd_create("session", MemfdFlags::CLOEXEC)?, FIRST_REPORT_FD)?;
        let script = &mut argv[index];
        let may_set_trap = has_word(script, "trap");
        // The script refers to the file by path, because dash accepts only one digit after `>&`.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        // All of this goes on the script's first line, so that the line numbers in the shell's error messages
        // stay correct.
        let start = format!("{{ echo >|{path} || :; trap '{}' EXIT; }} 2>/dev/null", report("exit", &path));
        *script = match may_set_trap || has_word(script, "exec") {
            true => format!("{start}; {}", with_more_reports(script, &path)),
            false => format!("{start}; {script}"),
        };
        Ok(Some(Self { file: file.into(), may_set_trap }))
    }

    /// Reads the report, after the shell has exited.
    pub fn finish(self) -> Report {
        let mut text = Vec::new();
        match self.file.take(MAX_REPORT_BYTES).read_to_end(&mut text) {
            Ok(0) => Report::NothingRan,
            // The last report was made at an `exec`, and may be stale. A script continues after `exec >log`,
            // and if it has replaced the trap, it can then exit without another report.
            Ok(_) if text.starts_with(b"exec\0") && self.may_set_trap => Report::Missing,
            _ => parse(&text).map_or(Report::Missing, Report::Complete),
        }
    }
}

impl AsFd for Recorder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Returns the shell command that writes a report. A report consists of its trigger (`exit` or `exec`), the
/// directory and each variable, each followed by a NUL. One more NUL marks the report as complete.
fn report(trigger: &str, path: &str) -> String {
    let fields = format!(r#"printf "%s\0" {trigger} "$PWD" && command -p env -0 && printf "\0""#);
    format!("{{ set +x; {fields}; }} 2>/dev/null >|{path} || :")
}

/// Wraps `script` so that it also reports at each `exit`, at each `exec`, and at its end. The first two are
/// done with aliases. The script runs through `eval`, because an alias applies only to text that the shell
/// has not parsed yet.
fn with_more_reports(script: &str, path: &str) -> String {
    // This command substitution expands to nothing and preserves `$?`. It writes a report only if its parent
    // is the script's own shell and not a subshell. The fourth field of /proc/self/stat is the parent's pid.
    let expansion = |trigger| {
        format!(
            r#"$({{ set -- $?; \exec 3</proc/self/stat; (IFS=" " read -r _ _ _ parent _ <&3; [ "$parent" = $$ ]) && {}; }} 2>/dev/null; \exit "$1")"#,
            report(trigger, path)
        )
    };
    let (on_exit, on_exec) = (expansion("exit"), expansion("exec"));
    let aliases = format!(
        r#"[ -z "${{BASH_VERSION-}}" ] || shopt -s expand_aliases; alias exit='exit {on_exit}' exec='exec {on_exec}'"#
    );
    format!(r"{{ {aliases}; }} 2>/dev/null; eval '{}'; \exit {on_exit}", script.replace('\'', r"'\''"))
}

fn has_word(script: &str, word: &str) -> bool {
    script
        .split(|letter: char| letter.is_whitespace() || ";&|(){}".contains(letter))
        .any(|found| found == word)
}

/// Returns the index of SCRIPT if `argv` has the form `sh [OPTIONS] -c SCRIPT ...`.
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

/// Parses a report. Returns `None` if it is incomplete or malformed.
fn parse(report: &[u8]) -> Option<State> {
    let mut fields = report.strip_suffix(b"\0\0")?.split(|byte| *byte == 0).skip(1);
    let directory = fields.next().filter(|directory| directory.starts_with(b"/"))?.to_vec();
    let variables = fields.filter_map(|field| {
        let (name, value) = field.split_at(field.iter().position(|byte| *byte == b'=')?);
        // These two variables describe the shell that has just exited, so they are not carried over.
        (name != b"_" && name != b"SHLVL").then(|| (name.to_vec(), value[1..].to_vec()))
    });
    Some(State { directory: Some(directory), env: Some(variables.collect()), is_outdated: false })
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
    fn only_a_whole_report_is_taken() {
        let state = parse(b"exit\0/a b\0X=1=\n2\0SHLVL=3\0\0").unwrap();
        assert_eq!(state.directory.unwrap(), b"/a b");
        assert_eq!(state.env.unwrap(), [(b"X".to_vec(), b"1=\n2".to_vec())].into());
        for broken in [&b"\n"[..], b"exit\0/a\0X=1\0", b"exit\0relative\0\0"] {
            assert_eq!(parse(broken), None);
        }
    }
}
