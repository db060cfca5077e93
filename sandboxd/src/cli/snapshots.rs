//! `sandboxd snapshot`: creates, lists and removes snapshots of Runs.
//!
//! The doc comments on the clap variants and fields are the `--help` text.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use sandboxd_proto::v1;
use tonic::{Code, Status};

use super::client::Client;
use super::flags::{ListingFlags, to_proto_duration};
use super::fleet;
use super::requests::remove_each;
use super::{json, print_line, table};
use sandboxd_model::units::parse_duration;

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save a snapshot of a live Run
    ///
    /// The Run continues afterwards. To make a copy of it, pass `--snapshot NAME` to `run` or `create`.
    Create {
        /// The Run's name, its id, or the start of its id
        run: String,
        /// The name to give the snapshot
        name: String,
        /// How long the snapshot is kept, such as 12h [default: set in the operator's config]
        #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
        ttl: Option<Duration>,
    },
    /// List snapshots
    Ls(ListingFlags),
    /// Remove snapshots. Runs that were created from them are not affected
    Rm {
        /// The names of the snapshots
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// The owner of the snapshots. Only an admin may name another owner [default: you]
        #[arg(long)]
        owner: Option<String>,
    },
}

pub async fn dispatch(client: &Client, command: SnapshotCommand) -> Result<i32> {
    match command {
        SnapshotCommand::Create { run, name, ttl } => {
            let request = v1::CreateSnapshotRequest { run_id: run, name, ttl: ttl.map(to_proto_duration) };
            print_line(
                client
                    .snapshots()
                    .create_snapshot(request)
                    .await?
                    .into_inner()
                    .snapshot
                    .unwrap_or_default()
                    .name,
            )?;
        }
        SnapshotCommand::Ls(flags) => list(client, flags).await?,
        SnapshotCommand::Rm { names, owner } => {
            let request = |name| v1::DeleteSnapshotRequest { name, owner: owner.clone().unwrap_or_default() };
            return Ok(remove_each(names, async |name| delete(client, request(name)).await).await);
        }
    }
    Ok(0)
}

/// Deletes a snapshot. In a fleet, the snapshot may be on any node. If the first request does not find it,
/// the proxy's response lists the nodes, and this function sends the request to each of them.
async fn delete(client: &Client, message: v1::DeleteSnapshotRequest) -> Result<(), Status> {
    let Err(mut refusal) = client.snapshots().delete_snapshot(message.clone()).await else { return Ok(()) };
    let mut is_deleted = false;
    for node in fleet::nodes_in(&refusal) {
        match client.snapshots().delete_snapshot(fleet::request_for(Some(node), message.clone())).await {
            Ok(_) => is_deleted = true,
            Err(status) if status.code() == Code::NotFound => refusal = status,
            Err(status) => return Err(status),
        }
    }
    is_deleted.then_some(()).ok_or(refusal)
}

pub async fn list_all(client: &Client) -> Result<Vec<v1::Snapshot>> {
    let mut snapshots = fleet::list_on_all_nodes(async |node, page_token| {
        let page = client
            .snapshots()
            .list_snapshots(fleet::request_for(
                node,
                v1::ListSnapshotsRequest { page_size: 1000, page_token },
            ))
            .await?
            .into_inner();
        Ok((page.snapshots, page.next_page_token))
    })
    .await?;
    snapshots.sort_by_cached_key(|snapshot| (snapshot.owner.clone(), snapshot.name.clone()));
    Ok(snapshots)
}

async fn list(client: &Client, flags: ListingFlags) -> Result<()> {
    let snapshots = list_all(client).await?;
    if flags.json {
        return Ok(snapshots.iter().map(json::snapshot).try_for_each(print_line)?);
    } else if flags.quiet {
        return Ok(snapshots.iter().try_for_each(|snapshot| print_line(&snapshot.name))?);
    }
    let row = |snapshot: v1::Snapshot| {
        let backend = json::enum_name(snapshot.backend().as_str_name(), "BACKEND_");
        let size = table::size(snapshot.size_bytes);
        let owner = table::caller_name(&snapshot.owner, &snapshot.owner_login);
        [snapshot.name, owner, backend, snapshot.image, size, table::time_left(snapshot.expire_time)]
    };
    Ok(table::print(
        ["SNAPSHOT", "OWNER", "BACKEND", "IMAGE", "SIZE", "TIME LEFT"],
        snapshots.into_iter().map(row),
    )?)
}
