//! Connects the members of a private network through a router, which is a network namespace of its own.
//!
//! ```text
//! jail:     program ─▶ ethN ─────────────────────────┐
//!                                                    ├─▶ router: portA ─▶ portB ─▶ another member
//! microVM:  program ─▶ eth0 ─▶ VMM ─▶ tap0 ─▶ ethN ──┘
//! ```
//!
//! Each link is a veth pair without ARP. A port accepts only packets from its member's address, and the router
//! has a route only to the members, so it needs no bridge and no connection tracking.
//!
//! Only the daemon holds the router, so the kernel removes it and its links when the daemon exits. The members
//! keep their addresses, and their packets are dropped until the next daemon connects them again.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use libc::{NLM_F_CREATE, NLM_F_EXCL, RT_SCOPE_LINK, RT_TABLE_MAIN, RTN_BLACKHOLE, RTN_UNICAST};

use crate::TAP;
use crate::netlink::{Message, Socket, attribute, nested};
use crate::routes::{FR_ACT_TO_TBL, FRA_DST, GUEST_DEVICE, LOOPBACK, bring_up, change_link, index_of};
use crate::subnet::{self, Subnet};

/// The start of the name of each device that links a member to a router. An index follows it.
pub(crate) const LINK_PREFIX: &str = "eth";

// From linux/fib_rules.h, linux/if_addr.h, linux/if_link.h, linux/ip.h, linux/rtnetlink.h and linux/veth.h.
const FR_ACT_BLACKHOLE: u8 = 6;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const IFA_FLAGS: u16 = 8;
const IFA_F_NOPREFIXROUTE: u32 = 0x200;
const IFLA_INET_CONF: u16 = 1;
const IPV4_DEVCONF_FORWARDING: u16 = 1;
const RTNH_F_ONLINK: u32 = 4;
const VETH_INFO_PEER: u16 = 1;

/// The priority of the routing rules that this file adds. They come before those of a Run's egress.
const RULE_PRIORITY: u32 = 100;

/// How a member's programs reach the namespace that its link ends in.
#[derive(Clone, Copy, PartialEq)]
pub enum MemberKind {
    /// The programs are in that namespace.
    Jail,
    /// The programs are in a guest, behind the namespace's tap.
    Vmm,
}

/// The router of one network. Dropping it removes the namespace, and all of its links.
pub struct Router {
    namespace: File,
    socket: Socket,
}

impl Router {
    /// Makes the calling thread's network namespace a router for `subnet`. The namespace must be new.
    pub fn new(subnet: Subnet) -> Result<Self> {
        let socket = Socket::open(None)?;
        socket
            .request([
                change_link(LOOPBACK, libc::IFF_UP),
                // The router needs an address only to report that a member does not exist.
                address(libc::RTM_NEWADDR, LOOPBACK, subnet.router(), 32),
                route(subnet.first(), subnet::PREFIX_LENGTH, libc::RTN_UNREACHABLE, 0),
                source_rule("lo", Ipv4Addr::UNSPECIFIED, 0),
                // A packet that no port's rule has accepted is dropped.
                rule([0, 0], FR_ACT_BLACKHOLE, RULE_PRIORITY + 1),
                // Without the kernel's rule for local addresses, no packet is delivered to the router itself.
                Message::new(libc::RTM_DELRULE, 0, &rule_header([0, 0], libc::RT_TABLE_LOCAL, FR_ACT_TO_TBL)),
            ])
            .context("set up a private network's router")?;
        Ok(Self { namespace: File::open("/proc/thread-self/ns/net")?, socket })
    }

    /// Links the calling thread's network namespace to the router, as the member with `address`. `index` is
    /// the network's position among the member's networks.
    pub fn connect(&mut self, kind: MemberKind, index: usize, address: Ipv4Addr) -> Result<()> {
        let (member, link) = (Socket::open(None)?, link_name(index));
        let port = format!("port{}", address.octets()[3]);
        // The kernel removes a dead namespace in the background. So the link to an earlier daemon's router, or
        // the port of an earlier member with this address, may still exist.
        remove_link(&member, &link).and_then(|()| remove_link(&self.socket, &port))?;
        member
            .request([veth(&link, &port, &self.namespace)])
            .context("link the Run to its network; the kernel needs veth")?;
        self.open_port(&port, address).context("open a port on the network's router")?;
        open_link(&member, kind, &link, address).context("add the Run's route to its network")
    }

