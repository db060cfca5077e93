//! The log of one session. It holds the most recent lines of the server's stderr, of any stdout that was not
//! delivered as a message, and of sandboxd's own notes. The relay streams it, and the gate serves it to
//! callers.

use std::collections::VecDeque;
use std::fmt::{Display, Write};
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::filtering::SessionFilter;
use super::log_filter::LogFilter;
use sandboxd_model::{Escaped, lock};

const MAX_BYTES: usize = 256 << 10;
pub const MAX_LINE_BYTES: usize = 4 << 10;
/// The bytes that each line counts for in addition to its length, so that empty lines also fill the log.
pub const LINE_OVERHEAD_BYTES: usize = 32;

/// A bounded log, which drops its oldest lines.
pub struct SessionLog {
    pub session_id: String,
    pub owner: String,
    pub server: String,
    pub(super) filter: Arc<SessionFilter>,
    filter_state: Mutex<LogFilter>,
    buffer: watch::Sender<Buffer>,
}

#[derive(Default)]
struct Buffer {
    /// Each line with its source, such as `stderr` or `sandboxd`, so that a server cannot pose as sandboxd.
    lines: VecDeque<(&'static str, Vec<u8>)>,
    bytes: usize,
    /// How many lines have been dropped from the front.
    dropped: usize,
}

impl SessionLog {
    pub fn new(session_id: String, owner: String, server: String, filter: Arc<SessionFilter>) -> Self {
        Self {
            session_id,
            owner,
            server,
            filter,
            filter_state: Mutex::default(),
            buffer: watch::Sender::default(),
        }
    }

    /// Adds a line from sandboxd itself.
    pub fn note(&self, text: impl Display) {
        self.add("sandboxd", text.to_string().as_bytes());
    }

    /// Adds a line, after the content filters. A piece of stderr without a newline is continued by the next.
    pub fn add(&self, source: &'static str, line: &[u8]) {
        if !self.filter.filters_results() {
            return self.push(source, &line[..line.len().min(MAX_LINE_BYTES)]);
        }
        let text = lock(&self.filter_state).redact(&self.filter, source, line);
        if source != "stderr" {
            self.push(source, &text.as_bytes()[..text.len().min(MAX_LINE_BYTES)]);
        } else if !text.is_empty() {
            self.push(source, text.as_bytes());
        }
    }

    /// Ends the stderr of one instance, and returns `tail`, its last bytes, as a client may see them. With
    /// content filters they come from the log, because `tail` may begin in the middle of a match.
    pub(super) fn finish_stderr(&self, tail: &str) -> String {
        if lock(&self.filter_state).has_unfinished_line() {
            self.add("stderr", b"\n");
        }
        *lock(&self.filter_state) = LogFilter::default();
        if !self.filter.filters_results() {
            return tail.into();
        }
        let (buffer, mut text) = (self.buffer.borrow(), String::new());
        let lines = buffer.lines.iter().rev().filter(|(source, _)| *source == "stderr");
        for (_, line) in lines.take(tail.lines().count()) {
            text = format!("{}\n{text}", String::from_utf8_lossy(line));
        }
        // A placeholder can be longer than what it replaces.
        let start = text.ceil_char_boundary(text.len().saturating_sub(tail.len() + 100));
        self.filter.redact_text("error", text[start..].trim().into())
    }

    fn push(&self, source: &'static str, line: &[u8]) {
        let line = line.trim_ascii_end();
        self.buffer.send_modify(|buffer| {
            buffer.lines.push_back((source, line.into()));
            buffer.bytes += line.len() + LINE_OVERHEAD_BYTES;
            while buffer.bytes > MAX_BYTES
                && let Some((_, oldest)) = buffer.lines.pop_front()
            {
                buffer.bytes -= oldest.len() + LINE_OVERHEAD_BYTES;
                buffer.dropped += 1;
            }
        });
    }

    /// Returns the lines from line number `position` on, with control characters escaped, and moves
    /// `position` past them.
    pub fn read(&self, position: &mut usize) -> String {
        let (buffer, mut text) = (self.buffer.borrow(), String::new());
        if buffer.dropped > *position {
            text = format!("sandboxd: {} lines were dropped\n", buffer.dropped - *position);
        }
        for (source, line) in buffer.lines.iter().skip(position.saturating_sub(buffer.dropped)) {
            let _ = writeln!(text, "{source}: {}", Escaped(&String::from_utf8_lossy(line)));
        }
        *position = buffer.dropped + buffer.lines.len();
        text
    }

    /// Waits until there is a line to read at `position`.
    pub async fn wait_for_lines(&self, position: usize) {
        let _ =
            self.buffer.subscribe().wait_for(|buffer| buffer.dropped + buffer.lines.len() > position).await;
    }
}
