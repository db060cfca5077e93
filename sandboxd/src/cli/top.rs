//! `sandboxd top`: shows the live Runs with their usage and caps, sorted by CPU usage.
//!
//! It samples every Run once a second, and computes CPU usage from the difference between two samples.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::HumanBytes;
use sandboxd_proto::v1;
use tonic::Code;

use super::client::Client;
use super::{runs, stdio, table, terminal};
use sandboxd_model::units::format_size;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_REQUESTS: usize = 16;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// A Run's usage, and the time at which it was read.
struct Sample {
    run: v1::Run,
    time: Instant,
}

pub async fn show(client: &Client, once: bool) -> Result<()> {
    let is_live = !once && io::stdout().is_terminal();
    let mut earlier = sample_runs(client).await?;
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        let later = sample_runs(client).await?;
        let mut rows =
            Vec::from_iter(later.values().map(|now| (cpus_used(earlier.get(&now.run.id), now), &now.run)));
        rows.sort_by(|(cpus, run), (other_cpus, other)| {
            other_cpus.total_cmp(cpus).then(run.id.cmp(&other.id))
        });
        if is_live {
            rows.truncate((terminal::size().rows as usize).saturating_sub(2));
            stdio::write_stdout(CLEAR_SCREEN.as_bytes())?;
        }
        let heading =
            ["RUN", "TENANT", "CPUS", "MEMORY", "DISK", "PIDS", "CONNECTIONS", "OOM KILLS", "TIME LEFT"];
        table::print(heading, rows.into_iter().map(|(cpus, run)| table_row(cpus, run)))?;
        if !is_live {
            return Ok(());
        }
        earlier = later;
    }
}

/// Returns a sample of each live Run, by Run id. A Run that disappears meanwhile is skipped.
async fn sample_runs(client: &Client) -> Result<HashMap<String, Sample>> {
    let sample =
        async |listed: v1::Run| match client.runs().get_run(v1::GetRunRequest { run_id: listed.id }).await {
            Ok(found) => {
                Ok(found.into_inner().run.map(|run| (run.id.clone(), Sample { run, time: Instant::now() })))
            }
            Err(status) if status.code() == Code::NotFound => Ok(None),
            Err(status) => Err(status),
        };
    let listed = runs::list_all(client, v1::ListRunsRequest::default()).await?;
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

fn table_row(cpus: f64, run: &v1::Run) -> [String; 9] {
    let (caps, used) = (run.caps.unwrap_or_default(), run.usage.clone().unwrap_or_default());
    let size = |used: i64, cap: i64| format!("{} / {}", HumanBytes(used as u64), format_size(cap as u64));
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
    ]
}
