//! Work in a Run's network namespace.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::{on_own_thread, sys};

/// Does `work` in the namespace of `process`, a pidfd. A socket that it makes stays there.
pub fn within<T: Send>(process: impl AsFd, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let process = process.as_fd();
    on_own_thread(move || {
        move_into_thread_name_spaces(process, ThreadNameSpaceType::NETWORK)
            .context("enter the Run's network")?;
        work()
    })
}

/// Gives this thread's namespace a tap that the VMM with this uid may open.
pub fn wire_vmm(uid: u32) -> Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    tun.and_then(|tun| sys::make_tap(&tun, sandboxd_net::TAP, uid))
        .context("make a tap device; run `modprobe tun`")?;
    sandboxd_net::wire_vmm()
}
