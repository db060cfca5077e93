//! The commands that manage Runs: `sandboxd create`, `ls`, `calls`, `inspect`, `update`, `pause`, `resume`
//! and `rm`.
//!
//! Other commands reuse the functions here that list Runs and calls. The doc comments on the clap fields are
//! the `--help` text.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;
use sandboxd_proto::v1;
use tonic::{Code, Status};

use super::client::Client;
use super::egress::{self, DestinationFlags};
use super::errors::{is_interruption, with_flag};
use super::flags::{ContextFlags, PublishFlags, RequestFlags, RunFlags, parse_pair, to_proto_duration};
use super::fleet;
use super::lifecycle::{create_run, destroy_run};
use super::requests::{all_pages, remove_each, retry};
use super::{background, json, ports, print_line, print_notice, renamed_files, run_lookup, table};
use sandboxd_model::RunId;
use sandboxd_model::units::{format_size, parse_duration};

/// How much of a command the table of calls shows.
const MAX_COMMAND_CHARS: usize = 60;

#[derive(Args)]
pub struct CreateArgs {
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    ports: PublishFlags,
    /// Accepted as in Docker, and changes nothing. A Run has no main command, and its disk is always deleted
    /// when it ends
    #[arg(long)]
    rm: bool,
    #[command(flatten)]
    request_flags: RequestFlags,
    #[command(flatten, next_help_heading = "Defaults for the Run's calls")]
    context: ContextFlags,
}

#[derive(Args)]
pub struct ListArgs {
    /// Print only the Run ids
    #[arg(short, long)]
    quiet: bool,
    /// Print one JSON object per line
    #[arg(long, conflicts_with = "quiet")]
    json: bool,
    /// Also list the Runs that expired or were lost in the last 24 hours
    #[arg(short, long)]
    all: bool,
    /// List only the Runs that have this label; repeatable
    #[arg(long, value_name = "K=V", value_parser = parse_pair)]
    label: Vec<(String, String)>,
}

#[derive(Args)]
pub struct CallsArgs {
    /// List only the calls that have not ended
    #[arg(long)]
    running: bool,
    /// Print one JSON object per line, with the whole command
    #[arg(long)]
    json: bool,
    /// The Run's name, its id, or the start of its id
    run: String,
}

#[derive(Args)]
pub struct UpdateArgs {
    /// The Run's name, its id, or the start of its id
    run: String,
    /// Set the Run's deadline to this long from now, such as 10m. If the deadline is stopped, the time counts
    /// from `resume`
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    ttl: Option<Duration>,
    #[command(flatten)]
    add: DestinationFlags,
    /// Remove an egress rule, and close the connections that are no longer allowed; repeatable
    #[arg(long, value_name = "HOST[:PORT]")]
    revoke: Vec<String>,
    /// Remove a host port; repeatable
    #[arg(long, value_name = "PORT")]
    revoke_host_port: Vec<i32>,
    /// Remove all existing egress rules and host ports. Any `--allow` or `--host-port` on the same command
    /// line still applies
    #[arg(long)]
    revoke_all: bool,
    /// Update a secret that you gave as `--secret NAME@HOST` to the current value of your environment
    /// variable NAME; repeatable
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
}

pub async fn create(client: &Client, args: CreateArgs) -> Result<()> {
    args.context.print_notes();
    let (idempotency_key, dry_run) = (args.request_flags.key.unwrap_or_default(), args.request_flags.dry_run);
    let request =
        v1::CreateRunRequest { idempotency_key, dry_run, ..args.run.into_request(args.context.into())? };
    // The ports come first, so that no Run is created if one of them is taken.
    let ports = ports::bind(&args.ports.publish)?;
    let run = create_run(client, request).await?.run.unwrap_or_default();
    match run.state() {
        _ if dry_run => print_notice("dry run: the Run would be created"),
        v1::RunState::Running | v1::RunState::Paused => {
            print_line(&run.id)?;
            background::publish(&run.id, ports)?;
        }
        _ => bail!("--key: it has created Run {}, which has ended; use a new key", run.id),
    }
    Ok(())
}

pub async fn list(client: &Client, args: ListArgs) -> Result<()> {
    let labels = args.label.into_iter().collect();
    let runs =
        list_all(client, v1::ListRunsRequest { labels, show_ended: args.all, ..Default::default() }).await?;
    if args.json {
        return Ok(runs.iter().map(json::run).try_for_each(print_line)?);
    } else if args.quiet {
        return Ok(runs.iter().try_for_each(|run| print_line(&run.id))?);
    }
    let heading =
        ["RUN", "STATE", "OWNER", "PROFILE", "CPUS", "MEMORY", "DISK", "TIME LEFT", "LABELS", "NAME"];
    Ok(table::print(heading, runs.iter().map(table_row))?)
}

pub async fn list_all(client: &Client, filter: v1::ListRunsRequest) -> Result<Vec<v1::Run>> {
    let mut runs = fleet::list_on_all_nodes(async |node, page_token| {
        let request = v1::ListRunsRequest { page_size: 1000, page_token, ..filter.clone() };
        let page = client.runs().list_runs(fleet::request_for(node, request)).await?.into_inner();
        Ok((page.runs, page.next_page_token))
    })
    .await?;
    runs.sort_by_key(|run| run.create_time.map(|time| (time.seconds, time.nanos)));
    Ok(runs)
}

