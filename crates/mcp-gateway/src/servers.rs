//! The trait through which the gateway starts servers. The CLI implements it with the daemon's API.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use tokio::sync::{Semaphore, mpsc};

use crate::resource::Resource;

/// The length above which a line counts against its user's limit on large lines.
pub const LARGE_LINE_BYTES: usize = 1 << 20;

#[async_trait]
pub trait Servers: Send + Sync {
    /// Starts a new instance of a server for `subject`. It must share nothing with other subjects' instances.
    ///
    /// A line of output that is longer than [`LARGE_LINE_BYTES`] must hold one of `large_lines` from before
    /// it grows that long until it is dropped.
    async fn connect(
        &self,
        resource: &Resource,
        subject: &str,
        large_lines: Arc<Semaphore>,
    ) -> Result<Channels, ConnectError>;
}

/// The two directions of a stdio server. Each item is one whole line, with its newline.
pub struct Channels {
    /// Dropping this asks the server to end.
    pub input: mpsc::Sender<Bytes>,
    /// An error is the last item, and says why the server has ended.
    pub output: BoxStream<'static, Result<Bytes, String>>,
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
