//! Builds and applies a Run's seccomp filters, for `confine::apply`. There are three:
//!
//! 1. The main filter refuses some arguments, and then applies the lists in `syscalls.allow`.
//! 2. The listener's filter suspends the system calls that the agent must check or perform.
//! 3. The [`CallFilter`] blocks what only the agent may use.
//!
//! The kernel runs all of them. Killing wins over an errno, an errno over the listener, and the listener over
//! "allow". Rules for the i386 entry double the time to load a filter, so the filters have them only if the
//! Run allows 32-bit programs. No rule needs a check for x32 system call numbers, because the allowlist
//! contains none.
//!
//! [`arguments`], [`sockets`] and [`privileged_files`] have the rules, which are written with [`rule`].
//! [`program`] compiles them for each [`architecture`].

mod architecture;
mod arguments;
mod privileged_files;
mod program;
mod rule;
mod sockets;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use anyhow::Result;
use libc::{EAFNOSUPPORT, EINVAL, ENOSYS, EOPNOTSUPP, EPERM, SECCOMP_RET_ALLOW, SECCOMP_RET_USER_NOTIF};
use seccompiler::BpfProgram;

use self::architecture::Architecture;
pub use self::architecture::Syscall;
use self::privileged_files::{device_nodes, privileged_modes};
use self::program::{Action, Step, compile, fail_with};
pub use self::sockets::{SYS_SETSOCKOPT, SYS_SOCKET, SYS_SOCKETPAIR};
use crate::sys;

/// With this action, the kernel skips the system call and reports success.
const FAKE_SUCCESS: Action = fail_with(0);

/// The compiled filters of one kind of Run.
pub struct Programs {
    main: BpfProgram,
    listener: BpfProgram,
    /// The filter that takes the place of `listener` if no listener can be installed.
    without_listener: BpfProgram,
    pub for_calls: CallFilter,
}

/// The additional filter that a call's process or a file helper applies just before `execve`.
pub struct CallFilter(BpfProgram);

impl Programs {
    /// Returns the filters for a Run with these settings. A process compiles each kind only once, and its
    /// children inherit the result.
    pub fn get(writable_host_mounts: bool, with_32_bit: bool) -> Result<&'static Self> {
        static KINDS: [[OnceLock<Programs>; 2]; 2] = [const { [const { OnceLock::new() }; 2] }; 2];
        let kind = &KINDS[usize::from(writable_host_mounts)][usize::from(with_32_bit)];
        match kind.get() {
            Some(programs) => Ok(programs),
            None => Self::compile(writable_host_mounts, with_32_bit).map(|new| kind.get_or_init(|| new)),
        }
    }

    fn compile(writable_host_mounts: bool, with_32_bit: bool) -> Result<Self> {
        let architectures = Architecture::covered(with_32_bit);
        let allow_except = |steps: Vec<Step>| compile(architectures, &steps, SECCOMP_RET_ALLOW);
        Ok(Self {
            main: compile(architectures, &main_steps(writable_host_mounts), fail_with(ENOSYS))?,
            listener: allow_except(listener_steps(writable_host_mounts, true))?,
            without_listener: allow_except(listener_steps(writable_host_mounts, false))?,
            for_calls: CallFilter(allow_except(call_steps(writable_host_mounts))?),
        })
    }

    /// Applies the main filter to this process.
    pub fn restrict(&self) -> io::Result<()> {
        sys::apply_filter(&self.main)
    }

    /// Makes the kernel notify the agent before each system call that the agent must check or perform. Returns
    /// the listener on which the notifications arrive.
    ///
    /// A process can have only one seccomp listener. If the daemon already runs under one, as it does with some
    /// container managers, those system calls are refused instead and this returns `None`.
    pub fn install_listener(&self) -> io::Result<Option<OwnedFd>> {
        match sys::apply_filter_with_listener(&self.listener) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                sys::apply_filter(&self.without_listener).map(|()| None)
            }
            listener => listener.map(Some),
        }
    }
}

impl CallFilter {
    pub fn apply(&self) -> io::Result<()> {
        sys::apply_filter(&self.0)
    }
}

fn call_steps(writable_host_mounts: bool) -> Vec<Step> {
    // `clone3` and `openat2` take their arguments in a structure that a filter cannot read, so they would
    // bypass the rules on `clone` and `open`. Only a Run with a writable mount has rules on `open`.
    let unreadable = ["clone3"].into_iter().chain(writable_host_mounts.then_some("openat2")).collect();
    vec![Step::Names(unreadable, fail_with(ENOSYS)), Step::Names(vec!["pidfd_getfd"], fail_with(EPERM))]
}

fn main_steps(writable_host_mounts: bool) -> Vec<Step> {
    let mut steps = vec![
        Step::Rules([arguments::forbidden_arguments(), sockets::raw_sockets()].concat(), fail_with(EPERM)),
        Step::Rules(sockets::unsupported_sockets(), fail_with(EAFNOSUPPORT)),
        Step::Rules(arguments::core_limit_changes(), FAKE_SUCCESS),
    ];
    if writable_host_mounts {
        steps.push(Step::Rules(device_nodes(), fail_with(EPERM)));
        steps.push(Step::Rules(arguments::space_reserving_ioctls(), fail_with(EOPNOTSUPP)));
    }
    let lists = [("[allowed]", SECCOMP_RET_ALLOW), ("[EPERM]", fail_with(EPERM))];
    steps.extend(lists.map(|(heading, action)| Step::Names(names_under(heading), action)));
    steps
}

/// Returns one of the lists in `syscalls.allow`.
fn names_under(heading: &str) -> Vec<&'static str> {
    let lines = include_str!("../syscalls.allow").lines().filter(|line| !line.starts_with('#'));
    let list = lines.skip_while(|line| *line != heading).skip(1).take_while(|line| !line.starts_with('['));
    list.flat_map(str::split_whitespace).collect()
}

fn listener_steps(writable_host_mounts: bool, has_listener: bool) -> Vec<Step> {
    let notify_or = |action| if has_listener { SECCOMP_RET_USER_NOTIF } else { action };
    let mut steps = vec![
        Step::Rules(arguments::quota_syscalls(), notify_or(fail_with(EINVAL))),
        Step::Rules(arguments::core_limit_exchanges(), notify_or(FAKE_SUCCESS)),
        Step::Rules(sockets::hidden_socket_arguments(), notify_or(fail_with(ENOSYS))),
        Step::Names(vec!["sync"], notify_or(FAKE_SUCCESS)),
    ];
    if writable_host_mounts {
        steps.extend([
            // `posix_fallocate` falls back to ordinary writes only on EOPNOTSUPP.
            Step::Rules(arguments::allocations(), notify_or(fail_with(EOPNOTSUPP))),
            Step::Rules(privileged_modes(), notify_or(fail_with(EPERM))),
            // The agent must know which processes have confined themselves before it acts for one.
            Step::Names(vec!["landlock_restrict_self"], notify_or(SECCOMP_RET_ALLOW)),
        ]);
    }
    steps
}
