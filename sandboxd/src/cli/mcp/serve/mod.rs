//! `mcp serve`: one Run, for as long as an MCP client is connected. The comments on the flags are the text of `--help`.

mod page;
mod tools;
mod workbench;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Args;
use sandboxd_proto::v1;
use tonic::Status;

use self::workbench::Workbench;
use crate::cli::args::{ContextFlags, RunFlags, wire_duration};
use crate::cli::client::{self, Client, all_pages};
use crate::cli::interrupts::Interrupts;
use crate::cli::{complain, run, runs};
use crate::model::units::{KIB, MIB, parse_size};

/// It also bounds how long a client sees a server whose Run has gone.
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
/// How soon a deadline that could not be moved is tried again.
const RENEWAL_RETRY: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct ServeArgs {
    /// The config file of a private daemon, which is started if none is running
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How much of an output, a file or a listing one result holds, from 1K to 1M
    #[arg(long, value_name = "SIZE", value_parser = parse_page_size, default_value = "16K")]
    page_size: usize,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten, next_help_heading = "Its calls")]
    context: ContextFlags,
}

fn parse_page_size(text: &str) -> Result<usize, String> {
    let size = Some(parse_size(text)?).filter(|size| (KIB..=MIB).contains(size));
    size.map(|size| size as usize).ok_or("give 1K to 1M".into())
}

pub async fn serve(ServeArgs { config, page_size, run, context }: ServeArgs) -> Result<i32> {
    // From here on a signal cannot end this process before it has destroyed its Run.
    let mut interrupts = Interrupts::catch()?;
    let request = v1::CreateRunRequest { defaults: Some(context.into()), ..run.into_request()? };
    let serve = async |client: &Client| {
        let run = interrupts.bound(runs::create_run(client, request)).await?.run.unwrap_or_default();
        let outcome = match interrupts.last() {
            Some(signal) => Ok(128 + signal),
            None => tokio::select! {
                outcome = answer(client, &run, page_size) => outcome.map(|()| 0),
                gone = keep_alive(client, &run) => Err(gone.into()),
                signal = interrupts.next() => Ok(128 + signal),
            },
        };
        run::destroy(client, run.id, &mut interrupts).await;
        outcome
    };
    Client::with_any_daemon(config.as_deref(), serve).await
}

async fn answer(client: &Client, run: &v1::Run, page_size: usize) -> Result<()> {
    let profiles = all_pages(async |page_token| {
        let request = v1::ListProfilesRequest { page_size: 0, page_token };
        let page = client.host().list_profiles(request).await?.into_inner();
        Ok((page.profiles, page.next_page_token))
    });
    let profile = profiles.await?.into_iter().find(|profile| profile.name == run.profile);
    let profile = profile.context("the Run's profile has been removed")?;
    tools::serve_stdio(Workbench::new(client.clone(), run.clone(), &profile, page_size)).await
}

/// The ttl is a lease, which frees the Run if this process is killed. Returns once the Run has gone.
async fn keep_alive(client: &Client, run: &v1::Run) -> Status {
    let [created, expires] = [run.create_time, run.expire_time].map(|time| SystemTime::try_from(time?).ok());
    let lived = created.zip(expires).and_then(|(created, expires)| expires.duration_since(created).ok());
    let ttl = Duration::from_secs(lived.unwrap_or_default().as_secs().max(1));
    let request = v1::ExtendRunRequest { run_id: run.id.clone(), ttl: Some(wire_duration(ttl)) };
    let interval = LONGEST_INTERVAL.min(ttl / 3);
    let mut pause = interval;
    loop {
        tokio::time::sleep(pause).await;
        pause = interval;
        let Err(status) = client.runs().extend_run(request.clone()).await else { continue };
        match client::reason(&status).as_deref() {
            None => pause = RENEWAL_RETRY.min(interval),
            Some("RUN_ENDED" | "RUN_NOT_FOUND") => return status,
            Some(_) => complain(&format!("cannot keep the Run alive: {}", client::describe(&status))),
        }
    }
}
