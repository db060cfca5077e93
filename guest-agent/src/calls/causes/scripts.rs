//! Explains why a script could not be executed: it has CRLF line endings, a byte order mark before its `#!`
//! line, or an interpreter that does not exist. The kernel reports these only as ENOENT or ENOEXEC.
//!
//! The agent sees that errno only for a call's own program. For a script that a shell or `env` failed to
//! start, it goes by the error message in the call's output.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sandboxd_proto::agent::{BadScript, ScriptFault};

use crate::rootfs::open_in_run;
use crate::users::User;

/// How much of a `#!` line the kernel reads.
const FIRST_LINE_BYTES: usize = 256;
const MARKED_SHEBANG: &str = "\u{feff}#!";
/// The starts of the texts that dash, bash and zsh print after the name of a script that they cannot execute.
const EXEC_ERRORS: [&str; 3] = ["not found", "cannot execute", "bad interpreter"];
/// How many error messages are followed up, counting from the end of the output.
const MAX_MESSAGES: usize = 8;
const MAX_NAME_BYTES: usize = 4096;

const READ: u32 = 0o4;
const EXECUTE: u32 = 0o1;

/// Finds and reads scripts as one call would.
pub struct Scripts<'a> {
    pub user: &'a User,
    pub workdir: &'a Path,
    /// The value of the call's `PATH`.
    pub search_path: &'a [u8],
}

impl Scripts<'_> {
    /// Returns what is wrong with the first line of the script that the command name `name` refers to.
    pub fn check(&self, name: &str) -> Option<BadScript> {
        let line = self.first_line(&self.find(name)?)?;
        if line.starts_with(MARKED_SHEBANG) {
            return Some(bad_script(ScriptFault::ByteOrderMark, name));
        }
        let mut words = line.strip_prefix("#!")?.split([' ', '\t']).filter(|word| !word.is_empty());
        if line.ends_with('\r') {
            return Some(bad_script(ScriptFault::Crlf, name));
        }
        let interpreter = words.next()?;
        let missing = if self.workdir.join(interpreter).try_exists().ok()? {
            // `#!/usr/bin/env NAME` looks for NAME in the call's `PATH`.
            let program = words.next().filter(|word| interpreter.ends_with("/env") && !word.starts_with('-'));
            program.filter(|program| self.find(program).is_none())?
        } else {
            interpreter
        };
        Some(BadScript { interpreter: missing.into(), ..bad_script(ScriptFault::MissingInterpreter, name) })
    }

    /// Looks for a script that made a call fail after its `program` had started. `output` is the end of the
    /// call's output.
    pub fn explain_failure(&self, program: &str, exit_code: i32, output: &str) -> Option<BadScript> {
        // `env` exits with 127 if it finds no interpreter, and a shell rejects the option in `#!/bin/sh
        // -e\r`.
        let suspects_program = exit_code == 127
            || output.contains("Illegal option -\r")
            || output.contains("\r: invalid option");
        let is_error = |line: &&str| {
            line.contains("No such file or directory") || EXEC_ERRORS.iter().any(|error| line.contains(error))
        };
        let mut messages = output.lines().rev().filter(is_error).take(MAX_MESSAGES);
        (suspects_program.then(|| self.check(program)).flatten())
            .or_else(|| messages.find_map(|message| self.explain_message(message)))
    }

    /// Interprets an error message, such as `sh: 1: ./build.sh: not found`.
    fn explain_message(&self, message: &str) -> Option<BadScript> {
        let fields: Vec<_> = message.split(": ").collect();
        let error = fields.iter().position(|field| EXEC_ERRORS.iter().any(|error| field.starts_with(error)));
        // Bash may put the interpreter between the script's name and the error.
        let names = error.map_or(&[][..], |index| {
            &fields[index.saturating_sub(if fields[index] == "bad interpreter" { 2 } else { 1 })..index]
        });
        if let Some(script) = names.iter().find_map(|name| self.check(name)) {
            return Some(script);
        }
        // A shell that cannot execute a file reads it as a shell script, and takes the BOM for part of a
        // command.
        if message.contains(&format!(": {MARKED_SHEBANG}")) {
            return Some(bad_script(ScriptFault::ByteOrderMark, fields[0]));
        }
        // These are the ways in which `env` and the shells quote a command name that ends in a carriage
        // return.
        let has_return = ["\\r':", "\\r’:", "\r':", "\r: not found", "^M: bad interpreter"];
        has_return.iter().any(|text| message.contains(text)).then(|| bad_script(ScriptFault::Crlf, ""))
    }

    /// Resolves a command name to the path of a regular file.
    fn find(&self, name: &str) -> Option<PathBuf> {
        let folders: &[u8] = if name.contains('/') { b"." } else { self.search_path };
        let mut paths = folders
            .split(|byte| *byte == b':')
            .map(|folder| self.workdir.join(OsStr::from_bytes(folder)).join(name));
        paths.find(|path| path.is_file())
    }

    /// Reads the first line of a file. The agent can read any file, so this checks that the call's user can.
    fn first_line(&self, path: &Path) -> Option<String> {
        let path = fs::canonicalize(path).ok()?;
        if !self.permits(&path, READ) || !path.ancestors().all(|part| self.permits(part, EXECUTE)) {
            return None;
        }
        // The Run may have replaced the file with a named pipe by now, which must not block the agent.
        let file = File::from(open_in_run(&path, OFlags::NONBLOCK | OFlags::NOCTTY).ok()?);
        let mut start = [0; FIRST_LINE_BYTES];
        let length = file.read_at(&mut start, 0).ok()?;
        let line = start[..length].split(|byte| *byte == b'\n').next()?;
        String::from_utf8(line.into()).ok().filter(|line| line.len() < FIRST_LINE_BYTES)
    }

    /// Returns whether the mode of `path` gives the call's user `right`.
    fn permits(&self, path: &Path, right: u32) -> bool {
        let Ok(file) = fs::metadata(path) else { return false };
        let is_member = file.gid() == self.user.gid || self.user.groups.contains(&file.gid());
        let shift = if file.uid() == self.user.uid {
            6
        } else if is_member {
            3
        } else {
            0
        };
        self.user.uid == 0 || (file.mode() >> shift) & right != 0
    }
}

fn bad_script(fault: ScriptFault, name: &str) -> BadScript {
    let name = name[..name.floor_char_boundary(MAX_NAME_BYTES)].into();
    BadScript { fault: fault.into(), name, interpreter: String::new() }
}
