//! Measures a sandbox's current use of CPU, memory and disk.

use std::time::{Duration, Instant};

use sandboxd_proto::v1::Run;

use crate::client::Client;
use crate::error::Result;
use crate::sandbox::live_run;

/// The daemon reports only the total CPU time, so the load is measured over this interval.
const CPU_INTERVAL: Duration = Duration::from_millis(100);

pub struct Metrics {
    pub cpu_count: u32,
    /// The share of the CPU cap that is in use.
    pub cpu_used_percent: f64,
    pub memory_used: i64,
    pub memory_total: i64,
    pub disk_used: i64,
    pub disk_total: i64,
}

pub async fn measure(client: &Client, id: &str) -> Result<Metrics> {
    let before = live_run(client, id).await?;
    let start = Instant::now();
    tokio::time::sleep(CPU_INTERVAL).await;
    let after = live_run(client, id).await?;
    let load = (cpu_seconds(&after) - cpu_seconds(&before)) / start.elapsed().as_secs_f64();
    let (caps, usage) = (after.caps.unwrap_or_default(), after.usage.unwrap_or_default());
    Ok(Metrics {
        cpu_count: caps.cpus().ceil() as u32,
        cpu_used_percent: (100.0 * load / caps.cpus()).clamp(0.0, 100.0),
        memory_used: usage.memory_bytes,
        memory_total: caps.memory_bytes(),
        disk_used: usage.disk_bytes,
        disk_total: caps.disk_bytes(),
    })
}

fn cpu_seconds(run: &Run) -> f64 {
    let time = run.usage.as_ref().and_then(|usage| usage.cpu_time).unwrap_or_default();
    time.seconds as f64 + f64::from(time.nanos) / 1e9
}
