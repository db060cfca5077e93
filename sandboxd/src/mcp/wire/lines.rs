//! Cuts a stream into lines, and holds no more of one than a message may have.

use std::mem::take;

use bytes::{Buf, Bytes};

use super::outline::Outline;
use crate::model::limits::MCP_MESSAGE_BYTES;

pub enum Line {
    Whole(Vec<u8>),
    TooLong(Outline),
}

#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
    overflow: Option<Outline>,
}

impl Lines {
    /// Takes from `data` up to the end of a line, or else all of it.
    pub fn next(&mut self, data: &mut Bytes) -> Option<Line> {
        let end = memchr::memchr(b'\n', data);
        let piece = data.split_to(end.unwrap_or(data.len()));
        if self.overflow.is_none() && self.partial.len() + piece.len() > MCP_MESSAGE_BYTES {
            self.overflow = Some(Outline::of(&take(&mut self.partial)));
        }
        match &mut self.overflow {
            Some(outline) => outline.extend(&piece),
            None => self.partial.extend_from_slice(&piece),
        }
        end?;
        data.advance(1);
        Some(self.rest())
    }

    /// What has come since the last newline.
    pub fn rest(&mut self) -> Line {
        self.overflow.take().map_or_else(|| Line::Whole(take(&mut self.partial)), Line::TooLong)
    }
}

impl Line {
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.trim_ascii().is_empty())
    }
}
