//! Performs `sync` for the Run's processes. The kernel's own would flush every filesystem of the host and
//! wait for the writes of other Runs, so seccomp suspends it. This flushes only the Run's disk and its
//! writable mounts.
//!
//! A flush can take long, so it runs on a thread. The thread follows the rule of [`sys::FORK_LOCK`]: the main
//! thread waits while it starts and ends, and in between it only makes system calls.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use sandboxd_proto::agent::JailMount;

use crate::request_queue::RequestQueue;
use crate::sys::{self, Answer};

const STACK_BYTES: usize = 128 << 10;
/// How soon a flush is tried again if the agent is out of threads or memory.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// An open file on each filesystem that the Run can write.
pub struct Filesystems(Arc<[File]>);

impl Filesystems {
    /// Opens the root and the writable ones of `mounts`, each of which has a detached mount in `trees`. This
    /// must be called before those are id-mapped, while the host's root can still open any of them.
    pub fn open(mounts: &[JailMount], trees: &[OwnedFd]) -> io::Result<Self> {
        let writable = mounts.iter().zip(trees).filter(|(mount, _)| mount.writable);
        let paths = writable.map(|(_, tree)| format!("/proc/self/fd/{}", tree.as_raw_fd()));
        paths.chain(["/".into()]).map(File::open).collect::<io::Result<_>>().map(Self)
    }

    async fn flush(&self) -> io::Result<()> {
        let is_done = sys::register(eventfd(0, EventfdFlags::CLOEXEC)?)?;
        let (files, barrier) = (self.0.clone(), Arc::new(Barrier::new(2)));
        let (done_writer, thread_barrier) = (is_done.get_ref().try_clone()?, barrier.clone());
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
            // Only the main thread may handle SIGCHLD, because a long flush would delay it.
            let _ = nix::sys::signal::SigSet::all().thread_block();
            thread_barrier.wait();
            // `sync` reports no errors.
            files.iter().for_each(|file| _ = rustix::fs::syncfs(file));
            let _ = rustix::io::write(&done_writer, &1u64.to_ne_bytes());
            thread_barrier.wait();
        })?;
        barrier.wait();
        let waited = is_done.readable().await.map(drop);
        barrier.wait();
        let _ = thread.join();
        waited
    }
}

/// Answers the queued requests, which are the ids of seccomp notifications, forever. One flush serves all the
/// requests that arrived before it began.
pub async fn serve(listener: BorrowedFd<'_>, requests: &RequestQueue<u64>, filesystems: &Filesystems) {
    loop {
        let (first, others) = (requests.pop().await, requests.take_all());
        while filesystems.flush().await.is_err() {
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        for id in others.into_iter().chain([first]) {
            // This fails if the caller has been killed.
            let _ = sys::answer_seccomp_notification(listener, id, Answer::Return(0));
        }
    }
}
