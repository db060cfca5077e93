//! Measures the time from creating a microVM Run to its first result, and compares it with a cold boot and
//! with a restore by Firecracker alone. The variants are timed alternately, so that changes in the machine's
//! load affect them equally. Only the ratios carry over to another machine.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Stdio};
use std::time::{Duration, Instant};

use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{Empty, Reply, Request, VsockPort, reply};
use sandboxd_proto::frame;
use sandboxd_tests::*;

const BOOTS: usize = 3;
const ROUNDS_PER_BOOT: usize = 7;
/// Lets the kernel finish cleaning up after one measurement before the next starts.
const PAUSE: Duration = Duration::from_millis(300);

#[tokio::main(flavor = "current_thread")]
async fn main() {
    assert!(on_microvm(), "run `make bench-microvm`");
    // Firecracker without sandboxd creates its tap device in this process's network namespace.
    isolate_network();
    let templates = scratch_dir();
    let daemon = Daemon::with_config(&format!("microvm.template_dir = '{}'", templates.path().display()));
    let client = daemon.client();
    let first_result = async || {
        std::thread::sleep(PAUSE);
        let started_at = Instant::now();
        let run = client.create(Default::default()).await.unwrap();
        let created = started_at.elapsed();
        run.exec(argv(&["/bin/true"])).await.success();
        let took = started_at.elapsed();
        run.destroy().await.unwrap();
        (created, took)
    };

    let [mut creates, mut results, mut unjailed, mut jailed] = [(); 4].map(|()| Vec::new());
    for _ in 0..BOOTS {
        first_result().await;
        let template = fs::read_dir(&templates).unwrap().next().unwrap().unwrap().path();
        bare_restore(&template, false);
        for _ in 0..ROUNDS_PER_BOOT {
            let (created, took) = first_result().await;
            creates.push(created);
            results.push(took);
            unjailed.push(bare_restore(&template, false));
            jailed.push(bare_restore(&template, true));
        }
        fs::remove_dir_all(template).unwrap();
    }

    let [boot, create, result, unjailed, jailed] =
        [boot_times(&daemon.log()), creates, results, unjailed, jailed].map(median_millis);
    drop(daemon);
    let [warm, live] = measure_warm_pool().await.map(median_millis);
    println!("medians of {BOOTS} boots and {} restores", BOOTS * ROUNDS_PER_BOOT);
    println!("cold boot, to a first result              {boot:6.0} ms");
    println!("sandboxd: restore, to a first result      {result:6.0} ms, of which {create:.0} to create");
    println!("bare restore under the jailer, to vsock   {jailed:6.0} ms");
    println!("the same with no jailer                   {unjailed:6.0} ms");
    println!("from a warm pool, to a first result       {warm:6.0} ms");
    println!("a call in a live Run                      {live:6.0} ms\n");
    let verdict = |is_met| if is_met { "met" } else { "MISSED" };
    let (speedup, overhead) = (boot / result, result / jailed);
    println!("cold boot / restore         {speedup:5.2}    target at least 5: {}", verdict(speedup >= 5.0));
    println!(
        "restore / bare restore      {overhead:5.2}    target at most 1.25: {}",
        verdict(overhead <= 1.25)
    );
    println!("the same with no jailer     {:5.2}", result / unjailed);
    println!(
        "warm pool / live call       {:5.2}    target at most 2: {}",
        warm / live,
        verdict(warm / live <= 2.0)
    );
}

/// Returns two sets of samples: the time to a first result from a warm pool, and the time of a call in a Run
/// that is already in use.
async fn measure_warm_pool() -> [Vec<Duration>; 2] {
    let daemon = Daemon::with_config("profiles.default = { backend = 'microvm', warm = 1 }");
    let (client, mut live, mut times) = (daemon.client(), None, [Vec::new(), Vec::new()]);
    for round in 0..=BOOTS * ROUNDS_PER_BOOT {
        eventually("the pool is full", async || daemon.log().matches("ready sandbox=").count() > round).await;
        std::thread::sleep(PAUSE);
        if let Some(live) = &live {
            times[1].push(time_call(live).await);
            std::thread::sleep(PAUSE);
        }
        let started_at = Instant::now();
        let run = client.create(Default::default()).await.unwrap();
        time_call(&run).await;
        if live.is_some() {
            times[0].push(started_at.elapsed());
            run.destroy().await.unwrap();
        }
        live.get_or_insert(run);
    }
    times
}