fn table_row(run: &v1::Run) -> [String; 10] {
    let caps = run.caps.unwrap_or_default();
    let labels: Vec<_> = run.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    [
        run.id.clone(),
        json::enum_name(run.state().as_str_name(), "RUN_STATE_"),
        table::caller_name(&run.owner, &run.owner_login),
        run.profile.clone(),
        caps.cpus().to_string(),
        format_size(caps.memory_bytes() as u64),
        format_size(caps.disk_bytes() as u64),
        table::time_left(run.expire_time.filter(|_| run.end_time.is_none())),
        labels.join(","),
        table::or_dash(&run.name),
    ]
}

pub async fn inspect(client: &Client, run: String) -> Result<()> {
    let run = run_lookup::find(client, &run).await?;
    let mut object = json::run(&run);
    object["calls"] = list_calls(client, &run.id, false).await?.iter().map(json::call).collect();
    Ok(print_line(format_args!("{object:#}"))?)
}

pub async fn print_calls(client: &Client, args: CallsArgs) -> Result<()> {
    let calls = list_calls(client, &run_lookup::whole_id(client, args.run).await?, args.running).await?;
    if args.json {
        return Ok(calls.iter().map(json::call).try_for_each(print_line)?);
    }
    let row = |call: v1::Call| {
        let state = match &call.result {
            None => "running".into(),
            Some(result) => json::enum_name(result.ending().as_str_name(), "ENDING_"),
        };
        let [pid, exit_code] =
            [Some(call.pid).filter(|pid| *pid != 0), call.result.and_then(|result| result.exit_code)]
                .map(|number| number.map_or("-".into(), |number| number.to_string()));
        let mut command = call.argv.join(" ");
        if let Some((end, _)) = command.char_indices().nth(MAX_COMMAND_CHARS) {
            command.replace_range(end.., "...");
        }
        [call.id, pid, state, exit_code, command]
    };
    Ok(table::print(["CALL", "PID", "STATE", "EXIT", "COMMAND"], calls.into_iter().map(row))?)
}

pub async fn pause(client: &Client, run_id: String, stop_deadline: bool) -> Result<()> {
    Ok(client.runs().pause_run(v1::PauseRunRequest { run_id, stop_deadline }).await.map(drop)?)
}

pub async fn resume(client: &Client, run_id: String) -> Result<()> {
    Ok(client.runs().resume_run(v1::ResumeRunRequest { run_id }).await.map(drop)?)
}

/// Returns a Run's calls, oldest first.
pub async fn list_calls(client: &Client, run_id: &str, running_only: bool) -> Result<Vec<v1::Call>> {
    all_pages(async |page_token| {
        let request =
            v1::ListCallsRequest { run_id: run_id.into(), page_size: 1000, page_token, running_only };
        let page = client.calls().list_calls(request).await?.into_inner();
        Ok((page.calls, page.next_page_token))
    })
    .await
}

pub async fn update(client: &Client, mut args: UpdateArgs) -> Result<()> {
    args.run = run_lookup::whole_id(client, args.run).await?;
    let unchanged = v1::UpdateEgressRequest { run_id: args.run.clone(), ..Default::default() };
    let change = v1::UpdateEgressRequest {
        run_id: args.run.clone(),
        remove_all: args.revoke_all,
        remove_rules: args.revoke,
        remove_host_ports: args.revoke_host_port,
        add_rules: args.add.allow,
        add_host_ports: args.add.host_port,
    };
    ensure!(
        change != unchanged || args.ttl.is_some() || !args.secret.is_empty(),
        "say what to change; `sandboxd update --help` lists the flags"
    );
    let values: Vec<_> =
        args.secret.iter().map(|name| egress::read_secret_value(name)).collect::<Result<_>>()?;
    if change != unchanged {
        client.runs().update_egress(change).await?;
    }
    for (name, value) in args.secret.into_iter().zip(values) {
        let request = v1::UpdateSecretRequest { run_id: args.run.clone(), name, value };
        let updated = client.runs().update_secret(request).await;
        updated.map_err(|status| with_flag(status, &["name", "value"], "--secret"))?;
    }
    if let Some(ttl) = args.ttl {
        client
            .runs()
            .extend_run(v1::ExtendRunRequest { run_id: args.run, ttl: Some(to_proto_duration(ttl)) })
            .await?;
    }
    Ok(())
}

/// Destroys Runs, and returns the exit status. With `force`, a Run that does not exist is not an error.
pub async fn remove(client: &Client, runs: Vec<String>, force: bool) -> i32 {
    let remove = async |run: String| match remove_one(client, &run).await {
        Err(status) if force && status.code() == Code::NotFound => Ok(()),
        outcome => outcome,
    };
    remove_each(runs, remove).await
}

async fn remove_one(client: &Client, reference: &str) -> Result<(), Status> {
    match retry(|| run_lookup::find(client, reference)).await {
        Ok(run) => destroy_run(client, &run.id).await.map(|()| renamed_files::report(&run)),
        Err(status) if status.code() == Code::NotFound || is_interruption(&status) => Err(status),
        // A rate limit can refuse the lookup, but nothing may keep an owner from destroying a Run.
        Err(_) if RunId::parse(reference).is_some() => destroy_run(client, reference).await,
        // This request is sent only once, because a retry could destroy a new Run that has taken the name.
        Err(_) => {
            client.runs().destroy_run(v1::DestroyRunRequest { run_id: reference.into() }).await.map(drop)
        }
    }
}
