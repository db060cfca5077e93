//! What a Run takes from its host, on any backend.

pub mod cgroup;
pub mod disk;

pub mod mount_source;
pub mod state_dir;
pub mod sys;
pub mod uids;

use std::hash::Hasher;
use std::io;

/// How much the machine has.
#[derive(Clone, Copy, Debug)]
pub struct HostSize {
    pub cpus: u32,
    pub memory: u64,
}

impl HostSize {
    pub fn measure() -> io::Result<Self> {
        let system = rustix::system::sysinfo();
        let cpus = rustix::thread::sched_getaffinity(None)?.count();
        Ok(Self { cpus, memory: system.totalram * u64::from(system.mem_unit) })
    }
}

/// Treats "it is not there" as success, for steps that remove something and may be repeated.
pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// A short name for what was hashed. It may differ between releases.
pub fn fingerprint(value: impl std::hash::Hash) -> String {
    let mut hasher = std::hash::DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
