//! Writes the files that give a Run its hostname and its name server.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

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

    /// Sets the hostname in the kernel and in both files. The files are not truncated, so the name must be at
    /// least as long as any that was set before. A jail sets it once. A microVM's template sets a name of one
    /// character, which the Run's id later replaces.
    pub fn set_hostname(&self, hostname: &str) -> io::Result<()> {
        rustix::system::sethostname(hostname.as_bytes())?;
        // The hostname has its own line, so that its canonical name is not `localhost`.
        let hosts = format!(
            "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.0.1\t{hostname}\n"
        );
        self.0[0].write_all_at(format!("{hostname}\n").as_bytes(), 0)?;
        self.0[1].write_all_at(hosts.as_bytes(), 0)
    }
}
