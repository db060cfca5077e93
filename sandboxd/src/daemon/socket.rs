//! Creates the daemon's Unix socket. `daemon::serve` uses this when systemd has not passed it a socket.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokio::net::{UnixListener, UnixSocket};

/// A guard that removes the socket's file when it is dropped.
pub struct SocketFile(PathBuf);

impl SocketFile {
    /// Listens on `path`. Only root and the members of `group` may connect.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<(Self, UnixListener)> {
        let bind = || -> Result<_> {
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
            DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(path))?;
            remove_stale(path)?;
            let socket = UnixSocket::new_stream()?;
            socket.bind(path)?;
            let file = Self(path.into());
            // Nobody can connect before `listen`, so setting the group and mode here leaves no window in
            // which the wrong user could connect.
            chown(path, None, group)?;
            fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
            Ok((file, socket.listen(4096)?))
        };
        bind().with_context(|| format!("listen on {}", path.display()))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Removes a socket file that a killed daemon left at `path`. Fails if `path` is another kind of file, or a
/// socket that is still in use.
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
