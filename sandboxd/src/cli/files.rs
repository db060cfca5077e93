//! `sandboxd rename` and `watch`, which work on the files within a Run. `copy` has `sandboxd cp`.
//!
//! The doc comments on the clap fields are the `--help` text.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use sandboxd_proto::v1;
use serde_json::json;

use super::client::Client;
use super::copy::to_api_path;
use super::{json, print_line, print_notice};
use sandboxd_model::Escaped;

#[derive(Args)]
struct LocationArgs {
    /// The user in the Run whose permissions apply [default: the Run's user]
    #[arg(short, long)]
    user: Option<String>,
    /// The Run's name, its id, or the start of its id
    run: String,
    /// A path in the Run, which is absolute or relative to its working directory
    path: OsString,
}

#[derive(Args)]
pub struct RenameArgs {
    #[command(flatten)]
    location: LocationArgs,
    /// The new path, including the name
    new_path: OsString,
}

#[derive(Args)]
pub struct WatchArgs {
    /// Also watch the folders beneath PATH, including those that are created later
    #[arg(short, long)]
    recursive: bool,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    location: LocationArgs,
}

impl From<LocationArgs> for v1::Location {
    fn from(LocationArgs { user, run, path }: LocationArgs) -> Self {
        Self {
            run_id: run,
            path: to_api_path(&path),
            user: user.unwrap_or_default(),
            root_permissions: false,
        }
    }
}

pub async fn rename(client: &Client, RenameArgs { location, new_path }: RenameArgs) -> Result<()> {
    let request = v1::RenameFileRequest { location: Some(location.into()), new_path: to_api_path(&new_path) };
    Ok(client.files().rename_file(request).await.map(drop)?)
}

/// Prints the changes in a folder. It does not reconnect after an outage, because changes would be missing.
pub async fn watch(client: &Client, args: WatchArgs) -> Result<()> {
    let location = v1::Location::from(args.location);
    let path = location.path.clone();
    let request = v1::WatchDirectoryRequest { location: Some(location), recursive: args.recursive };
    let mut stream = client.files().watch_directory(request).await?.into_inner();
    // The first message has no events, and says that the watch has begun.
    stream.message().await?;
    print_notice(&format!("watching {path}"));
    while let Some(response) = stream.message().await? {
        for event in response.events {
            let kind = json::enum_name(event.r#type().as_str_name(), "FILE_EVENT_TYPE_");
            match args.json {
                true => print_line(json!({"type": kind, "path": event.path}))?,
                false => print_line(format_args!("{kind} {}", Escaped(&event.path)))?,
            }
        }
    }
    print_notice(&format!("{path} has been removed or moved"));
    Ok(())
}
