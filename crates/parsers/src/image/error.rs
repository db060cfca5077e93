//! The error for an image that cannot be used.

use std::io;

use sandboxd_model::{Error, Reason, clip};

pub fn bad_image(problem: impl std::fmt::Display) -> Error {
    Error::new(Reason::BadImage, format!("the image cannot be used: {problem}"))
}

/// Converts an error from reading an image's data. If it wraps one of the daemon's own errors, that error is
/// returned unchanged. Any other error means that the image is bad.
pub fn read_error(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| bad_image(clip(&error.to_string(), 300)))
}
