//! Reads the JSON lines that the programs in `python/` print. The Run can replace those programs, so every
//! line is hostile input.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use sandboxd_proto::v1::{CodeResult, Stream};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::run_cpu_bound;
use sandboxd_model::limits::MESSAGE_BYTES;
use sandboxd_model::{CallResult, Ending, Error, Reason, Result, StartFailure, clip};
use sandboxd_run::{self as run, Attachment};

/// The most data in one event. The rest of a client's message limit is for the encoding.
const MAX_EVENT_BYTES: usize = MESSAGE_BYTES - 1024;
/// The longest line. It has room for the largest result in base64.
const MAX_LINE_BYTES: usize = 5 << 20;
/// How much of the end of a program's stderr is kept, to explain its failure.
const STDERR_TAIL_BYTES: usize = 500;

/// One line that `client.py run` prints.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The kernel has begun to run the code. The number is its execution count.
    Began(i32),
    Stdout(String),
    Stderr(String),
    /// The formats are in base64.
    Result {
        formats: BTreeMap<String, String>,
        is_main: bool,
    },
    Error {
        name: String,
        value: String,
        traceback: String,
    },
    ResultTooLarge,
    /// The context had variables in a kernel that ended between two executions.
    KernelReplaced,
    /// The code was not run, because variables cannot be set in its language.
    EnvUnsupported,
    KernelGone,
    Finished,
}

impl Event {
    /// Returns whether a client would accept the message that carries this event.
    pub fn fits_in_message(&self) -> bool {
        let bytes = match self {
            Self::Stdout(text) | Self::Stderr(text) => text.len(),
            Self::Error { name, value, traceback } => name.len() + value.len() + traceback.len(),
            Self::Result { formats, .. } => {
                formats.iter().map(|(name, value)| name.len() + value.len() / 4 * 3 + 16).sum()
            }
            _ => 0,
        };
        bytes <= MAX_EVENT_BYTES
    }
}

pub fn decode_result(formats: BTreeMap<String, String>, is_main: bool) -> Result<CodeResult> {
    let decode =
        |(name, value)| Ok((name, Bytes::from(BASE64_STANDARD.decode(value).map_err(|_| malformed())?)));
    Ok(CodeResult { formats: formats.into_iter().map(decode).collect::<Result<_>>()?, is_main })
}

pub fn malformed() -> Error {
    Error::new(Reason::KernelFailed, "the Run's python3 printed something other than the kernel's events")
}

/// What a [`LineReader`] has read.
pub enum Item<T> {
    Line(T),
    Ended(Box<CallResult>),
}

/// Parses each line of a call's stdout as JSON.
pub struct LineReader {
    attachment: Attachment,
    unread: BytesMut,
    /// How many bytes at the start of `unread` are known to hold no newline.
    searched: usize,
    /// The position in stdout at which the next chunk must start.
    offset: i64,
    stderr_tail: Vec<u8>,
}

impl LineReader {
    pub fn new(attachment: Attachment) -> Self {
        Self { attachment, unread: BytesMut::new(), searched: 0, offset: 0, stderr_tail: Vec::new() }
    }

    /// Returns the next line, or the call's result after the last one.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Item<T>> {
        loop {
            if let Some(at) = self.unread[self.searched..].iter().position(|byte| *byte == b'\n') {
                let line = self.unread.split_to(std::mem::take(&mut self.searched) + at + 1);
                let parsed = run_cpu_bound(line.len(), || serde_json::from_slice(&line));
                return parsed.map(Item::Line).map_err(|_| malformed());
            } else if self.unread.len() > MAX_LINE_BYTES {
                return Err(malformed());
            }
            self.searched = self.unread.len();
            match self.attachment.next().await?.ok_or_else(malformed)? {
                run::Event::Ended(record) => {
                    return Ok(Item::Ended(record.result.ok_or_else(malformed)?.into()));
                }
                run::Event::Output(chunk) if chunk.stream() == Stream::Stderr => {
                    self.stderr_tail.extend(&chunk.data);
                    self.stderr_tail.drain(..self.stderr_tail.len().saturating_sub(STDERR_TAIL_BYTES));
                }
                run::Event::Output(chunk) if chunk.offset == self.offset => {
                    self.offset += chunk.data.len() as i64;
                    self.unread.extend_from_slice(&chunk.data);
                }
                run::Event::Output(_) => {
                    return Err(Error::new(Reason::KernelFailed, "part of the kernel's output was not kept"));
                }
            }
        }
    }

    /// Returns the error for a program that has ended with `result` without doing its work.
    pub fn failure(&self, result: &CallResult) -> Error {
        let stderr = String::from_utf8_lossy(&self.stderr_tail);
        let problem = match result.ending {
            Ending::FailedToStart(StartFailure::BadWorkdir) => {
                return Error::invalid("workdir", &result.message);
            }
            Ending::FailedToStart(StartFailure::NotFound) => {
                "the Run has no python3; use an image with Python and ipykernel, which `pip install \
                 ipykernel` or `apt-get install python3-ipykernel` installs"
                    .into()
            }
            Ending::Exited(_) if !stderr.trim().is_empty() => {
                format!("{} {}", clip(stderr.trim(), STDERR_TAIL_BYTES), result.hint)
            }
            _ => result.message.clone(),
        };
        Error::new(Reason::KernelFailed, format!("cannot use a kernel: {}", problem.trim_end()))
    }
}
