//! Finds the message boundaries in a gRPC response, so that `masked_body.rs` can deliver each message without
//! waiting for the next. Each message is prefixed with a flag byte and a four-byte length.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

const PREFIX_BYTES: usize = 5;

#[derive(Default)]
pub struct GrpcFraming {
    /// The part of the next message's prefix that has arrived.
    prefix: Vec<u8>,
    /// The number of bytes of the current message that have not arrived yet.
    remaining: usize,
}

impl GrpcFraming {
    /// Returns `None` unless the response is gRPC, binary gRPC-Web or a Connect stream, which all use this
    /// framing.
    pub fn for_response(headers: &HeaderMap) -> Option<Self> {
        let media_type = headers.get(CONTENT_TYPE)?.to_str().ok()?.split(['+', ';']).next()?;
        ["application/grpc", "application/grpc-web", "application/connect"]
            .contains(&media_type)
            .then(Self::default)
    }

    /// Consumes the next bytes of the stream, and returns whether they end at a message boundary.
    pub fn advance(&mut self, mut data: &[u8]) -> bool {
        loop {
            let skipped = self.remaining.min(data.len());
            self.remaining -= skipped;
            let Some((byte, rest)) = data[skipped..].split_first() else {
                return self.remaining == 0 && self.prefix.is_empty();
            };
            self.prefix.push(*byte);
            if let Ok([_flags, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(&self.prefix[..]) {
                self.remaining = u32::from_be_bytes(length) as usize;
                self.prefix.clear();
            }
            data = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_byte_of_a_message_ends_it() {
        let (stream, mut framing) = (b"\0\0\0\0\x02ab\0\0\0\0\0\0\0\0\0\x01c", GrpcFraming::default());
        let ends: Vec<_> = (0..stream.len()).filter(|at| framing.advance(&stream[*at..=*at])).collect();
        assert_eq!(ends, [6, 11, 17]);
        assert!(framing.advance(stream) && !framing.advance(&stream[..8]));
    }
}
