//! The refusals that the agent sends to the daemon.

use std::io;

use sandboxd_proto::agent::{Failure, FailureCode};

pub fn failure(code: FailureCode, message: impl Into<String>) -> Failure {
    Failure { code: code.into(), message: message.into() }
}

/// An error's text without the number that Rust appends to it.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or_default().to_owned()
}