    fn open_port(&self, name: &str, member: Ipv4Addr) -> io::Result<()> {
        let port = bring_up(&self.socket, name)?;
        // The rule outlives the port, and is right for the next port of that name too.
        ignore(libc::EEXIST, self.socket.request([source_rule(name, member, 32)]))?;
        self.socket.request([enable_forwarding(port), direct_route(member, 32, port)]).map(drop)
    }
}

/// Gives a jail its addresses, which it keeps for life, whether or not it is linked to its routers.
pub fn add_to_jail(addresses: &[Ipv4Addr]) -> Result<()> {
    configure(addresses, |socket, own| {
        // While the jail has no link, this route leads its packets to the rules of `divert`, which drop them.
        // A program then waits for the next daemon, whereas a missing route would make it fail at once.
        let without_link = direct_route(Subnet::of(own).first(), subnet::PREFIX_LENGTH, LOOPBACK)
            .with_attribute(libc::RTA_PREFSRC, own.octets())
            .with_attribute(libc::RTA_PRIORITY, 1u32.to_ne_bytes());
        socket.request([address(libc::RTM_NEWADDR, LOOPBACK, own, 32), without_link])?;
        bypass_egress(socket)
    })
}

/// Makes a VMM's namespace forward the packets of its guest's addresses.
pub fn add_to_vmm(addresses: &[Ipv4Addr]) -> Result<()> {
    configure(addresses, |socket, guest| {
        let tap = index_of(socket, TAP)?;
        let without_link = route(Subnet::of(guest).first(), subnet::PREFIX_LENGTH, RTN_BLACKHOLE, 0)
            .with_attribute(libc::RTA_PRIORITY, 1u32.to_ne_bytes());
        socket.request([enable_forwarding(tap), direct_route(guest, 32, tap), without_link]).map(drop)
    })
}

/// Replaces the addresses of a guest. It has `old` ones if it is the copy of a member's snapshot.
pub fn replace_in_guest(old: &[Ipv4Addr], new: &[Ipv4Addr]) -> Result<()> {
    let change = |socket: &Socket, kind, own| {
        socket.request([address(kind, index_of(socket, GUEST_DEVICE)?, own, subnet::PREFIX_LENGTH)])
    };
    configure(old, |socket, own| change(socket, libc::RTM_DELADDR, own).map(drop))?;
    configure(new, |socket, own| change(socket, libc::RTM_NEWADDR, own).and_then(|_| bypass_egress(socket)))
}

pub(crate) fn link_name(index: usize) -> String {
    format!("{LINK_PREFIX}{index}")
}

fn configure(addresses: &[Ipv4Addr], each: impl Fn(&Socket, Ipv4Addr) -> io::Result<()>) -> Result<()> {
    let done = addresses.iter().try_for_each(|address| each(&Socket::open(None)?, *address));
    done.context("set the Run's addresses on its networks")
}

/// Makes the routes to the Run's own networks take precedence over the route to the daemon.
fn bypass_egress(socket: &Socket) -> io::Result<()> {
    let to_members = rule([subnet::RANGE_LENGTH, 0], FR_ACT_TO_TBL, RULE_PRIORITY)
        .with_attribute(FRA_DST, subnet::RANGE.octets());
    ignore(libc::EEXIST, socket.request([to_members]))
}

fn open_link(socket: &Socket, kind: MemberKind, name: &str, own: Ipv4Addr) -> io::Result<()> {
    let (link, subnet) = (bring_up(socket, name)?, Subnet::of(own));
    // With a gateway, a member takes one entry in the host's neighbour table, and not one for each peer.
    let to_members = route(subnet.first(), subnet::PREFIX_LENGTH, RTN_UNICAST, RTNH_F_ONLINK)
        .with_attribute(libc::RTA_OIF, link.to_ne_bytes())
        .with_attribute(libc::RTA_GATEWAY, subnet.router().octets());
    let messages = match kind {
        MemberKind::Jail => [
            // The loopback device has the address already, but programs look for it on the others.
            address(libc::RTM_NEWADDR, link, own, subnet::PREFIX_LENGTH)
                .with_attribute(IFA_FLAGS, IFA_F_NOPREFIXROUTE.to_ne_bytes()),
            to_members.with_attribute(libc::RTA_PREFSRC, own.octets()),
        ],
        MemberKind::Vmm => [enable_forwarding(link), to_members],
    };
    socket.request(messages).map(drop)
}

