//! What carries the messages of one server instance. For a stdio server that is a Run, in `sandbox`. For a
//! remote server it is a helper process, in `remote`. The rest of this crate treats the two alike.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use sandboxd_proto::v1::OutputChunk;

use super::launch::Launch;
use super::queue;
use super::server::WaitResult;
use sandboxd_egress::DenialWatch;
use sandboxd_model::{Result, RunId};
use sandboxd_parsers::jsonrpc::Id;

/// A transport that has just been started or taken over, and the stream of its stdout and stderr.
pub struct Connected {
    pub transport: Box<dyn Transport>,
    /// The stream ends when the server does. Each chunk has its offset in stdout or stderr.
    pub output: BoxStream<'static, OutputChunk>,
}

/// Why an instance has ended.
#[derive(Clone)]
pub struct EndInfo {
    /// A sentence that starts with "the server".
    pub why: String,
    /// Whether the server ended without being stopped by sandboxd, and other than by exiting with status 0.
    pub is_failure: bool,
}

#[async_trait]
pub trait Transport: Send + Sync {
    /// Identifies the instance. For a stdio server, this is the id of its Run.
    fn id(&self) -> &RunId;

    /// Writes the queued lines to the server. The item `None` ends the server's input.
    async fn write_input(&self, queued: queue::Receiver<Option<Bytes>>) -> Result<()>;

    /// Does whatever the instance needs in the background, for as long as this future is polled.
    async fn keep_alive(&self);

    /// Collects the egress denials from now on.
    fn watch_denials(&self) -> DenialWatch;

    /// Returns the egress denials after `start`, the newest first, if the server could have hidden them.
    fn denials_since(&self, _start: std::time::Instant) -> Vec<sandboxd_model::Denial> {
        Vec::new()
    }

    /// Whether the server may refuse a request because it no longer knows its session.
    fn may_lose_session(&self) -> bool {
        false
    }

    /// Returns the failure for which the answer that was just read stands, if the server did not write that
    /// answer.
    fn take_failure(&self, _id: &Id) -> Option<WaitResult> {
        None
    }

    /// Makes the server end, so that its output ends too.
    async fn terminate(&self);

    /// Explains why the server ended. `cause` is why sandboxd stopped it, if sandboxd did.
    fn explain_end(&self, cause: Option<String>, launch: &Launch, stderr: &str) -> EndInfo;

    /// Removes all that is left of the instance.
    async fn destroy(&self) -> Result<()>;

    /// Returns what the next daemon needs in order to take the instance over.
    fn handle(&self) -> String;

    /// Lets the server's state outlive this value and this daemon.
    fn detach(&self);
}
