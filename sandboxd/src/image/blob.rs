//! Reads a blob, and checks its digest.

use std::io::{self, Read};

use super::{bad_image, unreadable};
use crate::model::{Digest, Hasher, Result};

pub struct Hashed<R> {
    source: R,
    hasher: Hasher,
}

impl<R: Read> Hashed<R> {
    pub fn new(source: R) -> Self {
        Self { source, hasher: Hasher::default() }
    }

    /// Reads what is left. Returns the digest of it all.
    pub fn finish(mut self, what: &str, expected: Option<Digest>) -> Result<Digest> {
        io::copy(&mut self, &mut io::sink()).map_err(unreadable)?;
        let found = self.hasher.finish();
        match expected.filter(|expected| *expected != found) {
            Some(expected) => Err(bad_image(format!(
                "{what} should have the digest {}, but has {}",
                expected.oci(),
                found.oci()
            ))),
            None => Ok(found),
        }
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|count| self.hasher.add(&buffer[..*count]))
    }
}

/// Tells `look` of each outcome, and lets it fail the read.
pub struct Watched<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(io::Result<usize>) -> io::Result<usize>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1(self.0.read(buffer))
    }
}
