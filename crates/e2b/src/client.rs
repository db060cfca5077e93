//! The gRPC client with which the endpoint acts for one key.

use std::sync::{Arc, Mutex};

use http::StatusCode;
use sandboxd_model::lock;
use sandboxd_proto::v1::call_service_client::CallServiceClient;
use sandboxd_proto::v1::code_service_client::CodeServiceClient;
use sandboxd_proto::v1::file_service_client::FileServiceClient;
use sandboxd_proto::v1::host_service_client::HostServiceClient;
use sandboxd_proto::v1::image_service_client::ImageServiceClient;
use sandboxd_proto::v1::port_service_client::PortServiceClient;
use sandboxd_proto::v1::run_service_client::RunServiceClient;
use sandboxd_proto::v1::snapshot_service_client::SnapshotServiceClient;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Request, Status};

use crate::error::{Error, Result};

/// A forward to a program that does not read holds up to 512 KiB of the 64 MiB window of its HTTP/2 connection
/// to the daemon. This many cannot use up the window, so they stall no other forward.
const FORWARDS_PER_CONNECTION: usize = 64;
const MAX_PUBLIC_FORWARDS: usize = 512;
const MAX_TOKEN_FORWARDS: usize = 4096;

/// The connections to the daemon, with the identity of one caller. A clone shares them.
#[derive(Clone)]
pub struct Client(Arc<Connections>);

struct Connections {
    api: Transport,
    public_ports: PortConnections,
    token_ports: PortConnections,
    connect: Box<dyn Fn() -> anyhow::Result<Transport> + Send + Sync>,
}

/// The connections for one kind of [`Traffic`], each with its free slots. One is added when all are full.
type PortConnections = Mutex<Vec<(Transport, Arc<Semaphore>)>>;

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
        new_channel: impl Fn() -> anyhow::Result<Channel> + Send + Sync + 'static,
        interceptor: impl Interceptor + Clone + Send + Sync + 'static,
    ) -> anyhow::Result<Self> {
        let add_headers = AddHeaders(Arc::new(move |request| interceptor.clone().call(request)));
        let connect = move || new_channel().map(|channel| Transport::new(channel, add_headers.clone()));
        Ok(Self(Arc::new(Connections {
            api: connect()?,
            public_ports: Mutex::default(),
            token_ports: Mutex::default(),
            connect: Box::new(connect),
        })))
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

    /// Returns a client for one forward, and the slot that the forward must hold until both of its streams end.
    pub(crate) fn ports(
        &self,
        traffic: Traffic,
    ) -> Result<(PortServiceClient<Transport>, OwnedSemaphorePermit)> {
        let (mut connections, max) = match traffic {
            Traffic::Public => (lock(&self.0.public_ports), MAX_PUBLIC_FORWARDS),
            Traffic::WithToken => (lock(&self.0.token_ports), MAX_TOKEN_FORWARDS),
        };
        loop {
            for (transport, slots) in connections.iter() {
                if let Ok(slot) = slots.clone().try_acquire_owned() {
                    return Ok((PortServiceClient::new(transport.clone()), slot));
                }
            }
            if connections.len() * FORWARDS_PER_CONNECTION >= max {
                let message = format!("{max} requests to this key's ports are open already; try again later");
                return Err(Error::new(StatusCode::TOO_MANY_REQUESTS, message));
            }
            let transport = (self.0.connect)().map_err(std::io::Error::other)?;
            connections.push((transport, Arc::new(Semaphore::new(FORWARDS_PER_CONNECTION))));
        }
    }

    /// Returns a client with no limit on the size of a response, because a page of Runs has their variables.
    pub fn runs(&self) -> RunServiceClient<Transport> {
        RunServiceClient::new(self.0.api.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn snapshots(&self) -> SnapshotServiceClient<Transport> {
        SnapshotServiceClient::new(self.0.api.clone())
    }
}
