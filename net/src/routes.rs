//! Configures the devices, addresses and routes in the network namespace of a jail, a guest or a VMM.
//!
//! The messages are built by hand. The crate `netlink-packet-route` 0.34 takes 28 CPU-seconds to compile in a
//! release build, and would be compiled twice: once for the daemon and once for the static agent. It would
//! also leave `netlink.rs` in place, because nftables needs that.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use libc::{NLM_F_CREATE, RT_SCOPE_HOST, RT_SCOPE_LINK, RT_TABLE_MAIN, RTN_LOCAL, RTN_UNICAST};

use crate::netlink::{Message, Socket, attribute, nested};
use crate::{DNS_PORT, GATEWAY, MAC, RUN, RUN_V6, TAP, family, octets};

pub(crate) const LOOPBACK: u32 = 1;
pub(crate) const GUEST_DEVICE: &str = "eth0";
/// The routing table that holds a Run's only default route. Only TCP and DNS packets are looked up in it.
const EGRESS_TABLE: u8 = 100;

// From linux/fib_rules.h and linux/if_link.h.
pub(crate) const FR_ACT_TO_TBL: u8 = 1;
pub(crate) const FRA_DST: u16 = 1;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// Configures the namespace of a jail's processes. Their outgoing packets are routed back in through the
/// loopback device, where the rules of [`crate::divert`] catch them.
pub fn configure_jail() -> Result<()> {
    let socket = Socket::open(None)?;
    socket.request([change_link(LOOPBACK, libc::IFF_UP)]).context("bring up lo")?;
    route_run_through(&socket, LOOPBACK).context("add the Run's routes")
}

/// Configures the namespace of a guest's processes. [`move_device_to`] must have moved the device there.
pub fn configure_guest() -> Result<()> {
    let socket = Socket::open(None)?;
    let device = bring_up(&socket, GUEST_DEVICE).context("bring up the guest's network device")?;
    route_run_through(&socket, device).context("add the Run's routes")
}

/// Configures a VMM's namespace, which must already have the tap. No packet leaves through these routes,
/// because every address except the guest's is routed as local.
pub fn configure_vmm() -> Result<()> {
    let socket = Socket::open(None)?;
    socket.request([change_link(LOOPBACK, libc::IFF_UP)]).context("bring up lo")?;
    let tap = bring_up(&socket, TAP).context("bring up the tap")?;
    let routes = |run| {
        let to_guest = route(run, RT_TABLE_MAIN, tap, true).with_attribute(libc::RTA_DST, octets(run));
        socket.request([to_guest, route(run, RT_TABLE_MAIN, LOOPBACK, false)])
    };
    in_both_families(routes).context("add the VMM's routes")
}

/// Moves the guest's network device into the namespace of the process `pid`.
pub fn move_device_to(pid: i32) -> Result<()> {
    let socket = Socket::open(None)?;
    let device =
        index_of(&socket, GUEST_DEVICE).context("find the network device; the kernel needs virtio-net")?;
    socket.request([change_link(device, 0).with_attribute(libc::IFLA_NET_NS_PID, pid.to_ne_bytes())])?;
    Ok(())
}

