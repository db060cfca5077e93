//! `sandboxd image` and its short forms `images`, `pull` and `build`. The work of `image build` is in
//! `build`, and that of `image export` in `image_export`.
//!
//! These commands start a private daemon if no daemon is running, except `image commit`, which needs a Run.
//! The doc comments on the clap variants and fields are the `--help` text.

use std::fs::File;
use std::future::ready;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand, ValueHint};
use futures_util::{StreamExt, stream};
use sandboxd_proto::v1::{self, import_image_request};

use super::build::{BuildArgs, build};
use super::client::Client;
use super::flags::ListingFlags;
use super::image_export::export;
use super::private_daemon::PrivateDaemonFlags;
use super::requests::{all_pages, remove_each};
use super::upload_stream::{finish_upload, stream_from_writer};
use super::{json, print_line, print_notice, progress, run_lookup, table};

#[derive(Args)]
pub struct ImageArgs {
    #[command(subcommand)]
    pub command: ImageCommand,
    #[command(flatten)]
    pub daemon: PrivateDaemonFlags,
}

#[derive(Args)]
pub struct PullArgs {
    /// The image reference, such as debian:13 or example.com/team/tools@sha256:HEX
    name: String,
    /// Log in to the registry as this user [default: the login in the operator's config]
    #[arg(short, long, requires = "password_stdin")]
    username: Option<String>,
    /// Read the registry password from stdin
    #[arg(long, requires = "username")]
    password_stdin: bool,
}

// The flag with which an admin selects one of a tenant's own images.
#[derive(Args)]
pub struct TenantFlag {
    /// As an admin, use this tenant's image of that name instead of the shared one
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    tenant: Option<String>,
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Download or update an image from a registry, and print its name and digest
    Pull(PullArgs),
    /// Import a `docker save` archive, an OCI layout or a root filesystem as an image
    Import {
        /// A tar file (uncompressed, gzip or zstd), a folder, or - for stdin
        #[arg(value_hint = ValueHint::AnyPath)]
        path: PathBuf,
        /// The name to give the image. If the archive contains several images, the one with this name or tag
        /// is imported
        name: String,
    },
    /// Build an image from a Dockerfile, and print its name and digest
    ///
    /// Each RUN step is a call in a new Run, which has no network unless you or the profile allow a host.
    /// Progress and the steps' output go to stderr.
    Build(Box<BuildArgs>),
    /// Save a Run's files as an image, and print its name and digest
    ///
    /// The image has the config of the Run's image, and nothing from the Run's mounts. The Run continues.
    Commit {
        /// The Run's name, its id, or the start of its id
        run: String,
        /// The name to give the image
        name: String,
    },
    /// Write an image as an OCI archive, which `image import`, skopeo and podman can read
    Export {
        /// The image's name
        name: String,
        /// The tar file to write, or - for stdout. An existing file is replaced once the export is complete
        #[arg(value_hint = ValueHint::FilePath)]
        path: PathBuf,
        #[command(flatten)]
        owner: TenantFlag,
    },
    /// List the stored images
    Ls(ListingFlags),
    /// Print an image as JSON
    Inspect {
        /// The image's name
        name: String,
        #[command(flatten)]
        owner: TenantFlag,
    },
    /// Remove images that no Run, pool or snapshot uses
    Rm {
        /// The names of the images
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        owner: TenantFlag,
    },
    /// Remove every pulled image that no Run, pool or snapshot uses, and the cached steps of builds
    Prune {
        /// Also remove the unused images that were imported, built or committed
        #[arg(short, long)]
        all: bool,
    },
}

pub async fn dispatch(command: ImageCommand, daemon: PrivateDaemonFlags) -> Result<i32> {
    if matches!(command, ImageCommand::Commit { .. }) {
        Client::connect().await?;
    }
    let mut removal_status = 0;
    let work = async |client: &Client| match command {
        ImageCommand::Pull(PullArgs { name, username, password_stdin }) => {
            let read = || tokio::task::spawn_blocking(|| io::read_to_string(io::stdin()));
            let password =
                if password_stdin { read().await?.context("read the password")? } else { String::new() };
            print_pinned_name(
                &pull(
                    client,
                    v1::PullImageRequest { name, username: username.unwrap_or_default(), password },
                )
                .await?,
            )
        }
        ImageCommand::Import { path, name } => import(client, path, name).await,
        ImageCommand::Build(args) => build(client, *args).await?.as_ref().map_or(Ok(()), print_pinned_name),
        ImageCommand::Commit { run, name } => {
            let request = v1::CommitImageRequest { run_id: run_lookup::whole_id(client, run).await?, name };
            print_pinned_name(
                &client.images().commit_image(request).await?.into_inner().image.unwrap_or_default(),
            )
        }
        ImageCommand::Export { name, path, owner } => {
            export(client, v1::ExportImageRequest { name, tenant: owner.tenant.unwrap_or_default() }, &path)
                .await
        }
        ImageCommand::Ls(flags) => list(client, flags).await,
        ImageCommand::Inspect { name, owner } => {
            let response = client
                .images()
                .get_image(v1::GetImageRequest {
                    name,
                    tenant: owner.tenant.unwrap_or_default(),
                    ..Default::default()
                })
                .await?
                .into_inner();
            Ok(print_line(format_args!("{:#}", json::image(&response.image.unwrap_or_default())))?)
        }
        ImageCommand::Rm { names, owner } => {
            let request =
                |name| v1::DeleteImageRequest { name, tenant: owner.tenant.clone().unwrap_or_default() };
            let remove = async |name| client.images().delete_image(request(name)).await;
            removal_status = remove_each(names, remove).await;
            Ok(())
        }
        ImageCommand::Prune { all } => {
            let pruned =
                client.images().prune_images(v1::PruneImagesRequest { imported: all }).await?.into_inner();
            pruned.names.iter().try_for_each(print_line)?;
            print_notice(&format!("freed {}", table::size(pruned.freed_bytes)));
            Ok(())
        }
    };
    Ok(daemon.run_until_interrupted(work).await?.max(removal_status))
}

