//! Finds the host names that a client asks its server for: the SNI in a TLS ClientHello, and the Host of each
//! plain HTTP request. The `egress` crate checks those names against the allowlist. The inspector changes no
//! bytes, and lets any other protocol through.
//!
//! ```text
//! Unknown ─┬─ TLS ────▶ ClientHello ─▶ PassThrough
//!          ├─ HTTP/1 ─▶ Http ─ after CONNECT or Upgrade ─▶ Unknown
//!          └─ other ──▶ PassThrough
//! ```

use rustls::server::Acceptor;

use super::http::{self, Part};
pub use super::verdict::Verdict;
use sandboxd_model::{Host, HostName};

/// The size limit for a ClientHello, including its record headers, and for the head of an HTTP request.
pub const MAX_HELD_BYTES: usize = 64 << 10;

/// Inspects the bytes that the client sends on one connection.
pub struct Inspector {
    state: State,
    port: u16,
}

enum State {
    Unknown,
    /// A ClientHello is being parsed. The number counts the bytes that the acceptor has been given.
    ClientHello(Box<Acceptor>, usize),
    Http(Part),
    PassThrough,
}

impl Inspector {
    pub fn new(port: u16) -> Self {
        Self { state: State::Unknown, port }
    }

    /// Returns an inspector that lets everything through.
    pub fn pass_through() -> Self {
        Self { state: State::PassThrough, port: 0 }
    }

    /// Decides what to do with `pending`, which is every received byte that no [`Verdict::Pass`] has covered.
    pub fn inspect(&mut self, pending: &[u8]) -> Verdict {
        let verdict = match &mut self.state {
            _ if pending.is_empty() => Verdict::Wait,
            State::Unknown => self.detect_protocol(pending),
            State::ClientHello(acceptor, consumed) => {
                let verdict = read_hello(acceptor, &pending[std::mem::replace(consumed, pending.len())..]);
                if verdict != Verdict::Wait {
                    self.state = State::PassThrough;
                }
                verdict
            }
            State::Http(part) => {
                let (verdict, next) = http::parse_part(*part, pending);
                self.state = next.map_or(State::Unknown, State::Http);
                verdict
            }
            State::PassThrough => Verdict::Pass { count: u64::MAX, names: Vec::new() },
        };
        match verdict {
            Verdict::Wait | Verdict::Undecided if pending.len() > MAX_HELD_BYTES => {
                Verdict::Malformed("its ClientHello, first line or HTTP head is over 64KiB")
            }
            verdict => verdict,
        }
    }

    fn detect_protocol(&mut self, pending: &[u8]) -> Verdict {
        let Some(is_tls) = begins_tls(pending) else { return Verdict::Wait };
        self.state = match http::begins_request(pending) {
            _ if is_tls => State::ClientHello(Box::default(), 0),
            // HTTP/2 compresses its headers, so the host cannot be checked. It is allowed on other ports,
            // because gRPC without TLS uses it.
            Some(true) if pending.starts_with(b"PRI * HTTP/2") && self.port == 80 => {
                return Verdict::Malformed("HTTP/2 without TLS hides its Host, and is refused on port 80");
            }
            Some(true) if pending.starts_with(b"PRI * HTTP/2") => State::PassThrough,
            Some(true) => State::Http(Part::Head),
            // The client may be waiting for a reply to these bytes, so they cannot be held back.
            None if pending.len() <= MAX_HELD_BYTES || pending.iter().any(u8::is_ascii_whitespace) => {
                return Verdict::Undecided;
            }
            Some(false) | None => State::PassThrough,
        };
        self.inspect(pending)
    }
}

/// Returns whether a lenient server could treat the bytes as TLS, or `None` if more bytes are needed to
/// decide. Some servers accept any record version, or a warning alert before the ClientHello.
fn begins_tls(bytes: &[u8]) -> Option<bool> {
    const ALERT: u8 = 0x15;
    const HANDSHAKE: u8 = 0x16;
    match bytes {
        // The sixth byte is 1 both as the message type of a ClientHello and as the level of a warning alert.
        [HANDSHAKE, 3, ..] | [ALERT | HANDSHAKE, 0..0x10, _, _, _, 1, ..] => Some(true),
        [ALERT | HANDSHAKE] | [ALERT | HANDSHAKE, 0..0x10, ..] if bytes.len() < 6 => None,
        _ => Some(false),
    }
}

fn read_hello(acceptor: &mut Acceptor, mut new: &[u8]) -> Verdict {
    let malformed = Verdict::Malformed("its TLS ClientHello is malformed, or older than TLS 1.2");
    while !new.is_empty() {
        let Ok(1..) = acceptor.read_tls(&mut new) else { return malformed };
        let Ok(accepted) = acceptor.accept() else { return malformed };
        let Some(accepted) = accepted else { continue };
        let hello = accepted.client_hello();
        let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
        return match hello.server_name().map(HostName::from_ascii) {
            Some(None) => malformed,
            name => Verdict::Tls { name: name.flatten().map(Host::Name), protocols },
        };
    }
    Verdict::Wait
}

#[cfg(test)]
#[path = "inspector_tests.rs"]
mod tests;
