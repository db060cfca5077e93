//! Splits a byte stream into lines, without ever buffering more than the size limit of one message.

use std::mem::take;

use bytes::{Buf, Bytes};

use super::outline::Outline;
use sandboxd_model::limits::MCP_MESSAGE_BYTES;

/// One line, without its newline.
pub enum Line {
    Whole(Vec<u8>),
    /// The line was over the limit, so only its outline was kept.
    TooLong(Outline),
}

/// Holds the unfinished line between two chunks of a stream.
#[derive(Default)]
pub struct LineSplitter {
    partial: Vec<u8>,
    /// Replaces `partial` once the line is over the limit.
    overflow: Option<Outline>,
}

impl LineSplitter {
    /// Consumes `data` up to and including the first newline, and returns the finished line. If there is no
    /// newline, consumes all of `data` and returns `None`.
    pub fn next(&mut self, data: &mut Bytes) -> Option<Line> {
        let end = memchr::memchr(b'\n', data);
        let piece = data.split_to(end.unwrap_or(data.len()));
        if self.overflow.is_none() && self.partial.len() + piece.len() > MCP_MESSAGE_BYTES {
            self.overflow = Some(Outline::from_bytes(&take(&mut self.partial)));
        }
        match &mut self.overflow {
            Some(outline) => outline.extend(&piece),
            None => self.partial.extend_from_slice(&piece),
        }
        end?;
        data.advance(1);
        Some(self.take_rest())
    }

    /// Takes whatever has arrived since the last newline.
    pub fn take_rest(&mut self) -> Line {
        self.overflow.take().map_or_else(|| Line::Whole(take(&mut self.partial)), Line::TooLong)
    }
}

impl Line {
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.trim_ascii().is_empty())
    }
}
