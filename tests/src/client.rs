//! The gRPC client with which tests call the daemon. It has an accessor for each service, and shortcuts for
//! creating Runs, listing them and reading the audit log.

use std::path::Path;

use futures_util::TryStreamExt;
use hyper_util::rt::TokioIo;
use rustix::fs::{Gid, Uid};
use sandboxd_proto::v1::approval_service_client::ApprovalServiceClient;
use sandboxd_proto::v1::audit_service_client::AuditServiceClient;
use sandboxd_proto::v1::call_service_client::CallServiceClient;
use sandboxd_proto::v1::file_service_client::FileServiceClient;
use sandboxd_proto::v1::host_service_client::HostServiceClient;
use sandboxd_proto::v1::image_service_client::ImageServiceClient;
use sandboxd_proto::v1::mcp_service_client::McpServiceClient;
use sandboxd_proto::v1::port_service_client::PortServiceClient;
use sandboxd_proto::v1::run_service_client::RunServiceClient;
use sandboxd_proto::v1::snapshot_service_client::SnapshotServiceClient;
use sandboxd_proto::v1::{ListRunsRequest, ReadAuditRequest, Run};
use serde_json::Value;
use tonic::transport::{Channel, Endpoint};

/// The daemon's `socket_group`. Every test client connects with this gid.
pub const SOCKET_GID: u32 = 54321;

/// A gRPC client that keeps tonic's default limits, as a user's client would.
#[derive(Clone)]
pub struct Client(pub Channel);

impl Client {
    /// Returns a client that connects to `socket` as the user `uid`. It connects on its first request.
    pub fn new(socket: &Path, uid: u32) -> Self {
        let socket = socket.to_owned();
        let connect = move |_| {
            let socket = socket.clone();
            // The kernel takes the peer credentials from the thread that connects, so a short-lived thread
            // changes its ids and makes the connection.
            let as_user = move || {
                let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(SOCKET_GID));
                rustix::thread::set_thread_res_gid(gid, gid, gid)?;
                rustix::thread::set_thread_res_uid(uid, uid, uid)?;
                std::os::unix::net::UnixStream::connect(socket)
            };
            async move {
                let stream = std::thread::spawn(as_user).join().unwrap()?;
                stream.set_nonblocking(true)?;
                tokio::net::UnixStream::from_std(stream).map(TokioIo::new)
            }
        };
        Self(
            Endpoint::from_static("http://localhost").connect_with_connector_lazy(tower::service_fn(connect)),
        )
    }

    pub fn runs(&self) -> RunServiceClient<Channel> {
        RunServiceClient::new(self.0.clone())
    }

    pub fn calls(&self) -> CallServiceClient<Channel> {
        CallServiceClient::new(self.0.clone())
    }

    pub fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.0.clone())
    }

    pub fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.0.clone())
    }

    pub fn snapshots(&self) -> SnapshotServiceClient<Channel> {
        SnapshotServiceClient::new(self.0.clone())
    }

    pub fn ports(&self) -> PortServiceClient<Channel> {
        PortServiceClient::new(self.0.clone())
    }

    pub fn mcp(&self) -> McpServiceClient<Channel> {
        McpServiceClient::new(self.0.clone())
    }

    pub fn host(&self) -> HostServiceClient<Channel> {
        HostServiceClient::new(self.0.clone())
    }

    pub fn approvals(&self) -> ApprovalServiceClient<Channel> {
        ApprovalServiceClient::new(self.0.clone())
    }

    pub fn audit(&self) -> AuditServiceClient<Channel> {
        AuditServiceClient::new(self.0.clone())
    }

    /// Returns the audit records for `action` that this caller may see. An empty `action` selects them all.
    pub async fn audit_records(&self, action: &str) -> Vec<Value> {
        let batches =
            self.audit().read_audit(ReadAuditRequest { action: action.into(), ..Default::default() }).await;
        let lines =
            batches.unwrap().into_inner().map_ok(|batch| batch.records_json).try_concat().await.unwrap();
        lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the first 1,000 Runs that this caller may see.
    pub async fn list(&self) -> Vec<Run> {
        let request = ListRunsRequest { page_size: 1000, ..Default::default() };
        self.runs().list_runs(request).await.unwrap().into_inner().runs
    }
}
