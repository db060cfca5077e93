//! A minimal netlink client for the few fixed requests that this crate makes. It is written by hand because
//! the nftables libraries need C, and the `nft` program takes as long to start as a whole jail.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_BYTES: usize = 16;

/// A netlink request that is being built.
pub struct Message(Vec<u8>);

impl Message {
    /// `family_header` is the fixed-size structure that comes before the attributes.
    pub fn new(kind: u16, flags: libc::c_int, family_header: &[u8]) -> Self {
        let flags = (flags | libc::NLM_F_REQUEST) as u16;
        Self([&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], family_header].concat())
    }

    pub fn with_attribute(mut self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        self.0.extend(attribute(kind, value));
        self
    }

    /// Appends an attribute that is already encoded.
    pub fn with_encoded(mut self, attribute: Vec<u8>) -> Self {
        self.0.extend(attribute);
        self
    }

    fn into_bytes(mut self) -> Vec<u8> {
        let length = self.0.len() as u32;
        self.0[..4].copy_from_slice(&length.to_ne_bytes());
        self.0
    }
}

pub fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let length = 4 + value.as_ref().len();
    let mut bytes = [&(length as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value.as_ref()].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, attributes.concat())
}

/// Splits a datagram into messages, and returns the type and the payload of each.
pub fn messages(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d, e, f] = *rest.first_chunk()?;
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let body = rest.get(HEADER_BYTES..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([e, f]), body))
    })
}

/// Splits a list of attributes, and returns the type and the value of each.
pub fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d] = *rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]), value))
    })
}

pub struct Socket(pub OwnedFd);

impl Socket {
    /// Opens a socket. `None` selects `NETLINK_ROUTE`, the protocol for routes and devices.
    pub fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Sends a dump request, and calls `on_item` with the payload of each message in the reply.
    pub fn dump(&self, request: Message, mut on_item: impl FnMut(&[u8])) -> io::Result<()> {
        net::send(&self.0, &request.into_bytes(), SendFlags::empty())?;
        // The kernel sends no more than this at a time.
        let mut buffer = vec![0; 32 << 10];
        loop {
            let (length, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            for (kind, body) in messages(&buffer[..length]) {
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&kind.into()) {
                    return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                        0.. => Ok(()),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                on_item(body);
            }
        }
    }

    /// Sends the messages. Returns the first error, or else the start of the last reply's payload, which is
    /// empty if there was no reply.
    pub fn request(&self, messages: impl IntoIterator<Item = Message>) -> io::Result<Vec<u8>> {
        let bytes: Vec<_> = messages.into_iter().flat_map(Message::into_bytes).collect();
        net::send(&self.0, &bytes, SendFlags::empty())?;
        // The kernel handles every message before `send` returns. It replies to a change only if it failed.
        let mut outcome = Ok(Vec::new());
        loop {
            let mut reply = [0; 64];
            match net::recv(&self.0, &mut reply, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return outcome,
                received => received?,
            };
            let (kind, body) = (u16::from_ne_bytes([reply[4], reply[5]]), &reply[HEADER_BYTES..]);
            outcome = outcome.and(match libc::c_int::from(kind) {
                libc::NLMSG_ERROR => Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([
                    body[0], body[1], body[2], body[3],
                ]))),
                _ => Ok(body.into()),
            });
        }
    }
}
