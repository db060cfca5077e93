//! Reports a build's steps, output and warnings to its caller.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use tokio::sync::mpsc;

use crate::steps::PlannedStep;
use sandboxd_model::{Error, Escaped, Reason, lock};

/// The API cuts longer messages, which would lose the last lines of a step's output.
const MAX_MESSAGE_BYTES: usize = 880;

pub enum Event {
    Step(Step),
    Output(Bytes),
    Warning(String),
}

/// A step that has started, or whose result was found in the cache.
pub struct Step {
    pub number: u32,
    pub total: u32,
    pub line: u32,
    pub instruction: String,
    pub cached: bool,
}

/// Sends the events of one build. It ignores a closed channel, because that build is about to be canceled.
pub struct Progress {
    events: mpsc::Sender<Event>,
    reported: AtomicU32,
    total: u32,
}

/// Receives what a RUN step prints, and keeps the end of it for the error if the step fails.
pub struct Output {
    events: mpsc::Sender<Event>,
    tail: Mutex<Vec<u8>>,
}

impl Progress {
    pub fn new(events: mpsc::Sender<Event>, total: usize) -> Self {
        Self { events, reported: AtomicU32::new(0), total: total as u32 }
    }

    /// Reports the next step, unless all the steps that the Dockerfile shows have been reported.
    pub async fn step(&self, step: &PlannedStep, cached: bool) {
        let (number, total) = (self.reported.fetch_add(1, Ordering::Relaxed) + 1, self.total);
        if number <= total {
            let step = Step { number, total, line: step.line, instruction: step.text.clone(), cached };
            let _ = self.events.send(Event::Step(step)).await;
        }
    }

    pub async fn warn(&self, warning: String) {
        let _ = self.events.send(Event::Warning(warning)).await;
    }

    pub fn output(&self) -> Output {
        Output { events: self.events.clone(), tail: Mutex::default() }
    }
}

impl Output {
    pub async fn write(&self, bytes: Bytes) {
        {
            let mut tail = lock(&self.tail);
            tail.extend_from_slice(&bytes[bytes.len().saturating_sub(MAX_MESSAGE_BYTES)..]);
            let excess = tail.len().saturating_sub(MAX_MESSAGE_BYTES);
            tail.drain(..excess);
        }
        let _ = self.events.send(Event::Output(bytes)).await;
    }

    pub async fn warn(&self, warning: String) {
        let _ = self.events.send(Event::Warning(warning)).await;
    }

    /// Returns the error for a step that ended in the way that `ending` says. It has as much of the end of
    /// the output as fits.
    pub(crate) fn failure(&self, step: &PlannedStep, ending: String) -> Error {
        const PREFIX: &str = "\n  | ";
        let mut error = step.locate(Error::new(Reason::BuildStepFailed, ending));
        let mut room = MAX_MESSAGE_BYTES.saturating_sub(error.message.len());
        let start = error.message.len();
        for line in String::from_utf8_lossy(&lock(&self.tail)).trim_end().lines().rev() {
            let Some(for_text @ 1..) = room.checked_sub(PREFIX.len()) else { break };
            let line = Escaped(line).to_string();
            let end = &line[line.ceil_char_boundary(line.len().saturating_sub(for_text))..];
            error.message.insert_str(start, &format!("{PREFIX}{end}"));
            room = for_text - end.len();
        }
        error
    }
}
