//! Safe wrappers for the two system calls of the worker that no library wraps safely.
#![allow(unsafe_code)]

use std::io;

use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Closes every descriptor above stderr. It must be the first thing that the process does.
pub fn close_inherited_descriptors() -> io::Result<()> {
    // SAFETY: the arguments are plain numbers. The process has opened nothing yet, so no value owns any of
    // these descriptors.
    let status = unsafe { libc::syscall(libc::SYS_close_range, 3u32, u32::MAX, 0u32) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Moves the process into new mount, network and IPC namespaces.
pub fn enter_new_namespaces() -> io::Result<()> {
    // SAFETY: only the flag FILES could invalidate descriptors, and it is not among these.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC) }?)
}
