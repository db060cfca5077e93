//! Connects to a TCP port on a Run's loopback interface through the agent, for the `Forward` RPC. Such a
//! connection may stay idle for as long as the Run lives.

use bytes::Bytes;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use sandboxd_proto::frame::CHUNK_BYTES;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::OwnedSemaphorePermit;

use super::agent::{self, AGENT_TIMEOUT, DONE, unexpected_reply};
use super::lifecycle::Run;
use sandboxd_model::Result;

/// The receiving half of a forwarded connection.
pub struct PortReader(OwnedReadHalf);

/// The sending half of a forwarded connection. Dropping it closes the connection in both directions.
pub struct PortWriter {
    stream: OwnedWriteHalf,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Run {
    pub async fn connect_port(&self, port: u16) -> Result<(PortReader, PortWriter)> {
        self.ensure_not_ended_or_paused()?;
        let mut connection = self.request(AgentRequest::ConnectPort(port.into())).await?;
        connection.receive_within(AGENT_TIMEOUT).await.map_err(|error| self.explain_error(error))?;
        let (reader, writer) = connection.stream.into_split();
        Ok((PortReader(reader), PortWriter { stream: writer, _permit: connection.permit }))
    }
}

impl PortReader {
    /// Returns the next data, or `None` once the server has closed its side.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        match agent::receive(&mut self.0).await? {
            Kind::Data(data) => Ok(Some(data)),
            Kind::Done(_) => Ok(None),
            _ => Err(unexpected_reply()),
        }
    }
}

impl PortWriter {
    pub async fn send(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            agent::send(&mut self.stream, AgentRequest::Data(data.split_to(data.len().min(CHUNK_BYTES))))
                .await?;
        }
        Ok(())
    }

    pub async fn half_close(&mut self) -> Result<()> {
        agent::send(&mut self.stream, DONE).await
    }
}
