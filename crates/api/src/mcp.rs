//! Implements `McpService`, which runs MCP servers and calls their tools, by calling the gate.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_proto::v1::mcp_service_server::McpService;
use sandboxd_proto::v1::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};

use super::first_message::first_message;
use super::status::{RpcError, to_status};
use super::{Api, Reply, Stream, from_wire, to_wire};
use sandboxd_gate::{LaunchRequest, LogSource, Paging, ServerListing, ToolRequest, ToolResult};
use sandboxd_mcp::{self as mcp, Outcome, Relay, ToolCall, outcome};
use sandboxd_model::{Error, Reason, Result};

fn launch(launch: Option<McpLaunch>) -> Result<LaunchRequest> {
    let McpLaunch { server, command, env, subject, dry_run } = from_wire::required("launch", launch)?;
    Ok(LaunchRequest { server, command, env, subject, dry_run })
}

fn listing(ServerListing { name, entry, needs_install, is_pinned, login_state }: ServerListing) -> McpServer {
    McpServer {
        name,
        command: entry.command.clone(),
        pass_env: entry.pass_env.iter().cloned().collect(),
        require_env: entry.require_env.iter().cloned().collect(),
        needs_install,
        pinned: is_pinned,
        url: entry.remote.as_ref().map(|remote| remote.display_url().into()).unwrap_or_default(),
        login_state: super::mcp_login::login_state(login_state).into(),
    }
}

fn tool_response(
    tool: String,
    ToolResult { server, outcome, denials, attempts, is_replayed }: ToolResult,
) -> CallToolResponse {
    let (ending, json, is_error, message) = match &outcome {
        Outcome::Answer(answer) if answer.asks_for_input() => {
            let message = "The tool has not finished: it asks for input that only an MCP client can give.";
            (ToolEnding::InputRequired, answer.json(), true, message)
        }
        Outcome::Answer(answer) if answer.is_result() => {
            (ToolEnding::Result, answer.json(), answer.is_error(), "")
        }
        Outcome::Answer(answer) => (ToolEnding::Error, answer.json(), true, ""),
        Outcome::TimedOut(message) => (ToolEnding::TimedOut, "", true, &message[..]),
        Outcome::Lost(message) => (ToolEnding::Lost, "", true, &message[..]),
        Outcome::Canceled => (ToolEnding::Lost, "", true, "The call was withdrawn."),
        Outcome::DryRun => (ToolEnding::DryRun, "", false, outcome::DRY_RUN_MESSAGE),
        Outcome::NotKept { is_error } => (ToolEnding::NotKept, "", *is_error, outcome::NOT_KEPT_MESSAGE),
        // `Gate::call_tool` returns these as errors.
        Outcome::Withheld(_) | Outcome::NotRun(_) => (ToolEnding::Lost, "", true, ""),
    };
    CallToolResponse {
        server,
        tool,
        ending: ending.into(),
        json: json.into(),
        is_error,
        message: message.into(),
        denials: to_wire::denials(&denials),
        replayed: is_replayed,
        attempts: attempts as i32,
    }
}

fn relay_part(output: mcp::RelayOutput) -> relay_mcp_response::Part {
    use relay_mcp_response::Part;
    match output {
        mcp::RelayOutput::Resumable { session_id, continued_requests } => Part::Resumable(McpResumable {
            session_id,
            continued_request_ids: continued_requests.iter().map(ToString::to_string).collect(),
        }),
        mcp::RelayOutput::Data(data) => Part::Data(data),
        mcp::RelayOutput::Log(text) => Part::Log(text),
    }
}

fn out_of_order() -> Error {
    Error::invalid("part", "send `launch` once and first, then `data`")
}

#[tonic::async_trait]
impl McpService for Api {
    type RelayMcpStream = Stream<RelayMcpResponse>;
    type LoginMcpServerStream = Stream<LoginMcpServerResponse>;
    type InstallMcpServerStream = Stream<InstallMcpServerResponse>;

