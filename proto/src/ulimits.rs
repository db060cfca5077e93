//! The resource limits that a request can set for a Run's processes. The daemon checks a request against this
//! table, and the agent applies the limits.

/// The limit on open files that each of a Run's processes starts with. No process can raise it.
pub const MAX_OPEN_FILES: u64 = 65536;
/// The kernel's default limit on the size of a user's POSIX message queues, which outlive their processes.
pub const MAX_MESSAGE_QUEUE_BYTES: u64 = 819_200;

pub struct KnownLimit {
    /// The name that Docker has for the limit.
    pub name: &'static str,
    /// The highest hard limit that a Run can have on any host.
    pub max: u64,
}

const fn up_to(name: &'static str, max: u64) -> KnownLimit {
    KnownLimit { name, max }
}

pub const ALL: [KnownLimit; 15] = [
    up_to("as", u64::MAX),
    up_to("cpu", u64::MAX),
    up_to("data", u64::MAX),
    up_to("fsize", u64::MAX),
    up_to("locks", u64::MAX),
    up_to("memlock", u64::MAX),
    up_to("msgqueue", MAX_MESSAGE_QUEUE_BYTES),
    up_to("nice", 0),
    up_to("nofile", MAX_OPEN_FILES),
    up_to("nproc", u64::MAX),
    up_to("rss", u64::MAX),
    up_to("rtprio", 0),
    up_to("rttime", u64::MAX),
    up_to("sigpending", u64::MAX),
    up_to("stack", u64::MAX),
];

pub fn find(name: &str) -> Option<&'static KnownLimit> {
    ALL.iter().find(|known| known.name == name)
}
