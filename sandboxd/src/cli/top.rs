//! `sandboxd top`: shows the live Runs with their usage and caps, sorted by CPU usage.
//!
//! It samples every Run once a second, and computes CPU usage from the difference between two samples. The
//! doc comments on the clap fields are the `--help` text.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_proto::v1;
use tonic::Code;

use super::client::Client;
use super::{json, print_line, run_lookup, runs, stdio, table, terminal};
use sandboxd_model::units::format_size;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_REQUESTS: usize = 16;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct TopArgs {
    /// Print one table and exit. This is the default if stdout is not a terminal
    #[arg(long, visible_alias = "no-stream")]
    once: bool,
    /// Print one JSON object for each Run, and exit
    #[arg(long)]
    json: bool,
    /// Each Run's name, its id, or the start of its id [default: every live Run]
    #[arg(value_name = "RUN")]
    runs: Vec<String>,
}

/// A Run's usage, and the time at which it was read.
struct Sample {
    run: v1::Run,
    time: Instant,
}

pub async fn show(client: &Client, args: TopArgs) -> Result<()> {
    let is_live = !args.once && !args.json && io::stdout().is_terminal();
    let mut chosen = Vec::new();
    for reference in &args.runs {
        chosen.push(run_lookup::find(client, reference).await?);
    }
    let mut earlier = sample_runs(client, &chosen).await?;
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        let later = sample_runs(client, &chosen).await?;
        let mut rows =
            Vec::from_iter(later.values().map(|now| (cpus_used(earlier.get(&now.run.id), now), &now.run)));
        rows.sort_by(|(cpus, run), (other_cpus, other)| {
            other_cpus.total_cmp(cpus).then(run.id.cmp(&other.id))
        });
        if args.json {
            return Ok(rows.into_iter().map(|(cpus, run)| json_row(cpus, run)).try_for_each(print_line)?);
        } else if is_live {
            rows.truncate((terminal::size().rows as usize).saturating_sub(2));
            stdio::write_stdout(CLEAR_SCREEN.as_bytes())?;
        }
        let heading = [
            "RUN",
            "TENANT",
            "CPUS",
            "MEMORY",
            "DISK",
            "PIDS",
            "CONNECTIONS",
            "OOM KILLS",
            "TIME LEFT",
            "NAME",
        ];
        table::print(heading, rows.into_iter().map(|(cpus, run)| table_row(cpus, run)))?;
        if !is_live {
            return Ok(());
        }
        earlier = later;
    }
}

/// Returns a sample of each chosen Run, or of each live Run if none is chosen, by Run id. A Run that
/// disappears meanwhile is skipped.
async fn sample_runs(client: &Client, chosen: &[v1::Run]) -> Result<HashMap<String, Sample>> {
    let sample =
        async |listed: v1::Run| match client.runs().get_run(v1::GetRunRequest { run_id: listed.id }).await {
            Ok(found) => {
                Ok(found.into_inner().run.map(|run| (run.id.clone(), Sample { run, time: Instant::now() })))
            }
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) => Err(status),
        };
    let listed = if chosen.is_empty() {
        runs::list_all(client, v1::ListRunsRequest::default()).await?
    } else {
        chosen.to_vec()
    };
    let samples: Vec<_> =
        stream::iter(listed).map(sample).buffer_unordered(MAX_CONCURRENT_REQUESTS).try_collect().await?;
    Ok(samples.into_iter().flatten().collect())
}

/// Returns the average number of CPUs used between two samples, or 0 if there is no earlier sample.
fn cpus_used(earlier: Option<&Sample>, later: &Sample) -> f64 {
    let cpu_time = |sample: &Sample| Duration::try_from(sample.run.usage.as_ref()?.cpu_time?).ok();
    let rate = |earlier: &Sample| {
        Some(cpu_time(later)?.checked_sub(cpu_time(earlier)?)?.div_duration_f64(later.time - earlier.time))
    };
    earlier.and_then(rate).unwrap_or_default()
}

fn json_row(cpus: f64, run: &v1::Run) -> serde_json::Value {
    let mut object = json::run(run);
    object["cpus_used"] = cpus.into();
    object
}

fn table_row(cpus: f64, run: &v1::Run) -> [String; 10] {
    let (caps, used) = (run.caps.unwrap_or_default(), run.usage.clone().unwrap_or_default());
    let size = |used: i64, cap: i64| format!("{} / {}", table::size(used), format_size(cap as u64));
    [
        run.id.clone(),
        if run.tenant == run.owner {
            table::caller_name(&run.owner, &run.owner_login)
        } else {
            run.tenant.clone()
        },
        if run.state() == v1::RunState::Paused {
            "paused".into()
        } else {
            format!("{cpus:.2} / {}", caps.cpus())
        },
        size(used.memory_bytes, caps.memory_bytes()),
        size(used.disk_bytes, caps.disk_bytes()),
        format!("{} / {}", used.pids, caps.pids()),
        format!("{} / {}", used.connections, run.egress.as_ref().map_or(0, v1::Egress::max_connections)),
        used.oom_kills.to_string(),
        table::time_left(run.expire_time),
        table::or_dash(&run.name),
    ]
}
