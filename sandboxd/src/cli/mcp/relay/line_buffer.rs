//! Puts the lines of a relayed session together from their chunks, and limits how many large ones are in
//! memory.

use std::sync::Arc;

use bytes::Bytes;
use sandboxd_mcp_gateway::LARGE_LINE_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The start of a line, or the owner of a finished line's bytes.
#[derive(Default)]
pub struct LineBuffer {
    bytes: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
}

impl LineBuffer {
    /// Adds a piece, and returns the line if the piece ends it. A line that grows large first waits for one
    /// of `large_lines`, and keeps that permit until its bytes are dropped.
    pub async fn push(&mut self, piece: &[u8], large_lines: Option<&Arc<Semaphore>>) -> Option<Bytes> {
        if let Some(permits) = large_lines
            && self.permit.is_none()
            && self.bytes.len() + piece.len() > LARGE_LINE_BYTES
        {
            self.permit = permits.clone().acquire_owned().await.ok();
        }
        self.bytes.extend_from_slice(piece);
        piece.ends_with(b"\n").then(|| Bytes::from_owner(std::mem::take(self)))
    }
}

impl AsRef<[u8]> for LineBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
