//! Parses the first packet of a TCP connection, and builds the packets with which the `egress` crate accepts
//! or refuses it.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    IpHeaders, LaxNetSlice, LaxSlicedPacket, PacketBuilder, PacketBuilderStep, TcpHeader, TransportSlice,
};

const HOP_LIMIT: u8 = 64;

/// A request for a TCP connection.
pub struct Syn {
    pub client: SocketAddr,
    pub server: SocketAddr,
    header: TcpHeader,
}

impl Syn {
    /// Parses an IPv4 or IPv6 packet, which may be cut off after its headers.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let packet = LaxSlicedPacket::from_ip(packet).ok()?;
        let (from, to): (IpAddr, IpAddr) = match &packet.net? {
            LaxNetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            _ => return None,
        };
        let TransportSlice::Tcp(tcp) = packet.transport? else { return None };
        let (client, server) = ((from, tcp.source_port()).into(), (to, tcp.destination_port()).into());
        (tcp.syn() && !tcp.ack()).then(|| Self { client, server, header: tcp.to_header() })
    }

    /// Returns the initial sequence number. A retransmission repeats it, and a new connection from the same
    /// port has a different one.
    pub fn sequence_number(&self) -> u32 {
        self.header.sequence_number
    }

    /// Builds the same packet again, with its checksum, which the sender may have left to the network device.
    /// Any TCP Fast Open data is left out, and the client then sends it after the handshake.
    pub fn to_packet(&self) -> Vec<u8> {
        serialize(ip_header(self.client, self.server).tcp_header(self.header.clone()))
    }

    /// Builds the reset that makes the client's `connect` fail with `ECONNREFUSED`.
    pub fn refusal(&self) -> Vec<u8> {
        let reply = ip_header(self.server, self.client).tcp(self.server.port(), self.client.port(), 0, 0);
        serialize(reply.rst().ack(self.sequence_number().wrapping_add(1)))
    }
}

fn ip_header(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<IpHeaders> {
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT),
        _ => unreachable!("both addresses come from one IP header"),
    }
}

fn serialize(builder: PacketBuilderStep<TcpHeader>) -> Vec<u8> {
    let mut packet = Vec::new();
    builder.write(&mut packet, &[]).expect("headers with no payload are never too long");
    packet
}
