use futures_util::{StreamExt, stream};
use sandboxd_proto::v1::mcp_service_server::McpService;
use sandboxd_proto::v1::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, Stream, egress, from_wire};
use crate::gate::{LaunchRequest, LogSource, Paging, ServerListing};
use crate::mcp::{self, Relay};
use crate::model::{Error, Reason, Result};

fn launch(launch: Option<McpLaunch>) -> Result<LaunchRequest> {
    let McpLaunch { server, command, env } = from_wire::required("launch", launch)?;
    Ok(LaunchRequest { server, command, env })
}

fn listing(ServerListing { name, entry, needs_install, is_pinned }: ServerListing) -> McpServer {
    McpServer {
        name,
        command: entry.command.clone(),
        pass_env: entry.pass_env.iter().cloned().collect(),
        require_env: entry.require_env.iter().cloned().collect(),
        needs_install,
        pinned: is_pinned,
    }
}

fn out_of_order() -> Error {
    Error::invalid("part", "send `launch` once and first, then `data`")
}

#[tonic::async_trait]
impl McpService for Api {
    type RelayMcpStream = Stream<RelayMcpResponse>;
    type InstallMcpServerStream = Stream<InstallMcpServerResponse>;

    async fn list_mcp_servers(
        &self,
        request: Request<ListMcpServersRequest>,
    ) -> Reply<ListMcpServersResponse> {
        let (_, request) = self.open(request)?;
        let (page, has_more) =
            self.gate.list_servers(Paging { size: request.page_size, token: request.page_token }).await?;
        let last = page.last().filter(|_| has_more);
        let next_page_token = last.map(|last| Paging::token_for(last.name.as_bytes())).unwrap_or_default();
        Ok(Response::new(ListMcpServersResponse {
            servers: page.into_iter().map(listing).collect(),
            next_page_token,
        }))
    }

    async fn relay_mcp(&self, request: Request<Streaming<RelayMcpRequest>>) -> Reply<Self::RelayMcpStream> {
        use relay_mcp_request::Part;
        let (caller, mut requests) = self.open(request)?;
        let Some(Part::Launch(first)) = requests.message().await?.and_then(|first| first.part) else {
            return Err(out_of_order().into());
        };
        let input = requests.map(|request| match request.map(|request| request.part) {
            Ok(Some(Part::Data(data))) => Ok(data),
            Ok(_) => Err(out_of_order()),
            Err(status) => {
                Err(Error::new(Reason::UploadIncomplete, format!("the stream broke: {}", status.message())))
            }
        });
        let next = async |mut relay: Relay| {
            let part = relay.next().await?.map(|output| match output {
                mcp::Output::Data(data) => relay_mcp_response::Part::Data(data),
                mcp::Output::Log(text) => relay_mcp_response::Part::Log(text),
            });
            Ok::<_, Status>(part.map(|part| (RelayMcpResponse { part: Some(part) }, relay)))
        };
        let relay = self.gate.relay(&caller, launch(Some(first))?, input).await?;
        Ok(Response::new(stream::try_unfold(relay, next).boxed()))
    }

    async fn start_mcp_session(
        &self,
        request: Request<StartMcpSessionRequest>,
    ) -> Reply<StartMcpSessionResponse> {
        let (caller, request) = self.open(request)?;
        let client = self.gate.start_session(&caller, launch(request.launch)?).await?;
        let session = McpSession {
            id: client.session_id().into(),
            server: client.server_name().into(),
            protocol_version: client.revision.clone(),
            greeting_json: client.greeting.clone(),
        };
        Ok(Response::new(StartMcpSessionResponse { session: Some(session) }))
    }

    async fn list_tools(&self, request: Request<ListToolsRequest>) -> Reply<ListToolsResponse> {
        let (caller, request) = self.open(request)?;
        let session = self.gate.session(&caller, &request.session_id)?;
        let tools = session.list_tools().await?.into_iter();
        let tools = tools.map(|tool| Tool {
            server: session.server_name().into(),
            name: tool.name,
            definition_json: tool.definition,
        });
        Ok(Response::new(ListToolsResponse { tools: tools.collect() }))
    }

