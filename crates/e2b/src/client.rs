//! The gRPC client with which the endpoint acts for one key.

use std::sync::Arc;

use sandboxd_proto::v1::call_service_client::CallServiceClient;
use sandboxd_proto::v1::code_service_client::CodeServiceClient;
use sandboxd_proto::v1::file_service_client::FileServiceClient;
use sandboxd_proto::v1::host_service_client::HostServiceClient;
use sandboxd_proto::v1::image_service_client::ImageServiceClient;
use sandboxd_proto::v1::port_service_client::PortServiceClient;
use sandboxd_proto::v1::run_service_client::RunServiceClient;
use sandboxd_proto::v1::snapshot_service_client::SnapshotServiceClient;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Request, Status};

/// The connections to the daemon, with the identity of one caller. A clone shares them.
///
/// A program that does not read from its port stalls a forward, and enough stalled forwards use up the window
/// of their HTTP/2 connection. So each kind of [`Traffic`] has a connection of its own.
#[derive(Clone)]
pub struct Client(Arc<Connections>);

struct Connections {
    api: Transport,
    public_ports: Transport,
    token_ports: Transport,
}

/// The kind of a request to a sandbox's port.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Public,
    WithToken,
}

pub type Transport = InterceptedService<Channel, AddHeaders>;

/// Adds the caller's token, if it has one, to each request.
#[derive(Clone)]
pub struct AddHeaders(Arc<ChangeRequest>);

type ChangeRequest = dyn Fn(Request<()>) -> Result<Request<()>, Status> + Send + Sync;

impl Interceptor for AddHeaders {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        (self.0)(request)
    }
}

impl Client {
    /// `new_channel` must return a channel with a connection of its own each time.
    pub fn new(
        new_channel: impl Fn() -> anyhow::Result<Channel>,
        interceptor: impl Interceptor + Clone + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let add_headers = AddHeaders(Arc::new(move |request| interceptor.clone().call(request)));
        let connect = || new_channel().map(|channel| Transport::new(channel, add_headers.clone()));
        Ok(Self(Arc::new(Connections { api: connect()?, public_ports: connect()?, token_ports: connect()? })))
    }

    pub fn calls(&self) -> CallServiceClient<Transport> {
        CallServiceClient::new(self.0.api.clone())
    }

    /// Returns a client with no limit on the size of a response, because a result can hold a large image.
    pub fn code(&self) -> CodeServiceClient<Transport> {
        CodeServiceClient::new(self.0.api.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn files(&self) -> FileServiceClient<Transport> {
        FileServiceClient::new(self.0.api.clone())
    }

    pub fn host(&self) -> HostServiceClient<Transport> {
        HostServiceClient::new(self.0.api.clone())
    }

    pub fn images(&self) -> ImageServiceClient<Transport> {
        ImageServiceClient::new(self.0.api.clone())
    }

    pub fn ports(&self, traffic: Traffic) -> PortServiceClient<Transport> {
        PortServiceClient::new(match traffic {
            Traffic::Public => self.0.public_ports.clone(),
            Traffic::WithToken => self.0.token_ports.clone(),
        })
    }

    /// Returns a client with no limit on the size of a response, because a page of Runs has their variables.
    pub fn runs(&self) -> RunServiceClient<Transport> {
        RunServiceClient::new(self.0.api.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn snapshots(&self) -> SnapshotServiceClient<Transport> {
        SnapshotServiceClient::new(self.0.api.clone())
    }
}
