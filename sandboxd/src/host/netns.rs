//! Work in a Run's network namespace.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result, anyhow};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::sys;

/// Does `work` in the namespace of `process`, a pidfd. A socket that it makes stays there.
pub fn within<T: Send>(process: impl AsFd, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let process = process.as_fd();
    let enter_and_work = move || {
        move_into_thread_name_spaces(process, ThreadNameSpaceType::NETWORK)
            .context("enter the Run's network")?;
        work()
    };
    // A thread of its own, so that none that other work shares can be left in there.
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, enter_and_work)?
            .join()
            .map_err(|_| anyhow!("a thread panicked"))?
    })
}

/// Gives this thread's namespace a tap that the VMM with this uid may open.
pub fn wire_vmm(uid: u32) -> Result<()> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    tun.and_then(|tun| sys::make_tap(&tun, sandboxd_net::TAP, uid))
        .context("make a tap device; run `modprobe tun`")?;
    sandboxd_net::wire_vmm()
}
