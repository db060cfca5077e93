//! Runs code inside a Run's network namespace. `sockets` uses this to bind there, and the microVM backend to
//! make a tap device.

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

/// Sets up the calling thread's network namespace for a VMM, with a tap device that `uid` may open.
pub fn set_up_vmm_network(uid: u32) -> Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    tun.and_then(|tun| sys::make_tap(&tun, sandboxd_net::TAP, uid))
        .context("make a tap device; run `modprobe tun`")?;
    sandboxd_net::configure_vmm()
}