/// Returns whether a packet sent to `address` would stay on this host. A broadcast or multicast address also
/// counts, because its route is not unicast.
pub fn is_own_address(address: IpAddr) -> io::Result<bool> {
    const ROUTE_TYPE_OFFSET: usize = 7;
    let family_header = [family(address), prefix_length(address), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let request =
        Message::new(libc::RTM_GETROUTE, 0, &family_header).with_attribute(libc::RTA_DST, octets(address));
    match Socket::open(None)?.request([request]) {
        Ok(route) => Ok(route.get(ROUTE_TYPE_OFFSET) != Some(&RTN_UNICAST)),
        Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => Ok(false),
        Err(error) => Err(error),
    }
}

/// Gives `device` the Run's addresses, and routes TCP and DNS through it. Other traffic has no route, so it
/// fails at once.
fn route_run_through(socket: &Socket, device: u32) -> io::Result<()> {
    in_both_families(|run| {
        let family_header =
            [[family(run), prefix_length(run), libc::IFA_F_NODAD as u8, 0], device.to_ne_bytes()];
        let address = Message::new(libc::RTM_NEWADDR, NLM_F_CREATE, &family_header.concat());
        socket.request([address.with_attribute(libc::IFA_LOCAL, octets(run))])?;
        let default = route(run, EGRESS_TABLE, device, false).with_attribute(libc::RTA_PREFSRC, octets(run));
        socket.request([default, egress_rule(run, libc::IPPROTO_TCP, 0)])
    })?;
    let to_gateway = egress_rule(RUN.into(), libc::IPPROTO_UDP, 32).with_attribute(FRA_DST, GATEWAY.octets());
    socket
        .request([to_gateway.with_attribute(FRA_DPORT_RANGE, [DNS_PORT.to_ne_bytes(); 2].concat())])
        .map(drop)
}

/// Calls `set_up` with the Run's IPv4 address and then with its IPv6 address. If the kernel lacks IPv6 or has
/// it turned off, the Run gets only IPv4.
fn in_both_families(set_up: impl Fn(IpAddr) -> io::Result<Vec<u8>>) -> io::Result<()> {
    set_up(RUN.into())?;
    ignore_missing_ipv6(set_up(RUN_V6.into()))
}

fn ignore_missing_ipv6(outcome: io::Result<Vec<u8>>) -> io::Result<()> {
    match outcome.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT | libc::EACCES)) => Ok(()),
        _ => outcome.map(drop),
    }
}

/// Brings a device up, and returns its index. The device generates no IPv6 address, so the kernel sends no
/// packets of its own on it.
pub(crate) fn bring_up(socket: &Socket, name: &str) -> io::Result<u32> {
    let device = index_of(socket, name)?;
    let no_address = [attribute(IFLA_INET6_ADDR_GEN_MODE, [IN6_ADDR_GEN_MODE_NONE])];
    let settings = nested(libc::IFLA_AF_SPEC, &[nested(libc::AF_INET6 as u16, &no_address)]);
    ignore_missing_ipv6(socket.request([change_link(device, 0).with_encoded(settings)]))?;
    socket.request([
        change_link(device, libc::IFF_UP | libc::IFF_NOARP).with_attribute(libc::IFLA_ADDRESS, MAC)
    ])?;
    Ok(device)
}

pub(crate) fn index_of(socket: &Socket, name: &str) -> io::Result<u32> {
    Ok(rustix::net::netdevice::name_to_index(&socket.0, name)?)
}

pub(crate) fn change_link(device: u32, set_flags: libc::c_int) -> Message {
    let flags = set_flags.to_ne_bytes();
    Message::new(libc::RTM_SETLINK, 0, &[[0; 4], device.to_ne_bytes(), flags, flags].concat())
}

/// Builds a route in the address family of `run`. It is a route to that single address if `is_to_run` is set,
/// and otherwise a default route.
fn route(run: IpAddr, table: u8, device: u32, is_to_run: bool) -> Message {
    let (scope, kind) =
        if device == LOOPBACK { (RT_SCOPE_HOST, RTN_LOCAL) } else { (RT_SCOPE_LINK, RTN_UNICAST) };
    let length = if is_to_run { prefix_length(run) } else { 0 };
    let family_header = [family(run), length, 0, 0, table, libc::RTPROT_STATIC, scope, kind, 0, 0, 0, 0];
    Message::new(libc::RTM_NEWROUTE, NLM_F_CREATE, &family_header)
        .with_attribute(libc::RTA_OIF, device.to_ne_bytes())
}

/// Builds a policy routing rule that looks up packets of `protocol` in [`EGRESS_TABLE`].
fn egress_rule(run: IpAddr, protocol: libc::c_int, destination_length: u8) -> Message {
    let family_header =
        [family(run), destination_length, 0, 0, EGRESS_TABLE, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0];
    Message::new(libc::RTM_NEWRULE, NLM_F_CREATE, &family_header)
        .with_attribute(FRA_IP_PROTO, [protocol as u8])
}

fn prefix_length(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}
