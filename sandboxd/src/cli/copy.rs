//! `sandboxd cp`: copies files and folders into and out of a Run.
//!
//! This module decides the direction and implements uploads. `download` implements copying out of a Run.
//! The doc comments on the clap fields are the `--help` text.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::future::ready;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Args, ValueHint};
use futures_util::{StreamExt, stream};
use rustix::fs::{Mode, OFlags};
use sandboxd_archive::{PackError, Packer, data_extents, escape_path, unescape_path};
use sandboxd_proto::v1::{self, Finish, Location, upload_archive_request, write_file_request};

use super::client::Client;
use super::download::{download, is_stream, report_special_file};
use super::upload_stream::{finish_upload, stream_from_writer};
use super::{progress, run_lookup};
use sandboxd_model::RunId;
use sandboxd_model::units::parse_size;

/// The paths by which a shell passes a pipe or a redirection.
const DESCRIPTOR_PATHS: [&str; 5] = ["/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"];

#[derive(Args)]
pub struct CopyArgs {
    /// The user in the Run whose permissions apply to the copy [default: the Run's user]
    #[arg(short, long)]
    user: Option<String>,
    /// Access the Run's files with root's permissions. What an upload creates still belongs to the user
    #[arg(long)]
    root_permissions: bool,
    /// If SRC is a symlink, copy what it points to instead of the symlink
    #[arg(short = 'L', long)]
    follow_link: bool,
    /// The most data that a copy out of a Run may write. A hole in a sparse file counts as 1/16 of its length
    /// [default: the Run's disk cap plus 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// The source: a local path, or RUN:PATH. RUN is a Run's name, its id, or the start of its id. Start a
    /// local path with ./ if it has a colon
    #[arg(value_name = "SRC", value_hint = ValueHint::AnyPath)]
    source: OsString,
    /// The destination: RUN:PATH, or a local path
    #[arg(value_name = "DST", value_hint = ValueHint::AnyPath)]
    destination: OsString,
}

/// Runs `sandboxd cp`, and returns the exit status.
pub async fn copy(
    client: &Client,
    CopyArgs { user, root_permissions, follow_link, max_size, source, destination }: CopyArgs,
) -> Result<i32> {
    if source == "-" || destination == "-" {
        let command = if source == "-" { "-i RUN -- tar -xf - -C FOLDER" } else { "RUN -- tar -cf - PATH" };
        bail!(
            "`cp` does not take `-` for a tar stream; use `sandboxd exec {command}`, or write ./- for a file"
        );
    }
    let (run, path, is_upload) = match (split_run_path(&source), split_run_path(&destination)) {
        (None, Some((run, path))) => (run, path, true),
        (Some((run, path)), None) => (run, path, false),
        // Beside a whole id, a word with a colon is taken as a local path.
        (Some((from, _)), Some((run, path))) if is_id(&run) && !is_id(&from) => (run, path, true),
        (Some((run, path)), Some((to, _))) if is_id(&run) && !is_id(&to) => (run, path, false),
        (Some(_), Some(_)) => bail!(
            "both {source:?} and {destination:?} are RUN:PATH; exactly one must be, so start a local path with ./"
        ),
        (None, None) => bail!("neither {source:?} nor {destination:?} is RUN:PATH; exactly one must be"),
    };
    let location = Location {
        run_id: run_lookup::whole_id(client, run).await?,
        path: if path.is_empty() { ".".into() } else { path },
        user: user.unwrap_or_default(),
        root_permissions,
    };
    if is_upload {
        return upload(client, source.into(), location, follow_link).await.map(|()| 0);
    }
    let destination = Path::new(&destination);
    let is_home = location.path.trim_end_matches('/') == "~";
    // A pipe, a device or a descriptor can take only a file's content.
    let follow_link = follow_link || is_home || is_stream(destination) || is_descriptor(destination);
    let info = stat(client, &location, follow_link).await?;
    if follow_link && info.r#type() == v1::FileType::Symlink {
        bail!("the Run reports that {:?} is still a symlink after following it", location.path);
    }
    // A local folder named `~` would be dangerous to remove in a shell.
    let name = if is_home { Some("home") } else { name_in_folder(&location.path) };
    download(client, &location, info, name.map(unescape_path), destination, max_size).await
}

/// Splits `RUN:PATH`. As in Docker, an argument is a local path if it starts with a dot, or has a slash
/// before its first colon.
fn split_run_path(argument: &OsStr) -> Option<(String, String)> {
    let argument = to_api_path(argument);
    let (run, path) = argument.split_once(':')?;
    (!run.is_empty() && !run.starts_with('.') && !run.contains('/')).then(|| (run.into(), path.into()))
}

