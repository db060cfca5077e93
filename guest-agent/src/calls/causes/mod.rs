//! Finds out what went wrong during a call, beyond what its exit status shows. `supervise` starts a [`Watch`]
//! before the fork, and reports its findings to the daemon, which words them as the result's hint.
//!
//! The kernel counts OOM kills for each call, but refused forks, free disk space and refused connections only
//! for the whole Run. Such a count is held against a call only if nothing else ran in the Run, or if the
//! call's own output reports the matching error. Output alone is never enough to blame a cap, because a
//! program can print any text.
//!
//! [`disk`] watches the free space, [`ports`] finds refused connections, and [`scripts`] checks `#!` lines.

mod disk;
mod ports;
mod scripts;

use std::cell::{Cell, LazyCell};
use std::convert::Infallible;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use sandboxd_proto::agent::{Causes, Ended};
use sandboxd_proto::v1::Ending;

use self::disk::DiskWatch;
use self::ports::TcpCounters;
pub use self::scripts::Scripts;
use super::output::Output;
use crate::process::Cgroups;

/// How much of the end of each output stream is searched for error messages.
const SEARCHED_BYTES: usize = 32 << 10;

/// The texts with which shells and runtimes report a refused fork or thread, in lower case.
const FORK_ERRORS: [&str; 8] = [
    "resource temporarily unavailable",
    "eagain",
    "cannot fork",
    "can't fork",
    "can't start new thread",
    "pthread_create",
    "failed to create new os thread",
    "unable to create native thread",
];
/// The texts with which programs report ENOSPC, in lower case.
const DISK_ERRORS: [&str; 5] =
    ["no space left on device", "enospc", "disk is full", "disk full", "out of diskspace"];

/// How long a server may take to start listening. While the Run has a younger process, a refused connection
/// is taken for a client that is waiting for the Run's own server.
const SERVER_START_TIME: Duration = Duration::from_secs(60);

/// The state of the Run's counters when a call started.
pub struct Watch<'a> {
    cgroups: &'a Cgroups,
    running_alone_marker: Option<u64>,
    refused_forks: u64,
    tcp: Option<TcpCounters>,
    disk: Option<DiskWatch<'a>>,
}

/// What is known about a call whose first process has ended.
pub struct Finished<'a> {
    pub argv: &'a [String],
    pub ended: &'a Ended,
    pub output: &'a Output,
    pub scripts: Scripts<'a>,
    pub oom_kills: u64,
    /// How much the call wrote to the Run's disk, including files that it deleted. It is zero if that is
    /// unknown.
    pub written_bytes: u64,
}

impl<'a> Watch<'a> {
    /// Reads the counters. The call must already have its cgroup.
    pub fn start(cgroups: &'a Cgroups, disk: BorrowedFd<'a>, disk_was_full: &'a Cell<bool>) -> Self {
        Self {
            cgroups,
            running_alone_marker: cgroups.running_alone_marker(),
            refused_forks: cgroups.refused_forks(),
            tcp: TcpCounters::read(),
            disk: DiskWatch::start(disk, disk_was_full),
        }
    }

    /// Samples the disk's free space until this future is dropped.
    pub async fn sample_disk(&mut self) -> Infallible {
        match &mut self.disk {
            Some(disk) => disk.keep_sampling().await,
            None => std::future::pending().await,
        }
    }

    /// Compares the counters with their values at the start. The output of a call that succeeded is read only
    /// if a counter suggests that a cap was reached.
    pub fn finish(self, call: &Finished) -> Causes {
        let was_alone = self.running_alone_marker.is_some()
            && self.running_alone_marker == self.cgroups.running_alone_marker();
        let has_failed = call.ended.exit_code != Some(0) && call.ended.ending() != Ending::Canceled;
        let text = LazyCell::new(|| call.output.last_text(SEARCHED_BYTES));
        let lowercase = LazyCell::new(|| text.to_ascii_lowercase());
        let reports = |errors: &[&str]| errors.iter().any(|error| lowercase.contains(error));

        let mut causes = Causes {
            oom_kills: call.oom_kills,
            process_cap: self.cgroups.refused_forks() > self.refused_forks
                && (was_alone || reports(&FORK_ERRORS)),
            full_disk: self.disk.and_then(|disk| {
                let history = disk.finish(call.written_bytes, has_failed);
                history.verdict(was_alone, has_failed, || reports(&DISK_ERRORS))
            }),
            ..Causes::default()
        };
        if !has_failed {
            return causes;
        }
        // A shell reports a signal as a status above 128, `make` by its description, and Python by its name.
        causes.bad_system_call = call.ended.signal == Some(libc::SIGSYS)
            || call.ended.exit_code == Some(128 + libc::SIGSYS)
            || reports(&["bad system call", "sigsys"]);
        if let (Some(program), Some(exit_code)) = (call.argv.first(), call.ended.exit_code) {
            causes.bad_script = call.scripts.explain_failure(program, exit_code, &text);
        }
        if let Some(tcp) = self.tcp.and_then(TcpCounters::growth)
            && tcp.failed > 0
            && !self.cgroups.has_processes_younger_than(SERVER_START_TIME)
        {
            causes.refused_connection = ports::explain_refusal(tcp, was_alone, call.argv, &lowercase);
        }
        causes
    }
}
