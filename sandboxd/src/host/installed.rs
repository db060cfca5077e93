//! Files that the operator installs for Runs to start from: images and guest kernels.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};

/// The error continues a sentence that begins with the file's name.
pub fn check(file: File) -> Result<File> {
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "is not a regular file");
    // The host's kernel may parse it, and every VMM reads it under a uid of its own.
    ensure!(
        metadata.uid() == 0 && metadata.mode() & 0o026 == 0o004,
        "must belong to root, and be readable by all and writable by nobody else; `chown root` and `chmod 644` it"
    );
    Ok(file)
}

/// Differs once a file has been changed or replaced.
#[derive(Hash, PartialEq)]
pub struct Stamp([i64; 6]);

impl Stamp {
    pub fn of(file: Metadata) -> Self {
        Self([
            file.ino() as i64,
            file.len() as i64,
            file.mtime(),
            file.mtime_nsec(),
            file.ctime(),
            file.ctime_nsec(),
        ])
    }
}
