//! Writes to this process's stdout and stderr, and recognizes when their reader has gone.
//!
//! If the reader has gone, as in `sandboxd ls | head -1`, `main` exits silently, like a program that SIGPIPE
//! has killed. Any other broken pipe is a failure that the user must be told about, so the errors of stdout
//! and stderr carry a marker.

use std::error::Error;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Write};

/// The marker in the error of a write to this process's own output.
#[derive(Debug)]
struct OutputClosed;

impl fmt::Display for OutputClosed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the reader of the output has gone")
    }
}

impl Error for OutputClosed {}

/// Writes `data` to stdout unfiltered, and flushes it.
pub fn write_stdout(data: &[u8]) -> io::Result<()> {
    io::stdout().write_all(data).and_then(|()| io::stdout().flush()).map_err(mark_output_error)
}

/// Writes `data` to stderr unfiltered. Stderr may be the same pipe as stdout, so its errors are marked too.
pub fn write_stderr(data: &[u8]) -> io::Result<()> {
    io::stderr().write_all(data).map_err(mark_output_error)
}

/// Marks the error of a write to stdout or stderr, so that [`is_output_closed`] recognizes it.
pub fn mark_output_error(error: io::Error) -> io::Error {
    if error.kind() == ErrorKind::BrokenPipe { io::Error::new(error.kind(), OutputClosed) } else { error }
}

/// Returns whether `error` means that the reader of this process's stdout or stderr has gone.
pub fn is_output_closed(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(io::Error::get_ref).is_some_and(|inner| inner.is::<OutputClosed>())
}

/// Returns whether `file` is the same file as stdout, as it is if it was opened as /dev/stdout.
pub fn is_stdout(file: &File) -> bool {
    let files = rustix::fs::fstat(file).ok().zip(rustix::fs::fstat(io::stdout()).ok());
    files.is_some_and(|(file, stdout)| (file.st_dev, file.st_ino) == (stdout.st_dev, stdout.st_ino))
}
