//! The trait through which the gateway starts servers. The CLI implements it with the daemon's API.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use tokio::sync::mpsc;

use crate::resource::Resource;

#[async_trait]
pub trait Servers: Send + Sync {
    /// Starts a new instance of a server for `subject`. It must share nothing with other subjects' instances.
    async fn connect(&self, resource: &Resource, subject: &str) -> Result<Channels, ConnectError>;
}

/// The two directions of a stdio server. Each item is one whole line, with its newline.
pub struct Channels {
    /// Dropping this asks the server to end.
    pub input: mpsc::Sender<Bytes>,
    /// An error is the last item, and says why the server has ended.
    pub output: BoxStream<'static, Result<Bytes, String>>,
    /// Whether the server takes some of the host's capacity. A remote one does not.
    pub has_run: bool,
}

pub enum ConnectError {
    /// The server does not exist, or the gateway may not use it.
    NotFound,
    /// The server cannot start until another Run has ended.
    Full(String),
    /// Another limit or an outage prevents the start for now.
    Unavailable(String),
    Failed(String),
}
