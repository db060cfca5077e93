//! A daemon that lists the server in `kit.py`, and a client for each of its two faces.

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
use crate::{Client, Daemon, ample, backend, scratch_dir, wire};

pub const KIT_PY: &str = include_str!("kit.py");

/// A folder with `kit.py`.
pub struct Kit(TempDir);

impl Kit {
    pub fn write() -> Self {
        let kit = Self(scratch_dir());
        fs::write(kit.path("kit.py"), KIT_PY).unwrap();
        kit
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The table `[mcp.NAME]` for the kit's own server. `keys` may replace any of its keys.
    pub fn entry(&self, name: &str, era: &str, keys: &str) -> String {
        let (folder, program, patience) = (self.0.path(), self.path("kit.py"), ample(60).as_secs());
        let usual = format!(
            "command = ['python3', '-B', {program:?}, '{era}']\nmounts = [{folder:?}]\nbackend = '{}'\n\
             timeout = {patience}\nstart_timeout = {patience}\nenv.SLOWDOWN = {}",
            backend(),
            ample(1).as_secs()
        );
        let mut table: toml::Table = usual.parse().unwrap();
        table.extend(keys.parse::<toml::Table>().unwrap());
        table.iter().fold(format!("[mcp.{name}]\n"), |text, (key, value)| format!("{text}{key} = {value}\n"))
    }

    /// One that lists the server `kit`.
    pub fn daemon(&self, keys: &str) -> Daemon {
        Daemon::with_config(&self.entry("kit", "handshake", keys))
    }
}

pub fn named(server: &str) -> McpLaunch {
    McpLaunch { server: server.into(), ..Default::default() }
}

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
    pub async fn session(&self, server: &str) -> TypedSession {
        self.client().start_session(named(server)).await.unwrap()
    }
}

impl TypedSession {
    pub async fn tools(&self) -> Result<Vec<String>, Status> {
        let listed =
            self.client.mcp().list_tools(ListToolsRequest { session_id: self.session.id.clone() }).await?;
        Ok(listed.into_inner().tools.into_iter().map(|tool| tool.name).collect())
    }

    pub async fn call(&self, tool: &str, arguments: impl ToString) -> Result<CallToolResponse, Status> {
        self.call_within(tool, arguments, None).await
    }

    pub async fn call_within(
        &self,
        tool: &str,
        arguments: impl ToString,
        timeout: Option<Duration>,
    ) -> Result<CallToolResponse, Status> {
        self.send(tool, arguments, CallToolRequest { timeout: timeout.and_then(wire), ..Default::default() })
            .await
    }

    /// `rest` has the other fields.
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

    /// The text of a call that must succeed.
    pub async fn text(&self, tool: &str, arguments: impl ToString) -> String {
        let response = self.call(tool, arguments).await.unwrap();
        assert!(!response.is_error, "{response:?}");
        text_of(&serde_json::from_str(&response.json).unwrap())
    }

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

pub fn text_of(result: &Value) -> String {
    result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{result}")).into()
}
