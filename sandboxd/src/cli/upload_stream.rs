//! Adapts code that writes to a blocking `io::Write` into an async stream of chunks, for the uploads of `cp`,
//! `image import` and `image build`.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::errors::error_reason;

const CHUNK_BYTES: usize = 256 << 10;

/// Runs `write` on a blocking thread. Returns a stream of the chunks that it writes, and a handle to its
/// result.
///
/// If `write` succeeds, the stream's last item is `None`. If it fails, the stream ends without that item, so
/// that the upload is not mistaken for a complete one.
pub fn stream_from_writer(
    write: impl FnOnce(&mut BufWriter<ChunkWriter>) -> io::Result<()> + Send + 'static,
) -> (ReceiverStream<Option<Bytes>>, JoinHandle<io::Result<()>>) {
    let (sender, receiver) = mpsc::channel(2);
    let producer = spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(sender));
        write(&mut out)?;
        out.flush()?;
        out.get_ref().send(None)
    });
    (ReceiverStream::new(receiver), producer)
}

/// Returns the outcome of an upload, given the daemon's response and the handle from [`stream_from_writer`].
/// An incomplete upload may mean that reading the local `source` failed, and then that error is returned.
pub async fn finish_upload<T>(
    response: Result<T, Status>,
    producer: JoinHandle<io::Result<()>>,
    source: &Path,
) -> Result<T> {
    if response.as_ref().is_err_and(|status| error_reason(status).as_deref() == Some("UPLOAD_INCOMPLETE")) {
        producer.await?.with_context(|| format!("read {}", source.display()))?;
    }
    Ok(response?)
}

/// A writer that sends its data to the stream, and blocks while the stream is full.
pub struct ChunkWriter(mpsc::Sender<Option<Bytes>>);

impl ChunkWriter {
    fn send(&self, item: Option<Bytes>) -> io::Result<()> {
        self.0.blocking_send(item).map_err(|_| io::Error::other("the upload has stopped"))
    }
}

impl Write for ChunkWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let chunk = &data[..data.len().min(CHUNK_BYTES)];
        self.send(Some(Bytes::copy_from_slice(chunk))).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
