//! The part of `sandboxd cp` that copies out of a Run. Nothing that the Run reports about its files is
//! trusted.
//!
//! Files and folders are first written to a staging folder, within a size budget. They are then passed
//! through [`GitFilter`] and moved into place, so a download that breaks off changes nothing at the
//! destination.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use sandboxd_archive::unescape_path;
use sandboxd_proto::v1::{self, Location};
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::errors::describe_status;
use super::git_filter::GitFilter;
use super::interrupts::Interrupts;
use super::{print_notice, progress, stdio};
use sandboxd_host::download_budget::Budget;
use sandboxd_host::staging::{Folder, Node, Staging};
use sandboxd_host::unpack::{Symlinks, stage};
use sandboxd_model::units::GIB;

/// By default a download may be this much larger than the Run's disk cap, because it may include files from
/// the Run's image and mounts.
const DEFAULT_EXTRA_BYTES: u64 = GIB;
/// The maximum number of filtered paths that are reported individually.
const MAX_REPORTED: usize = 20;

/// Copies a file, a folder or a symlink from a Run to the local path `destination`, and returns the exit
/// status.
///
/// `info` describes the source. `name` is the name that the copy gets if `destination` is an existing folder.
pub async fn download(
    client: &Client,
    from: &Location,
    info: v1::FileInfo,
    name: Option<OsString>,
    destination: &Path,
    max_size: Option<u64>,
) -> Result<i32> {
    // Follow a symlink only if the user named it as the destination. A symlink in the destination folder that
    // happens to have the source's name is not followed.
    let resolved_path = fs::canonicalize(destination).unwrap_or(destination.into());
    let in_folder = name.filter(|_| destination.is_dir()).map(|name| resolved_path.join(name));
    let context = || format!("copy to {}", destination.display());
    if info.r#type() == v1::FileType::Symlink {
        let (target, to) = (unescape_path(&info.symlink_target), in_folder.as_deref().unwrap_or(destination));
        // Catch signals, so that they cannot end the process while the staging folder exists.
        let _interrupts = Interrupts::catch()?;
        return receive_symlink(Path::new(&target), to).map(|()| 0).with_context(context);
    }
    let (to, is_stream) = (in_folder.unwrap_or(resolved_path), is_stream(destination));
    let max_size = match max_size {
        Some(size) => size,
        None => disk_cap(client, &from.run_id).await? + DEFAULT_EXTRA_BYTES,
    };

    let (location, budget) = (Some(from.clone()), Budget::new(max_size));
    let is_folder = info.r#type() == v1::FileType::Directory;
    let chunks = if is_folder {
        let response = client.files().download_archive(v1::DownloadArchiveRequest { location }).await?;
        response
            .into_inner()
            .inspect_ok(|chunk| chunk.skipped.iter().for_each(report_skipped))
            .map_ok(|chunk| chunk.data)
            .boxed()
    } else {
        let response =
            client.files().read_file(v1::ReadFileRequest { location, ..Default::default() }).await?;
        response.into_inner().map_ok(|chunk| chunk.data).boxed()
    };

    // Catch signals, so that they cannot end the process while the staging folder exists. Do not catch them
    // for a pipe or a device, which needs no staging folder and where a write can block forever.
    let interrupts = (is_folder || !is_stream).then(Interrupts::catch).transpose()?;
    let stop = CancellationToken::new();
    // A stream may be the terminal itself, where a bar would be mixed with the file's content.
    let length = (!is_folder).then_some(info.size_bytes as u64);
    let bar = if is_stream { ProgressBar::hidden() } else { progress::bar(length)? };
    let reader = bar.wrap_read(blocking_reader(chunks, stop.clone()));
    let mut writer = spawn_blocking(move || {
        if is_folder {
            receive_folder(reader, &to, info.modify_time.and_then(|time| time.try_into().ok()), budget)
        } else if is_stream {
            receive_stream(reader, &to, budget)
        } else {
            receive_file(reader, &to, &info, budget)
        }
    });
    let outcome = match interrupts {
        None => writer.await?,
        Some(mut interrupts) => tokio::select! {
            outcome = &mut writer => outcome?,
            signal = interrupts.next() => {
                // Wait for the writer. If all data has already arrived, it finishes moving the files into
                // place, so that no partial copy is left.
                stop.cancel();
                let _ = writer.await;
                return Ok(128 + signal);
            }
        },
    };
    let outcome = outcome.map_err(|error| match (error.kind(), error.to_string()) {
        // The filesystem's own quota gives the same error kind, but `--max-size` would not help with that.
        (io::ErrorKind::QuotaExceeded, text) if !text.contains("os error") => {
            anyhow!("{text}; raise --max-size if you expect that much")
        }
        _ => error.into(),
    });
    outcome.map(|()| 0).with_context(context)
}

