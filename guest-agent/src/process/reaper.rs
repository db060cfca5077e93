//! Reaps every child. As PID 1 the agent also inherits each orphan in the Run.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::sys::{self, Reaped};

pub type Exit = oneshot::Receiver<Reaped>;

#[derive(Default)]
pub struct Reaper {
    watched: RefCell<HashMap<i32, oneshot::Sender<Reaped>>>,
}

impl Reaper {
    /// Call it before the next `await` after a fork, or the exit may be missed.
    pub fn watch(&self, pid: i32) -> Exit {
        let (sender, exit) = oneshot::channel();
        self.watched.borrow_mut().insert(pid, sender);
        exit
    }

    /// Returns only if SIGCHLD cannot be received.
    pub async fn run(&self) -> io::Result<()> {
        let mut exits = signal(SignalKind::child())?;
        loop {
            while let Some(reaped) = sys::reap() {
                if libc::WIFSTOPPED(reaped.status) {
                    // It made its parent its tracer, with PTRACE_TRACEME. SIGTRAP is only for a tracer.
                    let signal = libc::WSTOPSIG(reaped.status);
                    sys::stop_tracing(reaped.pid, if signal == libc::SIGTRAP { 0 } else { signal });
                } else if let Some(watcher) = self.watched.borrow_mut().remove(&reaped.pid) {
                    let _ = watcher.send(reaped);
                }
                // A storm of orphans must not keep timeouts from firing.
                tokio::task::consume_budget().await;
            }
            exits.recv().await;
        }
    }
}
