//! `sandboxd image export`: writes an image's archive to a file, a pipe or stdout.
//!
//! A file is written under a temporary name and then renamed, so an export that fails changes nothing.

use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sandboxd_proto::v1;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;

use super::client::Client;
use super::download::is_stream;
use super::{progress, stdio};

pub async fn export(client: &Client, request: v1::ExportImageRequest, path: &Path) -> Result<()> {
    let context = || format!("write {}", path.display());
    if path == Path::new("-") {
        return receive(client, request, io::stdout().as_fd().try_clone_to_owned()?.into(), "stdout").await;
    } else if is_stream(path) {
        let stream = tokio::fs::OpenOptions::new().write(true).open(path).await.with_context(context)?;
        return receive(client, request, stream.into_std().await, &path.to_string_lossy()).await;
    }
    // A symlink that the user has named is followed, as a shell's redirection would follow it.
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).with_context(context)?;
    let staged = stage_beside(&target).with_context(context)?;
    receive(client, request, staged.as_file().try_clone()?, &path.to_string_lossy()).await?;
    staged.as_file().sync_all().with_context(context)?;
    staged.persist(target).map(drop).map_err(|failed| failed.error).with_context(context)
}

/// Creates the temporary file that will replace `target`, with the mode of the file that is there now.
fn stage_beside(target: &Path) -> io::Result<NamedTempFile> {
    let is_folder = target.is_dir() || target.as_os_str().as_encoded_bytes().ends_with(b"/");
    let folder = target.parent().filter(|_| !is_folder).ok_or(io::ErrorKind::IsADirectory)?;
    fs::metadata(folder)?;
    let mode = target.metadata().map_or(0o666, |old| old.permissions().mode() & 0o777);
    let permissions = Permissions::from_mode(mode);
    // The error's own text would name the temporary file.
    let staged = tempfile::Builder::new().prefix(".export-").permissions(permissions).tempfile_in(folder);
    staged.map_err(|error| error.kind().into())
}

/// Writes the archive to `out`, which messages call `label`.
async fn receive(client: &Client, request: v1::ExportImageRequest, out: File, label: &str) -> Result<()> {
    ensure!(!out.is_terminal(), "{label} is a terminal; give the path of a file, or redirect the output");
    let is_stdout = stdio::is_stdout(&out);
    let explain = |error| {
        let error = if is_stdout { stdio::mark_output_error(error) } else { error };
        anyhow::Error::new(error).context(format!("write {label}"))
    };
    let mut chunks = client.images().export_image(request).await?.into_inner();
    let (mut out, bar) = (tokio::fs::File::from_std(out), progress::bar(None)?);
    while let Some(chunk) = chunks.message().await? {
        out.write_all(&chunk.data).await.map_err(explain)?;
        bar.inc(chunk.data.len() as u64);
    }
    bar.finish_and_clear();
    out.flush().await.map_err(explain)
}
