//! `sandboxd mcp serve`: a stdio MCP server that gives a model one Run for as long as the client is
//! connected.
//!
//! This file creates the Run, holds it, keeps extending its deadline, and destroys it at the end. `tools`
//! declares the MCP tools, and `handlers` implements them through the daemon's API. `execute` runs one
//! command, `code` runs code, `text_files` edits text, and `paging` formats long results. `in_memory`
//! serves the same tools to `mcp gateway`. The doc comments on the clap fields are the `--help` text.

mod code;
mod execute;
mod handlers;
pub mod in_memory;
mod paging;
mod text_files;
mod tools;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Args;
use sandboxd_proto::v1;
use tonic::Status;

use self::handlers::ToolHandlers;
use crate::cli::client::Client;
use crate::cli::errors::{describe_status, error_reason};
use crate::cli::flags::{ContextFlags, RunFlags, to_proto_duration};
use crate::cli::hold::Hold;
use crate::cli::interrupts::Interrupts;
use crate::cli::lifecycle::{clean_up_run, create_run};
use crate::cli::private_daemon::PrivateDaemonFlags;
use crate::cli::requests::all_pages;
use crate::cli::{output_filter, print_notice};
use sandboxd_model::units::{KIB, MIB, parse_size};

/// The longest time between two extensions of the Run's deadline. A failed extension is how this process
/// learns that the Run has ended, so this also limits how long the server outlives its Run.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
/// How soon an extension is retried after a connection error.
const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    daemon: PrivateDaemonFlags,
    /// The most command output, file content or folder listing that one tool result contains, from 1K to 1M
    #[arg(long, value_name = "SIZE", value_parser = parse_page_size, default_value = "16K")]
    page_size: usize,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten, next_help_heading = "Defaults for the Run's calls")]
    context: ContextFlags,
}

pub fn parse_page_size(text: &str) -> Result<usize, String> {
    let size = Some(parse_size(text)?).filter(|size| (KIB..=MIB).contains(size));
    size.map(|size| size as usize).ok_or("give 1K to 1M".into())
}

pub async fn serve(ServeArgs { daemon, page_size, run, context }: ServeArgs) -> Result<i32> {
    // Catch signals from here on, so that they cannot end this process before it has destroyed its Run.
    let mut interrupts = Interrupts::catch()?;
    context.print_notes();
    let request = v1::CreateRunRequest { needs_hold: true, ..run.into_request(context.into())? };
    let serve = async |client: &Client| {
        let run = interrupts.wait_for(create_run(client, request)).await?.run.unwrap_or_default();
        let _hold = Hold::acquire(client, &run.id);
        let outcome = match interrupts.last_signal() {
            Some(signal) => Ok(128 + signal),
            None => tokio::select! {
                outcome = serve_tools(client, &run, page_size) => outcome.map(|()| 0),
                status = keep_alive(client, &run) => Err(status.into()),
                signal = interrupts.next() => Ok(128 + signal),
            },
        };
        clean_up_run(client, &run, &mut interrupts).await;
        outcome
    };
    Client::with_running_or_private_daemon(daemon.config.as_deref(), serve).await
}

/// Answers MCP requests on stdio until the client disconnects.
async fn serve_tools(client: &Client, run: &v1::Run, page_size: usize) -> Result<()> {
    let handlers = tool_handlers(client, run, page_size).await?;
    tools::serve(handlers, tokio::io::stdin(), output_filter::Stdout::default()).await
}

async fn tool_handlers(client: &Client, run: &v1::Run, page_size: usize) -> Result<ToolHandlers> {
    let profiles = all_pages(async |page_token| {
        let request = v1::ListProfilesRequest { page_size: 0, page_token };
        let page = client.host().list_profiles(request).await?.into_inner();
        Ok((page.profiles, page.next_page_token))
    });
    let profile = profiles.await?.into_iter().find(|profile| profile.name == run.profile);
    let profile = profile.context("the Run's profile has been removed")?;
    Ok(ToolHandlers::new(client.clone(), run.clone(), &profile, page_size).await)
}

/// Keeps extending the Run's deadline by its original ttl, so that the Run lasts as long as the client is
/// connected. Returns the daemon's error once the Run has ended.
async fn keep_alive(client: &Client, run: &v1::Run) -> Status {
    let [created, expires] = [run.create_time, run.expire_time].map(|time| SystemTime::try_from(time?).ok());
    let lifetime = created.zip(expires).and_then(|(created, expires)| expires.duration_since(created).ok());
    let ttl = Duration::from_secs(lifetime.unwrap_or_default().as_secs().max(1));
    let request = v1::ExtendRunRequest { run_id: run.id.clone(), ttl: Some(to_proto_duration(ttl)) };
    let interval = MAX_RENEWAL_INTERVAL.min(ttl / 3);
    let mut delay = interval;
    loop {
        tokio::time::sleep(delay).await;
        delay = interval;
        let Err(status) = client.runs().extend_run(request.clone()).await else { continue };
        match error_reason(&status).as_deref() {
            None => delay = RENEWAL_RETRY_DELAY.min(interval),
            Some("RUN_ENDED" | "RUN_NOT_FOUND") => return status,
            Some(_) => print_notice(&format!("cannot keep the Run alive: {}", describe_status(&status))),
        }
    }
}
