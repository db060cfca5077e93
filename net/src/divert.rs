//! The nftables rules that hand a Run's connections and queries to the daemon. In nft's words, for IPv4:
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
//! The daemon gets a copy of each SYN that is dropped. Once it has reached the real server, it sends that SYN again
//! with [`RELEASED_MARK`].
//!
//! There is no NAT, because the kernel would track each connection in a table that all Runs share.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libc::{NF_ACCEPT, NF_DROP, NLM_F_APPEND, NLM_F_CREATE};

use crate::netlink::{Message, Socket, attribute, nested};
use crate::{DNS_PORT, GATEWAY, GATEWAY_V6, RUN, RUN_V6, family, octets};

/// Where the daemon listens, on the gateway's addresses.
pub struct Ports {
    pub dns: u16,
    pub tcp: u16,
    pub tcp_v6: Option<u16>,
    /// The NFLOG group on which the daemon receives SYNs.
    pub syn_log_group: u16,
}

/// The mark on packets that the daemon sends itself. A Run cannot set a mark.
pub const RELEASED_MARK: u32 = 1;

/// Each IPv6 address that a jail sends to costs the host a neighbour entry for a minute, which no cap counts.
const IPV6_CONNECTIONS_PER_SECOND: u64 = 200;
const IPV6_CONNECTIONS_AT_ONCE: u32 = 4096;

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

/// Expressions, as the kernel takes them.
type Part = Vec<u8>;

