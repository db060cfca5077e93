//! `drain`.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_proto::v1;

use super::args::wire_duration;
use super::client::Client;
use super::{complain, runs};

const INTERVAL: Duration = Duration::from_millis(500);

pub async fn set(client: &Client, draining: bool, wait: bool, notice: Option<Duration>) -> Result<()> {
    client
        .host()
        .set_draining(v1::SetDrainingRequest { draining, notice: notice.map(wire_duration) })
        .await?;
    let mut said = 0;
    while draining && let left @ 1.. = runs::all(client, v1::ListRunsRequest::default()).await?.len() {
        if std::mem::replace(&mut said, left) != left {
            complain(&format!("draining; live Runs: {left}"));
        }
        if !wait {
            break;
        }
        tokio::time::sleep(INTERVAL).await;
        let host = client.host().get_host(v1::GetHostRequest {}).await?.into_inner();
        ensure!(host.draining, "somebody has undone the drain");
    }
    Ok(())
}
