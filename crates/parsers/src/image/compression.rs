//! Decompresses gzip, zstd, bzip2 and xz streams, for the `worker` crate.
//!
//! The format is detected from the first bytes, because media types are often wrong and uploaded archives
//! have none.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub const BUFFER_BYTES: usize = 128 << 10;
/// How many bytes at the start of a stream tell its format.
pub const MAGIC_BYTES: u64 = 6;
/// The most memory that an xz stream may ask for. `xz -9` needs 65 MiB.
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

enum Format {
    Bzip2,
    Gzip,
    Xz,
    Zstd,
}

fn detect(start: &[u8]) -> Option<Format> {
    match start {
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..] => Some(Format::Bzip2),
        [0x1f, 0x8b, 8, ..] => Some(Format::Gzip),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Format::Xz),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Format::Zstd),
        _ => None,
    }
}

/// Whether a stream that starts with these [`MAGIC_BYTES`] is compressed.
pub fn is_compressed(start: &[u8]) -> bool {
    detect(start).is_some()
}

/// Returns a reader of the decompressed `source`. A source that is not compressed is passed through.
pub fn decompress<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(MAGIC_BYTES).read_to_end(&mut start)?;
    let format = detect(&start);
    let source = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(start).chain(source));
    Ok(match format {
        Some(Format::Bzip2) => Box::new(MultiBzDecoder::new(source)),
        Some(Format::Gzip) => Box::new(MultiGzDecoder::new(source)),
        Some(Format::Xz) => Box::new(XzReader::new_mem_limit(source, true, MAX_XZ_MEMORY_KIB)),
        Some(Format::Zstd) => Box::new(Zstd { source, frame: FrameDecoder::new() }),
        None => Box::new(source),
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
