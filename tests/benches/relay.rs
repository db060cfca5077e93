//! Measures the latency that the MCP relay adds to a tool call, without content filters and with all of them.
//! A minimal client calls the same server alternately directly and through sandboxd.

use std::process::Command;
use std::time::{Duration, Instant};

use sandboxd_tests::mcp::StdioClient;
use sandboxd_tests::mcp::sdks::RealServer;
use serde_json::json;

const WARM_UP: usize = 200;
const ROUNDS: usize = 2000;
const TARGET: f64 = 2.0;
const ALL_FILTERS: &str = r#"
result_filters = { credentials = "redact", personal_data = "ask", hidden_unicode = "block", max_size = "1M" }
argument_filters = { credentials = "block", injection = "ask", shell_metacharacters = "block" }
marks = ["private_data", "untrusted_content"]
"#;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let server = RealServer::time();
    let mut command = Command::new(&server.command[0]);
    command.args(&server.command[1..]);
    let mut direct = StdioClient::start(command);
    direct.initialize().await;

    println!("medians of {ROUNDS} calls of mcp-server-time");
    for (name, settings) in [("without filters", ""), ("with all filters", ALL_FILTERS)] {
        let daemon = server.daemon_with(settings);
        let [direct, relayed] = median_milliseconds([&mut direct, &mut daemon.relay("real").await]).await;
        let (ratio, verdict) = (relayed / direct, if relayed / direct <= TARGET { "met" } else { "MISSED" });
        println!(
            "{name:16}   direct {direct:.2} ms, through the relay {relayed:.2} ms   ratio {ratio:.2}   \
             target at most {TARGET}: {verdict}"
        );
    }
}

async fn median_milliseconds(mut clients: [&mut StdioClient; 2]) -> [f64; 2] {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..WARM_UP + ROUNDS {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            let started_at = Instant::now();
            let text = client.text("get_current_time", json!({"timezone": "Europe/London"})).await;
            times.push(started_at.elapsed());
            assert!(text.contains("datetime"), "{text}");
        }
    }
    times.map(|mut times: Vec<Duration>| {
        times[WARM_UP..].sort();
        times[WARM_UP + ROUNDS / 2].as_secs_f64() * 1e3
    })
}
