//! Receives the system calls that seccomp has suspended, and passes each to the module that decides on it.
//! A process can have only one seccomp listener, so those modules share it.
//!
//! A thread whose notification has been received waits for the answer, and only a fatal signal ends the wait.
//! The thread cannot be frozen either, so no answer may wait for a frozen process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;

use crate::agent::Agent;
use crate::confine::Syscall;
use crate::delegation::{self, Delegation};
use crate::mount_watch::MountWatch;
use crate::request_queue::RequestQueue;
use crate::setid::{Emulator, OwnMounts, Request};
use crate::sync::{self, Filesystems};
use crate::sys::{self, Answer};

/// Answers the suspended system calls. Returns only if the listener cannot be registered with the runtime.
pub async fn serve(
    listener: Option<OwnedFd>,
    agent: &Agent,
    mount_watch: Option<&MountWatch>,
    own_mounts: OwnMounts,
    filesystems: Filesystems,
) -> io::Result<()> {
    let Some(listener) = listener else { return std::future::pending().await };
    let listener = sys::register(listener)?;
    let emulator = Emulator::new(listener.as_fd(), own_mounts, &agent.landlocked_calls);
    let delegation = Delegation::new(listener.as_fd(), &agent.spawner.cgroups);
    let syncs = RequestQueue::new();
    let dispatch = async {
        loop {
            // Receiving and answering both fail if the thread was killed meanwhile.
            if let Ok(notification) = listener.async_io(Interest::READABLE, receive).await
                && let Some(answer) =
                    decide(&notification, agent, mount_watch, &emulator, &delegation, &syncs)
            {
                let _ = sys::answer_seccomp_notification(listener.as_fd(), notification.id, answer);
            }
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        result = dispatch => result,
        () = emulator.run() => Ok(()),
        () = delegation.run() => Ok(()),
        () = sync::serve(listener.as_fd(), &syncs, &filesystems) => Ok(()),
    }
}

fn receive(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    // Poll first, because receiving a notification blocks even on a non-blocking descriptor.
    match poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default()))? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => sys::receive_seccomp_notification(listener.as_fd()),
    }
}

/// Returns the answer to a notification, or `None` if it will be answered later.
fn decide(
    notification: &libc::seccomp_notif,
    agent: &Agent,
    mount_watch: Option<&MountWatch>,
    emulator: &Emulator,
    delegation: &Delegation,
    syncs: &RequestQueue<u64>,
) -> Option<Answer> {
    let syscall @ Syscall { name, args } = Syscall::of(&notification.data);
    let (thread, cgroups) = (notification.pid, &agent.spawner.cgroups);
    // A refusal has the errno that the kernel itself returns in a similar case.
    let allow_or = |is_allowed, errno| Some(if is_allowed { Answer::Continue } else { Answer::Fail(errno) });
    match name {
        "io_setup" => allow_or(agent.quotas.grant_aio_events(thread, args[0] as u32, cgroups), libc::EAGAIN),
        "fcntl" => allow_or(agent.quotas.grant_ofd_lock(thread, cgroups), libc::ENOLCK),
        "fallocate" => {
            allow_or(mount_watch.is_none_or(|watch| watch.grant_fallocate(thread, args[3])), libc::EOPNOTSUPP)
        }
        "landlock_restrict_self" => {
            allow_or(agent.landlocked_calls.add(thread, cgroups).is_ok(), libc::EPERM)
        }
        "sync" => syncs.push(notification.id),
        "socketcall" | "prlimit64" => {
            delegation.submit(delegation::Request { id: notification.id, thread, syscall })
        }
        _ => match Request::decode(notification.id, thread, name, args) {
            Some(request) => emulator.submit(request),
            None => Some(Answer::Fail(libc::ENOSYS)),
        },
    }
}
