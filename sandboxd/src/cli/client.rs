//! The gRPC client that every command uses.
//!
//! It finds the daemon through `SANDBOXD_ADDRESS` or the default socket, and can start a private daemon if
//! none is running.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::FutureExt;
use hyper_util::rt::TokioIo;
use sandboxd_proto::v1::approval_service_client::ApprovalServiceClient;
use sandboxd_proto::v1::audit_service_client::AuditServiceClient;
use sandboxd_proto::v1::call_service_client::CallServiceClient;
use sandboxd_proto::v1::code_service_client::CodeServiceClient;
use sandboxd_proto::v1::file_service_client::FileServiceClient;
use sandboxd_proto::v1::host_service_client::HostServiceClient;
use sandboxd_proto::v1::image_service_client::ImageServiceClient;
use sandboxd_proto::v1::mcp_service_client::McpServiceClient;
use sandboxd_proto::v1::port_service_client::PortServiceClient;
use sandboxd_proto::v1::run_service_client::RunServiceClient;
use sandboxd_proto::v1::snapshot_service_client::SnapshotServiceClient;
use tokio::net::UnixStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint, Identity};

use super::environment::{self, HeaderInterceptor};
use crate::daemon::PrivateDaemon;
use sandboxd_config::{ConfigSource, DEFAULT_SOCKET, LiveConfig};

const ADDRESS_VARIABLE: &str = "SANDBOXD_ADDRESS";
/// While a request is open, the client pings a daemon that has been silent for this long.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// The open requests fail if the daemon does not answer a ping within this time.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// A connection to the daemon, which reconnects automatically after the daemon restarts.
#[derive(Clone)]
pub struct Client {
    transport: Transport,
    /// Whether the daemon is a private one, which ends with this process and accepts no idempotency keys.
    pub is_private: bool,
}

type Transport = InterceptedService<Channel, HeaderInterceptor>;

/// Who may serve a Unix socket that a client connects to.
#[derive(Clone, Copy, PartialEq)]
enum ServedBy {
    Anyone,
    Root,
}

impl Client {
    pub async fn connect() -> Result<Self> {
        Self::connect_if_running().await?.ok_or_else(|| {
            anyhow!("no daemon is at {DEFAULT_SOCKET}; start one with `sudo sandboxd serve`, or set {ADDRESS_VARIABLE}")
        })
    }

