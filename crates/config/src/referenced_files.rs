//! Reads the files that the config refers to by path, such as certificates and the policy.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::findings::Severity;
use super::table::Table;
use sandboxd_model::parse_absolute_path;

impl Table<'_> {
    /// Reads the file whose path is the value of `key`, and returns the path and the contents.
    pub fn file_contents(&self, key: &str) -> Option<(PathBuf, Vec<u8>)> {
        let (path, item) = (self.get(key, &parse_absolute_path)?, self.item(key)?);
        // Reading a named pipe would block the daemon.
        let read = path.metadata().and_then(|file| match file.is_file() {
            true => fs::read(&path),
            false => Err(io::Error::other("not a file")),
        });
        match read {
            Ok(contents) => return Some((path, contents)),
            Err(error) if needs_root(&error) => item.report(Severity::Unreadable, &not_checked(&path)),
            Err(error) => item.error(&format!("{}: {error}", path.display())),
        }
        None
    }

    /// Like [`Self::file_contents`], but parses the contents.
    pub fn file<T>(&self, key: &str, parse: &dyn Fn(&[u8]) -> Result<T, String>) -> Option<(PathBuf, T)> {
        let ((path, contents), item) = (self.file_contents(key)?, self.item(key)?);
        let parsed =
            parse(&contents).map_err(|problem| item.error(&format!("{}: {problem}", path.display())));
        Some((path, parsed.ok()?))
    }
}

/// Whether a file could not be read only because the current user is not root.
pub fn needs_root(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && !nix::unistd::geteuid().is_root()
}

/// Returns the message for a file that only root may read.
pub fn not_checked(path: &Path) -> String {
    format!("{} was not checked, because you may not read it; use sudo", path.display())
}
