//! Decompresses gzip and zstd streams, for the `ingest` crate.
//!
//! The format is detected from the first bytes, because media types are often wrong and uploaded archives
//! have none.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub const BUFFER_BYTES: usize = 128 << 10;

/// Returns a reader of the decompressed `source`. A source that is not compressed is passed through.
pub fn decompress<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(6).read_to_end(&mut start)?;
    let source = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(start.clone()).chain(source));
    let unknown = |name| io::Error::other(format!("it is packed with {name}; use gzip, zstd or plain tar"));
    Ok(match start[..] {
        [0x1f, 0x8b, 8, ..] => Box::new(MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd { source, frame: FrameDecoder::new() })
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => return Err(unknown("xz")),
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41] => return Err(unknown("bzip2")),
        _ => Box::new(source),
    })
}

/// A zstd reader for a stream of several frames, with skippable frames between them. `ruzstd` reads only one
/// frame.
struct Zstd<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let strategy = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.source, strategy).map_err(damaged)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.begin_frame()?;
            }
        }
        self.frame.read(buffer)
    }
}

impl<R: BufRead> Zstd<R> {
    fn begin_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.source) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length, ..
            })) => io::copy(&mut self.source.by_ref().take(length.into()), &mut io::sink()).map(drop),
            outcome => outcome.map_err(damaged),
        }
    }
}

fn damaged(error: FrameDecoderError) -> io::Error {
    io::Error::other(format!("zstd: {error}"))
}
