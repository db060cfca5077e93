//! Helpers for tests of MCP. [`McpKit`] configures a daemon with the test server in `kit.py`.
//! [`TypedSession`] calls a server through the typed gRPC API, and [`StdioClient`] calls it through the stdio
//! relay. The module [`sdks`] runs the official clients against real servers.

pub mod sdks;
mod stdio;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use sandboxd_proto::v1::*;
use serde_json::Value;
use tempfile::TempDir;
use tonic::Status;

pub use self::stdio::StdioClient;
use crate::{Client, Daemon, backend, proto_duration, scaled_secs, scratch_dir};

pub const KIT_PY: &str = include_str!("kit.py");

/// A temporary folder that contains the test server `kit.py`. The server's Run gets the folder as a mount.
pub struct McpKit(TempDir);

impl McpKit {
    pub fn create() -> Self {
        let kit = Self(scratch_dir());
        fs::write(kit.path("kit.py"), KIT_PY).unwrap();
        kit
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Returns the config table `[mcp.NAME]` that runs `kit.py` in the given mode. `keys` is TOML whose keys
    /// are added to the table or replace its defaults.
    pub fn config_entry(&self, name: &str, mode: &str, keys: &str) -> String {
        let (folder, program, timeout) = (self.0.path(), self.path("kit.py"), scaled_secs(60).as_secs());
        let defaults = format!(
            "command = ['python3', '-B', {program:?}, '{mode}']\nmounts = [{folder:?}]\nbackend = '{}'\n\
             timeout = {timeout}\nstart_timeout = {timeout}\nenv.SLOWDOWN = {}",
            backend(),
            scaled_secs(1).as_secs()
        );
        let mut table: toml::Table = defaults.parse().unwrap();
        table.extend(keys.parse::<toml::Table>().unwrap());
        table.iter().fold(format!("[mcp.{name}]\n"), |text, (key, value)| format!("{text}{key} = {value}\n"))
    }

    /// Starts a daemon that has `kit.py` configured as the server `kit`.
    pub fn daemon(&self, keys: &str) -> Daemon {
        Daemon::with_config(&self.config_entry("kit", "handshake", keys))
    }
}

/// Returns the launch request for the configured server with this name.
pub fn launch_by_name(server: &str) -> McpLaunch {
    McpLaunch { server: server.into(), ..Default::default() }
}

/// An MCP session that is used through the typed gRPC API, and not through the relay.
pub struct TypedSession {
    pub client: Client,
    pub session: McpSession,
}

impl Client {
    pub async fn start_session(&self, launch: McpLaunch) -> Result<TypedSession, Status> {
        let started = self.mcp().start_mcp_session(StartMcpSessionRequest { launch: Some(launch) }).await?;
        Ok(TypedSession { client: self.clone(), session: started.into_inner().session.unwrap() })
    }
}

impl Daemon {
    /// Starts a typed session with a configured server, as root.
    pub async fn session(&self, server: &str) -> TypedSession {
        self.client().start_session(launch_by_name(server)).await.unwrap()
    }
}

impl TypedSession {
    pub async fn tools(&self) -> Result<Vec<String>, Status> {
        let listed =
            self.client.mcp().list_tools(ListToolsRequest { session_id: self.session.id.clone() }).await?;
        Ok(listed.into_inner().tools.into_iter().map(|tool| tool.name).collect())
    }

    pub async fn call(&self, tool: &str, arguments: impl ToString) -> Result<CallToolResponse, Status> {
        self.call_with_timeout(tool, arguments, None).await
    }

    pub async fn call_with_timeout(
        &self,
        tool: &str,
        arguments: impl ToString,
        timeout: Option<Duration>,
    ) -> Result<CallToolResponse, Status> {
        self.send(
            tool,
            arguments,
            CallToolRequest { timeout: timeout.and_then(proto_duration), ..Default::default() },
        )
        .await
    }

    /// Calls a tool. The other fields of the request come from `rest`.
    pub async fn send(
        &self,
        tool: &str,
        arguments: impl ToString,
        rest: CallToolRequest,
    ) -> Result<CallToolResponse, Status> {
        let (session_id, arguments_json) = (self.session.id.clone(), arguments.to_string());
        let request = CallToolRequest { session_id, tool: tool.into(), arguments_json, ..rest };
        Ok(self.client.mcp().max_decoding_message_size(usize::MAX).call_tool(request).await?.into_inner())
    }

    /// Calls a tool, asserts that the call succeeds, and returns the text of its result.
    pub async fn text(&self, tool: &str, arguments: impl ToString) -> String {
        let response = self.call(tool, arguments).await.unwrap();
        assert!(!response.is_error, "{response:?}");
        result_text(&serde_json::from_str(&response.json).unwrap())
    }

    /// Runs a command line with the `shell` tool of `kit.py`, and returns its output.
    pub async fn sh(&self, line: &str) -> String {
        self.text("shell", serde_json::json!({"line": line})).await
    }

    pub async fn stop(&self) -> Result<(), Status> {
        self.client
            .mcp()
            .stop_mcp_session(StopMcpSessionRequest { session_id: self.session.id.clone() })
            .await
            .map(drop)
    }
}

/// Returns the text of the first content block in a tool's result.
pub fn result_text(result: &Value) -> String {
    result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{result}")).into()
}
