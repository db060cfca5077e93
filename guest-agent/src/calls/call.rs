//! The state of one call, and the operations that the daemon can perform on it: waiting, writing to stdin,
//! signaling, resizing and canceling. The task in `supervise` drives the state changes.
//!
//! ```text
//! Starting ──execve succeeded──▶ Running ──exited or killed──▶ Ended
//!     └──────────failed to start, or was interrupted─────────────▲
//! ```

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;

use sandboxd_proto::agent::{Ended, Failure, FailureCode, Start};
use sandboxd_proto::v1::{Ending, TerminalSize};
use tokio::io::Interest;
use tokio::sync::{Mutex, Notify};

use super::channel::{Channel, Pending, back_off};
use super::log::Budget;
use super::output::Output;
use crate::failure::{describe, failure};
use crate::{process, sys};

const CTRL_D: u8 = 4;

/// One call. It is shared by its supervising task and by the connections that operate on it.
pub struct Call {
    pub id: String,
    pub output: Output,
    /// The id of the call's first process. It stays set when the call has ended.
    pub pid: Cell<Option<i32>>,
    state: RefCell<State>,
    /// A writer holds this lock for its whole write, so writes do not interleave.
    stdin: Mutex<StdinProgress>,
    /// Whether the stdin that has been written so far ends in the middle of a line.
    mid_line: Cell<bool>,
    /// Whether a write has failed because the process closed its stdin.
    stdin_write_failed: Cell<bool>,
    canceled: Cell<bool>,
    /// Whether the first process has exited, and the call only waits for others to close its output.
    pub awaits_output: Cell<bool>,
    /// Whether the daemon has sent SIGTERM or SIGKILL.
    terminated: Cell<bool>,
    /// Notified on every change to this call, including its output.
    changed: Rc<Notify>,
}

/// How much has been written to a call's stdin.
#[derive(Default)]
struct StdinProgress {
    written: u64,
    /// The write that is not counted yet. It outlives a writer that disconnects, and the next writer then
    /// counts it, so that a retry does not repeat its bytes.
    pending: Option<Pending>,
}

impl StdinProgress {
    /// Waits for the pending write, and returns its length.
    async fn finish_write(&mut self) -> io::Result<usize> {
        let Some(pending) = &mut self.pending else { return Ok(0) };
        let outcome = pending.finish().await;
        self.pending = None;
        let count = outcome.transpose()?.map_or(0, |bytes| bytes.len());
        self.written += count as u64;
        Ok(count)
    }
}

enum State {
    Starting,
    Running(Running),
    Ended(Box<Ended>),
}

/// The handles that exist only while the call's process runs.
#[derive(Clone)]
pub struct Running {
    pub process_group: i32,
    pub stdin: Option<Channel>,
    pub terminal: Option<Channel>,
}

impl Call {
    pub fn new(start: &Start, budget: &Rc<Budget>) -> Self {
        let changed = Rc::new(Notify::new());
        Self {
            id: start.call_id.clone(),
            output: Output::new(start.kept_output_bytes, budget, changed.clone()),
            pid: Cell::new(None),
            state: RefCell::new(State::Starting),
            stdin: Mutex::default(),
            mid_line: Cell::new(false),
            stdin_write_failed: Cell::new(false),
            canceled: Cell::new(false),
            awaits_output: Cell::new(false),
            terminated: Cell::new(false),
            changed,
        }
    }

