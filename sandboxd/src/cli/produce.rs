//! Turns what a blocking writer writes into the parts of an upload.

use std::io::{self, BufWriter, Write};

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;

const CHUNK_BYTES: usize = 256 << 10;

/// Streams what `write` writes, and then `None` if it succeeded.
pub fn produce(
    write: impl FnOnce(&mut BufWriter<Chunks>) -> io::Result<()> + Send + 'static,
) -> (ReceiverStream<Option<Bytes>>, JoinHandle<io::Result<()>>) {
    let (sender, receiver) = mpsc::channel(2);
    let producer = spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender));
        write(&mut out)?;
        out.flush()?;
        out.get_ref().send(None)
    });
    (ReceiverStream::new(receiver), producer)
}

pub struct Chunks(mpsc::Sender<Option<Bytes>>);

impl Chunks {
    fn send(&self, item: Option<Bytes>) -> io::Result<()> {
        self.0.blocking_send(item).map_err(|_| io::Error::other("the upload has stopped"))
    }
}

impl Write for Chunks {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let chunk = &data[..data.len().min(CHUNK_BYTES)];
        self.send(Some(Bytes::copy_from_slice(chunk))).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