    async fn call_tool(&self, request: Request<CallToolRequest>) -> Reply<CallToolResponse> {
        let (caller, request) = self.open(request)?;
        let (session, timeout) = (
            self.gate.session(&caller, &request.session_id)?,
            from_wire::duration("timeout", request.timeout)?,
        );
        let (ending, denials) =
            self.gate.call_tool(&session, &request.tool, &request.arguments_json, timeout).await?;
        let (ending, json, is_error, message) = match ending {
            mcp::ToolEnding::Result { json, is_error } => (ToolEnding::Result, json, is_error, String::new()),
            mcp::ToolEnding::InputRequired(json) => {
                let message =
                    "The tool has not finished: it asks for input that only an MCP client can give.";
                (ToolEnding::InputRequired, json, true, message.into())
            }
            mcp::ToolEnding::Error(json) => (ToolEnding::Error, json, true, String::new()),
            mcp::ToolEnding::TimedOut(message) => (ToolEnding::TimedOut, String::new(), true, message),
            mcp::ToolEnding::Lost(message) => (ToolEnding::Lost, String::new(), true, message),
        };
        let (server, tool, denials) = (session.server_name().into(), request.tool, egress::denials(&denials));
        Ok(Response::new(CallToolResponse {
            server,
            tool,
            ending: ending.into(),
            json,
            is_error,
            message,
            denials,
        }))
    }

    async fn stop_mcp_session(
        &self,
        request: Request<StopMcpSessionRequest>,
    ) -> Reply<StopMcpSessionResponse> {
        let (caller, request) = self.open(request)?;
        self.gate.stop_session(&caller, &request.session_id).await?;
        Ok(Response::new(StopMcpSessionResponse {}))
    }

    async fn read_mcp_log(&self, request: Request<ReadMcpLogRequest>) -> Reply<ReadMcpLogResponse> {
        let (caller, request) = self.open(request)?;
        let source = match from_wire::required("source", request.source)? {
            read_mcp_log_request::Source::SessionId(id) => LogSource::Session(id),
            read_mcp_log_request::Source::Server(name) => LogSource::Server(name),
        };
        let log = self.gate.read_log(&caller, &source)?;
        Ok(Response::new(ReadMcpLogResponse { session_id: log.session_id.clone(), text: log.read(&mut 0) }))
    }

    async fn install_mcp_server(
        &self,
        request: Request<InstallMcpServerRequest>,
    ) -> Reply<Self::InstallMcpServerStream> {
        let (caller, request) = self.open(request)?;
        let (gate, (progress, output)) = (self.gate.clone(), mpsc::channel(1));
        let install = tokio::spawn(async move {
            tokio::select! {
                outcome = gate.install_server(&caller, request.server, &progress) => outcome,
                () = progress.closed() => Ok(()),
            }
        });
        let failure = stream::once(install).filter_map(async |outcome| {
            outcome
                .unwrap_or_else(|panic| Err(anyhow::Error::from(panic).into()))
                .err()
                .map(|error| Err(error.into()))
        });
        let output =
            ReceiverStream::new(output).map(|chunk| Ok(InstallMcpServerResponse { output: Some(chunk) }));
        Ok(Response::new(output.chain(failure).boxed()))
    }

    async fn pin_mcp_server(&self, request: Request<PinMcpServerRequest>) -> Reply<PinMcpServerResponse> {
        let (caller, request) = self.open(request)?;
        let mcp::PinOutcome { is_pinned, difference, digest, tools } =
            self.gate.pin_server(&caller, launch(request.launch)?, &request.accept_digest).await?;
        Ok(Response::new(PinMcpServerResponse { pinned: is_pinned, difference, digest, tools }))
    }
}
