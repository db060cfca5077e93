//! `sandboxd cp`: copies files and folders into and out of a Run.
//!
//! This module decides the direction and implements uploads. `download` implements copying out of a Run.
//! The doc comments on the clap fields are the `--help` text.

use std::fs::{self, File};
use std::future::ready;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Args, ValueHint};
use futures_util::{StreamExt, stream};
use sandboxd_archive::{PackError, Packer, data_extents};
use sandboxd_proto::v1::{self, Finish, Location, upload_archive_request, write_file_request};

use super::client::Client;
use super::download::download;
use super::upload_stream::{finish_upload, stream_from_writer};
use super::{progress, run_lookup};
use sandboxd_model::RunId;
use sandboxd_model::units::parse_size;

#[derive(Args)]
pub struct CopyArgs {
    /// The user in the Run whose permissions apply to the copy [default: the Run's user]
    #[arg(short, long)]
    user: Option<String>,
    /// The most data that a copy out of a Run may write. A hole in a sparse file counts as 1/16 of its length
    /// [default: the Run's disk cap plus 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// The source: a local path, or RUN:PATH. RUN is a Run's name, its id, or the start of its id. Start a
    /// local path with ./ if it has a colon
    #[arg(value_name = "SRC", value_hint = ValueHint::AnyPath)]
    source: String,
    /// The destination: RUN:PATH, or a local path
    #[arg(value_name = "DST", value_hint = ValueHint::AnyPath)]
    destination: String,
}

/// Runs `sandboxd cp`, and returns the exit status.
pub async fn copy(
    client: &Client,
    CopyArgs { user, max_size, source, destination }: CopyArgs,
) -> Result<i32> {
    let (run, path, is_upload) = match (split_run_path(&source), split_run_path(&destination)) {
        (None, Some((run, path))) => (run, path, true),
        (Some((run, path)), None) => (run, path, false),
        // Beside a whole id, a word with a colon is taken as a local path.
        (Some((from, _)), Some((run, path))) if is_id(run) && !is_id(from) => (run, path, true),
        (Some((run, path)), Some((to, _))) if is_id(run) && !is_id(to) => (run, path, false),
        (Some(_), Some(_)) => bail!(
            "both {source:?} and {destination:?} are RUN:PATH; exactly one must be, so start a local path with ./"
        ),
        (None, None) => bail!("neither {source:?} nor {destination:?} is RUN:PATH; exactly one must be"),
    };
    let location = Location {
        run_id: run_lookup::whole_id(client, run.into()).await?,
        path: if path.is_empty() { "." } else { path }.into(),
        user: user.unwrap_or_default(),
    };
    if is_upload {
        return upload(client, &source, location).await.map(|()| 0);
    }
    let info = stat(client, &location).await?;
    // A local folder named `~` would be dangerous to remove in a shell.
    let is_home = location.path.trim_end_matches('/') == "~";
    let name = if is_home { Some("home") } else { name_in_folder(&location.path) };
    download(client, &location, info, name, &destination, max_size).await
}

/// Splits `RUN:PATH`. As in Docker, an argument is a local path if it starts with a dot, or has a slash before
/// its first colon.
fn split_run_path(argument: &str) -> Option<(&str, &str)> {
    argument.split_once(':').filter(|(run, _)| !run.is_empty() && !run.starts_with('.') && !run.contains('/'))
}

fn is_id(run: &str) -> bool {
    RunId::parse(run).is_some()
}

/// Returns the name that `source` gets inside a destination folder, or `None` if it has no name of its own,
/// as with `FOLDER/.`. The name always comes from the user's argument, and never from the untrusted Run.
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
    let bar = progress::bar(metadata.is_file().then_some(metadata.len()))?;
    let counter = bar.clone();
    let (sent, producer) = if metadata.is_dir() {
        use upload_archive_request::Part;
        let (content, producer) = stream_from_writer(move |out| {
            let mut packer = Packer::new(counter.wrap_write(out));
            packer.add_root(&path)?;
            packer
                .pack(&path, report_skipped)
                .map_err(|PackError(name, error)| io::Error::new(error.kind(), format!("{name:?}: {error}")))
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
        // As with `cp`, an existing file keeps its mode, and a new file gets the source's mode.
        let mode = stat(client, &to).await.is_err().then_some((metadata.mode() & 0o777) as i32);
        let has_holes = |file: File| data_extents(&file, metadata.len()).is_some();
        let is_sparse = metadata.is_file() && File::open(&path).is_ok_and(has_holes);
        let (content, producer) = stream_from_writer(move |out| {
            io::copy(&mut File::open(path)?, &mut counter.wrap_write(out)).map(drop)
        });
        let start = Start { location: Some(to), mode };
        let start = if is_sparse { Part::SparseStart(start) } else { Part::Start(start) };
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
    bar.finish_and_clear();
    finish_upload(sent, producer, Path::new(source)).await
}

fn report_skipped(name: &Path) {
    super::print_notice(&format!("skipped {name:?}, which is not a file, a folder or a link"));
}
