//! Decompresses an archive in a worker that has no files at all.
//!
//! The output returns to the daemon, which measures and hashes it before another worker reads it. So no
//! worker is trusted for a digest, and input that subverts one cannot be stored under the digest of other
//! content.

use std::io::{self, Cursor, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use anyhow::{Context, anyhow};

use super::limits::Limits;
use super::process::{self, Check};
use super::protocol::Inputs;
use sandboxd_model::{Digest, Result};
use sandboxd_parsers::image::blob::{HashingReader, InspectingReader};
use sandboxd_parsers::image::compression::{self, BUFFER_BYTES, MAGIC_BYTES};
use sandboxd_parsers::image::read_error;

pub const JOB: &str = "decompress";
const CHECK_INTERVAL_BYTES: u64 = 16 << 20;

/// The digest and the size of a decompressed stream, and what its consumer has made of it.
pub struct Decompressed<T> {
    pub digest: Digest,
    pub bytes: u64,
    pub value: T,
}

/// Passes the decompressed `source` to `consume`, and skips whatever that leaves unread. A source that is not
/// compressed is passed through. The stream may be incomplete unless this function succeeds.
pub fn decompress<T>(
    mut source: impl Read + Send,
    limits: Limits,
    check: Check,
    consume: impl FnOnce(&mut dyn Read) -> Result<T>,
) -> Result<Decompressed<T>> {
    let mut start = Vec::new();
    source.by_ref().take(MAGIC_BYTES).read_to_end(&mut start).map_err(read_error)?;
    let is_compressed = compression::is_compressed(&start);
    let source = Cursor::new(start).chain(source);
    if !is_compressed {
        return measure(source, limits, check, consume);
    }
    let mut outcome = None;
    process::run::<()>(JOB, &(), &[], check, |data| {
        thread::scope(|scope| {
            let feeder = thread::Builder::new().spawn_scoped(scope, || process::send(source, data));
            let feeder = feeder.context("feed a worker")?;
            let mut output = Output { data, has_ended: false };
            let measured = measure(&mut output, limits, check, consume);
            let _ = data.shutdown(Shutdown::Both);
            // The first error in the pipeline is the cause of the others. If the output has ended, the
            // worker's answer says whether it ended too early.
            feeder.join().map_err(|_| anyhow!("a thread panicked"))??;
            outcome = Some(if output.has_ended { measured } else { Ok(measured?) });
            Ok(())
        })
    })?;
    outcome.context("a worker gave no output")?
}

fn measure<T>(
    stream: impl Read,
    limits: Limits,
    check: Check,
    consume: impl FnOnce(&mut dyn Read) -> Result<T>,
) -> Result<Decompressed<T>> {
    let (mut bytes, mut next_check) = (0, 0);
    let mut stream = HashingReader::new(InspectingReader(stream, |outcome: io::Result<usize>| {
        let count = outcome?;
        bytes += count as u64;
        limits.spend(bytes, 0).map_err(io::Error::other)?;
        if bytes >= next_check {
            next_check = bytes + CHECK_INTERVAL_BYTES;
            check().map_err(io::Error::other)?;
        }
        Ok(count)
    }));
    let value = consume(&mut stream)?;
    let digest = stream.finish("an archive", None)?;
    Ok(Decompressed { digest, bytes, value })
}

/// What a worker writes to its data socket.
struct Output<'a> {
    data: &'a UnixStream,
    has_ended: bool,
}

impl Read for Output<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.data.read(buffer) {
            // The worker has stopped before the end of its input.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => 0,
            count => count?,
        };
        self.has_ended |= count == 0 && !buffer.is_empty();
        Ok(count)
    }
}

pub fn work((): (), Inputs { data, .. }: Inputs) -> Result<()> {
    let (mut stream, mut buffer) =
        (compression::decompress(&data).map_err(read_error)?, vec![0; BUFFER_BYTES]);
    while let count @ 1.. = stream.read(&mut buffer).map_err(read_error)? {
        (&data).write_all(&buffer[..count]).map_err(read_error)?;
    }
    Ok(())
}
