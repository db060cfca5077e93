//! `sandboxd version`: prints the version of this program, and that of the daemon if one is running.

use anyhow::Result;
use sandboxd_proto::v1;
use serde_json::json;

use super::client::Client;
use super::print_line;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Prints both versions. If the daemon cannot be reached, this prints the client's version and then fails.
/// Having no daemon at the default socket is not a failure, because `run` works without one.
pub async fn show(as_json: bool) -> Result<()> {
    let asked = ask_daemon().await;
    let host = asked.as_ref().ok().and_then(Option::as_ref);
    if as_json {
        let daemon = host.map(|host| json!({"version": host.version, "node": host.node}));
        print_line(json!({"client": {"version": VERSION}, "daemon": daemon}))?;
    } else {
        print_line(format_args!("Client: {VERSION}"))?;
        match host {
            Some(host) => print_line(format_args!("Daemon: {} on node {}", host.version, host.node))?,
            None if asked.is_ok() => print_line("Daemon: not running")?,
            None => {}
        }
    }
    asked.map(drop)
}

async fn ask_daemon() -> Result<Option<v1::GetHostResponse>> {
    let Some(client) = Client::connect_if_running().await? else { return Ok(None) };
    Ok(Some(client.host().get_host(v1::GetHostRequest {}).await?.into_inner()))
}