/// Returns whether `destination` is a pipe or a device, such as /dev/stdout, which is written to directly.
pub fn is_stream(destination: &Path) -> bool {
    destination.metadata().is_ok_and(|old| !old.is_file() && !old.is_dir())
}

async fn disk_cap(client: &Client, run_id: &str) -> Result<u64> {
    let run = client.runs().get_run(v1::GetRunRequest { run_id: run_id.into() }).await?.into_inner().run;
    Ok(run.and_then(|run| run.caps?.disk_bytes).unwrap_or_default() as u64)
}

/// Adapts a stream of chunks to a blocking reader. Reads fail once `stop` is canceled.
fn blocking_reader(
    chunks: BoxStream<'static, Result<Bytes, tonic::Status>>,
    stop: CancellationToken,
) -> impl Read + use<> {
    let chunks = stream::try_unfold((chunks, stop), |(mut chunks, stop)| async move {
        let next = stop.run_until_cancelled(chunks.try_next()).await;
        let next = next.ok_or_else(|| io::Error::other("stopped by a signal"))?;
        let chunk = next.map_err(|status| io::Error::other(describe_status(&status)))?;
        io::Result::Ok(chunk.map(|chunk| (chunk, (chunks, stop))))
    });
    SyncIoBridge::new(StreamReader::new(chunks.boxed()))
}

/// Unpacks `archive` into the folder `to`, and creates that folder and its parents if they are missing.
fn receive_folder(
    archive: impl Read,
    to: &Path,
    modified: Option<SystemTime>,
    budget: Budget,
) -> io::Result<()> {
    // Missing parent folders are added to the downloaded tree, so that the git filter sees them. Creating a
    // folder such as `objects` could otherwise complete a git directory.
    let to = std::path::absolute(to)?;
    let existing = to.ancestors().find(|folder| folder.symlink_metadata().is_ok()).unwrap_or(&to);
    if existing == to && !to.symlink_metadata()?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    let base = existing.canonicalize()?;
    let mut staging = Staging::new(&base)?;
    let mut tree = stage(archive, &mut staging, Symlinks::InsideOnly(report_symlink), budget)?;
    (tree.mode, tree.modified) = (0o777, modified);
    let mut only_entry = None;
    for missing in to.ancestors().take_while(|folder| *folder != existing) {
        let name = missing.file_name().ok_or(io::ErrorKind::NotFound)?;
        tree = Folder { mode: 0o777, modified: None, entries: [(name.into(), Node::Folder(tree))].into() };
        only_entry = Some(base.join(name));
    }
    install(staging, tree, &base, only_entry)?;
    if existing == to {
        // Ignore a failure: only a folder's owner may set its time, and the copy is complete without it.
        let _ = modified.map(|time| File::open(&base)?.set_modified(time));
    }
    Ok(())
}

/// Writes `content` to the file `to`. If the download fails, an existing file is left intact.
fn receive_file(
    mut content: impl Read,
    to: &Path,
    info: &v1::FileInfo,
    mut budget: Budget,
) -> io::Result<()> {
    budget.check_length(info.size_bytes as u64)?;
    let (base, name) = folder_and_name(to)?;
    let mut staging = Staging::new(&base)?;
    let staged = staging.add_file(info.mode as u32 & 0o777, |file| {
        if let Some(old) = to.symlink_metadata().ok().filter(fs::Metadata::is_file) {
            file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
            // Keep the old file's owner if possible. Only root can give a file to another user, so ignore
            // errors.
            let _ = std::os::unix::fs::fchown(&*file, Some(old.uid()), Some(old.gid()));
        }
        budget.copy(&mut content, file)?;
        // Ignore a failure: the Run may report a time that this machine cannot store.
        let _ = info.modify_time.and_then(|time| time.try_into().ok()).map(|time| file.set_modified(time));
        Ok(())
    })?;
    let tree = Folder { entries: [(name.clone(), Node::File(staged))].into(), ..Folder::default() };
    install(staging, tree, &base, Some(base.join(name)))
}

