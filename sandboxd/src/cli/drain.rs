//! `sandboxd drain`: tells the daemon to refuse or accept new Runs, and can wait for the live Runs to end.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_proto::v1;

use super::client::Client;
use super::flags::to_proto_duration;
use super::{print_notice, runs};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Turns draining on or off. When turning it on, this prints the number of live Runs, and with `wait` it
/// polls until none is left.
pub async fn set_draining(
    client: &Client,
    draining: bool,
    wait: bool,
    notice: Option<Duration>,
) -> Result<()> {
    client
        .host()
        .set_draining(v1::SetDrainingRequest { draining, notice: notice.map(to_proto_duration) })
        .await?;
    let mut last_reported = 0;
    while draining
        && let live_runs @ 1.. = runs::list_all(client, v1::ListRunsRequest::default()).await?.len()
    {
        if std::mem::replace(&mut last_reported, live_runs) != live_runs {
            print_notice(&format!("draining; live Runs: {live_runs}"));
        }
        if !wait {
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        let host = client.host().get_host(v1::GetHostRequest {}).await?.into_inner();
        ensure!(host.draining, "somebody has undone the drain");
    }
    Ok(())
}
