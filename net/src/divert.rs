//! The nftables rules that redirect a Run's TCP connections and DNS queries to the daemon's sockets. The
//! daemon installs them when it opens those sockets. In `nft` syntax, the IPv4 rules are:
//!
//! ```text
//! prerouting, policy drop:
//!     daddr 127.0.0.0/8 accept
//!     daddr RUN accept
//!     saddr RUN  tcp flags syn  mark 0  log group SYN_LOG_GROUP  drop
//!     saddr RUN  meta l4proto tcp  tproxy to GATEWAY:TCP_PORT  accept
//!     saddr RUN  daddr GATEWAY  udp dport 53  udp dport set UDP_PORT  accept
//! output, policy accept:
//!     saddr GATEWAY  udp sport UDP_PORT  udp sport set 53
//! ```
//!
//! A member of a private network has these rules too, with one `OWN`, `SUBNET` and `ethN` for each network:
//!
//! ```text
//! prerouting:
//!     daddr OWN accept
//!     iif != lo  saddr OWN  daddr SUBNET accept
//! output:
//!     oifname ethN  daddr SUBNET accept
//!     oifname eth* drop
//! ```
//!
//! The second rule forwards a guest's packets. The last keeps a program that has bound a socket to a link from
//! filling the host's neighbour table with other addresses.
//!
//! The `log` rule drops a Run's SYN and gives the daemon a copy, so that the daemon can still refuse the
//! connection. To accept it, the daemon sends the SYN again with [`RELEASED_MARK`]. The marked SYN skips the
//! `log` rule, and `tproxy` delivers it to the daemon's listener.
//!
//! There is no NAT, because the kernel would track each connection in a table that all Runs share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libc::{NF_ACCEPT, NF_DROP, NLM_F_APPEND, NLM_F_CREATE};

use crate::netlink::{Message, Socket, attribute, nested};
use crate::private::{LINK_PREFIX, link_name};
use crate::routes::LOOPBACK;
use crate::subnet::Subnet;
use crate::{DNS_PORT, GATEWAY, GATEWAY_V6, RUN, RUN_V6, family, octets};

/// The ports on which the daemon listens, at the gateway's addresses.
pub struct Ports {
    pub dns: u16,
    pub tcp: u16,
    pub tcp_v6: Option<u16>,
    /// The NFLOG group on which the daemon receives SYNs.
    pub syn_log_group: u16,
}

/// The mark on the packets that the daemon injects. A Run cannot set a mark, because that needs a capability
/// in the network namespace.
pub const RELEASED_MARK: u32 = 1;

/// The rate limit on new IPv6 connections. Each IPv6 address that a jail sends to costs the host a neighbour
/// table entry for a minute, and no cgroup limit counts that memory.
const IPV6_CONNECTIONS_PER_SECOND: u64 = 200;
const IPV6_CONNECTION_BURST: u32 = 4096;

const TABLE: &[u8] = b"sandboxd\0";
const PREROUTING: Chain = Chain { name: b"prerouting\0", hook: libc::NF_INET_PRE_ROUTING, policy: NF_DROP };
const OUTPUT: Chain = Chain { name: b"output\0", hook: libc::NF_INET_LOCAL_OUT, policy: NF_ACCEPT };

// Offsets in a TCP or UDP header.
const SOURCE_PORT: u32 = 0;
const DESTINATION_PORT: u32 = 2;
const UDP_CHECKSUM: u32 = 6;
const TCP_FLAGS: u32 = 13;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

struct Chain {
    name: &'static [u8],
    hook: libc::c_int,
    policy: libc::c_int,
}

/// One or more nftables expressions, encoded as netlink attributes.
type Expressions = Vec<u8>;