async fn time_call(run: &TestRun) -> Duration {
    let started_at = Instant::now();
    run.exec(argv(&["/bin/true"])).await.success();
    started_at.elapsed()
}

fn median_millis(mut samples: Vec<Duration>) -> f64 {
    samples.sort();
    samples[samples.len() / 2].as_secs_f64() * 1e3
}

/// Reads the boot times from the daemon's log. Each is the time from the start of a template's guest to the
/// result of its first call, and does not include saving the template.
fn boot_times(log: &str) -> Vec<Duration> {
    let millis =
        log.lines().filter(|line| line.contains("booted")).map(|line| line.split("millis=").nth(1).unwrap());
    millis.map(|millis| Duration::from_millis(millis.parse().unwrap())).collect()
}

/// Restores the template with Firecracker alone, with no daemon, cgroup or new network namespace. Returns the
/// time from the start of the VMM until the agent has answered a trivial request.
fn bare_restore(template: &Path, with_jailer: bool) -> Duration {
    let dir = scratch_dir();
    let root = dir.path().join("firecracker/vm/root");
    let path = |name: &str| root.join(name);
    fs::create_dir_all(&root).unwrap();
    let copy = process::Command::new("cp")
        .arg("--sparse=always")
        .arg(template.join("disk"))
        .arg(path("disk"))
        .status();
    assert!(copy.unwrap().success());
    for (name, in_template) in [("copies", "disk"), ("state", "state"), ("memory", "memory")] {
        fs::hard_link(template.join(in_template), path(name)).unwrap();
    }
    // Any file can serve as the image, because the guest does not read it during this measurement.
    fs::hard_link(path("copies"), path("image")).unwrap();
    let memory = serde_json::json!({ "backend_type": "File", "backend_path": "memory" });
    let load = serde_json::json!({ "snapshot_path": "state", "mem_backend": memory, "resume_vm": true });
    let load =
        format!("PUT /snapshot/load HTTP/1.1\r\nContent-Length: {}\r\n\r\n{load}", load.to_string().len());
    let mut command = process::Command::new(if with_jailer { "jailer" } else { "firecracker" });
    if with_jailer {
        let folders = std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect::<Vec<_>>();
        let firecracker = folders.iter().map(|folder| folder.join("firecracker")).find(|path| path.exists());
        command.args(["--id", "vm", "--uid", "0", "--gid", "0", "--exec-file"]).arg(firecracker.unwrap());
        command.arg("--chroot-base-dir").arg(dir.path()).arg("--");
    }
    command.args(["--api-sock", "api.sock", "--level", "Error"]).current_dir(&root).stdin(Stdio::null());
    std::thread::sleep(PAUSE);

    let started_at = Instant::now();
    let mut firecracker = command.stdout(Stdio::null()).spawn().unwrap();
    exchange(&path("api.sock"), &load, "HTTP/1.1 204");
    let mut agent = exchange(&path("vsock.sock"), &format!("CONNECT {}\n", VsockPort::Agent as u32), "OK ");
    frame::write_blocking(&mut agent, &Request { operation: Some(Operation::GetUsage(Empty {})) }).unwrap();
    let answer: Reply = frame::read_blocking(&mut agent, frame::MAX_REPLY_BYTES).unwrap();
    let took = started_at.elapsed();

    firecracker.kill().and_then(|()| firecracker.wait()).unwrap();
    assert!(matches!(answer.kind, Some(reply::Kind::Usage(_))), "{answer:?}");
    took
}

/// Connects to `socket` as soon as it exists, sends `request`, and asserts that the reply starts with
/// `expected`.
fn exchange(socket: &Path, request: &str, expected: &str) -> UnixStream {
    let started_at = Instant::now();
    let mut stream = loop {
        match UnixStream::connect(socket) {
            Ok(stream) => break stream,
            Err(error) => assert!(started_at.elapsed() < scaled_secs(10), "{error}"),
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    stream.write_all(request.as_bytes()).unwrap();
    let mut answer = [0; 4096];
    let length = stream.read(&mut answer).unwrap();
    let answer = String::from_utf8_lossy(&answer[..length]);
    assert!(answer.starts_with(expected), "{answer}");
    stream
}
