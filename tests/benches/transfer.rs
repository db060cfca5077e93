//! Measures the throughput of a bulk transfer from a Run, compared with the same client connected directly.
//! The two are timed alternately.

use std::process;

use sandboxd_tests::internet::*;
use sandboxd_tests::*;

const ROUNDS: usize = 10;
/// Sends 1 GiB, and prints the rate in bytes per second. The next two programs do the same for a download.
const SEND: &str = "import socket, time
block, began = bytes(1 << 20), time.perf_counter()
peer = socket.create_connection(('open.test', 9))
for _ in range(1024): peer.sendall(block)
peer.shutdown(socket.SHUT_WR)
print(int(peer.recv(99)) / (time.perf_counter() - began))";
const RECEIVE: &str = "import socket, time
block, began, total = bytearray(1 << 20), time.perf_counter(), 0
peer = socket.create_connection(('open.test', 19))
peer.sendall(b'\\0')
while length := peer.recv_into(block): total += length
print(total / (time.perf_counter() - began))";
const BROKERED: &str =
    "curl -sSf --http1.1 -o /dev/null -w '%{speed_download}' -u me:$TOKEN 'https://api.test/download?1024'";

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let internet = Internet::start();
    let daemon = internet.daemon("profiles.default = { cpus = 2, secrets = ['TOKEN'] }");
    let run = internet.run(daemon.client(), request_allowing(&["open.test:*", "api.test"])).await;
    let python = |program| ["/usr/bin/python3", "-c", program];

    println!(
        "medians of {ROUNDS} transfers of 1 GiB     direct    in a Run   ratio   the daemon's peak memory after 1 and {ROUNDS}"
    );
    for (name, command, target) in [
        ("TCP, sending", python(SEND), Some(0.5)),
        ("TCP, receiving", python(RECEIVE), Some(0.5)),
        ("HTTPS through the broker", ["sh", "-c", BROKERED], None),
    ] {
        let (mut direct, mut confined, mut peaks) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let mut outside = process::Command::new(command[0]);
            outside
                .args(&command[1..])
                .env_clear()
                .env("TOKEN", TOKEN)
                .env("CURL_CA_BUNDLE", internet.path("ca.pem"));
            direct.push(String::from_utf8(outside.output().unwrap().stdout).unwrap());
            confined.push(run.exec(argv(&command)).await.success());
            peaks.push(daemon.peak_memory_bytes() as f64 / MIB as f64);
        }
        let [direct, confined] = [direct, confined].map(median_mebibytes);
        let (ratio, first, last) = (confined / direct, peaks[0], peaks[ROUNDS - 1]);
        let verdict = target.map(|target| {
            format!("   target at least {target}: {}", if ratio >= target { "met" } else { "MISSED" })
        });
        println!(
            "{name:28} {direct:6.0} MiB/s {confined:6.0} MiB/s {ratio:6.2}   {first:.1} and {last:.1} MiB{}",
            verdict.unwrap_or_default()
        );
    }
}

fn median_mebibytes(rates: Vec<String>) -> f64 {
    let mut rates: Vec<f64> = rates.iter().map(|rate| rate.trim().parse().unwrap()).collect();
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2] / MIB as f64
}
