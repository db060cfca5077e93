//! Helpers that build the `Failure` replies which the agent sends to the daemon.

use std::io;

use sandboxd_proto::agent::{Failure, FailureCode};

pub fn failure(code: FailureCode, message: impl Into<String>) -> Failure {
    Failure { code: code.into(), message: message.into() }
}

/// Returns an error's text without the "(os error N)" suffix that Rust appends.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or_default().to_owned()
}
