//! Access to the host's kernel and filesystems. This crate is used mostly by the `backend`, `ingest`,
//! `egress` and `run` crates.
//!
//! - A Run's resources: `cgroup`, `uids`, `disk` and `loop_mount`. `device_node` opens the loop devices, and
//!   `udev` keeps the host from probing them. `image_ids` finds the high ids that an image uses.
//! - A Run's network: `netns` enters its namespace, `sockets` opens the daemon's listeners there, and
//!   `syn_socket` lets the daemon see and answer each SYN.
//! - Host folders that a Run mounts: `mount_source` and `secret_files` check them with the help of
//!   `tree_walk`, `git` protects the repositories in them, and `tree_copy` copies them for a microVM.
//!   `stand_ins` has the host ids of the files that a Run's root creates in them.
//! - Files that come out of a Run: `unpack`, `staging` and `download_budget`, which the CLI uses too.
//! - The daemon's own files: `state_dir` and `installed`. `data_disk` holds an MCP server's data folder.
//! - What the kernel can do: `kernel`.
//!
//! `sys` has the system calls that need `unsafe`, and this file has small helpers.

pub mod cgroup;
pub mod data_disk;
mod device_node;
pub mod disk;
pub mod download_budget;
pub mod git;
pub mod image_ids;
pub mod installed;
pub mod kernel;
pub mod loop_mount;
pub mod mount_source;
pub mod netns;
mod secret_files;
pub mod sockets;
pub mod staging;
pub mod stand_ins;
pub mod state_dir;
pub mod syn_socket;
pub mod sys;
pub mod tree_copy;
mod tree_walk;
pub mod udev;
pub mod uids;
pub mod unpack;

use std::hash::Hasher;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};

/// The number of CPUs that the daemon may use, and the host's memory in bytes.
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

/// Treats a "not found" error as success, for steps that remove something and may be repeated.
pub fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Returns the path `/proc/self/fd/N`, which refers to the open file for as long as the descriptor stays
/// open. The path is also short enough to be part of a Unix socket's address.
pub fn proc_fd_path(opened: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", opened.as_fd().as_raw_fd()).into()
}

/// Returns a detached bind mount of one file or folder, without the filesystems that are mounted beneath it.
pub fn clone_mount(opened: impl AsFd) -> rustix::io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    open_tree(opened, "", flags)
}

/// Opens `path` as if `root` were the root folder, so that no symlink and no mount leads out of it.
pub fn open_in_root(root: BorrowedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    open_in_root_with(root, path, flags, ResolveFlags::empty())
}

/// Does the same as [`open_in_root`], with the further restrictions in `resolve`.
pub fn open_in_root_with(
    root: BorrowedFd,
    path: &Path,
    flags: OFlags,
    resolve: ResolveFlags,
) -> rustix::io::Result<OwnedFd> {
    let resolve = resolve | ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
    let open = || rustix::fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
    // The kernel refuses to resolve `..` if anything on the host is renamed or mounted meanwhile.
    let opened = std::iter::repeat_with(open).take(1000).find(|opened| !matches!(opened, Err(Errno::AGAIN)));
    opened.unwrap_or(Err(Errno::AGAIN))
}

/// Runs `work` on a new thread and waits for it. This is for work that enters a namespace, so that no shared
/// thread can be left in that namespace.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow::anyhow!("a thread panicked"))?
    })
}

/// Looks for a program in PATH, and then in the system folders that a service's PATH often lacks.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        std::env::split_paths(&path).chain(["/usr/local/bin", "/usr/sbin", "/sbin"].map(PathBuf::from));
    folders
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
}

/// Returns a short, non-cryptographic hash of `value` in hex. The result may differ between releases.
pub fn fingerprint(value: impl std::hash::Hash) -> String {
    let mut hasher = std::hash::DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
