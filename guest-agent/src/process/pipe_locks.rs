//! Makes the Run's processes release the locks of pipes, when the agent cannot go on without one.
//!
//! A `splice` or `sendfile` between a socket and a pipe holds the pipe's lock while it waits for the socket.
//! Meanwhile every read, write and open of that pipe blocks, and so does the last close of each of its open
//! files. Neither `O_NONBLOCK` nor SIGKILL ends that wait. The holder can belong to any call, because
//! descriptors can be passed on or reopened through /proc, and the agent cannot tell which process it is.
//!
//! The holder's own wait can be interrupted, though. So [`release_on_request`] freezes all calls for a
//! moment. The holder releases the lock on its way to being frozen, and the waiters take their turns. After
//! the thaw, the kernel restarts the holder's system call. Programs see the same as after a pause of the Run.

use std::convert::Infallible;
use std::fs;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

use super::Cgroups;
use crate::thread_status;

/// How long the agent waits for something that may need a pipe's lock, before it has the locks released.
pub const MAX_WAIT: Duration = Duration::from_millis(500);
/// A freeze lasts for at least one step, and ends when all processes are frozen or after the last step.
const FREEZE_STEP: Duration = Duration::from_millis(10);
const MAX_FREEZE_STEPS: usize = 20;
/// The least time for which the calls run between two freezes.
const THAWED_TIME: Duration = Duration::from_millis(250);

static REQUESTED: Notify = Notify::const_new();

/// Asks for the locks to be released. A request during or soon after a freeze is ignored, so repeat it for as
/// long as it is needed.
pub fn request_release() {
    REQUESTED.notify_waiters();
}

/// Serves [`request_release`].
pub async fn release_on_request(cgroups: &Cgroups) -> Infallible {
    loop {
        REQUESTED.notified().await;
        let numbers = cgroups.numbers_in_use();
        numbers.iter().for_each(|number| cgroups.set_frozen(*number, true));
        for _ in 0..MAX_FREEZE_STEPS {
            sleep(FREEZE_STEP).await;
            if !numbers.iter().any(|number| cgroups.has_unfrozen_processes(*number)) {
                break;
            }
        }
        numbers.iter().for_each(|number| cgroups.set_frozen(*number, false));
        sleep(THAWED_TIME).await;
    }
}

/// Has the locks released at intervals, until this future is dropped.
pub async fn keep_releasing() -> Infallible {
    loop {
        sleep(MAX_WAIT).await;
        request_release();
    }
}

/// Has the locks released if a new child is stuck, until this future is dropped. The child closes its copies
/// of the agent's descriptors, and a copy is the last one if the agent has since closed the original.
pub async fn unblock_start(pid: i32) -> Infallible {
    unblock_while(pid, || true).await
}

/// Has the locks released if a process is stuck in its exit, until this future is dropped. The kernel closes
/// a process's descriptors before it reports the exit.
pub async fn unblock_exit(pid: i32) -> Infallible {
    // An exiting process gives up its memory before it closes its descriptors.
    unblock_while(pid, || thread_status::read_text(pid).is_ok_and(|text| !text.contains("\nVmSize:"))).await
}

async fn unblock_while(pid: i32, may_be_closing: impl Fn() -> bool) -> Infallible {
    let mut earlier = Vec::new();
    loop {
        sleep(MAX_WAIT).await;
        let sleeps = if may_be_closing() { uninterruptible_sleeps(pid) } else { Vec::new() };
        if sleeps.iter().any(|sleep| earlier.contains(sleep)) {
            request_release();
        }
        earlier = sleeps;
    }
}

/// Identifies the uninterruptible sleeps that a process's threads are in, by the thread's id and the number
/// of times that it has slept.
fn uninterruptible_sleeps(pid: i32) -> Vec<(String, String)> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let identify = |thread: fs::DirEntry| {
        let thread = thread.file_name().into_string().ok()?;
        let text = thread_status::read_text(&thread).ok().filter(|text| text.contains("\nState:\tD"))?;
        Some((thread, text.lines().find(|line| line.starts_with("voluntary_ctxt_switches:"))?.into()))
    };
    threads.filter_map(identify).collect()
}
