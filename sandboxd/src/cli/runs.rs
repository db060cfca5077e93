//! The commands that manage Runs: `sandboxd create`, `ls`, `inspect`, `update` and `rm`.
//!
//! Other commands reuse the helpers here to create and list Runs. `sandboxd run` is in the module `run`.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use sandboxd_proto::v1;

use super::args::{CreateArgs, ListArgs, UpdateArgs, to_proto_duration};
use super::client::{self, Client};
use super::{egress, images, json, print_line, print_notice, table};
use sandboxd_model::units::{format_duration, format_size};

/// How long `rm` keeps retrying if the connection to the daemon fails during a request.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn create(client: &Client, CreateArgs { run, request_flags, context }: CreateArgs) -> Result<()> {
    let (idempotency_key, dry_run) = (request_flags.key.unwrap_or_default(), request_flags.dry_run);
    let request = v1::CreateRunRequest {
        defaults: Some(context.into()),
        idempotency_key,
        dry_run,
        ..run.into_request()?
    };
    let run = create_run(client, request).await?.run.unwrap_or_default();
    match run.state() {
        _ if dry_run => print_notice("dry run: the Run would be created"),
        v1::RunState::Running | v1::RunState::Paused => print_line(run.id)?,
        _ => bail!("--key: it has created Run {}, which has ended; use a new key", run.id),
    }
    Ok(())
}

/// Creates a Run, shows a spinner while its image is pulled, and prints any caveats about its confinement.
pub async fn create_run(client: &Client, request: v1::CreateRunRequest) -> Result<v1::CreateRunResponse> {
    let created = images::with_pull_spinner(&request.image.clone(), client.runs().create_run(request))
        .await?
        .into_inner();
    let live =
        created.run.iter().filter(|run| [v1::RunState::Running, v1::RunState::Paused].contains(&run.state()));
    for caveat in live.flat_map(|run| &run.enforcement).flat_map(|enforcement| &enforcement.caveats) {
        print_notice(&format!("note: {caveat}"));
    }
    Ok(created)
}

pub async fn list(client: &Client, args: ListArgs) -> Result<()> {
    let labels = args.label.into_iter().collect();
    let runs =
        list_all(client, v1::ListRunsRequest { labels, show_ended: args.all, ..Default::default() }).await?;
    if args.quiet {
        return Ok(runs.iter().try_for_each(|run| print_line(&run.id))?);
    }
    let heading = ["RUN", "STATE", "OWNER", "PROFILE", "CPUS", "MEMORY", "DISK", "TIME LEFT", "LABELS"];
    Ok(table::print(heading, runs.iter().map(table_row))?)
}

pub async fn list_all(client: &Client, filter: v1::ListRunsRequest) -> Result<Vec<v1::Run>> {
    client::all_pages(async |page_token| {
        let request = v1::ListRunsRequest { page_size: 1000, page_token, ..filter.clone() };
        let page = client.runs().list_runs(request).await?.into_inner();
        Ok((page.runs, page.next_page_token))
    })
    .await
}

fn table_row(run: &v1::Run) -> [String; 9] {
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
        time_left(run.expire_time.filter(|_| run.end_time.is_none())),
        labels.join(","),
    ]
}

/// Formats the time remaining before `until`, or `-` if there is no such time or it has passed.
pub fn time_left(until: Option<prost_types::Timestamp>) -> String {
    let left = until.and_then(|time| SystemTime::try_from(time).ok()?.duration_since(SystemTime::now()).ok());
    left.map_or("-".into(), |left| format_duration(Duration::from_secs(left.as_secs())))
}

pub async fn inspect(client: &Client, run_id: String) -> Result<()> {
    let run = client.runs().get_run(v1::GetRunRequest { run_id }).await?.into_inner().run.unwrap_or_default();
    Ok(print_line(format_args!("{:#}", json::run(&run, &list_calls(client, &run.id).await?)))?)
}

/// Returns all of a Run's calls, oldest first.
pub async fn list_calls(client: &Client, run_id: &str) -> Result<Vec<v1::Call>> {
    client::all_pages(async |page_token| {
        let request = v1::ListCallsRequest { run_id: run_id.into(), page_size: 1000, page_token };
        let page = client.calls().list_calls(request).await?.into_inner();
        Ok((page.calls, page.next_page_token))
    })
    .await
}

pub async fn update(client: &Client, args: UpdateArgs) -> Result<()> {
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
        client
            .runs()
            .update_secret(v1::UpdateSecretRequest { run_id: args.run.clone(), name, value })
            .await?;
    }
    if let Some(ttl) = args.ttl {
        client
            .runs()
            .extend_run(v1::ExtendRunRequest { run_id: args.run, ttl: Some(to_proto_duration(ttl)) })
            .await?;
    }
    Ok(())
}

pub async fn remove(client: &Client, run_ids: Vec<String>) -> i32 {
    remove_each(run_ids, async |run_id| destroy(client, run_id).await).await
}

/// Destroys a Run, and retries if the daemon restarts meanwhile. On a retry, `RUN_NOT_FOUND` counts as
/// success, because the first request may already have destroyed the Run.
pub async fn destroy(client: &Client, run_id: String) -> Result<(), tonic::Status> {
    let (request, mut first_failure) = (v1::DestroyRunRequest { run_id }, None);
    loop {
        let Err(status) = client.runs().destroy_run(request.clone()).await else { return Ok(()) };
        match client::error_reason(&status).as_deref() {
            Some("RUN_NOT_FOUND") if first_failure.is_some() => return Ok(()),
            None if first_failure.get_or_insert_with(Instant::now).elapsed() < RECONNECT_TIMEOUT => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            _ => return Err(status),
        }
    }
}

/// Calls `remove` for each name, and continues after a failure. Returns the exit status, which is 1 if any
/// removal failed.
pub async fn remove_each<T>(
    names: Vec<String>,
    remove: impl AsyncFn(String) -> Result<T, tonic::Status>,
) -> i32 {
    let mut exit_status = 0;
    for name in names {
        if let Err(status) = remove(name).await {
            print_notice(&client::describe_status(&status));
            exit_status = 1;
        }
    }
    exit_status
}
