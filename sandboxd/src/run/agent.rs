//! The daemon's side of a connection to an agent. The agent is not trusted: each frame is bounded, and each
//! message is clipped and made inert.

use std::io;
use std::time::Duration;

use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{Empty, Failure, FailureCode, Reply, Request};
use sandboxd_proto::frame;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::model::{Error, Reason, Result, clip};

/// How long an agent may take over something that does not wait for the workload.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub const DONE: Operation = Operation::Done(Empty {});

pub struct Connection {
    pub stream: UnixStream,
    /// Its share of a sandbox that has only so many.
    pub permit: Option<OwnedSemaphorePermit>,
}

impl Connection {
    pub async fn open(
        stream: io::Result<UnixStream>,
        permit: Option<OwnedSemaphorePermit>,
        operation: Operation,
    ) -> Result<Self> {
        let mut stream = stream.map_err(broken)?;
        send(&mut stream, operation).await?;
        Ok(Self { stream, permit })
    }

    pub async fn send_within(&mut self, patience: Duration, operation: Operation) -> Result<()> {
        timeout(patience, send(&mut self.stream, operation)).await.map_err(|_| silent())?
    }

    /// The caller must bound the wait. The Run's deadline always does, by closing the connection.
    pub async fn receive(&mut self) -> Result<Kind> {
        receive(&mut self.stream).await
    }

    pub async fn receive_within(&mut self, patience: Duration) -> Result<Kind> {
        timeout(patience, self.receive()).await.map_err(|_| silent())?
    }
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), operation: Operation) -> Result<()> {
    frame::write(to, &Request { operation: Some(operation) }).await.map_err(broken)
}

/// A `failure` comes back as an error.
pub async fn receive(from: &mut (impl AsyncRead + Unpin)) -> Result<Kind> {
    match frame::read::<Reply>(from, frame::MAX_REPLY_BYTES).await.map_err(broken)?.kind {
        Some(Kind::Failure(failure)) => Err(refusal(&failure)),
        Some(kind) => Ok(kind),
        None => Err(unexpected()),
    }
}

fn broken(error: io::Error) -> Error {
    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
        return busy(format!("the daemon itself is short of resources: {error}"));
    }
    Error::new(Reason::RunUnresponsive, format!("the connection to the Run's agent broke: {error}"))
}

pub fn silent() -> Error {
    Error::new(Reason::RunUnresponsive, "the Run's agent did not answer in time")
}

pub fn unexpected() -> Error {
    Error::new(Reason::RunUnresponsive, "the Run's agent gave an answer that makes no sense")
}

fn refusal(failure: &Failure) -> Error {
    let reason = match failure.code() {
        FailureCode::Unspecified => Reason::Internal,
        FailureCode::FileNotFound => Reason::FileNotFound,
        FailureCode::PermissionDenied => Reason::FilePermissionDenied,
        FailureCode::IsADirectory => Reason::IsADirectory,
        FailureCode::NotADirectory => Reason::NotADirectory,
        FailureCode::NotARegularFile => Reason::NotARegularFile,
        FailureCode::FileExists => Reason::FileExists,
        FailureCode::DirectoryNotEmpty => Reason::DirectoryNotEmpty,
        FailureCode::DiskFull => Reason::DiskFull,
        FailureCode::BadPath => Reason::BadPath,
        FailureCode::BadArchive => Reason::BadArchive,
        FailureCode::UnknownUser => Reason::UnknownUser,
        FailureCode::RootForbidden => Reason::RootForbidden,
        FailureCode::NoSuchCall => Reason::CallNotFound,
        FailureCode::CallEnded => Reason::CallEnded,
        FailureCode::StdinClosed => Reason::StdinClosed,
        FailureCode::BadOffset => Reason::BadOffset,
        FailureCode::NoTerminal => Reason::NoTerminal,
        FailureCode::PortClosed => Reason::PortClosed,
        FailureCode::PortTaken => Reason::PortTaken,
        FailureCode::Busy => Reason::RunBusy,
        FailureCode::RunExpired => Reason::RunEnded,
    };
    let message = clip(&failure.message, 400);
    if reason == Reason::RunBusy { busy(message) } else { Error::new(reason, message) }
}

pub fn busy(message: String) -> Error {
    Error::new(Reason::RunBusy, message).retry_after(Duration::from_secs(1))
}