/// Installs the rules, and atomically replaces any earlier ones. `addresses` are the Run's on its private
/// networks. Returns the netlink socket that it used, so that the caller can close it on another thread.
/// Closing it may block for milliseconds.
pub fn divert(ports: &Ports, addresses: &[Ipv4Addr]) -> Result<OwnedFd> {
    let (run, gateway, udp) = (IpAddr::V4(RUN), IpAddr::V4(GATEWAY), || is_protocol(libc::IPPROTO_UDP));
    let query = [
        is_from(run),
        is_to(gateway),
        udp(),
        change_port(DESTINATION_PORT, DNS_PORT, ports.dns),
        verdict(NF_ACCEPT),
    ];
    let answer = [is_from(gateway), udp(), change_port(SOURCE_PORT, ports.dns, DNS_PORT)];
    let mut changes = base_table(run, gateway, ports.tcp, ports.syn_log_group, &[127]);
    changes.extend([rule(run, &PREROUTING, &query), rule(run, &OUTPUT, &answer)]);
    changes.extend(addresses.iter().enumerate().flat_map(|(index, own)| member_rules(index, *own)));
    let close_links = |run| {
        (!addresses.is_empty()).then(|| rule(run, &OUTPUT, &[leaves_through(LINK_PREFIX), verdict(NF_DROP)]))
    };
    changes.extend(close_links(run));

    if let Some(port) = ports.tcp_v6 {
        let (run, loopback) = (IpAddr::V6(RUN_V6), IpAddr::V6(Ipv6Addr::LOCALHOST));
        changes.extend(base_table(run, GATEWAY_V6.into(), port, ports.syn_log_group, &octets(loopback)));
        changes.extend(close_links(run));
        changes.extend(
            [loopback, run]
                .map(|local_address| rule(run, &OUTPUT, &[is_to(local_address), verdict(NF_ACCEPT)])),
        );
        // A SYN passes the output chain twice: when the jail sends it, and when the daemon sends it again.
        // Each mark therefore has its own rate limit.
        for mark in [0, RELEASED_MARK] {
            let flood = [is_new_connection(), has_mark(mark), exceeds_rate_limit(), verdict(NF_DROP)];
            changes.push(rule(run, &OUTPUT, &flood));
        }
    }

    let batch_marker = |kind| Message::new(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
    let batch = [batch_marker(libc::NFNL_MSG_BATCH_BEGIN)]
        .into_iter()
        .chain(changes)
        .chain([batch_marker(libc::NFNL_MSG_BATCH_END)]);
    Socket::open(Some(rustix::net::netlink::NETFILTER))
        .and_then(|socket| socket.request(batch).map(|_| socket.0))
        .context(
            "add the Run's packet rules; the kernel needs nftables, with nft_tproxy, nft_limit and nft_log",
        )
}

// The attribute numbers below come from linux/netfilter/nf_tables.h.

/// Builds the table, chains and rules that IPv4 and IPv6 have in common. `loopback` is the prefix of the
/// address family's loopback addresses.
fn base_table(run: IpAddr, gateway: IpAddr, tcp_port: u16, log_group: u16, loopback: &[u8]) -> Vec<Message> {
    let chain = |chain: Chain| {
        let hook = nested(4, &[number(1, chain.hook), number(2, libc::NF_IP_PRI_MANGLE)]);
        let named = table_message(run, libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE).with_attribute(3, chain.name);
        named.with_encoded(hook).with_encoded(number(5, chain.policy)).with_attribute(7, b"filter\0")
    };
    let to_loopback = header_is(libc::NFT_PAYLOAD_NETWORK_HEADER, destination_offset(run), loopback);
    let held_syn = [is_from(run), is_new_connection(), has_mark(0), log_to(log_group), verdict(NF_DROP)];
    let redirect_tcp =
        [is_from(run), is_protocol(libc::IPPROTO_TCP), tproxy_to(gateway, tcp_port), verdict(NF_ACCEPT)];
    vec![
        table_message(run, libc::NFT_MSG_NEWTABLE, NLM_F_CREATE),
        chain(PREROUTING),
        chain(OUTPUT),
        table_message(run, libc::NFT_MSG_DELRULE, 0),
        rule(run, &PREROUTING, &[to_loopback, verdict(NF_ACCEPT)]),
        rule(run, &PREROUTING, &[is_to(run), verdict(NF_ACCEPT)]),
        rule(run, &PREROUTING, &held_syn),
        rule(run, &PREROUTING, &redirect_tcp),
    ]
}

fn member_rules(index: usize, own: Ipv4Addr) -> [Message; 3] {
    let (subnet, own, accept) = (Subnet::of(own), IpAddr::V4(own), || verdict(NF_ACCEPT));
    let destination = load(libc::NFT_PAYLOAD_NETWORK_HEADER, destination_offset(own), 4);
    let to_subnet = [destination, masked(&Subnet::mask()), equals(&subnet.first().octets())].concat();
    let not_loopback =
        [meta(libc::NFT_META_IIF), compare(libc::NFT_CMP_NEQ, &LOOPBACK.to_ne_bytes())].concat();
    [
        rule(own, &PREROUTING, &[is_to(own), accept()]),
        rule(own, &PREROUTING, &[not_loopback, is_from(own), to_subnet.clone(), accept()]),
        rule(own, &OUTPUT, &[leaves_through(&link_name(index)), to_subnet, accept()]),
    ]
}

/// Starts a message that changes the table for the address family of `run`.
fn table_message(run: IpAddr, kind: libc::c_int, flags: libc::c_int) -> Message {
    Message::new((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, &[family(run), 0, 0, 0])
        .with_attribute(1, TABLE)
}

fn rule(run: IpAddr, chain: &Chain, parts: &[Expressions]) -> Message {
    table_message(run, libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND)
        .with_attribute(2, chain.name)
        .with_encoded(nested(4, parts))
}

fn destination_offset(address: IpAddr) -> u32 {
    if address.is_ipv4() { 16 } else { 24 }
}

fn is_to(address: IpAddr) -> Expressions {
    header_is(libc::NFT_PAYLOAD_NETWORK_HEADER, destination_offset(address), &octets(address))
}

fn is_from(address: IpAddr) -> Expressions {
    header_is(libc::NFT_PAYLOAD_NETWORK_HEADER, if address.is_ipv4() { 12 } else { 8 }, &octets(address))
}

fn is_protocol(protocol: libc::c_int) -> Expressions {
    [meta(libc::NFT_META_L4PROTO), equals(&[protocol as u8])].concat()
}

/// Matches the packets that leave through a device whose name starts with `prefix`.
fn leaves_through(prefix: &str) -> Expressions {
    [meta(libc::NFT_META_OIFNAME), equals(prefix.as_bytes())].concat()
}

fn is_new_connection() -> Expressions {
    let flags = load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, TCP_FLAGS, 1);
    [is_protocol(libc::IPPROTO_TCP), flags, masked(&[SYN | ACK]), equals(&[SYN])].concat()
}

fn has_mark(mark: u32) -> Expressions {
    [meta(libc::NFT_META_MARK), equals(&mark.to_ne_bytes())].concat()
}

fn log_to(group: u16) -> Expressions {
    expression("log", &[attribute(1, group.to_be_bytes())])
}

/// Matches the packets that exceed the rate limit on IPv6 connections.
fn exceeds_rate_limit() -> Expressions {
    let rate = [attribute(1, IPV6_CONNECTIONS_PER_SECOND.to_be_bytes()), attribute(2, 1u64.to_be_bytes())];
    let burst = attribute(3, IPV6_CONNECTION_BURST.to_be_bytes());
    expression("limit", &[rate.concat(), burst, number(5, libc::NFT_LIMIT_F_INV)])
}

/// Rewrites the UDP port at `offset` from `old` to `new`. The rule does not match a packet with another port.
fn change_port(offset: u32, old: u16, new: u16) -> Expressions {
    let base = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
    let location = [number(2, base), number(3, offset as i32), number(4, 2), number(5, libc::NFT_REG_1)];
    let checksum = [number(6, libc::NFT_PAYLOAD_CSUM_INET), number(7, UDP_CHECKSUM as i32)];
    let store = expression("payload", &[location.concat(), checksum.concat()]);
    [header_is(base, offset, &old.to_be_bytes()), set_register(libc::NFT_REG_1, &new.to_be_bytes()), store]
        .concat()
}

/// Delivers the packet to the socket that listens at `address` and `port`. The rule does not match if there
/// is no such socket.
fn tproxy_to(address: IpAddr, port: u16) -> Expressions {
    let operands =
        [number(1, family(address).into()), number(2, libc::NFT_REG_1), number(3, libc::NFT_REG_2)];
    [
        set_register(libc::NFT_REG_1, &octets(address)),
        set_register(libc::NFT_REG_2, &port.to_be_bytes()),
        expression("tproxy", &operands),
    ]
    .concat()
}

fn verdict(code: libc::c_int) -> Expressions {
    expression("immediate", &[number(1, libc::NFT_REG_VERDICT), nested(2, &[nested(2, &[number(1, code)])])])
}

fn header_is(base: libc::c_int, offset: u32, value: &[u8]) -> Expressions {
    [load(base, offset, value.len()), equals(value)].concat()
}

fn load(base: libc::c_int, offset: u32, length: usize) -> Expressions {
    let location = [number(2, base), number(3, offset as i32), number(4, length as i32)];
    expression("payload", &[number(1, libc::NFT_REG_1), location.concat()])
}

fn meta(key: libc::c_int) -> Expressions {
    expression("meta", &[number(1, libc::NFT_REG_1), number(2, key)])
}

fn masked(mask: &[u8]) -> Expressions {
    let registers = [number(1, libc::NFT_REG_1), number(2, libc::NFT_REG_1), number(3, mask.len() as i32)];
    expression("bitwise", &[registers.concat(), data(4, mask), data(5, &vec![0; mask.len()])])
}

fn equals(value: &[u8]) -> Expressions {
    compare(libc::NFT_CMP_EQ, value)
}

fn compare(operator: libc::c_int, value: &[u8]) -> Expressions {
    expression("cmp", &[number(1, libc::NFT_REG_1), number(2, operator), data(3, value)])
}

fn set_register(register: libc::c_int, value: &[u8]) -> Expressions {
    expression("immediate", &[number(1, register), data(2, value)])
}

fn expression(name: &str, operands: &[Vec<u8>]) -> Expressions {
    nested(1, &[attribute(1, format!("{name}\0")), nested(2, operands)])
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}
