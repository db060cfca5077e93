//! `cp`: files and folders, into and out of a Run.

use std::fs::{self, File, Permissions};
use std::future::ready;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_proto::v1::{self, Finish, Location, upload_archive_request, write_file_request};
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::args::CopyArgs;
use super::client::{self, Client};
use super::produce::produce;
use crate::host::unpack::{Symlinks, copy_with_holes, unpack};
use crate::model::RunId;

pub async fn copy(client: &Client, CopyArgs { user, source, destination }: CopyArgs) -> Result<()> {
    let in_run = |argument: &str| {
        let (run_id, path) = argument.split_once(':').filter(|(run_id, _)| RunId::parse(run_id).is_some())?;
        let path = if path.is_empty() { "." } else { path };
        Some(Location { run_id: run_id.into(), path: path.into(), user: user.clone().unwrap_or_default() })
    };
    match (in_run(&source), in_run(&destination)) {
        (None, Some(to)) => upload(client, &source, to).await,
        (Some(from), None) => download(client, from, &destination).await,
        _ => bail!("exactly one of SRC and DST must be RUN:PATH, with a Run's whole id"),
    }
}

/// The name that a source takes inside a destination folder. It always comes from the user, never from the Run.
fn name_in_folder(source: &str) -> Option<&str> {
    source.trim_end_matches('/').rsplit('/').next().filter(|name| !["", ".", ".."].contains(name))
}

async fn stat(client: &Client, location: &Location) -> Result<v1::FileInfo, tonic::Status> {
    let request = v1::StatFileRequest { location: Some(location.clone()), follow_symlink: true };
    Ok(client.files().stat_file(request).await?.into_inner().info.unwrap_or_default())
}

async fn upload(client: &Client, source: &str, mut to: Location) -> Result<()> {
    let metadata = fs::metadata(source).with_context(|| format!("read {source}"))?;
    let is_folder = stat(client, &to).await.is_ok_and(|info| info.r#type() == v1::FileType::Directory);
    if let Some(name) =
        name_in_folder(source).filter(|_| is_folder || (to.path.ends_with('/') && !metadata.is_dir()))
    {
        to.path = format!("{}/{name}", to.path);
    }

    let path = PathBuf::from(source);
    let (sent, producer) = if metadata.is_dir() {
        use upload_archive_request::Part;
        let (content, producer) = produce(move |out| {
            let mut archive = tar::Builder::new(out);
            archive.follow_symlinks(false);
            archive.append_dir_all(".", path)?;
            archive.finish()
        });
        let parts = stream::once(ready(Part::Start(to)))
            .chain(content.map(|data| data.map_or(Part::Finish(Finish {}), Part::Data)));
        (
            client
                .files()
                .upload_archive(parts.map(|part| v1::UploadArchiveRequest { part: Some(part) }))
                .await
                .map(drop),
            producer,
        )
    } else {
        use write_file_request::{Part, Start};
        // As cp does: a file that exists keeps its mode, and a new one gets the source's.
        let mode = stat(client, &to).await.is_err().then_some((metadata.mode() & 0o777) as i32);
        let (content, producer) = produce(move |out| io::copy(&mut File::open(path)?, out).map(drop));
        let start = Part::Start(Start { location: Some(to), mode });
        let parts = stream::once(ready(start))
            .chain(content.map(|data| data.map_or(Part::Finish(Finish {}), Part::Data)));
        (
            client
                .files()
                .write_file(parts.map(|part| v1::WriteFileRequest { part: Some(part) }))
                .await
                .map(drop),
            producer,
        )
    };
    // If the upload stopped short, the cause is on this side.
    if sent.as_ref().is_err_and(|status| client::reason(status).as_deref() == Some("UPLOAD_INCOMPLETE")) {
        producer.await?.with_context(|| format!("read {source}"))?;
    }
    Ok(sent?)
}

async fn download(client: &Client, from: Location, destination: &str) -> Result<()> {
    let info = stat(client, &from).await?;
    let typed = Path::new(destination);
    // A symlink that the user named is followed. One that merely has the source's name is not.
    let named = fs::canonicalize(typed).unwrap_or(typed.into());
    let name = name_in_folder(&from.path).filter(|_| typed.is_dir());
    let to = name.map_or(named.clone(), |name| named.join(name));
    let is_stream = name.is_none() && typed.metadata().is_ok_and(|old| !old.is_file() && !old.is_dir());

    let location = Some(from.clone());
    let written = if info.r#type() == v1::FileType::Directory {
        let chunks =
            client.files().download_archive(v1::DownloadArchiveRequest { location }).await?.into_inner();
        let reader = reader(chunks.map_ok(|chunk| chunk.data).boxed());
        spawn_blocking(move || unpack(reader, &to, Symlinks::Inward(report_skipped), u64::MAX))
    } else {
        let chunks = client
            .files()
            .read_file(v1::ReadFileRequest { location, ..Default::default() })
            .await?
            .into_inner();
        let mut reader = reader(chunks.map_ok(|chunk| chunk.data).boxed());
        spawn_blocking(move || match is_stream {
            true => io::copy(&mut reader, &mut File::options().write(true).open(to)?).map(drop),
            false => replace_file(&to, info.mode as u32, reader),
        })
    };
    written.await?.with_context(|| format!("copy to {destination}"))
}

fn reader(chunks: BoxStream<'static, Result<Bytes, tonic::Status>>) -> impl Read + use<> {
    SyncIoBridge::new(StreamReader::new(chunks.map_err(|status| io::Error::other(client::describe(&status)))))
}

/// A download that fails leaves the old file whole.
fn replace_file(path: &Path, mode: u32, mut content: impl Read) -> io::Result<()> {
    let old = path.symlink_metadata().ok().filter(fs::Metadata::is_file);
    let mut staged = tempfile::Builder::new()
        .prefix(".download-")
        .permissions(Permissions::from_mode(mode & 0o777))
        .tempfile_in(path.parent().unwrap_or(path))?;
    if let Some(old) = old {
        staged.as_file().set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
        // Only root can keep another's file theirs.
        let _ = std::os::unix::fs::fchown(&staged, Some(old.uid()), Some(old.gid()));
    }
    copy_with_holes(&mut content, staged.as_file_mut())?;
    staged.persist(path).map(drop).map_err(|failed| failed.error)
}

fn report_skipped(link: &Path, target: &Path) {
    super::complain(&format!("skipped {link:?}, a symlink to {target:?}, which may lead out of the copy"));
}
