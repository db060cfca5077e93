//! Asks the kernel which user owns the other end of a loopback TCP connection.
//!
//! `sandboxd forward` uses this to refuse connections from other users. The lookup uses the sock_diag netlink
//! interface, and falls back to searching `/proc/net/tcp` and `/proc/net/tcp6`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, SocketAddrV4, TcpStream};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::environment;

const SOCK_DIAG_BY_FAMILY: u16 = 20;

#[derive(Debug, PartialEq)]
struct SocketOwner {
    uid: u32,
    inode: u64,
}

/// Returns this process's uid and, under sudo, the uid of the user who ran sudo.
pub fn own_uids() -> Vec<u32> {
    let own = rustix::process::geteuid();
    let invoker = environment::sudo_uid().filter(|_| own.is_root());
    [own.as_raw()].into_iter().chain(invoker).collect()
}

/// Returns the uid that owns the other end of `connection`. Returns `None` if the kernel does not know, for
/// example because that end has already been closed.
pub fn peer_uid(connection: &TcpStream) -> Option<u32> {
    let (Ok(SocketAddr::V4(client)), Ok(SocketAddr::V4(server))) =
        (connection.peer_addr(), connection.local_addr())
    else {
        return None;
    };
    // The fallback is needed because a kernel can be built without sock_diag.
    let owner = query_sock_diag(client, server).or_else(|| search_proc(client, server))?;
    // Check that the connection has not been reset. After a reset, the lookup may have found a newer
    // connection with the same addresses.
    connection.peer_addr().ok()?;
    // A closed socket has no inode, and the kernel may wrongly report root as its owner.
    (owner.inode != 0).then_some(owner.uid)
}

/// Looks up the client's socket through netlink. This also finds an IPv6 socket that is connected to an IPv4
/// address.
fn query_sock_diag(client: SocketAddrV4, server: SocketAddrV4) -> Option<SocketOwner> {
    let ports = [client.port().to_be_bytes(), server.port().to_be_bytes()].concat();
    let request = [
        // struct nlmsghdr
        &72u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // struct inet_diag_req_v2, for a socket in any state
        &[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        // struct inet_diag_sockid, on any interface and with no cookie
        &ports,
        &client.ip().octets(),
        &[0; 12],
        &server.ip().octets(),
        &[0; 12],
        &[0; 4],
        &[0xff; 8],
    ];
    let protocol = Some(netlink::SOCK_DIAG);
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol).ok()?;
    net::send(&socket, &request.concat(), SendFlags::empty()).ok()?;
    // The response is a struct nlmsghdr followed by a struct inet_diag_msg.
    let mut response = [0u8; 88];
    net::recv(&socket, &mut response, RecvFlags::DONTWAIT).ok()?;
    let u32_at =
        |at: usize| u32::from_ne_bytes([response[at], response[at + 1], response[at + 2], response[at + 3]]);
    // Check both ports, because if the connection is gone, the kernel returns any listener on the client's
    // port.
    let is_match = response[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() && response[20..24] == ports[..];
    is_match.then(|| SocketOwner { uid: u32_at(80), inode: u32_at(84).into() })
}

/// Looks up the client's socket in the kernel's IPv4 table, and as an IPv4-mapped address in its IPv6 table.
fn search_proc(client: SocketAddrV4, server: SocketAddrV4) -> Option<SocketOwner> {
    let hex_word = |bytes| format!("{:08X}", u32::from_ne_bytes(bytes));
    let mapped = format!("{:016}{}", 0, hex_word([0, 0, 0xff, 0xff]));
    [("/proc/net/tcp", ""), ("/proc/net/tcp6", &mapped[..])].into_iter().find_map(|(table, prefix)| {
        let wanted =
            [client, server].map(|end| format!("{prefix}{}:{:04X}", hex_word(end.ip().octets()), end.port()));
        BufReader::new(File::open(table).ok()?).lines().map_while(Result::ok).find_map(|row| {
            match row.split_whitespace().collect::<Vec<_>>()[..] {
                [_, local, remote, _, _, _, _, uid, _, inode, ..] if wanted == [local, remote] => {
                    Some(SocketOwner { uid: uid.parse().ok()?, inode: inode.parse().ok()? })
                }
                _ => None,
            }
        })
    })
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    #[test]
    fn both_lookups_find_an_open_connection_and_a_closed_one_has_no_user() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port());
        let connection = TcpStream::connect(server).unwrap();
        let (accepted, client) = listener.accept().unwrap();
        let client = SocketAddrV4::new(Ipv4Addr::LOCALHOST, client.port());
        let inode = rustix::fs::fstat(&connection).unwrap().st_ino;
        let owner = SocketOwner { uid: rustix::process::geteuid().as_raw(), inode };
        assert!(query_sock_diag(client, server).is_none_or(|found| found == owner));
        assert_eq!(peer_uid(&accepted), Some(owner.uid));
        // Retry, because a read of the table can skip a row if the table changes meanwhile.
        assert_eq!((0..10).find_map(|_| search_proc(client, server)), Some(owner));
        drop(connection);
        assert!((0..1000).any(|_| peer_uid(&accepted).is_none()));
    }
}
