//! Runs code inside another network namespace. `sockets` uses this to bind in a Run's, the microVM backend to
//! make a tap device, and the `run` crate to link Runs to their private networks.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::{on_own_thread, sys};

/// Runs `work` in the network namespace of `process`, which is a pidfd. Sockets that `work` creates stay in
/// that namespace.
pub fn within<T: Send>(process: impl AsFd, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let process = process.as_fd();
    on_own_thread(move || {
        move_into_thread_name_spaces(process, ThreadNameSpaceType::NETWORK)
            .context("enter the Run's network")?;
        work()
    })
}

/// Runs `work` in a new network namespace, which lasts as long as the sockets that `work` creates.
pub fn within_new<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_own_thread(move || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).context("make a network namespace")?;
        work()
    })
}

/// Sets up the calling thread's network namespace for a VMM, with a tap device that `uid` may open.
pub fn set_up_vmm_network(uid: u32) -> Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    tun.and_then(|tun| sys::make_tap(&tun, sandboxd_net::TAP, uid))
        .context("make a tap device; run `modprobe tun`")?;
    sandboxd_net::configure_vmm()
}
