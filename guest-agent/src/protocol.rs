//! Reads the daemon's requests and sends the agent's replies, for `server` and the operations that it
//! dispatches to. The messages are defined in `proto/sandboxd/agent/v1/agent.proto`.

use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{Empty, Failure, FailureCode, Reply, Request};
use sandboxd_proto::frame;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::failure::failure;

/// The reply which says that an operation succeeded.
pub const DONE: Kind = Kind::Done(Empty {});

/// The reason why an operation did not complete.
pub enum OperationError {
    /// The operation failed, and the daemon is sent this failure.
    Failed(Failure),
    /// The connection is closed or broken, so no reply can be sent.
    Disconnected,
}

impl From<Failure> for OperationError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// Reads the next request from the daemon.
pub async fn receive(from: &mut (impl AsyncRead + Unpin)) -> Result<Operation, OperationError> {
    let request: Request =
        frame::read(from, frame::MAX_REQUEST_BYTES).await.map_err(|_| OperationError::Disconnected)?;
    let unknown =
        || failure(FailureCode::Unspecified, "this Run's agent is too old for that; create a new Run");
    Ok(request.operation.ok_or_else(unknown)?)
}

/// Sends one reply to the daemon.
pub async fn send(to: &mut (impl AsyncWrite + Unpin), kind: Kind) -> Result<(), OperationError> {
    frame::write(to, &Reply { kind: Some(kind) }).await.map_err(|_| OperationError::Disconnected)
}
