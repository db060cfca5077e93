//! MCP servers. The corpus has those that misbehave, and `tests/sdks` the official clients.

mod import;
mod install;
mod launch;
mod relay;
mod tools;
mod typed;

use std::process::Output;

use sandboxd_tests::Daemon;

/// Its status, and all that it printed.
pub fn cli(daemon: &Daemon, arguments: &[&str]) -> (i32, String) {
    printed(daemon.cli(arguments).output().unwrap())
}

pub fn printed(output: Output) -> (i32, String) {
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}
