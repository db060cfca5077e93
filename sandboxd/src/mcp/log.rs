//! The end of what a session's server wrote beside its messages, and of what sandboxd has to say about it.

use std::collections::VecDeque;
use std::fmt::{Display, Write};

use tokio::sync::watch;

use crate::model::Inert;

const MAX_BYTES: usize = 256 << 10;
pub const MAX_LINE_BYTES: usize = 4 << 10;
/// What each line counts for beside its own length.
pub const LINE_OVERHEAD_BYTES: usize = 32;

pub struct Log {
    pub session_id: String,
    pub owner: String,
    pub server: String,
    kept: watch::Sender<Kept>,
}

#[derive(Default)]
struct Kept {
    /// Each with who wrote it, so that a server cannot pass for sandboxd.
    lines: VecDeque<(&'static str, Vec<u8>)>,
    bytes: usize,
    dropped: usize,
}

impl Log {
    pub fn new(session_id: String, owner: String, server: String) -> Self {
        Self { session_id, owner, server, kept: watch::Sender::default() }
    }

    pub fn note(&self, text: impl Display) {
        self.add("sandboxd", text.to_string().as_bytes());
    }

    pub fn add(&self, source: &'static str, line: &[u8]) {
        let line = line[..line.len().min(MAX_LINE_BYTES)].trim_ascii_end();
        self.kept.send_modify(|kept| {
            kept.lines.push_back((source, line.into()));
            kept.bytes += line.len() + LINE_OVERHEAD_BYTES;
            while kept.bytes > MAX_BYTES
                && let Some((_, oldest)) = kept.lines.pop_front()
            {
                kept.bytes -= oldest.len() + LINE_OVERHEAD_BYTES;
                kept.dropped += 1;
            }
        });
    }

    /// The lines from `position` on, as inert text. Moves `position` past them.
    pub fn read(&self, position: &mut usize) -> String {
        let (kept, mut text) = (self.kept.borrow(), String::new());
        if kept.dropped > *position {
            text = format!("sandboxd: {} lines were dropped\n", kept.dropped - *position);
        }
        for (source, line) in kept.lines.iter().skip(position.saturating_sub(kept.dropped)) {
            let _ = writeln!(text, "{source}: {}", Inert(&String::from_utf8_lossy(line)));
        }
        *position = kept.dropped + kept.lines.len();
        text
    }

    pub async fn grown_past(&self, position: usize) {
        let _ = self.kept.subscribe().wait_for(|kept| kept.dropped + kept.lines.len() > position).await;
    }
}