    /// Waits until `condition` returns `Some`. `condition` is evaluated again only when this `Call` changes,
    /// so it must depend on nothing else.
    pub async fn wait_until<T>(&self, mut condition: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = condition() {
                return value;
            }
            changed.await;
        }
    }

    pub fn set_running(&self, running: Running) {
        self.pid.set(Some(running.process_group));
        self.state.replace(State::Running(running));
        self.changed.notify_waiters();
    }

    pub fn finish(&self, ended: Ended) {
        self.state.replace(State::Ended(Box::new(ended)));
        self.changed.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        matches!(*self.state.borrow(), State::Ended(_))
    }

    /// Waits for the call's result, and adds its output if that is short.
    pub async fn ended(&self) -> Ended {
        let result = || match &*self.state.borrow() {
            State::Ended(ended) => Some(Ended::clone(ended)),
            _ => None,
        };
        let ended = self.wait_until(result).await;
        let [short_stdout, short_stderr] = self.output.short_streams();
        Ended { short_stdout, short_stderr, ..ended }
    }

    /// Waits until the call is no longer starting. Returns its result if it failed to start.
    pub async fn start_failure(&self) -> Option<Ended> {
        // If `running` succeeds, the command started and there is no failure, so `err()?` returns `None`.
        self.running().await.err()?;
        Some(self.ended().await).filter(|ended| ended.ending() == Ending::FailedToStart)
    }

    pub fn cancel(&self) {
        self.canceled.set(true);
        self.changed.notify_waiters();
    }

    pub fn is_canceled(&self) -> bool {
        self.canceled.get()
    }

    pub async fn canceled(&self) {
        self.wait_until(|| self.canceled.get().then_some(())).await;
    }

    pub async fn canceled_or_terminated(&self) {
        self.wait_until(|| (self.canceled.get() || self.terminated.get()).then_some(())).await;
    }

    /// Waits until the call is no longer starting, and fails if it has ended.
    async fn running(&self) -> Result<Running, Failure> {
        self.wait_until(|| match &*self.state.borrow() {
            State::Starting => None,
            State::Running(running) => Some(Ok(running.clone())),
            State::Ended(_) => Some(Err(call_ended_failure())),
        })
        .await
    }

    pub async fn signal(&self, signal: i32) -> Result<(), Failure> {
        let group = self.running().await?.process_group;
        if matches!(signal, libc::SIGTERM | libc::SIGKILL) {
            self.terminated.set(true);
            self.changed.notify_waiters();
        }
        if !self.awaits_output.get() {
            return sys::kill(-group, signal).map_err(|_| call_ended_failure());
        }
        // The group may be empty by now. If a process has the id of its leader, that id has been reused.
        if sys::kill(group, 0).is_err() {
            let _ = sys::kill(-group, signal);
        }
        Ok(())
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<(), Failure> {
        let no_terminal = || failure(FailureCode::NoTerminal, "the call has no terminal");
        let terminal = self.running().await?.terminal.ok_or_else(no_terminal)?;
        process::resize_terminal(terminal.as_fd(), size).map_err(|_| no_terminal())
    }

    /// Writes `data` to stdin, and closes stdin afterwards if `close` is set. Returns the total number of
    /// bytes written so far.
    ///
    /// `offset` is the position of `data` in the stream. Any part that has already been written is skipped,
    /// so that a retried write is not duplicated.
    pub async fn write_stdin(&self, data: &[u8], offset: Option<u64>, close: bool) -> Result<u64, Failure> {
        let mut stdin = self.stdin.lock().await;
        // If an abandoned write has failed, this write finds that out for itself.
        let _ = stdin.finish_write().await;
        let (running, written) = (self.running().await?, stdin.written);
        let overlap = written.checked_sub(offset.unwrap_or(written)).ok_or_else(|| {
            // The offset is beyond what was written. That is expected if the process closed its stdin while
            // `Start.stdin` was being written: the sender is not told of that failure, and so counts all of
            // those bytes as written.
            if self.stdin_write_failed.get() {
                return failure(FailureCode::StdinClosed, "the call closed its stdin");
            }
            failure(FailureCode::BadOffset, format!("only {written} bytes have been written to stdin so far"))
        })?;
        let data = data.get(overlap as usize..).unwrap_or_default();

        match running.terminal.as_ref().or(running.stdin.as_ref()) {
            Some(channel) => self.write_all(channel, data, &mut stdin).await?,
            None if data.is_empty() => {}
            None => return Err(failure(FailureCode::StdinClosed, "the call's stdin is closed")),
        }
        if let Some(last) = data.last() {
            self.mid_line.set(!b"\r\n".contains(last));
        }
        if close {
            if let Some(terminal) = &running.terminal {
                // In the middle of a line, the first Ctrl-D only flushes that line, so a second is needed for
                // end-of-file.
                let keys = vec![CTRL_D; 1 + usize::from(self.mid_line.take())];
                self.write_all(terminal, &keys, &mut StdinProgress::default()).await?;
            } else if let State::Running(running) = &mut *self.state.borrow_mut() {
                running.stdin = None;
            }
        }
        Ok(stdin.written)
    }

    async fn write_all(
        &self,
        channel: &Channel,
        mut data: &[u8],
        stdin: &mut StdinProgress,
    ) -> Result<(), Failure> {
        let closed = |error: io::Error| {
            self.stdin_write_failed.set(true);
            failure(FailureCode::StdinClosed, format!("the call closed its stdin: {}", describe(&error)))
        };
        while !data.is_empty() {
            tokio::select! {
                biased;
                _ = self.ended() => return Err(call_ended_failure()),
                ready = channel.ready(Interest::WRITABLE) => ready.map_err(closed)?,
            }
            // The write is awaited even if the call ends, because it may be what made the call end.
            stdin.pending = Some(channel.write(data));
            match stdin.finish_write().await.map_err(closed)? {
                0 => back_off().await,
                count => data = &data[count..],
            }
        }
        Ok(())
    }
}

fn call_ended_failure() -> Failure {
    failure(FailureCode::CallEnded, "the call has ended")
}
