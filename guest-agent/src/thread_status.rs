//! Reads a thread's status from /proc. `quotas`, `setid` and `delegation` use it to learn who made a
//! suspended system call.

use std::fmt::Display;
use std::{fs, io};

/// The fields of a thread's status file that the agent needs.
#[derive(Debug, PartialEq)]
pub struct ThreadStatus {
    pub process: u32,
    pub umask: u32,
    pub euid: u32,
    pub egid: u32,
    pub fsuid: u32,
    pub fsgid: u32,
    pub groups: Vec<u32>,
    /// The effective capabilities.
    pub capabilities: u64,
}

impl ThreadStatus {
    pub fn read(thread: u32) -> io::Result<Self> {
        let status = Self::parse(&read_text(thread)?);
        // A thread that is exiting lacks some of the fields.
        status.ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
    }

    fn parse(text: &str) -> Option<Self> {
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::split_whitespace);
        let number = |name, index| field(name)?.nth(index)?.parse().ok();
        Some(Self {
            process: number("Tgid:", 0)?,
            umask: u32::from_str_radix(field("Umask:")?.next()?, 8).ok()?,
            // These lines have the real, the effective, the saved and the filesystem id.
            euid: number("Uid:", 1)?,
            egid: number("Gid:", 1)?,
            fsuid: number("Uid:", 3)?,
            fsgid: number("Gid:", 3)?,
            groups: field("Groups:")?.map(|group| group.parse().ok()).collect::<Option<_>>()?,
            capabilities: u64::from_str_radix(field("CapEff:")?.next()?, 16).ok()?,
        })
    }
}

/// Reads a thread's whole status file. It begins with a name that the thread chose, which need not be UTF-8.
pub fn read_text(thread: impl Display) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{thread}/status"))?).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_gives_the_ids_whatever_the_threads_name() {
        let text = "Name:\tUid: 0 0 0 0\nUmask:\t0027\nTgid:\t7\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\n\
                    Groups:\t9 10 \nCapPrm:\t00000000000000ff\nCapEff:\t000000000000001a\n";
        let expected = ThreadStatus {
            process: 7,
            umask: 0o27,
            euid: 2,
            egid: 6,
            fsuid: 4,
            fsgid: 8,
            groups: vec![9, 10],
            capabilities: 0x1a,
        };
        assert_eq!(ThreadStatus::parse(text), Some(expected));
    }
}