    async fn list_mcp_servers(
        &self,
        request: Request<ListMcpServersRequest>,
    ) -> Reply<ListMcpServersResponse> {
        self.handle(request, |context, request| async move {
            let (page, has_more) = self
                .gate
                .list_servers(&context, Paging { size: request.page_size, token: request.page_token })
                .await?;
            let last = page.last().filter(|_| has_more);
            let next_page_token =
                last.map(|last| Paging::token_for(last.name.as_bytes())).unwrap_or_default();
            Ok(Response::new(ListMcpServersResponse {
                servers: page.into_iter().map(listing).collect(),
                next_page_token,
            }))
        })
        .await
    }

    async fn relay_mcp(&self, request: Request<Streaming<RelayMcpRequest>>) -> Reply<Self::RelayMcpStream> {
        use relay_mcp_request::Part;
        self.handle(request, |context, mut requests| async move {
            let Some(RelayMcpRequest { part: Some(Part::Launch(first)), resume }) =
                first_message(&mut requests).await?
            else {
                return Err(out_of_order().into());
            };
            let resume = resume.map(|McpResume { session_id, position, open_request_ids }| {
                mcp::ResumeRequest { session_id, position, open_request_ids }
            });
            let input = requests.map(|request| match request.map(|request| request.part) {
                Ok(Some(Part::Data(data))) => Ok(data),
                Ok(_) => Err(out_of_order()),
                Err(status) => Err(Error::new(
                    Reason::UploadIncomplete,
                    format!("the stream broke: {}", status.message()),
                )),
            });
            let next = async |mut relay: Relay| {
                let part = relay.next().await?.map(relay_part);
                let response =
                    part.map(|part| RelayMcpResponse { part: Some(part), position: relay.position() });
                Ok::<_, RpcError>(response.map(|response| (response, relay)))
            };
            let relay = self.gate.relay(&context, launch(Some(first))?, resume, input).await?;
            Ok(Response::new(stream::try_unfold(relay, next).err_into().boxed()))
        })
        .await
    }

    async fn start_mcp_session(
        &self,
        request: Request<StartMcpSessionRequest>,
    ) -> Reply<StartMcpSessionResponse> {
        self.handle(request, |context, request| async move {
            let client = self.gate.start_session(&context, launch(request.launch)?).await?;
            let session = McpSession {
                id: client.session.id().into(),
                server: client.session.launch().name.clone(),
                protocol_version: client.revision.clone(),
                greeting_json: client.greeting.clone(),
                keeps_no_state: !client.session.launch().entry.keeps_state,
            };
            Ok(Response::new(StartMcpSessionResponse { session: Some(session) }))
        })
        .await
    }

    async fn list_tools(&self, request: Request<ListToolsRequest>) -> Reply<ListToolsResponse> {
        self.handle(request, |context, request| async move {
            let client = self.gate.get_session(&context, &request.session_id)?;
            let tools = client.list_tools().await?.into_iter();
            let tools = tools.map(|tool| Tool {
                server: client.session.launch().name.clone(),
                name: tool.name,
                definition_json: tool.definition,
            });
            Ok(Response::new(ListToolsResponse { tools: tools.collect() }))
        })
        .await
    }

    async fn call_tool(&self, request: Request<CallToolRequest>) -> Reply<CallToolResponse> {
        self.handle(request, |context, request| async move {
            let CallToolRequest {
                session_id,
                tool,
                arguments_json,
                timeout,
                idempotency_key: key,
                key_ttl,
                dry_run,
            } = request;
            let call = ToolCall::new(&tool, if arguments_json.is_empty() { "{}" } else { &arguments_json })?;
            drop(arguments_json);
            let (timeout, key_ttl) =
                (from_wire::duration("timeout", timeout)?, from_wire::duration("key_ttl", key_ttl)?);
            let request = ToolRequest { call, timeout, key, key_ttl, dry_run };
            Ok(Response::new(tool_response(tool, self.gate.call_tool(&context, &session_id, request).await?)))
        })
        .await
    }