    /// Connects to the daemon. Returns `None` if `SANDBOXD_ADDRESS` is not set and no daemon is listening on
    /// the default socket.
    pub async fn connect_if_running() -> Result<Option<Self>> {
        if let Some(url) = remote_url() {
            let connect = async {
                anyhow::Ok(
                    with_http2_settings(Endpoint::from_shared(url.clone())?)
                        .tls_config(environment::tls()?)?
                        .connect()
                        .await?,
                )
            };
            let channel = connect.await.with_context(|| format!("connect to {url}"))?;
            let transport = Transport::new(channel, HeaderInterceptor { is_remote: true });
            return Ok(Some(Self { transport, is_private: false }));
        }
        let path = socket_path()?;
        let is_default = environment::variable(ADDRESS_VARIABLE).is_none();
        let is_absent =
            |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        match UnixStream::connect(&path).await {
            Ok(stream) => Ok(Some(Self::local(socket_channel(path, ServedBy::Anyone, Some(stream))))),
            Err(error) if is_default && is_absent(&error) => Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(
                    "you may not connect to {}; use sudo, or join the daemon's socket_group",
                    path.display()
                )
            }
            Err(error) => bail!("no daemon answers at {}: {error}; check {ADDRESS_VARIABLE}", path.display()),
        }
    }

    /// Calls `work` with a client of the running daemon. If no daemon is running, this starts a private
    /// daemon with the config file `config`, and stops it afterwards.
    pub async fn with_running_or_private_daemon<T>(
        config: Option<&Path>,
        work: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(client) = Self::connect_if_running().await? {
            ensure!(
                config.is_none(),
                "--config is for a private daemon, but one is running already; leave it out"
            );
            return work(&client).await;
        }
        ensure!(
            rustix::process::geteuid().is_root(),
            "no daemon is running, and a private one needs root; use sudo, or start one with `sudo sandboxd serve`"
        );
        let daemon = PrivateDaemon::start(LiveConfig::load(ConfigSource {
            file: config.map(Into::into),
            ..ConfigSource::default()
        })?)
        .await?;
        let outcome = work(&Self::for_private_daemon(&daemon)).await;
        daemon.stop().await?;
        outcome
    }

    pub fn for_private_daemon(daemon: &PrivateDaemon) -> Self {
        Self { is_private: true, ..Self::local(socket_channel(daemon.socket(), ServedBy::Anyone, None)) }
    }

    /// Connects to a local daemon that runs as root. Any program can set `SANDBOXD_ADDRESS` to a socket of
    /// its own, so a password may be sent only through such a client.
    pub async fn connect_to_root() -> Result<Self> {
        ensure!(!is_daemon_remote(), "the daemon asks for your password, which is never sent remotely");
        let path = socket_path()?;
        connect_socket(path.clone(), ServedBy::Root).await?;
        Ok(Self::local(socket_channel(path, ServedBy::Root, None)))
    }

    fn local(channel: Channel) -> Self {
        Self { transport: Transport::new(channel, HeaderInterceptor { is_remote: false }), is_private: false }
    }

    pub fn approvals(&self) -> ApprovalServiceClient<Transport> {
        ApprovalServiceClient::new(self.transport.clone())
    }

    pub fn audit(&self) -> AuditServiceClient<Transport> {
        AuditServiceClient::new(self.transport.clone())
    }

    pub fn host(&self) -> HostServiceClient<Transport> {
        HostServiceClient::new(self.transport.clone())
    }

    pub fn images(&self) -> ImageServiceClient<Transport> {
        ImageServiceClient::new(self.transport.clone())
    }

    pub fn runs(&self) -> RunServiceClient<Transport> {
        RunServiceClient::new(self.transport.clone())
    }

    /// Returns a call client with no limit on the size of a response. `--json` requests all of the output
    /// that the Run has kept, which can exceed tonic's default limit.
    pub fn calls(&self) -> CallServiceClient<Transport> {
        CallServiceClient::new(self.transport.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn code(&self) -> CodeServiceClient<Transport> {
        CodeServiceClient::new(self.transport.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn files(&self) -> FileServiceClient<Transport> {
        FileServiceClient::new(self.transport.clone())
    }

    pub fn mcp(&self) -> McpServiceClient<Transport> {
        McpServiceClient::new(self.transport.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn snapshots(&self) -> SnapshotServiceClient<Transport> {
        SnapshotServiceClient::new(self.transport.clone())
    }

    pub fn ports(&self) -> PortServiceClient<Transport> {
        PortServiceClient::new(self.transport.clone())
    }
}

/// Returns a channel to the daemon that connects on its first request. If `identity` is given, it replaces
/// the client certificate that the environment names.
pub fn lazy_channel(identity: Option<Identity>) -> Result<Channel> {
    let Some(url) = remote_url() else { return Ok(socket_channel(socket_path()?, ServedBy::Anyone, None)) };
    let tls = identity.into_iter().fold(environment::tls()?, |tls, identity| tls.identity(identity));
    Ok(with_http2_settings(Endpoint::from_shared(url)?).tls_config(tls)?.connect_lazy())
}

/// Returns a channel to the Unix socket at `path`. It uses `connected` first, and connects whenever it has to.
fn socket_channel(path: PathBuf, served_by: ServedBy, mut connected: Option<UnixStream>) -> Channel {
    let connector = tower::service_fn(move |_| match connected.take() {
        Some(stream) => std::future::ready(Ok(TokioIo::new(stream))).left_future(),
        None => connect_socket(path.clone(), served_by).right_future(),
    });
    with_http2_settings(Endpoint::from_static("http://localhost")).connect_with_connector_lazy(connector)
}

/// Returns whether the daemon is reached over the network, and so may be on another machine.
pub fn is_daemon_remote() -> bool {
    remote_url().is_some()
}

fn remote_url() -> Option<String> {
    environment::variable(ADDRESS_VARIABLE).filter(|address| address.starts_with("https://"))
}

async fn connect_socket(path: PathBuf, served_by: ServedBy) -> io::Result<TokioIo<UnixStream>> {
    let stream = UnixStream::connect(&path).await?;
    let uid = stream.peer_cred()?.uid();
    if served_by == ServedBy::Root && uid != 0 {
        let path = path.display();
        let problem =
            format!("{path} is served by uid {uid} and not by root, so it must not get your password");
        return Err(io::Error::other(problem));
    }
    Ok(TokioIo::new(stream))
}

fn with_http2_settings(endpoint: Endpoint) -> Endpoint {
    endpoint
        // The connection's window is the largest that HTTP/2 allows, so that the stalled streams of
        // `sandboxd forward` or `sandboxd e2b serve` do not stall the others.
        .initial_stream_window_size(512 << 10)
        .initial_connection_window_size(i32::MAX as u32)
        // A request has no deadline, because a command may be silent for hours. Pings detect a hung daemon.
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
}

/// Returns the path of a local daemon's socket.
fn socket_path() -> Result<PathBuf> {
    let Some(address) = environment::variable(ADDRESS_VARIABLE) else { return Ok(DEFAULT_SOCKET.into()) };
    match address.strip_prefix("unix://").or(address.strip_prefix("unix:")) {
        Some(path) => Ok(path.into()),
        None if address.contains("://") => {
            bail!("{ADDRESS_VARIABLE} must be a socket's path, a unix:// URL or an https:// URL")
        }
        None => Ok(address.into()),
    }
}