/// Replaces any earlier rules in one step. Closing what it returns may block for milliseconds.
pub fn divert(ports: &Ports) -> Result<OwnedFd> {
    let (run, gateway, udp) = (IpAddr::V4(RUN), IpAddr::V4(GATEWAY), || is_protocol(libc::IPPROTO_UDP));
    let query = [
        is_from(run),
        is_to(gateway),
        udp(),
        change_port(DESTINATION_PORT, DNS_PORT, ports.dns),
        verdict(NF_ACCEPT),
    ];
    let answer = [is_from(gateway), udp(), change_port(SOURCE_PORT, ports.dns, DNS_PORT)];
    let mut changes = table(run, gateway, ports.tcp, ports.syn_log_group, &[127]);
    changes.extend([rule(run, &PREROUTING, &query), rule(run, &OUTPUT, &answer)]);

    if let Some(port) = ports.tcp_v6 {
        let (run, loopback) = (IpAddr::V6(RUN_V6), IpAddr::V6(Ipv6Addr::LOCALHOST));
        changes.extend(table(run, GATEWAY_V6.into(), port, ports.syn_log_group, &octets(loopback)));
        changes.extend([loopback, run].map(|own| rule(run, &OUTPUT, &[is_to(own), verdict(NF_ACCEPT)])));
        // A SYN passes here when a jail sends it and when the daemon does, so each mark has an allowance.
        for mark in [0, RELEASED_MARK] {
            let flood = [is_new_connection(), has_mark(mark), is_too_frequent(), verdict(NF_DROP)];
            changes.push(rule(run, &OUTPUT, &flood));
        }
    }

    let edge = |kind| Message::new(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
    let batch =
        [edge(libc::NFNL_MSG_BATCH_BEGIN)].into_iter().chain(changes).chain([edge(libc::NFNL_MSG_BATCH_END)]);
    Socket::open(Some(rustix::net::netlink::NETFILTER))
        .and_then(|socket| socket.request(batch).map(|_| socket.0))
        .context(
            "add the Run's packet rules; the kernel needs nftables, with nft_tproxy, nft_limit and nft_log",
        )
}

// The numbers of attributes below are those of linux/netfilter/nf_tables.h.

/// What both families have. `loopback` is how their loopback addresses begin.
fn table(run: IpAddr, gateway: IpAddr, tcp_port: u16, log_group: u16, loopback: &[u8]) -> Vec<Message> {
    let chain = |chain: Chain| {
        let hook = nested(4, &[number(1, chain.hook), number(2, libc::NF_IP_PRI_MANGLE)]);
        let named = change(run, libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE).with(3, chain.name);
        named.and(hook).and(number(5, chain.policy)).with(7, b"filter\0")
    };
    let to_loopback = header_is(libc::NFT_PAYLOAD_NETWORK_HEADER, destination_offset(run), loopback);
    let held_syn = [is_from(run), is_new_connection(), has_mark(0), log_to(log_group), verdict(NF_DROP)];
    let outward =
        [is_from(run), is_protocol(libc::IPPROTO_TCP), hand_to(gateway, tcp_port), verdict(NF_ACCEPT)];
    vec![
        change(run, libc::NFT_MSG_NEWTABLE, NLM_F_CREATE),
        chain(PREROUTING),
        chain(OUTPUT),
        change(run, libc::NFT_MSG_DELRULE, 0),
        rule(run, &PREROUTING, &[to_loopback, verdict(NF_ACCEPT)]),
        rule(run, &PREROUTING, &[is_to(run), verdict(NF_ACCEPT)]),
        rule(run, &PREROUTING, &held_syn),
        rule(run, &PREROUTING, &outward),
    ]
}

/// To the table of the family of `run`.
fn change(run: IpAddr, kind: libc::c_int, flags: libc::c_int) -> Message {
    Message::new((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, flags, &[family(run), 0, 0, 0])
        .with(1, TABLE)
}

fn rule(run: IpAddr, chain: &Chain, parts: &[Part]) -> Message {
    change(run, libc::NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND).with(2, chain.name).and(nested(4, parts))
}

fn destination_offset(address: IpAddr) -> u32 {
    if address.is_ipv4() { 16 } else { 24 }
}

fn is_to(address: IpAddr) -> Part {
    header_is(libc::NFT_PAYLOAD_NETWORK_HEADER, destination_offset(address), &octets(address))
}

fn is_from(address: IpAddr) -> Part {
    header_is(libc::NFT_PAYLOAD_NETWORK_HEADER, if address.is_ipv4() { 12 } else { 8 }, &octets(address))
}

fn is_protocol(protocol: libc::c_int) -> Part {
    let load = expression("meta", &[number(1, libc::NFT_REG_1), number(2, libc::NFT_META_L4PROTO)]);
    [load, equals(&[protocol as u8])].concat()
}

fn is_new_connection() -> Part {
    let registers = [number(1, libc::NFT_REG_1), number(2, libc::NFT_REG_1), number(3, 1)];
    let mask = expression("bitwise", &[registers.concat(), data(4, &[SYN | ACK]), data(5, &[0])]);
    let flags = load(libc::NFT_PAYLOAD_TRANSPORT_HEADER, TCP_FLAGS, 1);
    [is_protocol(libc::IPPROTO_TCP), flags, mask, equals(&[SYN])].concat()
}

fn has_mark(mark: u32) -> Part {
    let load = expression("meta", &[number(1, libc::NFT_REG_1), number(2, libc::NFT_META_MARK)]);
    [load, equals(&mark.to_ne_bytes())].concat()
}

fn log_to(group: u16) -> Part {
    expression("log", &[attribute(1, group.to_be_bytes())])
}

fn is_too_frequent() -> Part {
    let rate = [attribute(1, IPV6_CONNECTIONS_PER_SECOND.to_be_bytes()), attribute(2, 1u64.to_be_bytes())];
    let burst = attribute(3, IPV6_CONNECTIONS_AT_ONCE.to_be_bytes());
    expression("limit", &[rate.concat(), burst, number(5, libc::NFT_LIMIT_F_INV)])
}

/// Ends the rule unless the port at `offset` is `old`.
fn change_port(offset: u32, old: u16, new: u16) -> Part {
    let base = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
    let place = [number(2, base), number(3, offset as i32), number(4, 2), number(5, libc::NFT_REG_1)];
    let checksum = [number(6, libc::NFT_PAYLOAD_CSUM_INET), number(7, UDP_CHECKSUM as i32)];
    let store = expression("payload", &[place.concat(), checksum.concat()]);
    [header_is(base, offset, &old.to_be_bytes()), set(libc::NFT_REG_1, &new.to_be_bytes()), store].concat()
}

/// Ends the rule if nothing listens there.
fn hand_to(address: IpAddr, port: u16) -> Part {
    let operands =
        [number(1, family(address).into()), number(2, libc::NFT_REG_1), number(3, libc::NFT_REG_2)];
    [
        set(libc::NFT_REG_1, &octets(address)),
        set(libc::NFT_REG_2, &port.to_be_bytes()),
        expression("tproxy", &operands),
    ]
    .concat()
}

fn verdict(code: libc::c_int) -> Part {
    expression("immediate", &[number(1, libc::NFT_REG_VERDICT), nested(2, &[nested(2, &[number(1, code)])])])
}

fn header_is(base: libc::c_int, offset: u32, value: &[u8]) -> Part {
    [load(base, offset, value.len()), equals(value)].concat()
}

fn load(base: libc::c_int, offset: u32, length: usize) -> Part {
    let place = [number(2, base), number(3, offset as i32), number(4, length as i32)];
    expression("payload", &[number(1, libc::NFT_REG_1), place.concat()])
}

fn equals(value: &[u8]) -> Part {
    expression("cmp", &[number(1, libc::NFT_REG_1), number(2, libc::NFT_CMP_EQ), data(3, value)])
}

fn set(register: libc::c_int, value: &[u8]) -> Part {
    expression("immediate", &[number(1, register), data(2, value)])
}

fn expression(name: &str, operands: &[Vec<u8>]) -> Part {
    nested(1, &[attribute(1, format!("{name}\0")), nested(2, operands)])
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}