/// Makes `to` a symlink to `target`, unless the Run could reach this machine's files through it.
fn receive_symlink(target: &Path, to: &Path) -> io::Result<()> {
    let (base, name) = folder_and_name(to)?;
    if fs::read_link(to).is_ok_and(|old| old == target) {
        return Ok(());
    }
    if !leads_nowhere(target, &base) {
        return Err(io::Error::other(format!(
            "the source is a symlink to {target:?}, which may lead to this machine's own files; pass -L to \
             copy what it points to, or copy the folder that holds both; if you have already copied its \
             target here, copy the symlink first instead"
        )));
    }
    let mut staging = Staging::new(&base)?;
    let link = Node::Symlink(staging.add_symlink(target)?);
    let tree = Folder { entries: [(name.clone(), link)].into(), ..Folder::default() };
    install(staging, tree, &base, Some(base.join(name)))
}

/// Returns whether `target` is a path beneath `folder` of which no part exists. Hidden names are refused too,
/// because writing to the symlink would create a file such as `.profile`.
fn leads_nowhere(target: &Path, folder: &Path) -> bool {
    let mut parts = target.components().filter(|part| *part != Component::CurDir);
    let is_plain =
        |part| matches!(part, Component::Normal(name) if !name.as_encoded_bytes().starts_with(b"."));
    let is_missing = |first| {
        folder.join(first).symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    };
    parts.clone().all(is_plain) && parts.next().is_some_and(is_missing)
}

/// Splits the destination of a file or a symlink into its canonical folder and its name.
fn folder_and_name(to: &Path) -> io::Result<(PathBuf, OsString)> {
    if to.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    let to = std::path::absolute(to)?;
    let (parent, name) = to.parent().zip(to.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
    Ok((parent.canonicalize()?, name.into()))
}

/// Writes `content` directly to the existing pipe or device `to`.
fn receive_stream(mut content: impl Read, to: &Path, mut budget: Budget) -> io::Result<()> {
    let (mut out, mut buffer) = (File::options().write(true).open(to)?, vec![0; 256 << 10]);
    loop {
        let length = content.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        budget.spend(length as u64)?;
        let written = io::Write::write_all(&mut out, &buffer[..length]);
        written
            .map_err(|error| if stdio::is_stdout(&out) { stdio::mark_output_error(error) } else { error })?;
    }
}

/// Moves the staged `tree` into `base` through the git filter, and reports what the filter removed.
///
/// `only_entry` is the path of the single file or folder that is being added to `base`, if there is just one.
/// It is an error if the filter removes that entry, because then nothing is copied.
fn install(staging: Staging, tree: Folder, base: &Path, only_entry: Option<PathBuf>) -> io::Result<()> {
    let mut filter = GitFilter::new(base);
    let installed =
        staging.install(tree, &mut |staging, path, incoming| filter.apply(staging, path, incoming));
    if let Some(only_entry) = only_entry.filter(|only_entry| filter.left_out.contains(only_entry)) {
        let message = format!(
            "git could execute or follow {only_entry:?}, so a Run's file may not go there; choose another place"
        );
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    let stripped_configs = filter
        .stripped_configs
        .iter()
        .map(|path| format!("the settings in {path:?}, except the repository's format"));
    let mut reports = filter.left_out.iter().map(|path| format!("{path:?}")).chain(stripped_configs);
    for what in reports.by_ref().take(MAX_REPORTED) {
        print_notice(&format!("left out what git could execute or follow: {what}"));
    }
    if let more @ 1.. = reports.count() {
        print_notice(&format!("left out {more} more for the same reason"));
    }
    installed
}

fn report_skipped(skipped: &v1::SkippedFiles) {
    let named = &skipped.paths[..skipped.paths.len().min(MAX_REPORTED)];
    named.iter().for_each(|path| report_special_file(Path::new(&unescape_path(path))));
    if let more @ 1.. = skipped.count.saturating_sub(named.len() as i64) {
        print_notice(&format!("skipped {more} more for the same reason"));
    }
}

pub fn report_special_file(name: &Path) {
    print_notice(&format!("skipped {name:?}, which is not a file, a folder or a link"));
}

fn report_symlink(link: &Path, target: &Path) {
    print_notice(&format!("skipped {link:?}, a symlink to {target:?}, which may lead out of the copy"));
}
