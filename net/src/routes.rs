//! Devices, addresses and routes.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use libc::{NLM_F_CREATE, RT_SCOPE_HOST, RT_SCOPE_LINK, RT_TABLE_MAIN, RTN_LOCAL, RTN_UNICAST};

use crate::netlink::{Message, Socket, attribute, nested};
use crate::{DNS_PORT, GATEWAY, MAC, RUN, RUN_V6, TAP, family, octets};

const LOOPBACK: u32 = 1;
const GUEST_DEVICE: &str = "eth0";
/// Has a Run's only default route.
const EGRESS_TABLE: u8 = 100;

// From linux/fib_rules.h and linux/if_link.h.
const FR_ACT_TO_TBL: u8 = 1;
const FRA_DST: u16 = 1;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// For the namespace of a jail's processes. What they send out comes back in, where [`crate::divert`] takes it.
pub fn wire_jail() -> Result<()> {
    let socket = Socket::open(None)?;
    socket.request([change_link(LOOPBACK, libc::IFF_UP)]).context("bring up lo")?;
    route_run_through(&socket, LOOPBACK).context("add the Run's routes")
}

/// For the namespace of a guest's processes, once [`send_device_to`] has given it the device.
pub fn wire_guest() -> Result<()> {
    let socket = Socket::open(None)?;
    let device = raise(&socket, GUEST_DEVICE).context("bring up the guest's network device")?;
    route_run_through(&socket, device).context("add the Run's routes")
}

/// For a VMM's namespace, once it has the tap. Nothing is forwarded, because every other address is local.
pub fn wire_vmm() -> Result<()> {
    let socket = Socket::open(None)?;
    socket.request([change_link(LOOPBACK, libc::IFF_UP)]).context("bring up lo")?;
    let tap = raise(&socket, TAP).context("bring up the tap")?;
    let routes = |run| {
        let to_guest = route(run, RT_TABLE_MAIN, tap, true).with(libc::RTA_DST, octets(run));
        socket.request([to_guest, route(run, RT_TABLE_MAIN, LOOPBACK, false)])
    };
    in_both_families(routes).context("add the VMM's routes")
}

/// Moves the guest's device into the namespace of a process.
pub fn send_device_to(pid: i32) -> Result<()> {
    let socket = Socket::open(None)?;
    let device =
        index_of(&socket, GUEST_DEVICE).context("find the network device; the kernel needs virtio-net")?;
    socket.request([change_link(device, 0).with(libc::IFLA_NET_NS_PID, pid.to_ne_bytes())])?;
    Ok(())
}

/// Whether what is sent to `address` would stay on this host.
pub fn is_own_address(address: IpAddr) -> io::Result<bool> {
    const TYPE_AT: usize = 7;
    let fixed = [family(address), prefix_length(address), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let question = Message::new(libc::RTM_GETROUTE, 0, &fixed).with(libc::RTA_DST, octets(address));
    match Socket::open(None)?.request([question]) {
        Ok(route) => Ok(route.get(TYPE_AT) != Some(&RTN_UNICAST)),
        Err(error) if error.kind() == io::ErrorKind::NetworkUnreachable => Ok(false),
        Err(error) => Err(error),
    }
}

/// Anything but TCP and DNS finds no route, and so fails at once.
fn route_run_through(socket: &Socket, device: u32) -> io::Result<()> {
    in_both_families(|run| {
        let fixed = [[family(run), prefix_length(run), libc::IFA_F_NODAD as u8, 0], device.to_ne_bytes()];
        let address = Message::new(libc::RTM_NEWADDR, NLM_F_CREATE, &fixed.concat());
        socket.request([address.with(libc::IFA_LOCAL, octets(run))])?;
        let default = route(run, EGRESS_TABLE, device, false).with(libc::RTA_PREFSRC, octets(run));
        socket.request([default, egress_rule(run, libc::IPPROTO_TCP, 0)])
    })?;
    let to_gateway = egress_rule(RUN.into(), libc::IPPROTO_UDP, 32).with(FRA_DST, GATEWAY.octets());
    socket.request([to_gateway.with(FRA_DPORT_RANGE, [DNS_PORT.to_ne_bytes(); 2].concat())]).map(drop)
}

/// A kernel that lacks IPv6, or has it turned off, gives its Runs none.
fn in_both_families(set_up: impl Fn(IpAddr) -> io::Result<Vec<u8>>) -> io::Result<()> {
    set_up(RUN.into())?;
    unless_ipv6_is_off(set_up(RUN_V6.into()))
}

fn unless_ipv6_is_off(outcome: io::Result<Vec<u8>>) -> io::Result<()> {
    match outcome.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT | libc::EACCES)) => Ok(()),
        _ => outcome.map(drop),
    }
}

/// Returns its index. It gets no address of its own making, and so sends nothing of its own accord.
fn raise(socket: &Socket, name: &str) -> io::Result<u32> {
    let device = index_of(socket, name)?;
    let no_address = [attribute(IFLA_INET6_ADDR_GEN_MODE, [IN6_ADDR_GEN_MODE_NONE])];
    let settings = nested(libc::IFLA_AF_SPEC, &[nested(libc::AF_INET6 as u16, &no_address)]);
    unless_ipv6_is_off(socket.request([change_link(device, 0).and(settings)]))?;
    socket.request([change_link(device, libc::IFF_UP | libc::IFF_NOARP).with(libc::IFLA_ADDRESS, MAC)])?;
    Ok(device)
}

fn index_of(socket: &Socket, name: &str) -> io::Result<u32> {
    Ok(rustix::net::netdevice::name_to_index(&socket.0, name)?)
}

fn change_link(device: u32, set_flags: libc::c_int) -> Message {
    let flags = set_flags.to_ne_bytes();
    Message::new(libc::RTM_SETLINK, 0, &[[0; 4], device.to_ne_bytes(), flags, flags].concat())
}

/// In the family of `run`: to that one address, or else the default.
fn route(run: IpAddr, table: u8, device: u32, is_to_run: bool) -> Message {
    let (scope, kind) =
        if device == LOOPBACK { (RT_SCOPE_HOST, RTN_LOCAL) } else { (RT_SCOPE_LINK, RTN_UNICAST) };
    let length = if is_to_run { prefix_length(run) } else { 0 };
    let fixed = [family(run), length, 0, 0, table, libc::RTPROT_STATIC, scope, kind, 0, 0, 0, 0];
    Message::new(libc::RTM_NEWROUTE, NLM_F_CREATE, &fixed).with(libc::RTA_OIF, device.to_ne_bytes())
}

fn egress_rule(run: IpAddr, protocol: libc::c_int, destination_length: u8) -> Message {
    let fixed = [family(run), destination_length, 0, 0, EGRESS_TABLE, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0];
    Message::new(libc::RTM_NEWRULE, NLM_F_CREATE, &fixed).with(FRA_IP_PROTO, [protocol as u8])
}

fn prefix_length(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}
