//! Tests of MCP servers that run in sandboxes.
//!
//! `relay` and `typed` cover the two interfaces to a server, `state` covers its restarts, and `resume` those
//! of the daemon. `launch`, `callers`, `tools`, `pins` and `key_case` cover what may be started and called.
//! `import` and `install` cover the set-up commands. The corpus tests hostile servers, and `tests/sdks` tests
//! the official clients.

mod callers;
mod data;
mod import;
mod install;
mod key_case;
mod launch;
mod loose;
mod mirrors;
mod pins;
mod relay;
mod resume;
mod state;
mod timeouts;
mod tools;
mod typed;

use std::fs;
use std::process::Output;

use sandboxd_tests::Daemon;
use sandboxd_tests::mcp::McpKit;
use serde_json::{Value, json};

/// Runs the CLI, and returns its exit status and its stdout followed by its stderr.
pub fn cli(daemon: &Daemon, arguments: &[&str]) -> (i32, String) {
    status_and_output(daemon.cli(arguments).output().unwrap())
}

/// Returns a process's exit status, and its stdout followed by its stderr.
pub fn status_and_output(output: Output) -> (i32, String) {
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Installs `notes.py` and returns its config table, `[mcp.notes]`, with `keys` added. `setup` holds the
/// `greeting`, `prompts` and `schemas` that the server uses from its next start.
fn notes_server(kit: &McpKit, mut setup: Value, keys: &str) -> String {
    for part in ["greeting", "prompts", "schemas"] {
        setup.as_object_mut().unwrap().entry(part).or_insert(json!({}));
    }
    fs::write(kit.path("setup.json"), setup.to_string()).unwrap();
    fs::write(kit.path("notes.py"), include_str!("notes.py")).unwrap();
    kit.config_entry("notes", "", &format!("command = ['python3', '-B', {:?}]\n{keys}", kit.path("notes.py")))
}
