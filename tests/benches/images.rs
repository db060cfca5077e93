//! Measures how the size of an image affects the time and memory of its import, and the start of a Run.

use std::time::{Duration, Instant};

use sandboxd_tests::images::*;
use sandboxd_tests::*;

const IMPORT_ROUNDS: usize = 3;
const START_ROUNDS: usize = 200;
const PAUSE: Duration = Duration::from_millis(20);

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

fn verdict(ratio: f64, target: f64) -> String {
    format!("ratio {ratio:.2}   target at most {target}: {}", if ratio <= target { "met" } else { "MISSED" })
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let workspace = ImageWorkspace::create();
    let archive = |mib: usize| workspace.path(&format!("{mib}.tar")).to_str().unwrap().to_owned();
    // The files have 32 KiB each, which is typical of a distribution, and gzip compresses them to half.
    let files = |mib| {
        format!(
            "[file(f'{{n // 100}}/{{n}}', os.urandom(16 << 10) + bytes(16 << 10)) for n in range({mib} * 32)]"
        )
    };
    for mib in [10, 100, 1024] {
        workspace
            .run_python(&format!("save(layout(image(shell(), layer(*{}))), '{mib}.tar')", files(mib - 2)));
    }

    let mut samples = [100, 1024].map(|mib| (mib, Vec::new(), 0));
    for _ in 0..IMPORT_ROUNDS {
        for (mib, times, peak) in &mut samples {
            let (daemon, started_at) = (Daemon::start(), Instant::now());
            daemon.image(&["import", &archive(*mib), "image"]);
            times.push(started_at.elapsed());
            *peak = daemon.peak_memory_bytes().max(*peak);
        }
    }
    let [small, large] = samples.map(|(mib, times, peak)| {
        let (seconds, peak) = (median(times), peak as f64 / MIB as f64);
        println!("importing {mib} MiB: {seconds:.2} s, and the daemon's peak is {peak:.1} MiB");
        (seconds / mib as f64, peak)
    });
    println!("  time for each MiB: {}", verdict(large.0 / small.0, 1.2));
    println!("  memory: {}", verdict(large.1 / small.1, 1.2));

    let daemon = Daemon::start();
    let (client, mut samples) = (daemon.client(), [10, 1024].map(|mib| (mib, Vec::new())));
    samples
        .iter()
        .for_each(|(mib, _)| drop(daemon.image(&["import", &archive(*mib), &format!("size:{mib}")])));
    for _ in 0..START_ROUNDS {
        for (mib, times) in &mut samples {
            std::thread::sleep(PAUSE);
            let started_at = Instant::now();
            let run = client.create(request_for_image(&format!("size:{mib}"))).await.unwrap();
            run.exec(argv(&["/bin/busybox", "true"])).await.success();
            times.push(started_at.elapsed());
            run.destroy().await.unwrap();
        }
    }
    let [small, large] = samples.map(|(mib, times)| {
        let (first, millis) = (times[0].as_secs_f64() * 1e3, median(times) * 1e3);
        println!("create and a first result on {mib} MiB: {millis:.1} ms; the very first took {first:.1} ms");
        millis
    });
    println!("  {}", verdict(large / small, 1.2));
}
