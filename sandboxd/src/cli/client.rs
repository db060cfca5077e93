//! Finds the daemon, and connects to it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use hyper_util::rt::TokioIo;
use sandboxd_proto::v1::call_service_client::CallServiceClient;
use sandboxd_proto::v1::file_service_client::FileServiceClient;
use sandboxd_proto::v1::mcp_service_client::McpServiceClient;
use sandboxd_proto::v1::port_service_client::PortServiceClient;
use sandboxd_proto::v1::run_service_client::RunServiceClient;
use tokio::net::UnixStream;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};
use tonic_types::StatusExt;

use crate::config::{Config, DEFAULT_SOCKET};
use crate::daemon::PrivateDaemon;

const ADDRESS_VARIABLE: &str = "SANDBOXD_ADDRESS";

/// The flag that sets each field which an error may name.
const FLAGS: [(&str, &str); 12] = [
    ("backend", "--backend"),
    ("caps.cpus", "--cpus"),
    ("caps.disk_bytes", "--disk"),
    ("caps.memory_bytes", "--memory"),
    ("caps.pids", "--pids"),
    ("command.timeout", "--timeout"),
    ("defaults.user", "--user"),
    ("defaults.workdir", "--workdir"),
    ("image", "--image"),
    ("mounts", "--mount"),
    ("profile", "--profile"),
    ("ttl", "--ttl"),
];

/// Connects again by itself after the daemon has restarted.
#[derive(Clone)]
pub struct Client(Channel);

impl Client {
    pub async fn connect() -> Result<Self> {
        Self::connect_if_running().await?.ok_or_else(|| {
            anyhow!("no daemon is at {DEFAULT_SOCKET}; start one with `sudo sandboxd serve`, or set {ADDRESS_VARIABLE}")
        })
    }

    /// Gives nothing if no address was named and no daemon is at the default one.
    pub async fn connect_if_running() -> Result<Option<Self>> {
        let named = std::env::var_os(ADDRESS_VARIABLE).filter(|address| !address.is_empty());
        let path = named
            .as_ref()
            .map_or(Ok(DEFAULT_SOCKET.into()), |address| socket_path(&address.to_string_lossy()))?;
        let is_absent =
            |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused);
        match UnixStream::connect(&path).await {
            Ok(_) => Ok(Some(Self::at(&path))),
            Err(error) if named.is_none() && is_absent(&error) => Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(
                    "you may not connect to {}; use sudo, or join the daemon's socket_group",
                    path.display()
                )
            }
            Err(error) => bail!("no daemon answers at {}: {error}; check {ADDRESS_VARIABLE}", path.display()),
        }
    }

    /// Does `work` on the daemon that is running, or else on a private one that reads `config`.
    pub async fn with_any_daemon<T>(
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
        let daemon = PrivateDaemon::start(Config::load(config)?).await?;
        let outcome = work(&Self::at(&daemon.socket())).await;
        daemon.stop().await?;
        outcome
    }

    pub fn at(path: &Path) -> Self {
        let path = path.to_owned();
        let connector = tower::service_fn(move |_| {
            let path = path.clone();
            async move { UnixStream::connect(path).await.map(TokioIo::new) }
        });
        // Far apart, so that one stalled forwarded connection does not stall the others.
        let endpoint = Endpoint::from_static("http://localhost")
            .initial_stream_window_size(512 << 10)
            .initial_connection_window_size(64 << 20);
        Self(endpoint.connect_with_connector_lazy(connector))
    }

    pub fn runs(&self) -> RunServiceClient<Channel> {
        RunServiceClient::new(self.0.clone())
    }

    /// `--json` asks for all the output that is kept, which is more than the usual limit.
    pub fn calls(&self) -> CallServiceClient<Channel> {
        CallServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn files(&self) -> FileServiceClient<Channel> {
        FileServiceClient::new(self.0.clone())
    }

    pub fn mcp(&self) -> McpServiceClient<Channel> {
        McpServiceClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn ports(&self) -> PortServiceClient<Channel> {
        PortServiceClient::new(self.0.clone())
    }
}

fn socket_path(address: &str) -> Result<PathBuf> {
    match address.strip_prefix("unix://").or(address.strip_prefix("unix:")) {
        Some(path) => Ok(path.into()),
        None if address.contains("://") => {
            bail!("{ADDRESS_VARIABLE} must be a socket's path or a unix:// URL")
        }
        None => Ok(address.into()),
    }
}

/// The stable reason of an error that the daemon gave. One without it comes from the connection.
pub fn reason(status: &Status) -> Option<String> {
    status.get_details_error_info().map(|info| info.reason)
}

/// The daemon's message, naming a flag where it names a field.
pub fn describe(status: &Status) -> String {
    if reason(status).is_none() {
        return format!("the connection to the daemon failed: {}", status.message());
    }
    let renamed = status.message().split_once(": ").and_then(|(field, problem)| {
        let (_, flag) = FLAGS.iter().find(|(known, _)| field.split('[').next() == Some(known))?;
        Some(format!("{flag}: {problem}"))
    });
    renamed.unwrap_or_else(|| status.message().into())
}
