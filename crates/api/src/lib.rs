//! The gRPC server. It converts protobuf messages to domain types and back, and leaves it to the gate to
//! decide what a caller may do.
//!
//! `connections` accepts local and TLS connections, and `middleware` identifies the caller of each request.
//! The request then reaches its service, each of which has a file: `runs`, `calls`, `files` and so on.
//! `from_wire`, `to_wire`, `run_settings` and `status` do the conversions. `unread` limits the memory of
//! responses that clients have not read yet, and `first_message` limits the wait for a request stream to begin.
//! `metrics` is a separate plain HTTP server for monitoring.

mod approvals;
mod audit;
mod calls;
mod code;
mod connections;
mod files;
mod first_message;
mod from_wire;
mod host;
mod images;
mod mcp;
mod mcp_login;
mod metrics;
mod middleware;
mod ports;
mod run_settings;
mod runs;
mod snapshots;
mod status;
mod to_wire;
mod unread;

use std::sync::Arc;

use futures_util::stream::BoxStream;
use sandboxd_proto::v1::approval_service_server::{self, ApprovalServiceServer};
use sandboxd_proto::v1::audit_service_server::{self, AuditServiceServer};
use sandboxd_proto::v1::call_service_server::{self, CallServiceServer};
use sandboxd_proto::v1::code_service_server::{self, CodeServiceServer};
use sandboxd_proto::v1::file_service_server::{self, FileServiceServer};
use sandboxd_proto::v1::host_service_server::{self, HostServiceServer};
use sandboxd_proto::v1::image_service_server::{self, ImageServiceServer};
use sandboxd_proto::v1::mcp_service_server::{self, McpServiceServer};
use sandboxd_proto::v1::port_service_server::{self, PortServiceServer};
use sandboxd_proto::v1::run_service_server::{self, RunServiceServer};
use sandboxd_proto::v1::snapshot_service_server::{self, SnapshotServiceServer};
use tokio::net::{TcpListener, UnixListener};
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tower::layer::layer_fn;
use tower::service_fn;

pub use self::metrics::serve_metrics;
use self::status::RpcError;
use sandboxd_gate::{Gate, RequestContext};
use sandboxd_model::limits::{MCP_MESSAGE_BYTES, MESSAGE_BYTES};

/// The size limit of a health check request. It is small because these requests need no credentials.
const HEALTH_MESSAGE_BYTES: usize = 512;

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// Implements all of the gRPC services.
#[derive(Clone)]
struct Api {
    gate: Arc<Gate>,
}

impl Api {
    /// Runs the handler of one RPC with the context that the middleware attached. If the handler fails, the
    /// gate is told, so that it can audit a refusal.
    async fn handle<T, R, F>(
        &self,
        request: Request<T>,
        handler: impl FnOnce(RequestContext, T) -> F,
    ) -> Reply<R>
    where
        F: Future<Output = Result<Response<R>, RpcError>>,
    {
        let context = request.extensions().get::<RequestContext>().cloned();
        let context = context.ok_or_else(|| Status::internal("the caller was not identified"))?;
        let outcome = match self.gate.check_rights_unchanged(&context) {
            Ok(()) => handler(context.clone(), request.into_inner()).await,
            Err(error) => Err(error.into()),
        };
        if let Err(RpcError::Daemon(error)) = &outcome {
            // Only the reason is logged, because the message may quote the request's arguments.
            tracing::debug!(reason = ?error.reason, "the request failed");
            self.gate.record_refusal(&context, error);
        }
        Ok(outcome?)
    }
}

/// Serves the API on the Unix socket `local`, and over TLS on `remote`, until this future is dropped.
pub async fn serve(gate: Arc<Gate>, local: UnixListener, remote: Option<TcpListener>) -> anyhow::Result<()> {
    let api = Api { gate: gate.clone() };
    let (reporter, health) = tonic_health::server::health_reporter();
    for service in [
        approval_service_server::SERVICE_NAME,
        audit_service_server::SERVICE_NAME,
        call_service_server::SERVICE_NAME,
        code_service_server::SERVICE_NAME,
        file_service_server::SERVICE_NAME,
        host_service_server::SERVICE_NAME,
        image_service_server::SERVICE_NAME,
        mcp_service_server::SERVICE_NAME,
        port_service_server::SERVICE_NAME,
        snapshot_service_server::SERVICE_NAME,
    ] {
        reporter.set_service_status(service, ServingStatus::Serving).await;
    }
    let mut draining = gate.watch_draining();
    let report_draining = async {
        loop {
            let status = if draining.borrow_and_update().is_some() {
                ServingStatus::NotServing
            } else {
                ServingStatus::Serving
            };
            reporter.set_service_status(run_service_server::SERVICE_NAME, status).await;
            draining.changed().await?;
        }
    };
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sandboxd_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // These descriptors let a client without the .proto files display an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let connections = connections::accept(local, remote, gate.config.clone());
    let middleware = layer_fn(move |routes: Routes| {
        let gate = gate.clone();
        service_fn(move |request| middleware::handle(gate.clone(), routes.clone(), request))
    });

    let serving = Server::builder()
        // The connection's window is much larger than a stream's, so that an upload that a Run is slow to
        // read does not stall the other streams on the connection.
        .initial_stream_window_size(512 << 10)
        .initial_connection_window_size(64 << 20)
        // With the default frame size of 16 KiB, an upload costs several times as much CPU.
        .max_frame_size(256 << 10)
        .layer(middleware)
        .add_service(health.max_decoding_message_size(HEALTH_MESSAGE_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(ApprovalServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(AuditServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(CallServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(CodeServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(FileServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(HostServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(ImageServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(McpServiceServer::new(api.clone()).max_decoding_message_size(MCP_MESSAGE_BYTES))
        .add_service(PortServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(RunServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(SnapshotServiceServer::new(api).max_decoding_message_size(MESSAGE_BYTES))
        .serve_with_incoming(connections);
    tokio::select! {
        biased;
        stopped = report_draining => stopped,
        stopped = serving => Ok(stopped?),
    }
}
