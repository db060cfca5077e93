//! What a Run takes from its host, on any backend.

pub mod cgroup;
pub mod disk;
pub mod download_budget;
pub mod git;
pub mod installed;
pub mod loop_mount;
pub mod mount_source;
pub mod netns;
mod secret_files;
pub mod sockets;
pub mod staging;
pub mod state_dir;
pub mod syn_socket;
pub mod sys;
pub mod tree_copy;
pub mod uids;
pub mod unpack;

use std::hash::Hasher;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use rustix::mount::{OpenTreeFlags, open_tree};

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

/// Names what is open, for as long as it is. That is also short enough for the address of a socket.
pub fn path_of(opened: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", opened.as_fd().as_raw_fd()).into()
}

/// A detached mount of one file or folder, without what is mounted beneath it.
pub fn clone_mount(opened: impl AsFd) -> rustix::io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    open_tree(opened, "", flags)
}

/// For work that enters a namespace, so that no thread that other work shares can be left in there.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow::anyhow!("a thread panicked"))?
    })
}

/// Looks in PATH, and then where a service's PATH often does not reach.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        std::env::split_paths(&path).chain(["/usr/local/bin", "/usr/sbin", "/sbin"].map(PathBuf::from));
    folders
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
}

/// A short name for what was hashed. It may differ between releases.
pub fn fingerprint(value: impl std::hash::Hash) -> String {
    let mut hasher = std::hash::DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
