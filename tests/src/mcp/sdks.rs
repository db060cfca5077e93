//! Runs the official MCP clients against real servers, both directly and through the relay.
//! `scripts/install-needs sdks` installs the clients and servers in `target/sdks`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Daemon, backend, sandboxd, scaled_secs, scratch_dir, tools_image};

/// An official MCP client library.
#[derive(Clone, Copy, Debug)]
pub enum Sdk {
    Python,
    TypeScript,
}

/// A server that is built on an official SDK, with the tool calls to try on it.
pub struct RealServer {
    pub command: Vec<String>,
    pub mounts: Vec<String>,
    /// A JSON array of pairs, each a tool's name and its arguments.
    pub calls: Value,
}

/// Returns the absolute path of `name` in the folder where the SDKs are installed.
pub fn sdk_path(name: &str) -> String {
    let default_dir = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/sdks");
    let dir = std::env::var_os("SANDBOXD_TEST_SDKS").map_or(default_dir.into(), PathBuf::from);
    dir.canonicalize().expect("run `make needs-sdks`").join(name).display().to_string()
}

impl RealServer {
    /// Returns the reference server `server-everything`, which uses most features of the protocol.
    pub fn everything() -> Self {
        Self {
            command: vec![
                "node".into(),
                sdk_path("node_modules/@modelcontextprotocol/server-everything/dist/index.js"),
            ],
            mounts: vec![sdk_path("node_modules")],
            calls: json!([
                ["echo", {"message": "héllo"}],
                ["get-sum", {"a": 1.5, "b": 2}],
                ["get-tiny-image", {}],
                ["get-structured-content", {"location": "Chicago"}],
                ["trigger-long-running-operation", {"duration": scaled_secs(2).as_secs(), "steps": 3}],
                ["trigger-sampling-request", {"prompt": "a"}],
                ["trigger-elicitation-request", {}],
            ]),
        }
    }

    /// Returns the reference server `mcp-server-time`.
    pub fn time() -> Self {
        let convert = |zone| json!(["convert_time", {"source_timezone": "UTC", "time": "12:00", "target_timezone": zone}]);
        Self {
            command: vec![sdk_path("python/bin/mcp-server-time"), "--local-timezone=UTC".into()],
            mounts: vec![sdk_path("python")],
            calls: json!([convert("Asia/Tokyo"), convert("No/Where")]),
        }
    }

    /// Starts a daemon that has this server configured as `real`. The prompt `resource-prompt` is marked as
    /// dynamic, because `server-everything` rejects the sample arguments with which pinning would fetch it.
    pub fn daemon(&self) -> Daemon {
        self.daemon_with("")
    }

    /// Like [`Self::daemon`], with `settings` added to the server's entry.
    pub fn daemon_with(&self, settings: &str) -> Daemon {
        let (command, mounts, timeout) =
            (json!(self.command), json!(self.mounts), scaled_secs(120).as_secs());
        Daemon::with_config(&format!(
            "[mcp.real]\ncommand = {command}\nmounts = {mounts}\nbackend = '{}'\nimage = '{}'\n\
             timeout = {timeout}\nstart_timeout = {timeout}\ndynamic_prompts = ['resource-prompt']\n{settings}",
            backend(),
            tools_image()
        ))
    }
}

/// Pins the server, and asserts that each client prints the same transcript through sandboxd as it does
/// directly. Returns the transcripts.
pub fn compare_direct_and_relayed(server: &RealServer, clients: &[Sdk]) -> Vec<String> {
    let (daemon, dir) = (server.daemon(), scratch_dir());
    let pinned = daemon.cli(&["mcp", "pin", "real"]).output().unwrap();
    assert!(pinned.status.success(), "{}", String::from_utf8_lossy(&pinned.stderr));
    let relayed = [sandboxd().display().to_string(), "mcp".into(), "run".into(), "real".into()];
    let transcript = |sdk, command: &[String]| {
        let (interpreter, name, source) = match sdk {
            Sdk::Python => (sdk_path("python/bin/python"), "client.py", include_str!("../../sdks/client.py")),
            Sdk::TypeScript => ("node".into(), "client.cjs", include_str!("../../sdks/client.cjs")),
        };
        fs::write(dir.path().join(name), source).unwrap();
        let mut client = Command::new(interpreter);
        client.arg(dir.path().join(name)).arg(server.calls.to_string()).args(command);
        let output = client
            .env("NODE_PATH", sdk_path("node_modules"))
            .env("SANDBOXD_ADDRESS", daemon.path("socket"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{sdk:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let checked_transcript = |sdk: &Sdk| {
        let (direct, via_relay) = (transcript(*sdk, &server.command), transcript(*sdk, &relayed));
        // The time server's answers contain the date, which may have changed between the two runs.
        if direct != via_relay {
            assert_eq!(via_relay, transcript(*sdk, &server.command), "{sdk:?}");
        }
        via_relay
    };
    clients.iter().map(checked_transcript).collect()
}
