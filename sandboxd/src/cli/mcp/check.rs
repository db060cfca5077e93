//! `sandboxd mcp test`, which starts a server and lists its tools. `mcp import` makes the same check.

use anyhow::{Error, Result, anyhow};
use sandboxd_proto::v1;
use serde_json::Value;

use crate::cli::client::Client;
use crate::cli::errors::error_reason;
use crate::cli::print_line;
use sandboxd_model::Escaped;

pub enum Answer {
    Ready {
        revision: String,
        tools: Vec<String>,
    },
    /// The server is remote, and has asked for a login.
    NeedsLogin,
}

pub async fn test(client: &Client, launch: v1::McpLaunch) -> Result<()> {
    let name = launch.server.clone();
    let Answer::Ready { revision, tools } = check(client, launch).await? else {
        return Err(login_error(&name));
    };
    let tools = if tools.is_empty() { "no tools".into() } else { tools.join(", ") };
    Ok(print_line(Escaped(&format!("{name} answers (MCP {revision}): {tools}")))?)
}

/// Returns the error for a server that asks this command's user to log in.
pub fn login_error(name: &str) -> Error {
    match crate::cli::environment::sudo_uid() {
        Some(_) => {
            anyhow!("{name} asks for a login, and root has its own; run `sudo sandboxd mcp login {name}`")
        }
        None => anyhow!("{name} asks you to log in; run `sandboxd mcp login {name}`"),
    }
}

/// Starts the server in a session of its own, lists its tools, and stops it. No tool is called.
pub async fn check(client: &Client, launch: v1::McpLaunch) -> Result<Answer> {
    match list_tools(client, launch).await {
        Err(status) if error_reason(&status).as_deref() == Some("LOGIN_REQUIRED") => Ok(Answer::NeedsLogin),
        answer => Ok(answer?),
    }
}

async fn list_tools(client: &Client, launch: v1::McpLaunch) -> tonic::Result<Answer> {
    let started = client.mcp().start_mcp_session(v1::StartMcpSessionRequest { launch: Some(launch) }).await?;
    let v1::McpSession { id, protocol_version, greeting_json, .. } =
        started.into_inner().session.unwrap_or_default();
    let greeting: Value = serde_json::from_str(&greeting_json).unwrap_or_default();
    let listed = client.mcp().list_tools(v1::ListToolsRequest { session_id: id.clone() }).await;
    let stopped = client.mcp().stop_mcp_session(v1::StopMcpSessionRequest { session_id: id }).await;
    let tools = match listed {
        // A server that offers only prompts or resources need not know the request.
        Err(_) if greeting["capabilities"].get("tools").is_none() => Vec::new(),
        listed => listed?.into_inner().tools.into_iter().map(|tool| tool.name).collect(),
    };
    stopped.map(|_| Answer::Ready { revision: protocol_version, tools })
}
