//! Writes the files that give a Run its hostname and its name server.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;

use sandboxd_proto::agent::Settings;
use sandboxd_proto::marks;

use super::paths::{make_folder, mark_folder, replace_file};

/// Holds `/etc/hostname` and `/etc/hosts` open, so that the hostname can be written without resolving their
/// paths again. A microVM's init opens them before its template is saved, and writes the Run's hostname after
/// the restore.
pub struct HostnameFiles([File; 2]);

impl HostnameFiles {
    /// Creates both files empty. It also writes `/etc/resolv.conf`, which names the daemon as the name
    /// server.
    pub fn create() -> io::Result<Self> {
        let etc = make_folder("/etc", None)?;
        mark_folder("/etc", marks::GENERATED, "hostname/hosts/resolv.conf")?;
        let name_server = format!("nameserver {}\n", sandboxd_net::GATEWAY);
        replace_file(&etc, "resolv.conf")?.write_all_at(name_server.as_bytes(), 0)?;
        Ok(Self([replace_file(&etc, "hostname")?, replace_file(&etc, "hosts")?]))
    }

    /// Sets the hostname in the kernel, and writes both files. They are not truncated, so they must not get
    /// shorter. A jail writes them once. A microVM's template writes them with a hostname of one character,
    /// which the Run's later replaces.
    pub fn write(&self, Settings { hostname, addresses, extra_hosts, .. }: &Settings) -> io::Result<()> {
        rustix::system::sethostname(hostname.as_bytes())?;
        let mut hosts = String::from("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
        hosts.extend(extra_hosts.iter().map(|(name, address)| format!("{address}\t{name}\n")));
        // The hostname has its own line, so that its canonical name is not `localhost`. A server that listens
        // at its hostname must be reachable from the Run's first network.
        let own = addresses.first().map_or(Ipv4Addr::LOCALHOST, |address| Ipv4Addr::from_bits(*address));
        hosts += &format!("{own}\t{hostname}\n");
        self.0[0].write_all_at(format!("{hostname}\n").as_bytes(), 0)?;
        self.0[1].write_all_at(hosts.as_bytes(), 0)
    }
}
