//! Limits how much disk space a download from a Run can take. `unpack` and the CLI's downloads use this.
//!
//! The limit counts the bytes that really arrive, because a Run could lie about sizes.

use std::fs::File;
use std::io::{self, Read};

use sandboxd_archive::{Segment, copy_with_holes};

use sandboxd_model::units::format_size;

/// A hole takes no space, but it takes time to receive, so it counts for a fraction of its length.
const HOLE_DIVISOR: u64 = 16;

/// The number of bytes that one download may write, and how many it has written.
pub struct Budget {
    spent: u64,
    max: u64,
}

impl Budget {
    pub fn new(max: u64) -> Self {
        Self { spent: 0, max }
    }

    /// Counts `bytes` against the budget. Fails with `QuotaExceeded` if they do not fit.
    pub fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.check(bytes).map(|()| self.spent += bytes)
    }

    /// Fails if a file of this length would not fit even if it were one large hole.
    pub fn check_length(&self, length: u64) -> io::Result<()> {
        self.check(length / HOLE_DIVISOR)
    }

    /// Copies `from` into the empty file `to`, counting it against the budget. Returns the file's length.
    pub fn copy(&mut self, from: &mut impl Read, to: &File) -> io::Result<u64> {
        copy_with_holes(from, to, |segment| match segment {
            Segment::Data(bytes) => self.spend(bytes),
            Segment::Hole(bytes) => self.spend(bytes.div_ceil(HOLE_DIVISOR)),
        })
    }

    fn check(&self, bytes: u64) -> io::Result<()> {
        if bytes <= self.max - self.spent {
            return Ok(());
        }
        let message = format!("the files take more than {}", format_size(self.max));
        Err(io::Error::new(io::ErrorKind::QuotaExceeded, message))
    }
}