/// Converts a path on the command line to the text by which the API names it.
pub fn to_api_path(argument: &OsStr) -> String {
    // A name that is valid text may come from a listing, and is then escaped already.
    let to_text =
        |name| str::from_utf8(name).map_or_else(|_| escape_path(OsStr::from_bytes(name)), String::from);
    argument.as_bytes().split(|byte| *byte == b'/').map(to_text).collect::<Vec<_>>().join("/")
}

/// Returns whether `path` names an open descriptor. Such a path is a symlink, but stands for its file.
fn is_descriptor(path: &Path) -> bool {
    DESCRIPTOR_PATHS.iter().any(|prefix| path.starts_with(prefix))
}

fn is_id(run: &str) -> bool {
    RunId::parse(run).is_some()
}

/// Returns the name that `source` gets inside a destination folder, or `None` if it has no name of its own,
/// as with `FOLDER/.`. The name always comes from the user's argument, and never from the untrusted Run.
fn name_in_folder(source: &str) -> Option<&str> {
    source.trim_end_matches('/').rsplit('/').next().filter(|name| !["", ".", ".."].contains(name))
}

async fn stat(
    client: &Client,
    location: &Location,
    follow_symlink: bool,
) -> Result<v1::FileInfo, tonic::Status> {
    let request = v1::StatFileRequest { location: Some(location.clone()), follow_symlink };
    Ok(client.files().stat_file(request).await?.into_inner().info.unwrap_or_default())
}

async fn upload(client: &Client, source: PathBuf, mut to: Location, follow_link: bool) -> Result<()> {
    let follow_link = follow_link || is_descriptor(&source);
    // The kernel follows a symlink anyway if the path ends with `/` or `/.`.
    let metadata = if follow_link { fs::metadata(&source) } else { fs::symlink_metadata(&source) };
    let metadata = metadata.with_context(|| format!("read {}", source.display()))?;
    let is_pipe = metadata.file_type().is_fifo();
    if is_pipe && !is_descriptor(&source) {
        bail!(
            "{source:?} is a named pipe, which may never get a writer; to copy its data, use \
             `cat PIPE | sandboxd cp /dev/stdin RUN:FILE`"
        );
    }
    let is_folder = stat(client, &to, true).await.is_ok_and(|info| info.r#type() == v1::FileType::Directory);
    if let Some(name) = name_in_folder(&escape_path(&source))
        .filter(|_| is_folder || (to.path.ends_with('/') && !metadata.is_dir()))
    {
        to.path = format!("{}/{name}", to.path.trim_end_matches('/'));
    }

    let path = source.clone();
    let bar = progress::bar(metadata.is_file().then_some(metadata.len()))?;
    let counter = bar.clone();
    let (sent, producer) = if metadata.is_dir() || metadata.is_symlink() {
        use upload_archive_request::Part;
        // A symlink is sent as an archive with one entry, which is unpacked in the destination's folder.
        let link_name = metadata.is_symlink().then(|| pop_name(&mut to.path));
        let (content, producer) = stream_from_writer(move |out| {
            let mut packer = Packer::new(counter.wrap_write(out));
            if let Some(name) = link_name {
                return packer.pack_symlink(&path, &name);
            }
            packer.add_root(&path)?;
            packer
                .pack(&path, report_special_file)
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
        let mode = stat(client, &to, true).await.is_err().then_some((metadata.mode() & 0o777) as i32);
        let has_holes = |file: File| data_extents(&file, metadata.len()).is_some();
        let is_sparse = metadata.is_file() && File::open(&path).is_ok_and(has_holes);
        let (content, producer) = stream_from_writer(move |out| {
            let mut file = if is_pipe { open_pipe(&path) } else { File::open(path) }?;
            io::copy(&mut file, &mut counter.wrap_write(out)).map(drop)
        });
        let modify_time = metadata.modified().ok().filter(|_| metadata.is_file()).map(Into::into);
        let start = Start { location: Some(to), mode, modify_time, ..Default::default() };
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
    finish_upload(sent, producer, &source).await
}

/// Opens a descriptor's pipe for reading. If it is a named pipe whose writer has already finished, a plain
/// `open` would wait for another writer.
fn open_pipe(path: &Path) -> io::Result<File> {
    let pipe = rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::fcntl_setfl(&pipe, OFlags::empty())?;
    Ok(pipe.into())
}

/// Removes the last name from a path in a Run, which leaves the path of its folder. Returns that name.
fn pop_name(path: &mut String) -> PathBuf {
    let name = path.split_off(path.rfind('/').map_or(0, |slash| slash + 1));
    if path.is_empty() {
        path.push('.');
    }
    unescape_path(&name).into()
}
