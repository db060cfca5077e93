//! The log of one session. It holds the most recent lines of the server's stderr, of any stdout that was not
//! delivered as a message, and of sandboxd's own notes. The relay streams it, and the gate serves it to
//! callers.

use std::collections::VecDeque;
use std::fmt::{Display, Write};

use tokio::sync::watch;

use sandboxd_model::Escaped;

const MAX_BYTES: usize = 256 << 10;
pub const MAX_LINE_BYTES: usize = 4 << 10;
/// The bytes that each line counts for in addition to its length, so that empty lines also fill the log.
pub const LINE_OVERHEAD_BYTES: usize = 32;

/// A bounded log, which drops its oldest lines.
pub struct SessionLog {
    pub session_id: String,
    pub owner: String,
    pub server: String,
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
    pub fn new(session_id: String, owner: String, server: String) -> Self {
        Self { session_id, owner, server, buffer: watch::Sender::default() }
    }

    /// Adds a line from sandboxd itself.
    pub fn note(&self, text: impl Display) {
        self.add("sandboxd", text.to_string().as_bytes());
    }

    pub fn add(&self, source: &'static str, line: &[u8]) {
        let line = line[..line.len().min(MAX_LINE_BYTES)].trim_ascii_end();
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
