//! Files that hold the secrets with which a server recognizes its clients.

use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Returns the secret in the file at `path`, which is first created with `new_secret` if it does not exist.
pub fn read_or_create(path: &Path, new_secret: &str) -> Result<String> {
    let create = || {
        let folder = path.parent().unwrap_or(path);
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{new_secret}")?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
            _ => Ok(()),
        }
    };
    if !path.exists() {
        create().with_context(|| format!("save a new key in {}", path.display()))?;
    }
    Ok(read_private(path)?.trim().into())
}

pub fn read_private(path: &Path) -> Result<String> {
    let context = || format!("read {}", path.display());
    let mode = fs::metadata(path).with_context(context)?.permissions().mode();
    ensure!(mode & 0o007 == 0, "every user has access to the keys in {}; run chmod o= on it", path.display());
    let text = fs::read_to_string(path).with_context(context)?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
