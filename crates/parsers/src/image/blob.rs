//! Reader adapters for an image's blobs: two check a digest, and one lets a callback observe each read.

use std::io::{self, Read};

use super::{bad_image, read_error};
use sandboxd_model::{Digest, Hasher, Result};

/// A reader that computes the SHA-256 of everything that passes through it.
pub struct HashingReader<R> {
    source: R,
    hasher: Hasher,
}

impl<R: Read> HashingReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, hasher: Hasher::default() }
    }

    /// Reads the rest of the source, and returns the digest of all of it. Fails if the digest differs from
    /// `expected`. `what` names the blob in the error.
    pub fn finish(mut self, what: &str, expected: Option<Digest>) -> Result<Digest> {
        io::copy(&mut self, &mut io::sink()).map_err(read_error)?;
        let found = self.hasher.finish();
        check_digest(what, expected, found).map(|()| found)
    }
}

/// Fails if a digest is `expected`, and `found` differs from it. `what` names the blob in the error.
pub fn check_digest(what: &str, expected: Option<Digest>, found: Digest) -> Result<()> {
    match expected.filter(|expected| *expected != found) {
        Some(expected) => Err(bad_image(format!(
            "{what} should have the digest {}, but has {}",
            expected.to_oci_string(),
            found.to_oci_string()
        ))),
        None => Ok(()),
    }
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|count| self.hasher.add(&buffer[..*count]))
    }
}

/// A reader that fails at the end of its source, each time, if the source does not have the expected digest.
pub struct VerifyingReader<R> {
    reader: HashingReader<R>,
    what: &'static str,
    expected: Option<Digest>,
}

impl<R: Read> VerifyingReader<R> {
    pub fn new(source: R, what: &'static str, expected: Option<Digest>) -> Self {
        Self { reader: HashingReader::new(source), what, expected }
    }
}

impl<R: Read> Read for VerifyingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.expected.is_none() {
            return self.reader.source.read(buffer);
        }
        let count = self.reader.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            let found = self.reader.hasher.clone().finish();
            check_digest(self.what, self.expected, found).map_err(io::Error::other)?;
        }
        Ok(count)
    }
}

/// A reader that passes the result of each read through a callback, which can turn it into an error.
pub struct InspectingReader<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(io::Result<usize>) -> io::Result<usize>> Read for InspectingReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1(self.0.read(buffer))
    }
}
