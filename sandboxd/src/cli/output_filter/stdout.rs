//! An async stdout that applies an [`OutputFilter`]. `mcp serve` gives it to the `rmcp` library, which does
//! its own writing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use super::OutputFilter;

pub struct Stdout {
    inner: tokio::io::Stdout,
    output_filter: OutputFilter,
    /// Filtered bytes that have not been written yet.
    pending: Bytes,
}

impl Default for Stdout {
    fn default() -> Self {
        Self {
            inner: tokio::io::stdout(),
            output_filter: OutputFilter::for_stream(&io::stdout()),
            pending: Bytes::new(),
        }
    }
}

impl AsyncWrite for Stdout {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(context))?;
        self.pending = self.output_filter.filter(data).into_owned().into();
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { inner, pending, .. } = self.get_mut();
        while !pending.is_empty() {
            let written = ready!(Pin::new(&mut *inner).poll_write(context, pending))?;
            pending.advance(written);
        }
        Pin::new(inner).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
