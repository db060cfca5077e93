//! Measures the start of a Run and the latency of a call. Every round times each variant once, so that
//! changes in the machine's load affect them equally.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sandboxd_tests::*;

use crate::baselines::{self, Bundle, run_checked};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Times, show, show_target};

const WARM_UP_ROUNDS: usize = 5;
const ROUNDS: usize = 200;
/// Lets a teardown and a pool's refill finish before the next measurement starts.
const PAUSE: Duration = Duration::from_millis(40);

const CONCURRENCY: usize = 4;
const PERIODS: usize = 5;
const PERIOD: Duration = Duration::from_secs(2);

pub async fn call(run: &TestRun) {
    run.exec(argv(&["/bin/true"])).await.success();
}

async fn first_result(client: &Client, profile: &str) -> TestRun {
    let run =
        client.create(CreateRunRequest { profile: profile.into(), ..Default::default() }).await.unwrap();
    call(&run).await;
    run
}

pub async fn one_at_a_time() {
    let (daemon, bundle) = (crate::daemon("profiles.warm.warm = 4"), Bundle::new(&["/bin/true"], None));
    let (client, live) = (daemon.client(), daemon.run().await);
    let whole_process = || {
        let mut command = daemon.cli(&["run", "--profile=warm", "--", "/bin/true"]);
        command.env_remove("LD_LIBRARY_PATH");
        command
    };
    let mut times: [Times; 7] = Default::default();
    for round in 0..WARM_UP_ROUNDS + ROUNDS {
        if round == WARM_UP_ROUNDS {
            times = Default::default();
        }
        let [warm, bubblewrap, cold, runc, calls, bare, cli] = &mut times;
        for (times, profile) in [(warm, "warm"), (cold, "default")] {
            std::thread::sleep(PAUSE);
            times.time(first_result(&client, profile)).await.destroy().await.unwrap();
        }
        std::thread::sleep(PAUSE);
        calls.time(call(&live)).await;
        for (times, command) in [
            (cli, whole_process()),
            (bubblewrap, baselines::bubblewrap()),
            (runc, bundle.runc()),
            (bare, baselines::bare(&["/bin/true"])),
        ] {
            std::thread::sleep(PAUSE);
            times.time(async { run_checked(command) }).await;
        }
    }

    let [warm, bubblewrap, cold, runc, calls, bare, cli] = &times;
    for (subject, measured, name, baseline, target) in [
        ("create, /bin/true, result; warm pool", warm, "bwrap --unshare-all", bubblewrap, 0.5),
        ("the same with no pool", cold, "bwrap --unshare-all", bubblewrap, 1.25),
        ("the same with no pool", cold, "runc run", runc, 0.33),
        ("/bin/true in a live Run", calls, "bare spawn", bare, 2.2),
        ("sandboxd run -- /bin/true; warm pool", cli, "bwrap --unshare-all", bubblewrap, 1.25),
    ] {
        show(subject, measured);
        show(name, baseline);
        show_target("ratio", measured.median() / baseline.median(), AtMost(target));
    }
}

/// Measures how many Runs per second can be created, used and destroyed. The time includes the background
/// removal of every Run.
pub async fn sustained() {
    let daemon = crate::daemon("");
    let client = daemon.client();
    let (mut runs, mut bwrap_samples) = (Vec::new(), Vec::new());
    let (mut runs_time, mut bwrap_time) = (Duration::ZERO, Duration::ZERO);
    for _ in 0..PERIODS {
        let started_at = Instant::now();
        let repeat_runs = async |_| {
            let mut times = Vec::new();
            while started_at.elapsed() < PERIOD {
                let started_at = Instant::now();
                first_result(&client, "default").await.destroy().await.unwrap();
                times.push(started_at.elapsed());
            }
            times
        };
        runs.extend(join_all((0..CONCURRENCY).map(repeat_runs)).await.concat());
        while daemon.path("state/runs").read_dir().unwrap().next().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
        runs_time += started_at.elapsed();
        daemon.assert_no_leftovers();
        std::thread::sleep(PERIOD / 4);

        let started_at = Instant::now();
        let repeat_bwrap = move || {
            let mut times = Vec::new();
            while started_at.elapsed() < PERIOD {
                let started_at = Instant::now();
                run_checked(baselines::bubblewrap());
                times.push(started_at.elapsed());
            }
            times
        };
        let threads = [(); CONCURRENCY].map(|()| std::thread::spawn(repeat_bwrap));
        bwrap_samples.extend(threads.into_iter().flat_map(|thread| thread.join().unwrap()));
        bwrap_time += started_at.elapsed();
        std::thread::sleep(PERIOD / 4);
    }

    let [measured, baseline] =
        [("create, /bin/true, destroy", runs, runs_time), ("bwrap --unshare-all", bwrap_samples, bwrap_time)]
            .map(|(subject, samples, time)| {
                let (rate, mut times) = (samples.len() as f64 / time.as_secs_f64(), Times::default());
                samples.into_iter().for_each(|sample| times.push(sample));
                show(&format!("{subject}, {CONCURRENCY} at a time"), format!("{times}; {rate:.0} a second"));
                rate
            });
    show_target("ratio of rates", measured / baseline, AtLeast(0.6));
}
