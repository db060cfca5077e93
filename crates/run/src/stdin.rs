//! Streams data to a call's stdin over one long-lived connection to the agent. MCP sessions use this, because
//! they make many small writes that need no reply.

use bytes::Bytes;
use sandboxd_proto::agent::CallRef;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use sandboxd_proto::frame::CHUNK_BYTES;

use super::agent::{Connection, DONE, send};
use super::call::Call;
use sandboxd_model::Result;

/// A call's stdin. Its methods wait for as long as the call does not read its stdin.
pub struct Stdin(Connection);

impl Call {
    pub async fn stream_stdin(&self) -> Result<Stdin> {
        self.run_if_running()?
            .request(AgentRequest::StreamStdin(CallRef { call_id: self.id() }))
            .await
            .map(Stdin)
    }
}

impl Stdin {
    pub async fn write(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            send(&mut self.0.stream, AgentRequest::Data(data.split_to(data.len().min(CHUNK_BYTES)))).await?;
        }
        Ok(())
    }

    pub async fn close(mut self) -> Result<()> {
        send(&mut self.0.stream, DONE).await?;
        self.0.receive().await.map(drop)
    }
}
