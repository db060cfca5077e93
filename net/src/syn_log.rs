//! Receives the SYN packets that the rules in [`crate::divert`] hold back, through the kernel's packet log
//! (NFLOG). The daemon uses them to delay a Run's handshake until the daemon has connected to the real
//! server.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};

use crate::netlink::{self, Message, Socket};

/// The size of `struct nfgenmsg`, which comes before the attributes of each message.
const FAMILY_HEADER_BYTES: usize = 4;
/// An IP header and a TCP header fit in this many bytes, with all of their options.
const COPIED_BYTES: u32 = 128;
/// The size of the receive buffer, which holds a burst of about a thousand SYNs. If one is lost, the Run's
/// kernel sends it again after a second.
const BUFFER_BYTES: usize = 512 << 10;

/// Returns a socket that receives each packet logged to `group`, with no batching delay.
pub fn subscribe_to_syns(group: u16) -> Result<OwnedFd> {
    let [high, low] = group.to_be_bytes();
    let kind = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16;
    let mode = [&COPIED_BYTES.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
    let request = Message::new(kind, 0, &[libc::AF_UNSPEC as u8, 0, high, low])
        .with_attribute(libc::NFULA_CFG_CMD as u16, [libc::NFULNL_CFG_CMD_BIND as u8])
        .with_attribute(libc::NFULA_CFG_MODE as u16, mode)
        .with_attribute(libc::NFULA_CFG_QTHRESH as u16, 1u32.to_be_bytes());
    let socket = Socket::open(Some(rustix::net::netlink::NETFILTER))?;
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket.0, BUFFER_BYTES)?;
    socket.request([request]).context("watch for the Run's connections; the kernel needs nfnetlink_log")?;
    Ok(socket.0)
}

/// Returns the IP packets in one datagram from the socket of [`subscribe_to_syns`].
pub fn logged_packets(datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    netlink::messages(datagram).filter_map(|(_, body)| {
        let mut attributes = netlink::attributes(body.get(FAMILY_HEADER_BYTES..)?);
        attributes.find_map(|(kind, value)| (kind == libc::NFULA_PAYLOAD as u16).then_some(value))
    })
}
