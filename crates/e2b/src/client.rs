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

/// A connection to the daemon, with the identity of one caller. A clone shares the connection.
#[derive(Clone)]
pub struct Client(Transport);

pub type Transport = InterceptedService<Channel, AddHeaders>;

/// Adds the caller's token, if it has one, to each request.
#[derive(Clone)]
pub struct AddHeaders(Arc<dyn Fn(Request<()>) -> Result<Request<()>, Status> + Send + Sync>);

impl Interceptor for AddHeaders {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        (self.0)(request)
    }
}

impl Client {
    pub fn new(channel: Channel, interceptor: impl Interceptor + Clone + Send + Sync + 'static) -> Self {
        Self(Transport::new(channel, AddHeaders(Arc::new(move |request| interceptor.clone().call(request)))))
    }

    pub fn calls(&self) -> CallServiceClient<Transport> {
        CallServiceClient::new(self.0.clone())
    }

    /// Returns a client with no limit on the size of a response, because a result can hold a large image.
    pub fn code(&self) -> CodeServiceClient<Transport> {
        CodeServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn files(&self) -> FileServiceClient<Transport> {
        FileServiceClient::new(self.0.clone())
    }

    pub fn host(&self) -> HostServiceClient<Transport> {
        HostServiceClient::new(self.0.clone())
    }

    pub fn images(&self) -> ImageServiceClient<Transport> {
        ImageServiceClient::new(self.0.clone())
    }

    pub fn ports(&self) -> PortServiceClient<Transport> {
        PortServiceClient::new(self.0.clone())
    }

    /// Returns a client with no limit on the size of a response, because a page of Runs has their variables.
    pub fn runs(&self) -> RunServiceClient<Transport> {
        RunServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn snapshots(&self) -> SnapshotServiceClient<Transport> {
        SnapshotServiceClient::new(self.0.clone())
    }
}
