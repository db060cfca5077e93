//! Checks the files that the operator installs for Runs to start from, which are images and guest kernels,
//! and detects when they change. The `backend` crate uses this.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};

/// Returns `file` if its type, owner and mode are safe. The error's text is meant to follow the file's name.
pub fn check(file: File) -> Result<File> {
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "is not a regular file");
    // Only root may write the file, because the host's kernel may parse it. Everyone must be able to read it,
    // because each VMM has its own uid.
    ensure!(
        metadata.uid() == 0 && metadata.mode() & 0o026 == 0o004,
        "must belong to root, and be readable by all and writable by nobody else; `chown root` and `chmod 644` it"
    );
    Ok(file)
}

/// A summary of a file's metadata, which differs once the file has been changed or replaced.
#[derive(Hash, PartialEq)]
pub struct FileStamp([i64; 6]);

impl FileStamp {
    pub fn from_metadata(file: Metadata) -> Self {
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
