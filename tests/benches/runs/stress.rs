//! Measures how soon a call is killed after its timeout, and how two flooding Runs affect a quiet one.

use std::fs;
use std::time::{Duration, Instant};

use sandboxd_tests::*;

use crate::report::Target::AtMost;
use crate::report::{Times, show, show_target};
use crate::startup::call;

const KILLS: usize = 20;
const PROCESSES: i64 = 200;
const TIMEOUT: Duration = Duration::from_millis(500);

const PERIODS: usize = 5;
const CALLS_PER_PERIOD: usize = 200;
const FLOOD: &str = include_str!("flood.py");

pub async fn deadline() {
    let (daemon, [mut measured, mut direct]) = (crate::daemon(""), <[Times; 2]>::default());
    let tree = shell(&format!(
        "i=1; while [ $i -lt {PROCESSES} ]; do sleep 60 & i=$((i + 1)); done; echo ready; wait"
    ));
    let run = daemon.run().await;
    for _ in 0..KILLS {
        // The client takes the time, so the round trip also counts against sandboxd.
        let started_at = Instant::now();
        let outcome = run
            .exec(Command {
                timeout: proto_duration(TIMEOUT),
                kill_grace: proto_duration(Duration::ZERO),
                ..tree.clone()
            })
            .await;
        measured.push(started_at.elapsed() - TIMEOUT);
        assert_eq!((outcome.result.ending(), &outcome.text()[..]), (Ending::TimedOut, "ready"));

        let baseline = daemon.run().await;
        baseline.start(tree.clone()).await;
        tokio::time::sleep(TIMEOUT).await;
        assert_eq!(baseline.get().await.unwrap().usage.unwrap().pids, PROCESSES);
        let cgroup = daemon.cgroups()[0].join(&baseline.id).join("workload");
        let kill = async {
            fs::write(cgroup.join("cgroup.kill"), "1").unwrap();
            while fs::read_to_string(cgroup.join("cgroup.events")).unwrap().contains("populated 1") {
                std::thread::sleep(Duration::from_micros(100));
            }
        };
        direct.time(kill).await;
        baseline.destroy().await.unwrap();
    }
    show("deadline to result, 200 processes", &measured);
    show("cgroup.kill to an empty cgroup", &direct);
    show_target("difference, ms", measured.median() - direct.median(), AtMost(10.0));
}

pub async fn neighbours() {
    let (daemon, [mut idle, mut flooded]) = (crate::daemon(""), <[Times; 2]>::default());
    let quiet = daemon.run().await;
    let measure_period = async |times: &mut Times| {
        tokio::time::sleep(Duration::from_secs(2)).await;
        for _ in 0..CALLS_PER_PERIOD {
            tokio::time::sleep(Duration::from_millis(10)).await;
            times.time(call(&quiet)).await;
        }
    };
    for _ in 0..PERIODS {
        measure_period(&mut idle).await;
        let neighbours = [daemon.run().await, daemon.run().await];
        for run in &neighbours {
            run.start(argv(&["python3", "-c", FLOOD])).await;
        }
        measure_period(&mut flooded).await;
        for run in &neighbours {
            assert!(run.calls().await[0].result.is_none(), "a flood has stopped early");
            run.destroy().await.unwrap();
        }
    }
    show("a quiet Run's call beside two floods", &flooded);
    show("on an idle host", &idle);
    show_target("p99, ms", flooded.p99(), AtMost(f64::max(5.0 * idle.p99(), 25.0)));
}
