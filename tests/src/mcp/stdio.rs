use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::text_of;
use crate::{Daemon, ample};

/// An MCP client that shows every message.
pub struct StdioClient {
    pub process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    last_id: u64,
}

impl Daemon {
    /// Through `sandboxd mcp run`, and past the handshake.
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

    /// Gives nothing at the end.
    pub async fn read_line(&mut self) -> Option<String> {
        tokio::time::timeout(ample(90), self.lines.next_line()).await.unwrap().unwrap()
    }

    pub async fn read(&mut self) -> Value {
        serde_json::from_str(&self.read_line().await.expect("the server has gone")).unwrap()
    }

    /// Returns its id.
    pub async fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.write(json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params})).await;
        self.last_id
    }

    /// The very next message must be the answer.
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

    pub async fn begin_call(&mut self, tool: &str) -> u64 {
        self.send("tools/call", json!({"name": tool})).await
    }

    pub async fn withdraw(&mut self, id: u64) {
        self.write(
            json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}),
        )
        .await;
    }

    pub async fn text(&mut self, tool: &str, arguments: Value) -> String {
        text_of(&self.ask("tools/call", json!({"name": tool, "arguments": arguments})).await["result"])
    }

    /// The methods that the kit's server has been sent since it started.
    pub async fn seen(&mut self) -> Vec<String> {
        serde_json::from_str(&self.text("seen", json!({})).await).unwrap()
    }
}
