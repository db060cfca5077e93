//! Adapts the broker's TLS stream to the real server before the HTTP client uses it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Treats a close without TLS's `close_notify` as a normal end of the stream. Many servers close that way,
/// and their clients accept it. HTTP still detects a truncated body if its length is known.
pub fn ignore_missing_close_notify(
    stream: impl AsyncRead + AsyncWrite,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let (reader, writer) = tokio::io::split(stream);
    tokio::io::join(LenientReader(reader), writer)
}

struct LenientReader<Reader>(Reader);

impl<Reader: AsyncRead + Unpin> AsyncRead for LenientReader<Reader> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(context, buffer) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            outcome => outcome,
        }
    }
}
