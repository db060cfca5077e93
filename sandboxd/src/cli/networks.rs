//! `sandboxd network`. A private network is nothing but its members, so the listing is made from that of
//! Runs.
//!
//! The doc comments on the clap variants are the `--help` text.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Subcommand;
use sandboxd_proto::v1;
use serde_json::{Value, json};

use super::client::Client;
use super::flags::ListingFlags;
use super::{print_line, runs, table};

#[derive(Subcommand)]
pub enum NetworkCommand {
    /// List private networks and their members
    Ls(ListingFlags),
}

type Member<'a> = (&'a v1::Run, &'a v1::NetworkMembership);

pub async fn dispatch(client: &Client, NetworkCommand::Ls(flags): NetworkCommand) -> Result<()> {
    let runs = runs::list_all(client, Default::default()).await?;
    // An admin also sees other owners' networks, which may have the same names.
    let mut networks = BTreeMap::<_, Vec<Member>>::new();
    for run in &runs {
        for membership in &run.networks {
            networks.entry((&membership.name, &run.owner)).or_default().push((run, membership));
        }
    }
    if flags.quiet {
        networks.keys().try_for_each(|(name, _)| print_line(name))?;
    } else if flags.json {
        for ((name, owner), members) in &networks {
            let members: Value = members.iter().map(member_as_json).collect();
            print_line(json!({"name": name, "owner": owner, "members": members}))?;
        }
    } else {
        let heading = ["NETWORK", "OWNER", "RUN", "NAME", "ADDRESS", "ALIASES"];
        table::print(heading, networks.values().flatten().map(table_row))?;
    }
    Ok(())
}

fn member_as_json((run, membership): &Member) -> Value {
    json!({
        "id": run.id,
        "name": run.name,
        "hostname": run.hostname,
        "address": membership.address,
        "aliases": membership.aliases,
    })
}

fn table_row((run, membership): &Member) -> [String; 6] {
    [
        membership.name.clone(),
        table::caller_name(&run.owner, &run.owner_login),
        run.id.clone(),
        table::or_dash(&run.name),
        membership.address.clone(),
        table::or_dash(&membership.aliases.join(",")),
    ]
}
