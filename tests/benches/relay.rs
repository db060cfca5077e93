//! Measures the latency that the MCP relay adds to a tool call. A minimal client calls the same server
//! alternately directly and through sandboxd.

use std::process::Command;
use std::time::{Duration, Instant};

use sandboxd_tests::mcp::StdioClient;
use sandboxd_tests::mcp::sdks::RealServer;
use serde_json::json;

const WARM_UP: usize = 200;
const ROUNDS: usize = 2000;
const TARGET: f64 = 2.0;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let server = RealServer::time();
    let daemon = server.daemon();
    let mut command = Command::new(&server.command[0]);
    command.args(&server.command[1..]);
    let mut clients = [StdioClient::start(command), daemon.relay("real").await];
    clients[0].initialize().await;

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..WARM_UP + ROUNDS {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            let started_at = Instant::now();
            let text = client.text("get_current_time", json!({"timezone": "UTC"})).await;
            times.push(started_at.elapsed());
            assert!(text.contains("datetime"), "{text}");
        }
    }
    let [direct, relayed] = times.map(|mut times: Vec<Duration>| {
        times[WARM_UP..].sort();
        times[WARM_UP + ROUNDS / 2].as_secs_f64() * 1e3
    });
    let (ratio, verdict) = (relayed / direct, if relayed / direct <= TARGET { "met" } else { "MISSED" });
    println!(
        "medians of {ROUNDS} calls of mcp-server-time: direct {direct:.2} ms, through the relay {relayed:.2} ms"
    );
    println!("ratio {ratio:.2}   target at most {TARGET}: {verdict}");
}
