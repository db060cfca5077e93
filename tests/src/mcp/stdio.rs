//! An MCP client on stdio, with which tests drive `sandboxd mcp run` or a server directly.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::result_text;
use crate::{Daemon, scaled_secs};

/// An MCP client that lets a test write and read each JSON-RPC message itself.
pub struct StdioClient {
    pub process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    last_id: u64,
}

impl Daemon {
    /// Starts `sandboxd mcp run` for a server, and completes the initialization handshake.
    pub async fn relay(&self, server: &str) -> StdioClient {
        let mut client = StdioClient::start(self.cli(&["mcp", "run", server]));
        client.initialize().await;
        client
    }
}

impl StdioClient {
    pub fn start(command: std::process::Command) -> Self {
        let mut command = Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut process = command.spawn().unwrap();
        Self { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process, last_id: 0 }
    }

    pub async fn write(&mut self, line: impl ToString) {
        self.process.stdin.as_mut().unwrap().write_all((line.to_string() + "\n").as_bytes()).await.unwrap();
    }

    /// Reads one line, or returns `None` at the end of the output.
    pub async fn read_line(&mut self) -> Option<String> {
        tokio::time::timeout(scaled_secs(90), self.lines.next_line()).await.unwrap().unwrap()
    }

    pub async fn read(&mut self) -> Value {
        serde_json::from_str(&self.read_line().await.expect("the server has gone")).unwrap()
    }

    /// Sends a request without waiting for the answer, and returns the request's id.
    pub async fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.write(json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params})).await;
        self.last_id
    }

    /// Sends a request, and asserts that the next message is its answer.
    pub async fn ask(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params).await;
        let answer = self.read().await;
        assert_eq!(answer["id"], id, "{answer}");
        answer
    }

    pub async fn initialize(&mut self) -> Value {
        let params = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
        let answer = self.ask("initialize", params).await;
        assert!(answer["result"].is_object(), "{answer}");
        self.write(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await;
        answer["result"].clone()
    }

    /// Sends a tool call without waiting for the answer, and returns the request's id.
    pub async fn begin_call(&mut self, tool: &str) -> u64 {
        self.send("tools/call", json!({"name": tool})).await
    }

    pub async fn cancel(&mut self, id: u64) {
        self.write(
            json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}),
        )
        .await;
    }

    /// Calls a tool, and returns the text of its result.
    pub async fn text(&mut self, tool: &str, arguments: Value) -> String {
        result_text(&self.ask("tools/call", json!({"name": tool, "arguments": arguments})).await["result"])
    }

    /// Returns the methods that the `kit.py` server has received since it started.
    pub async fn seen(&mut self) -> Vec<String> {
        serde_json::from_str(&self.text("seen", json!({})).await).unwrap()
    }
}
