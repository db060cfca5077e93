//! The gRPC services. They turn wire types into domain types and back, and leave every decision to the gate.

mod calls;
mod egress;
mod files;
mod from_wire;
mod host;
mod mcp;
mod ports;
mod runs;
mod status;
mod to_wire;

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use sandboxd_proto::v1::call_service_server::{self, CallServiceServer};
use sandboxd_proto::v1::file_service_server::{self, FileServiceServer};
use sandboxd_proto::v1::host_service_server::{self, HostServiceServer};
use sandboxd_proto::v1::mcp_service_server::{self, McpServiceServer};
use sandboxd_proto::v1::port_service_server::{self, PortServiceServer};
use sandboxd_proto::v1::run_service_server::{self, RunServiceServer};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};
use tower::util::MapResponseLayer;

use crate::gate::Gate;
use crate::model::Caller;
use crate::model::limits::{MCP_MESSAGE_BYTES, MESSAGE_BYTES};

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Api {
    gate: Arc<Gate>,
}

impl Api {
    fn open<T>(&self, request: Request<T>) -> Result<(Caller, T), Status> {
        let credentials = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
        Ok((self.gate.identify(credentials.map(|peer| peer.uid()))?, request.into_inner()))
    }
}

/// Serves until it is dropped.
pub async fn serve(gate: Gate, listener: UnixListener) -> anyhow::Result<()> {
    let api = Api { gate: Arc::new(gate) };
    let (reporter, health) = tonic_health::server::health_reporter();
    for service in [
        call_service_server::SERVICE_NAME,
        file_service_server::SERVICE_NAME,
        host_service_server::SERVICE_NAME,
        mcp_service_server::SERVICE_NAME,
        port_service_server::SERVICE_NAME,
        run_service_server::SERVICE_NAME,
    ] {
        reporter.set_service_status(service, tonic_health::ServingStatus::Serving).await;
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sandboxd_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that a client with no protos can show an error's details.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    // Running out of descriptors must neither end the daemon nor make it spin.
    let connections = UnixListenerStream::new(listener).filter_map(async |accepted| {
        if let Err(error) = &accepted {
            tracing::warn!(%error, "cannot accept a connection");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        accepted.is_ok().then_some(accepted)
    });

    Server::builder()
        // Far apart, so that uploads which a Run is slow to take do not stall the rest of a connection.
        .initial_stream_window_size(512 << 10)
        .initial_connection_window_size(64 << 20)
        .layer(MapResponseLayer::new(status::explain_oversized_message))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(CallServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(FileServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(HostServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(McpServiceServer::new(api.clone()).max_decoding_message_size(MCP_MESSAGE_BYTES))
        .add_service(PortServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(RunServiceServer::new(api).max_decoding_message_size(MESSAGE_BYTES))
        .serve_with_incoming(connections)
        .await?;
    Ok(())
}