fn remove_link(socket: &Socket, name: &str) -> io::Result<()> {
    ignore(libc::ENODEV, socket.request([named_link(libc::RTM_DELLINK, 0, name)]))
}

fn ignore(errno: libc::c_int, outcome: io::Result<Vec<u8>>) -> io::Result<()> {
    outcome.map(drop).or_else(|error| if error.raw_os_error() == Some(errno) { Ok(()) } else { Err(error) })
}

fn named_link(kind: u16, flags: libc::c_int, name: &str) -> Message {
    Message::new(kind, flags, &[0; 16]).with_attribute(libc::IFLA_IFNAME, format!("{name}\0"))
}

fn veth(name: &str, peer: &str, peer_namespace: &File) -> Message {
    let peer = [
        vec![0; 16],
        attribute(libc::IFLA_IFNAME, format!("{peer}\0")),
        attribute(libc::IFLA_NET_NS_FD, peer_namespace.as_raw_fd().to_ne_bytes()),
    ];
    let data = nested(libc::IFLA_INFO_DATA, &[attribute(VETH_INFO_PEER, peer.concat())]);
    named_link(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, name)
        .with_encoded(nested(libc::IFLA_LINKINFO, &[attribute(libc::IFLA_INFO_KIND, b"veth\0"), data]))
}

/// Lets the packets that arrive on one device be forwarded.
fn enable_forwarding(device: u32) -> Message {
    let settings = nested(IFLA_INET_CONF, &[attribute(IPV4_DEVCONF_FORWARDING, 1u32.to_ne_bytes())]);
    change_link(device, 0)
        .with_encoded(nested(libc::IFLA_AF_SPEC, &[nested(libc::AF_INET as u16, &[settings])]))
}

fn address(kind: u16, device: u32, address: Ipv4Addr, prefix_length: u8) -> Message {
    let family_header = [[libc::AF_INET as u8, prefix_length, 0, 0], device.to_ne_bytes()];
    let flags = if kind == libc::RTM_NEWADDR { NLM_F_CREATE } else { 0 };
    Message::new(kind, flags, &family_header.concat()).with_attribute(libc::IFA_LOCAL, address.octets())
}

fn route(destination: Ipv4Addr, length: u8, kind: u8, flags: u32) -> Message {
    let scope = if kind == RTN_UNICAST && flags == 0 { RT_SCOPE_LINK } else { libc::RT_SCOPE_UNIVERSE };
    let fields = [libc::AF_INET as u8, length, 0, 0, RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, kind];
    Message::new(libc::RTM_NEWROUTE, NLM_F_CREATE, &[&fields[..], &flags.to_ne_bytes()].concat())
        .with_attribute(libc::RTA_DST, destination.octets())
}

fn direct_route(destination: Ipv4Addr, length: u8, device: u32) -> Message {
    route(destination, length, RTN_UNICAST, 0).with_attribute(libc::RTA_OIF, device.to_ne_bytes())
}

/// Builds the rule that lets the packets from `source` be routed if they arrive on `device`.
fn source_rule(device: &str, source: Ipv4Addr, length: u8) -> Message {
    rule([0, length], FR_ACT_TO_TBL, RULE_PRIORITY)
        .with_attribute(FRA_SRC, source.octets())
        .with_attribute(FRA_IIFNAME, format!("{device}\0"))
}

/// Starts a routing rule. `lengths` are the prefix lengths of its destination and of its source.
fn rule(lengths: [u8; 2], action: u8, priority: u32) -> Message {
    Message::new(libc::RTM_NEWRULE, NLM_F_CREATE | NLM_F_EXCL, &rule_header(lengths, RT_TABLE_MAIN, action))
        .with_attribute(FRA_PRIORITY, priority.to_ne_bytes())
}

fn rule_header([destination, source]: [u8; 2], table: u8, action: u8) -> [u8; 12] {
    [libc::AF_INET as u8, destination, source, 0, table, 0, 0, action, 0, 0, 0, 0]
}
