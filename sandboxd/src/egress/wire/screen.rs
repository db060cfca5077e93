//! Finds the names that a client asks its server for: the one in a TLS ClientHello, and the Host of each plain HTTP
//! request. It changes no byte, and lets any other protocol through.

use rustls::server::Acceptor;

use super::http::{self, Part};
use crate::model::{Host, HostName};

/// Of a ClientHello with its records, or of the head of a request.
pub const MAX_HELD_BYTES: usize = 64 << 10;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Nothing may go until more has come.
    Wait,
    /// It asks for no name so far, and may go. It is to be judged again with what follows.
    Harmless,
    /// This many bytes may go if the names are allowed. That may be more than have come, but no fewer than have gone.
    Pass {
        count: u64,
        names: Vec<Host>,
    },
    /// All may go if the name is allowed. `protocols` are those that it offers.
    Tls {
        name: Option<Host>,
        protocols: Vec<Vec<u8>>,
    },
    Malformed(&'static str),
}

pub struct Screen {
    state: State,
    port: u16,
}

enum State {
    Unknown,
    /// With how many bytes it has been given.
    Hello(Box<Acceptor>, usize),
    Http(Part),
    Open,
}

impl Screen {
    pub fn new(port: u16) -> Self {
        Self { state: State::Unknown, port }
    }

    /// One that lets anything through.
    pub fn open() -> Self {
        Self { state: State::Open, port: 0 }
    }

    /// `pending` is all that has come and that no verdict has passed.
    pub fn judge(&mut self, pending: &[u8]) -> Verdict {
        let verdict = match &mut self.state {
            _ if pending.is_empty() => Verdict::Wait,
            State::Unknown => self.recognize(pending),
            State::Hello(acceptor, given) => {
                let verdict = read_hello(acceptor, &pending[std::mem::replace(given, pending.len())..]);
                if verdict != Verdict::Wait {
                    self.state = State::Open;
                }
                verdict
            }
            State::Http(part) => {
                let (verdict, next) = http::read(*part, pending);
                self.state = next.map_or(State::Unknown, State::Http);
                verdict
            }
            State::Open => Verdict::Pass { count: u64::MAX, names: Vec::new() },
        };
        match verdict {
            Verdict::Wait | Verdict::Harmless if pending.len() > MAX_HELD_BYTES => {
                Verdict::Malformed("its ClientHello, first line or HTTP head is over 64KiB")
            }
            verdict => verdict,
        }
    }

    fn recognize(&mut self, pending: &[u8]) -> Verdict {
        let Some(is_tls) = begins_tls(pending) else { return Verdict::Wait };
        self.state = match http::begins_request(pending) {
            _ if is_tls => State::Hello(Box::default(), 0),
            // Its names are compressed. Elsewhere it is how gRPC goes without TLS.
            Some(true) if pending.starts_with(b"PRI * HTTP/2") && self.port == 80 => {
                return Verdict::Malformed("HTTP/2 without TLS hides its Host, and is refused on port 80");
            }
            Some(true) if pending.starts_with(b"PRI * HTTP/2") => State::Open,
            Some(true) => State::Http(Part::Head),
            // Its client may be waiting for an answer to this much.
            None if pending.len() <= MAX_HELD_BYTES || pending.iter().any(u8::is_ascii_whitespace) => {
                return Verdict::Harmless;
            }
            Some(false) | None => State::Open,
        };
        self.judge(pending)
    }
}

/// Whether a lenient server could take it for TLS. Some take any version, or a warning before the ClientHello.
/// Gives nothing while that is open.
fn begins_tls(bytes: &[u8]) -> Option<bool> {
    const ALERT: u8 = 0x15;
    const HANDSHAKE: u8 = 0x16;
    match bytes {
        // The sixth byte is the type of a ClientHello, and the level of a warning.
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
#[path = "screen_tests.rs"]
mod tests;