pub async fn pull(client: &Client, request: v1::PullImageRequest) -> Result<v1::Image> {
    let (mut reports, bar) =
        (client.images().pull_image(request).await?.into_inner(), progress::bar(Some(0))?);
    while let Some(report) = reports.message().await? {
        if let Some(image) = report.image {
            bar.finish_and_clear();
            return Ok(image);
        } else if report.total_bytes > 0 {
            bar.set_length(report.total_bytes as u64);
            bar.set_position(report.done_bytes as u64);
        }
    }
    bail!("the daemon ended the pull with no image")
}

async fn import(client: &Client, path: PathBuf, name: String) -> Result<()> {
    use import_image_request::{Part, Start};
    let source = path.clone();
    let metadata = (path != Path::new("-"))
        .then(|| path.metadata())
        .transpose()
        .with_context(|| format!("read {}", path.display()))?;
    let bar = progress::bar(
        metadata.as_ref().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len()),
    )?;
    let counter = bar.clone();
    let (content, producer) = stream_from_writer(move |out| match (metadata, &mut counter.wrap_write(out)) {
        (None, out) => io::copy(&mut io::stdin(), out).map(drop),
        (Some(metadata), out) if metadata.is_dir() => pack(&path, out),
        (_, out) => io::copy(&mut File::open(path)?, out).map(drop),
    });
    let parts = stream::once(ready(Part::Start(Start { name })))
        .chain(content.map(|data| data.map_or(Part::Finish(v1::Finish {}), Part::Data)));
    let sent =
        client.images().import_image(parts.map(|part| v1::ImportImageRequest { part: Some(part) })).await;
    bar.finish_and_clear();
    print_pinned_name(&finish_upload(sent, producer, &source).await?.into_inner().image.unwrap_or_default())
}

/// Writes `folder` to `out` as a tar archive. This runs GNU tar, because the `tar` crate would lose hard
/// links and extended attributes.
fn pack(folder: &Path, out: &mut impl Write) -> io::Result<()> {
    let mut tar = Command::new("tar")
        .args(["--create", "--file=-", "--format=posix", "--numeric-owner", "--one-file-system"])
        .args(["--xattrs", "--xattrs-include=*", "."])
        .current_dir(folder)
        .env_remove("TAR_OPTIONS")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| io::Error::other(format!("run tar: {error}")))?;
    let copied = tar.stdout.take().map(|mut archive| io::copy(&mut archive, out)).transpose();
    let status = tar.wait()?;
    copied.and_then(|_| if status.success() { Ok(()) } else { Err(io::Error::other("tar has failed")) })
}

fn print_pinned_name(image: &v1::Image) -> Result<()> {
    Ok(print_line(pinned_name(image))?)
}

/// Returns `NAME@DIGEST`, which identifies this exact version of the image.
pub fn pinned_name(image: &v1::Image) -> String {
    format!("{}@{}", image.name.split('@').next().unwrap_or_default(), image.digest)
}

pub async fn list_all(client: &Client) -> Result<Vec<v1::Image>> {
    all_pages(async |page_token| {
        let page = client
            .images()
            .list_images(v1::ListImagesRequest { page_size: 1000, page_token })
            .await?
            .into_inner();
        Ok((page.images, page.next_page_token))
    })
    .await
}

async fn list(client: &Client, flags: ListingFlags) -> Result<()> {
    let images = list_all(client).await?;
    if flags.json {
        return Ok(images.iter().map(json::image).try_for_each(print_line)?);
    } else if flags.quiet {
        return Ok(images.iter().try_for_each(|image| print_line(&image.name))?);
    } else if images.is_empty() && io::stderr().is_terminal() {
        print_notice("note: only stored images are listed; the image \"host\" is built in");
    }
    let has_tenants = images.iter().any(|image| !image.tenant.is_empty());
    let row = |image: v1::Image| {
        let time = image.create_time.and_then(|time| SystemTime::try_from(time).ok());
        let time = time.map(|time| humantime::format_rfc3339_seconds(time).to_string());
        [
            image.name,
            image.digest.chars().take("sha256:".len() + 12).collect(),
            table::size(image.size_bytes),
            image.users.to_string(),
            format!("{} {}", if image.pulled { "pulled" } else { "local" }, time.unwrap_or_default()),
            if has_tenants { table::or_dash(&image.tenant) } else { String::new() },
        ]
    };
    // The last column stays empty on a host where all names are shared.
    let heading = ["IMAGE", "DIGEST", "SIZE", "USED BY", "ADDED", if has_tenants { "TENANT" } else { "" }];
    Ok(table::print(heading, images.into_iter().map(row))?)
}
