//! Reaps the agent's children, and delivers each exit status to the task that waits for it. As PID 1, the
//! agent also inherits and reaps every orphan in the Run.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::sys::{self, Reaped};

/// Receives the exit status of one child.
pub type Exit = oneshot::Receiver<Reaped>;

#[derive(Default)]
pub struct Reaper {
    watched: RefCell<HashMap<i32, oneshot::Sender<Reaped>>>,
}

impl Reaper {
    /// Registers interest in a child's exit. Call this after the fork and before the next `await`, or the
    /// exit may be missed.
    pub fn watch(&self, pid: i32) -> Exit {
        let (sender, exit) = oneshot::channel();
        self.watched.borrow_mut().insert(pid, sender);
        exit
    }

    /// Reaps children forever. Returns only if the SIGCHLD handler cannot be installed.
    pub async fn run(&self) -> io::Result<()> {
        let mut exits = signal(SignalKind::child())?;
        loop {
            while let Some(reaped) = sys::reap() {
                if libc::WIFSTOPPED(reaped.status) {
                    // The child made the agent its tracer with PTRACE_TRACEME. Detach from it and pass its
                    // signal on, except for SIGTRAP, which is meant only for a tracer.
                    let signal = libc::WSTOPSIG(reaped.status);
                    sys::stop_tracing(reaped.pid, if signal == libc::SIGTRAP { 0 } else { signal });
                } else if let Some(watcher) = self.watched.borrow_mut().remove(&reaped.pid) {
                    let _ = watcher.send(reaped);
                }
                // Yield regularly, so that a flood of exiting orphans cannot keep timeouts from firing.
                tokio::task::consume_budget().await;
            }
            exits.recv().await;
        }
    }
}
