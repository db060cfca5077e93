//! The calls of a Run. A call is one command, with its process tree, its output and its result.
//!
//! This file holds the table of running and recently ended calls, and [`start`], which handles a `Start`
//! request. The other files divide the work as follows:
//!
//! - [`supervise`] is the task that runs one call, and [`command`] works out what to execute.
//! - [`causes`] finds out what went wrong during a call, such as a cap that it reached.
//! - [`call`] holds a call's state, and handles stdin, signals and cancellation.
//! - [`channel`] is the agent's end of a pipe or terminal, and [`pipe_workers`] read and write the pipes.
//! - [`log`] stores one output stream, [`output`] tracks the readers of both streams, and [`readers`] sends
//!   the output to the daemon.
//! - [`session`] and [`recorder`] carry a shell's directory and variables from one call to the next.

mod call;
mod causes;
mod channel;
mod command;
mod log;
mod output;
mod pipe_workers;
mod readers;
mod recorder;
mod session;
mod supervise;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use sandboxd_proto::REMEMBERED_CALLS;
use sandboxd_proto::agent::{Ended, Failure, FailureCode, Start};
use tokio::sync::Notify;

use self::call::Call;
use self::log::Budget;
pub use self::pipe_workers::manage as manage_pipe_workers;
pub use self::readers::{attach, excerpt};
use self::session::Sessions;
pub use self::supervise::{cancel_all, kill_background_processes};
use crate::agent::Agent;
use crate::failure::failure;

const MAX_RUNNING: usize = 1024;
/// How many of the most recently ended calls are spared from eviction if their output is small. The daemon
/// may not have fetched that output yet.
const RECENTLY_ENDED: usize = 64;

/// The table of a Run's running and recently ended calls.
pub struct Calls {
    agent: Rc<Agent>,
    /// The mount of the Run's disk, whose free space is watched during each call.
    disk: OwnedFd,
    /// Whether any call has seen `disk` full.
    pub disk_was_full: Cell<bool>,
    /// Whether the Run has a writable mount, so that a call's writes may go elsewhere than to `disk`.
    has_writable_mount: bool,
    by_id: RefCell<HashMap<String, Rc<Call>>>,
    /// The ended calls that are still remembered, oldest first.
    ended: RefCell<VecDeque<Rc<Call>>>,
    /// The ids of calls that the agent has reported to the daemon as never started. They must never start.
    rejected_ids: RefCell<HashSet<String>>,
    /// Notified by [`cancel_all`] to cut short every grace period between SIGTERM and SIGKILL.
    end_grace_periods: Notify,
    budget: Rc<Budget>,
    sessions: Sessions,
}

impl Calls {
    pub fn new(agent: Rc<Agent>, disk: OwnedFd, has_writable_mount: bool, output_budget_bytes: u64) -> Self {
        Self {
            agent,
            disk,
            disk_was_full: Cell::new(false),
            has_writable_mount,
            by_id: RefCell::default(),
            ended: RefCell::default(),
            rejected_ids: RefCell::default(),
            end_grace_periods: Notify::new(),
            budget: Rc::new(Budget::new(output_budget_bytes)),
            sessions: Sessions::default(),
        }
    }

    pub fn get(&self, id: &str) -> Result<Rc<Call>, Failure> {
        let call = self.by_id.borrow().get(id).cloned();
        call.ok_or_else(|| failure(FailureCode::NoSuchCall, "the agent has no record of that call"))
    }

    /// Succeeds if the call is known. Otherwise it fails and records the id, so that a `Start` that is still
    /// in transit is refused.
    pub fn confirm_call(&self, id: String) -> Result<(), Failure> {
        self.get(&id).map(drop).inspect_err(|_| _ = self.rejected_ids.borrow_mut().insert(id))
    }

    /// Stops holding output for readers that are not connected. In a Run that was restored from a snapshot,
    /// no client will return for the output of the inherited calls.
    pub fn remove_absent_readers(&self) {
        self.by_id.borrow().values().for_each(|call| call.output.remove_absent_readers());
    }

    pub fn running(&self) -> usize {
        self.by_id.borrow().len() - self.ended.borrow().len()
    }

    /// Records a call's result, and forgets the oldest ended call if there are too many.
    fn finish(&self, call: Rc<Call>, ended: Ended) {
        call.finish(ended);
        let mut ended = self.ended.borrow_mut();
        ended.push_back(call);
        if ended.len() > REMEMBERED_CALLS
            && let Some(oldest) = ended.pop_front()
        {
            self.by_id.borrow_mut().remove(&oldest.id);
        }
    }

    /// Drops the output of ended calls that have no reader, oldest first, until the Run's output is within
    /// its budget. [`RECENTLY_ENDED`] describes the exception.
    fn evict_output_over_budget(&self) {
        let ended = self.ended.borrow();
        for (index, call) in ended.iter().enumerate().take_while(|_| self.budget.is_exceeded()) {
            if index + RECENTLY_ENDED < ended.len() || !call.output.is_small() {
                // This keeps the output if it has a reader at the moment.
                call.output.evict_if_no_readers();
            }
        }
    }
}

/// Registers a call, and spawns the task that runs it. If a call with this id exists already, it is returned
/// instead, so a second `Start` does not run the command twice.
pub fn start(calls: &Rc<Calls>, start: Start) -> Result<Rc<Call>, Failure> {
    if let Ok(known) = calls.get(&start.call_id) {
        return Ok(known);
    } else if calls.rejected_ids.borrow().contains(&start.call_id) {
        return Err(failure(FailureCode::NoSuchCall, "that call was already reported as never started"));
    }
    if calls.running() >= MAX_RUNNING {
        return Err(failure(FailureCode::Busy, format!("{MAX_RUNNING} calls are running in it already")));
    }
    let call = Rc::new(Call::new(&start, &calls.budget));
    calls.by_id.borrow_mut().insert(call.id.clone(), call.clone());
    if start.hold_output {
        readers::hold(&call, call.output.add_reader([0, 0]));
    }
    if !start.stdin.is_empty() {
        // Tasks are first polled in the order in which they were spawned, so this write takes the stdin lock
        // before any later write.
        let (call, data, close) =
            (call.clone(), start.stdin.clone(), !start.open_stdin && start.terminal.is_none());
        tokio::task::spawn_local(async move { call.write_stdin(&data, Some(0), close).await });
    }
    tokio::task::spawn_local(supervise::run(calls.clone(), call.clone(), start));
    Ok(call)
}
