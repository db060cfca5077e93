//! One call's state, and what the daemon can do to it.
//!
//! ```text
//! Starting ─▶ Running ─▶ Ended
//!     └────────────────────▲
//! ```

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use sandboxd_proto::agent::{Ended, Failure, FailureCode, Start};
use sandboxd_proto::v1::{Ending, TerminalSize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, Notify};

use super::log::Budget;
use super::output::Output;
use crate::failure::{describe, failure};
use crate::{process, sys};

/// The agent's end of a pipe or a terminal.
pub type Channel = Rc<AsyncFd<OwnedFd>>;

const CTRL_D: u8 = 4;

pub struct Call {
    pub id: String,
    pub output: Output,
    state: RefCell<State>,
    /// How much has been written to stdin. Holding the lock is the turn to write.
    stdin_offset: Mutex<u64>,
    /// Whether stdin so far ends in the middle of a line.
    mid_line: Cell<bool>,
    /// Whether a write has failed because the call no longer reads.
    stdin_broke: Cell<bool>,
    canceled: Cell<bool>,
    /// Signals any change to this call, its output included.
    changed: Rc<Notify>,
}

enum State {
    Starting,
    Running(Running),
    Ended(Ended),
}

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
            state: RefCell::new(State::Starting),
            stdin_offset: Mutex::new(0),
            mid_line: Cell::new(false),
            stdin_broke: Cell::new(false),
            canceled: Cell::new(false),
            changed,
        }
    }

    /// Waits until `condition`, which depends only on this call, gives something.
    pub async fn until<T>(&self, mut condition: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = condition() {
                return value;
            }
            changed.await;
        }
    }

    pub fn set_running(&self, running: Running) {
        self.state.replace(State::Running(running));
        self.changed.notify_waiters();
    }

    pub fn finish(&self, ended: Ended) {
        self.state.replace(State::Ended(ended));
        self.changed.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        matches!(*self.state.borrow(), State::Ended(_))
    }

    pub async fn ended(&self) -> Ended {
        self.until(|| match &*self.state.borrow() {
            State::Ended(ended) => Some(ended.clone()),
            _ => None,
        })
        .await
    }

    /// Waits until the call is no longer starting. Returns its ending if it never ran.
    pub async fn start_failure(&self) -> Option<Ended> {
        self.running().await.err()?;
        Some(self.ended().await).filter(|ended| ended.ending() == Ending::FailedToStart)
    }

    pub fn cancel(&self) {
        self.canceled.set(true);
        self.changed.notify_waiters();
    }

    pub async fn canceled(&self) {
        self.until(|| self.canceled.get().then_some(())).await;
    }

    async fn running(&self) -> Result<Running, Failure> {
        self.until(|| match &*self.state.borrow() {
            State::Starting => None,
            State::Running(running) => Some(Ok(running.clone())),
            State::Ended(_) => Some(Err(has_ended())),
        })
        .await
    }

    pub async fn signal(&self, signal: i32) -> Result<(), Failure> {
        sys::kill(-self.running().await?.process_group, signal).map_err(|_| has_ended())
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<(), Failure> {
        let no_terminal = || failure(FailureCode::NoTerminal, "the call has no terminal");
        let terminal = self.running().await?.terminal.ok_or_else(no_terminal)?;
        process::resize_terminal(terminal.as_fd(), size).map_err(|_| no_terminal())
    }

    /// Writes `data`, less any part before the current offset. Returns the offset afterwards.
    pub async fn write_stdin(&self, data: &[u8], offset: Option<u64>, close: bool) -> Result<u64, Failure> {
        let mut written = self.stdin_offset.lock().await;
        let running = self.running().await?;
        let repeated = written.checked_sub(offset.unwrap_or(*written)).ok_or_else(|| {
            // Nobody is told when the stdin that came with the command is cut short, so its sender goes on after it.
            if self.stdin_broke.get() {
                return failure(FailureCode::StdinClosed, "the call closed its stdin");
            }
            failure(FailureCode::BadOffset, format!("only {written} bytes have been written to stdin so far"))
        })?;
        let data = data.get(repeated as usize..).unwrap_or_default();

        match running.terminal.as_ref().or(running.stdin.as_ref()) {
            Some(channel) => self.write_all(channel, data, &mut written).await?,
            None if data.is_empty() => {}
            None => return Err(failure(FailureCode::StdinClosed, "the call's stdin is closed")),
        }
        if let Some(last) = data.last() {
            self.mid_line.set(!b"\r\n".contains(last));
        }
        if close {
            if let Some(terminal) = &running.terminal {
                // In the middle of a line, the first Ctrl-D only sends that line.
                let keys = vec![CTRL_D; 1 + usize::from(self.mid_line.take())];
                self.write_all(terminal, &keys, &mut 0).await?;
            } else if let State::Running(running) = &mut *self.state.borrow_mut() {
                running.stdin = None;
            }
        }
        Ok(*written)
    }

    async fn write_all(&self, channel: &Channel, mut data: &[u8], written: &mut u64) -> Result<(), Failure> {
        while !data.is_empty() {
            let write = channel.async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, data)?));
            let count = tokio::select! {
                biased;
                _ = self.ended() => return Err(has_ended()),
                count = write => count.map_err(|error| {
                    self.stdin_broke.set(true);
                    failure(FailureCode::StdinClosed, format!("the call closed its stdin: {}", describe(&error)))
                })?,
            };
            data = &data[count..];
            *written += count as u64;
        }
        Ok(())
    }
}

fn has_ended() -> Failure {
    failure(FailureCode::CallEnded, "the call has ended")
}
