//! The daemon's Unix socket.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokio::net::{UnixListener, UnixSocket};

/// Removes the socket's file when it is dropped.
pub struct Socket(PathBuf);

impl Socket {
    /// Only root may connect, and the members of `group`.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<(Self, UnixListener)> {
        let bind = || -> Result<_> {
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
            DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(path))?;
            remove_stale(path)?;
            let socket = UnixSocket::new_stream()?;
            socket.bind(path)?;
            let file = Self(path.into());
            // Nobody can connect before `listen`, so the mode is right from the first connection.
            chown(path, None, group)?;
            fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
            Ok((file, socket.listen(4096)?))
        };
        bind().with_context(|| format!("listen on {}", path.display()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Removes a socket that a killed daemon left, and nothing else.
fn remove_stale(path: &Path) -> Result<()> {
    let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
    ensure!(
        metadata.file_type().is_socket(),
        "something that is not a socket is there; pass another --socket"
    );
    match UnixStream::connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        _ => bail!("another daemon is listening there; stop it, or pass another --socket"),
    }
}