    async fn stop_mcp_session(
        &self,
        request: Request<StopMcpSessionRequest>,
    ) -> Reply<StopMcpSessionResponse> {
        self.handle(request, |context, request| async move {
            self.gate.stop_session(&context, &request.session_id).await?;
            Ok(Response::new(StopMcpSessionResponse {}))
        })
        .await
    }

    async fn read_mcp_log(&self, request: Request<ReadMcpLogRequest>) -> Reply<ReadMcpLogResponse> {
        self.handle(request, |context, request| async move {
            let source = match from_wire::required("source", request.source)? {
                read_mcp_log_request::Source::SessionId(id) => LogSource::Session(id),
                read_mcp_log_request::Source::Server(name) => LogSource::Server(name),
            };
            let log = self.gate.read_log(&context, &source)?;
            Ok(Response::new(ReadMcpLogResponse {
                session_id: log.session_id.clone(),
                text: log.read(&mut 0),
            }))
        })
        .await
    }

    async fn install_mcp_server(
        &self,
        request: Request<InstallMcpServerRequest>,
    ) -> Reply<Self::InstallMcpServerStream> {
        self.handle(request, |context, request| async move {
            let (progress, output) = mpsc::channel(1);
            let install = tokio::spawn(self.gate.install_server(&context, request.server, progress).await?);
            let failure = stream::once(install).filter_map(async |outcome| {
                outcome
                    .unwrap_or_else(|panic| Err(anyhow::Error::from(panic).into()))
                    .err()
                    .map(|error| Err(to_status(error)))
            });
            let output =
                ReceiverStream::new(output).map(|chunk| Ok(InstallMcpServerResponse { output: Some(chunk) }));
            Ok(Response::new(output.chain(failure).boxed()))
        })
        .await
    }

    async fn unpin_mcp_server(
        &self,
        request: Request<UnpinMcpServerRequest>,
    ) -> Reply<UnpinMcpServerResponse> {
        self.handle(request, |context, request| async move {
            let was_pinned = self.gate.unpin_server(&context, request.server).await?;
            Ok(Response::new(UnpinMcpServerResponse { was_pinned }))
        })
        .await
    }

    async fn purge_mcp_server(
        &self,
        request: Request<PurgeMcpServerRequest>,
    ) -> Reply<PurgeMcpServerResponse> {
        self.handle(request, |context, request| async move {
            let outcome = self.gate.purge_server(&context, request.server, request.delete_data).await?;
            Ok(Response::new(PurgeMcpServerResponse {
                kept_data_folders: outcome.kept_data_folders as i32,
                kept_data_path: outcome.kept_data_path.unwrap_or_default().to_string_lossy().into_owned(),
                was_pinned: outcome.was_pinned,
                had_logins: outcome.had_logins,
            }))
        })
        .await
    }

    async fn login_mcp_server(
        &self,
        request: Request<Streaming<LoginMcpServerRequest>>,
    ) -> Reply<Self::LoginMcpServerStream> {
        self.log_in(request).await
    }

    async fn logout_mcp_server(
        &self,
        request: Request<LogoutMcpServerRequest>,
    ) -> Reply<LogoutMcpServerResponse> {
        self.log_out(request).await
    }

    async fn pin_mcp_server(&self, request: Request<PinMcpServerRequest>) -> Reply<PinMcpServerResponse> {
        self.handle(request, |context, request| async move {
            let mcp::PinOutcome { is_pinned, difference, digest, tools, withheld_prompts } =
                self.gate.pin_server(&context, launch(request.launch)?, &request.accept_digest).await?;
            Ok(Response::new(PinMcpServerResponse {
                pinned: is_pinned,
                difference,
                digest,
                tools,
                withheld_prompts,
            }))
        })
        .await
    }
}
