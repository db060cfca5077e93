//! The file helper's connection to the daemon. It presents the protocol's `data` frames as blocking `Read`
//! and `Write` streams.

use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use bytes::{Buf, Bytes};
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{FileOperation, Reply, Request};
use sandboxd_proto::frame;
use sandboxd_proto::v1::SkippedFiles;

pub struct DaemonConnection {
    socket: UnixStream,
    /// The part of the last `data` frame that has not been read yet.
    unread: Bytes,
    upload_finished: bool,
}

impl DaemonConnection {
    pub fn from_stdin() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_nonblocking(false)?;
        Ok(Self { socket, unread: Bytes::new(), upload_finished: false })
    }

    /// Reads the one operation that this helper is to perform.
    pub fn operation(&mut self) -> io::Result<FileOperation> {
        match self.receive()? {
            Some(Operation::FileOperation(operation)) => Ok(operation),
            _ => Err(io::Error::other("received no file operation")),
        }
    }

    /// Sends everything that `produce` writes, buffered into full-sized frames.
    pub fn send_with<T>(
        &mut self,
        produce: impl FnOnce(&mut BufWriter<&mut Self>) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut buffered = BufWriter::with_capacity(frame::CHUNK_BYTES, self);
        let produced = produce(&mut buffered)?;
        buffered.flush().map(|()| produced)
    }

    /// Tells the daemon which files a transfer has left out, if there are any.
    pub fn report_skipped(&mut self, skipped: SkippedFiles) -> io::Result<()> {
        if skipped.count == 0 { Ok(()) } else { self.reply(Kind::SkippedFiles(skipped)) }
    }

    pub fn reply(&mut self, kind: Kind) -> io::Result<()> {
        frame::write_blocking(&mut self.socket, &Reply { kind: Some(kind) })
    }

    fn receive(&mut self) -> io::Result<Option<Operation>> {
        Ok(frame::read_blocking::<Request>(&mut self.socket, frame::MAX_REQUEST_BYTES)?.operation)
    }
}

impl AsFd for DaemonConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Reads an upload. End-of-file comes only after the sender's `done`, and an upload that is cut off gives an
/// error.
impl Read for DaemonConnection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !self.upload_finished {
            match self.receive() {
                Ok(Some(Operation::Data(data))) => self.unread = data,
                Ok(Some(Operation::Done(_))) => self.upload_finished = true,
                _ => return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the upload was cut off")),
            }
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

impl Write for DaemonConnection {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let chunk = &data[..data.len().min(frame::CHUNK_BYTES)];
        self.reply(Kind::Data(Bytes::copy_from_slice(chunk)))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
