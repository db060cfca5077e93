//! The agent: the program that runs as PID 1 of every Run. It builds the Run's jail, confines itself, and
//! then runs commands ("calls") and file operations for the daemon. The daemon embeds this program and starts
//! it.
//!
//! # Roles
//!
//! One executable has three roles, and `main` selects one:
//!
//! | Started as | Role | Module |
//! |---|---|---|
//! | argument `launch` | Forks a launcher for each sandbox that the daemon builds | [`fork_server`] |
//! | argument `files` | Performs one file operation inside a Run | [`files`] |
//! | `/init`, as PID 1 | Acts as a microVM's init, and builds a jail in the guest | [`microvm_init`] |
//!
//! A launcher starts either the agent of a [`jail`], or the [`vmm_supervisor`] that watches a microVM's
//! Firecracker on the host.
//!
//! # How a jail is confined
//!
//! [`jail`] holds the whole sequence, and explains its order. It creates the namespaces with [`launch`],
//! moves into a new root filesystem with [`rootfs`], and gives up root on the host. [`confine`] then drops
//! capabilities and applies Landlock and seccomp. The agent confines itself once, and every call inherits the
//! result. The Run's limits on CPU, memory and processes (its "caps") are cgroup limits, which the daemon
//! sets. In a microVM, the guest's init sets them.
//!
//! # From `Exec` to `execve`
//!
//! 1. The daemon handles the `Exec` RPC in its `api` crate, admits it in `gate`, and in `run` sends the
//!    agent a `Start` message. The protocol is in `proto/sandboxd/agent/v1/agent.proto`.
//! 2. `server::handle_connection` reads the message and passes it to [`calls::start`], which registers the
//!    call and spawns a task for it.
//! 3. That task, `calls::supervise::run`, takes an empty cgroup for the call. `Command::resolve` determines
//!    the user, the environment and the working directory.
//! 4. [`process::Spawner::spawn`] forks a child directly into that cgroup.
//! 5. The child, in `process::child::run`, joins any v1 cgroups, sets up its stdio, closes the agent's
//!    descriptors, adds one more seccomp filter, switches to the call's user, changes directory, and runs
//!    [`sys::execve`].
//! 6. The task collects the output and enforces the timeout. When the process exits, the server replies to
//!    the daemon with `Ended`.
//!
//! # Other modules
//!
//! - [`agent`] has the state that calls and file operations share, and [`protocol`] reads requests and sends
//!   replies.
//! - [`forward`] carries connections from the daemon into the Run, and [`host_ports`] carries connections
//!   from the Run to ports of the host.
//! - [`quotas`] and [`mount_watch`] limit the use of host resources that cgroups do not cover, and [`setid`]
//!   keeps setuid files out of writable mounts. [`notifications`] passes them the suspended system calls.
//! - [`delegation`] performs the suspended system calls whose arguments a seccomp filter cannot read. It
//!   shares [`request_queue`] and [`thread_status`] with [`setid`].
//! - [`sync`] flushes the Run's own filesystems in place of the system call of that name.
//! - [`users`] reads the Run's user database, [`failure`] builds error replies, and [`sys`] wraps raw system
//!   calls.
//!
//! The program's only threads besides the main one are in `calls::pipe_workers` and [`sync`]. The safety of
//! [`sys::fork`] depends on the rules that they follow.

mod agent;
mod calls;
mod confine;
mod delegation;
mod failure;
mod files;
mod fork_server;
mod forward;
mod host_ports;
mod jail;
mod launch;
mod microvm_init;
mod mount_watch;
mod notifications;
mod process;
mod protocol;
mod quotas;
mod request_queue;
mod rootfs;
mod server;
mod setid;
mod sync;
mod sys;
mod thread_status;
mod users;
mod vmm_supervisor;

use std::process::ExitCode;

fn main() -> ExitCode {
    // The daemon may have inherited descriptors from its own parent. None of them may reach a Run.
    #[allow(unsafe_code)]
    // SAFETY: Nothing has been opened yet, so no value owns a descriptor.
    if let Err(error) = unsafe { sys::close_other_fds(&mut []) } {
        eprintln!("close inherited descriptors: {error}");
        return ExitCode::FAILURE;
    }
    // The kernel names a process after the file that it executed, which here is a descriptor's number.
    let _ = rustix::thread::set_name(c"guest-agent");
    let result = match std::env::args().nth(1).as_deref() {
        _ if microvm_init::is_init() => microvm_init::run(),
        Some(fork_server::ARGUMENT) => fork_server::run(),
        Some(files::HELPER_ARGUMENT) => files::helper_main(),
        _ => Err(anyhow::anyhow!("this program is started by sandboxd")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
