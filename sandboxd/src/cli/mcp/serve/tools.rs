//! Declares the MCP tools of `mcp serve`, and passes each tool call to `ToolHandlers`.
//!
//! The doc comments on the tool methods and on the fields of their argument types are the descriptions that
//! the model reads. This is the only module that uses `rmcp`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock, Implementation, ServerCapabilities, ServerConfig};
use rmcp::schemars::{self, JsonSchema};
use rmcp::service::ServerInitializeError;
use rmcp::{ServerHandler, ServiceExt, tool, tool_handler, tool_router};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

use super::code::CodeOutput;
use super::handlers::ToolHandlers;
use crate::cli::errors::describe_error;

struct Tools(ToolHandlers);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// The shell script to run, with bash if the sandbox has it and otherwise with sh. Its stdin is empty.
    command: String,
    /// After this many seconds, the command and every process that it started are killed. Omit this to use
    /// the default timeout.
    #[serde(default)]
    timeout_seconds: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCode {
    /// The code to run.
    code: String,
    /// The code's language. The default is python. Any other needs its Jupyter kernel in the sandbox.
    #[serde(default)]
    language: String,
    /// After this many seconds, the code is interrupted. Omit this to use the default timeout.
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
    /// The first line to read, counting from 1. Use this instead of offset.
    #[serde(default)]
    start_line: u64,
    /// The last line to read. Omit this to read to the end of the file or of the page.
    #[serde(default)]
    end_line: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EditFile {
    /// The file's path. A relative path is resolved against the sandbox's initial working directory, and is
    /// not affected by `cd` in run_command.
    path: String,
    /// The exact text to replace, with its whitespace. It must occur exactly once in the file.
    old_text: String,
    /// The text to put in its place.
    new_text: String,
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
        to_tool_result(outcome.unwrap_or_else(|| Err(anyhow!("the command was canceled"))))
    }

    /// Run code in the sandbox as a cell of a Jupyter notebook. Variables carry over to the next run_code.
    /// Returns what the code printed, the value of its last expression, and the images that it displayed,
    /// such as matplotlib's charts. The code starts in the sandbox's initial working directory, and is not
    /// affected by `cd` or `export` in run_command.
    #[tool]
    async fn run_code(
        &self,
        Parameters(RunCode { code, language, timeout_seconds }): Parameters<RunCode>,
        canceled: CancellationToken,
    ) -> CallToolResult {
        let timeout = (timeout_seconds > 0).then(|| Duration::from_secs(timeout_seconds));
        let outcome = canceled.run_until_cancelled(self.0.run_code(code, language, timeout)).await;
        match outcome.unwrap_or_else(|| Err(anyhow!("the code was interrupted"))) {
            Ok(CodeOutput { text, images, has_failed }) => {
                let images = images
                    .into_iter()
                    .map(|(kind, data)| ContentBlock::image(BASE64_STANDARD.encode(data), kind));
                let content = [ContentBlock::text(text)].into_iter().chain(images).collect();
                if has_failed { CallToolResult::error(content) } else { CallToolResult::success(content) }
            }
            Err(error) => to_tool_result(Err(error)),
        }
    }

    /// Read one page of the output of an earlier run_command, without running the command again.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn read_output(
        &self,
        Parameters(ReadOutput { call_id, offset }): Parameters<ReadOutput>,
    ) -> CallToolResult {
        to_tool_result(self.0.read_output(call_id, offset).await)
    }

    /// Read a text file in the sandbox, or a range of its lines. A long file is returned one page at a time,
    /// with a note that says where the next page starts.
    #[tool(annotations(read_only_hint = true, open_world_hint = false))]
    async fn read_file(
        &self,
        Parameters(ReadFile { path, offset, start_line, end_line }): Parameters<ReadFile>,
    ) -> CallToolResult {
        let lines = start_line.max(1)..=if end_line == 0 { u64::MAX } else { end_line };
        to_tool_result(match (offset, start_line, end_line) {
            (_, 0, 0) => self.0.read_file(path, offset).await,
            (1.., _, _) => Err(anyhow!("give either offset or a range of lines, not both")),
            _ if lines.is_empty() => Err(anyhow!("end_line is before start_line")),
            _ => self.0.read_lines(path, lines).await,
        })
    }

    /// Replace one piece of text in a file in the sandbox, and leave the rest of the file as it is.
    #[tool(annotations(open_world_hint = false))]
    async fn edit_file(
        &self,
        Parameters(EditFile { path, old_text, new_text }): Parameters<EditFile>,
        canceled: CancellationToken,
    ) -> CallToolResult {
        to_tool_result(self.0.edit_file(path, old_text, new_text, &canceled).await)
    }

    /// Create or replace a text file in the sandbox. Missing parent folders are created.
    #[tool(annotations(idempotent_hint = true, open_world_hint = false))]
    async fn write_file(
        &self,
        Parameters(WriteFile { path, content }): Parameters<WriteFile>,
        canceled: CancellationToken,
    ) -> CallToolResult {
        to_tool_result(self.0.write_file(path, content, &canceled).await)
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

/// Serves the tools until the client disconnects.
pub async fn serve(
    handlers: ToolHandlers,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) -> Result<()> {
    match Tools(handlers).serve((input, output)).await {
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        service => Ok(service?.waiting().await.map(drop)?),
    }
}
