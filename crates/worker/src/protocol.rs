//! What passes between the daemon (`process`) and a worker (`serve`).
//!
//! The worker's second argument names its job, and its stdin is a Unix socket. On that socket, the daemon
//! sends the descriptors of [`Inputs`] and then the request as JSON. The worker answers with the JSON of a
//! `Result`, and exits. Bulk data has a socket of its own.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::limits::{ENTRIES_KEY, SIZE_KEY};
use sandboxd_model::{Error, Reason, clip};

/// The name of the hidden subcommand that runs a worker.
pub const COMMAND: &str = "image-worker";

/// The reasons that a worker may give for a failure. Any other becomes `Internal`.
const REASONS: [Reason; 9] = [
    Reason::BadImage,
    Reason::ImageTooLarge,
    Reason::StateDiskFull,
    Reason::InvalidField,
    Reason::BadArchive,
    Reason::BadPath,
    Reason::FileNotFound,
    Reason::NotADirectory,
    Reason::UnknownUser,
];
const MAX_MESSAGE_CHARS: usize = 1000;

/// The descriptors that a job has in the worker.
pub struct Inputs {
    /// The socket for the job's bulk data, in either direction.
    pub data: UnixStream,
    /// The folders that the daemon has passed, opened for reading. The first is the worker's root.
    pub folders: Vec<OwnedFd>,
}

/// An [`Error`] in the form in which a worker sends it.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    /// An index into [`REASONS`].
    reason: Option<usize>,
    message: String,
    /// The config key of the limit that was exceeded.
    limit: Option<String>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            reason: REASONS.iter().position(|reason| *reason == error.reason),
            message: error.message,
            limit: error.metadata.into_iter().find_map(|(name, value)| (name == "limit").then_some(value)),
        }
    }
}

impl From<Failure> for Error {
    fn from(Failure { reason, message, limit }: Failure) -> Self {
        let reason = reason.and_then(|index| REASONS.get(index).copied()).unwrap_or(Reason::Internal);
        let error = Self::new(reason, clip(&message, MAX_MESSAGE_CHARS));
        match limit.filter(|key| key == SIZE_KEY || key == ENTRIES_KEY) {
            Some(key) => error.with("limit", key),
            None => error,
        }
    }
}
