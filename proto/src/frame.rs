//! Framing for the protocol between the daemon and the agent: a big-endian `u32` length, then one protobuf
//! message.
//!
//! No function here reads past the end of its frame, so a connection can be handed to another process between
//! frames.

use std::io;

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The largest frame that an agent accepts. It has room for a whole gRPC request plus the Run's defaults.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;
/// The largest frame that the daemon accepts from an agent.
pub const MAX_REPLY_BYTES: usize = 1 << 20;
/// The most bytes of a stream that are sent in one frame.
pub const CHUNK_BYTES: usize = 128 << 10;

/// Returns `message` as a frame, including the length prefix.
pub fn encode(message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(4 + length);
    frame.extend(u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes());
    message.encode(&mut frame).expect("a Vec grows as needed");
    frame
}

pub async fn write(to: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    to.write_all(&encode(message)).await
}

/// Reads one frame of at most `limit` bytes. This is not cancel-safe: after a canceled read the connection
/// must be closed.
pub async fn read<M: Message + Default>(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<M> {
    let mut body = body_buffer(from.read_u32().await?, limit)?;
    from.read_exact(&mut body).await?;
    decode(body)
}

pub fn write_blocking(to: &mut impl io::Write, message: &impl Message) -> io::Result<()> {
    to.write_all(&encode(message))
}

pub fn read_blocking<M: Message + Default>(from: &mut impl io::Read, limit: usize) -> io::Result<M> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut body = body_buffer(u32::from_be_bytes(length), limit)?;
    from.read_exact(&mut body)?;
    decode(body)
}

fn body_buffer(length: u32, limit: usize) -> io::Result<Vec<u8>> {
    if length as usize > limit {
        let message = format!("a frame of {length} bytes is over the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(vec![0; length as usize])
}

fn decode<M: Message + Default>(body: Vec<u8>) -> io::Result<M> {
    M::decode(Bytes::from(body)).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::CallRef;

    fn frame() -> (CallRef, Vec<u8>) {
        let message = CallRef { call_id: "abc".into() };
        let encoded = encode(&message);
        (message, encoded)
    }

    #[tokio::test]
    async fn a_read_leaves_the_next_frame_alone() {
        let (message, encoded) = frame();
        let both = encoded.repeat(2);
        let mut rest = &both[..];
        assert_eq!(read::<CallRef>(&mut rest, 64).await.unwrap(), message);
        assert_eq!(rest, encoded);
    }

    #[test]
    fn the_limit_is_exact() {
        let (message, encoded) = frame();
        let size = message.encoded_len();
        assert_eq!(read_blocking::<CallRef>(&mut &encoded[..], size).unwrap(), message);
        let error = read_blocking::<CallRef>(&mut &encoded[..], size - 1).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_truncated_frame_is_an_error() {
        let (_, encoded) = frame();
        let error = read_blocking::<CallRef>(&mut &encoded[..encoded.len() - 1], 64).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}
