//! Declares the MCP tools of `mcp serve`, and passes each tool call to `ToolHandlers`.
//!
//! The doc comments on the tool methods and on the fields of their argument types are the descriptions that
//! the model reads. This is the only module that uses `rmcp`.

use std::time::Duration;

use anyhow::Result;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock, Implementation, ServerCapabilities, ServerConfig};
use rmcp::schemars::{self, JsonSchema};
use rmcp::service::ServerInitializeError;
use rmcp::{ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::handlers::ToolHandlers;
use crate::cli::errors::describe_error;
use crate::cli::output_filter;

struct Tools(ToolHandlers);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// The shell script to run with `sh -c`. Its stdin is empty.
    command: String,
    /// After this many seconds, the command and every process that it started are killed. Omit this to use
    /// the default timeout.
    #[serde(default)]
    timeout_seconds: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadOutput {
    /// The call_id from the note in a truncated run_command result.
    call_id: String,
    /// The byte offset to start reading at. The default is 0.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    /// The file's path. A relative path is resolved against the sandbox's initial working directory, and is
    /// not affected by `cd` in run_command.
    path: String,
    /// The byte offset to start reading at. The default is 0.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    /// The file's path. A relative path is resolved against the sandbox's initial working directory, and is
    /// not affected by `cd` in run_command.
    path: String,
    /// The complete new content of the file.
    content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    /// The folder to list. Omit this to list the sandbox's initial working directory.
    #[serde(default)]
    path: String,
    /// To get the next page, the page_token from the note at the end of the previous page. Omit this for the
    /// first page.
    #[serde(default)]
    page_token: String,
}

#[tool_router]
impl Tools {
    /// Run a shell command in the sandbox. Returns its stdout and stderr, interleaved as they were written,
    /// followed by how the command ended. The working directory and exported variables carry over to the next
    /// command. Long output is truncated to its beginning and end; use read_output to read the rest. To leave
    /// a server running in the background, use `server >log 2>&1 &`.
    #[tool]
    async fn run_command(
        &self,
        Parameters(RunCommand { command, timeout_seconds }): Parameters<RunCommand>,
        canceled: CancellationToken,
    ) -> CallToolResult {
        let timeout = (timeout_seconds > 0).then(|| Duration::from_secs(timeout_seconds));
        let outcome = canceled.run_until_cancelled(self.0.run_command(command, timeout)).await;
        to_tool_result(outcome.unwrap_or_else(|| Err(anyhow::anyhow!("the command was canceled"))))
    }

    /// Read one page of the output of an earlier run_command, without running the command again.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn read_output(
        &self,
        Parameters(ReadOutput { call_id, offset }): Parameters<ReadOutput>,
    ) -> CallToolResult {
        to_tool_result(self.0.read_output(call_id, offset).await)
    }

    /// Read a text file in the sandbox. A long file is returned one page at a time, with a note that gives
    /// the file's size and the offset of the next page.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn read_file(&self, Parameters(ReadFile { path, offset }): Parameters<ReadFile>) -> CallToolResult {
        to_tool_result(self.0.read_file(path, offset).await)
    }

    /// Create or replace a text file in the sandbox. Missing parent folders are created.
    #[tool(annotations(idempotent_hint = true, open_world_hint = false))]
    async fn write_file(
        &self,
        Parameters(WriteFile { path, content }): Parameters<WriteFile>,
    ) -> CallToolResult {
        to_tool_result(self.0.write_file(path, content).await)
    }

    /// List the entries of one folder in the sandbox, sorted by name, with the size of each file. Folder
    /// names end in `/`.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn list_files(
        &self,
        Parameters(ListFiles { path, page_token }): Parameters<ListFiles>,
    ) -> CallToolResult {
        to_tool_result(self.0.list_files(if path.is_empty() { ".".into() } else { path }, page_token).await)
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandboxd", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.0.instructions())
    }
}

/// Converts a handler's outcome to a tool result. A failure becomes an error result and not a protocol error,
/// so that the model sees it.
fn to_tool_result(outcome: Result<String>) -> CallToolResult {
    match outcome {
        Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
        Err(error) => CallToolResult::error(vec![ContentBlock::text(describe_error(&error))]),
    }
}

/// Serves the tools on stdin and stdout until the client disconnects.
pub async fn serve_stdio(handlers: ToolHandlers) -> Result<()> {
    match Tools(handlers).serve((tokio::io::stdin(), output_filter::Stdout::default())).await {
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        service => Ok(service?.waiting().await.map(drop)?),
    }
}
