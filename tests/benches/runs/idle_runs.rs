//! Measures what a thousand idle Runs cost, compared with ten. Runs share the kernel, so the two cases cannot
//! be timed alternately. The case of ten Runs is timed before and after instead.

use std::time::{Duration, Instant};

use sandboxd_tests::*;
use tonic::Code;

use crate::report::Target::AtMost;
use crate::report::{Times, show, show_target};
use crate::startup::call;

const FEW: usize = 10;
const MANY: usize = 1000;
/// The default of `capacity.max_runs`.
const MAX_RUNS: usize = 1024;
const ROUNDS: usize = 100;
const PAUSE: Duration = Duration::from_millis(30);
/// Lets the kernel finish cleaning up after destroyed Runs.
const CLEANUP_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Costs {
    create: Times,
    call: Times,
}

pub async fn measure() {
    let daemon = crate::daemon("capacity = { disk_overcommit = 1000, memory_overcommit = 1000 }");
    let (client, mut runs, [mut few, mut many]) = (daemon.client(), Vec::new(), <[Costs; 2]>::default());
    resize(&client, &mut runs, FEW).await;
    sample(&client, &runs[0], &mut few).await;
    let free_before = free_mebibytes();
    resize(&client, &mut runs, MANY).await;
    let each = (free_before - free_mebibytes()) / (MANY - FEW) as f64;
    sample(&client, &runs[0], &mut many).await;
    sample(&client, &runs[0], &mut many).await;

    resize(&client, &mut runs, MAX_RUNS).await;
    let started_at = Instant::now();
    assert_refused(client.create(Default::default()).await, Code::ResourceExhausted, "HOST_FULL");
    let refusal = started_at.elapsed();
    resize(&client, &mut runs, FEW).await;
    sample(&client, &runs[0], &mut few).await;

    show_target("memory of an idle Run, MiB", each, AtMost(1.0));
    for (work, many, few, target) in
        [("create", &many.create, &few.create, 2.0), ("a call", &many.call, &few.call, 1.5)]
    {
        show(&format!("{work} with {MANY} Runs"), many);
        show(&format!("with {FEW}"), few);
        show_target("ratio", many.median() / few.median(), AtMost(target));
    }
    show(&format!("the refusal of one more than {MAX_RUNS}"), format!("{refusal:.1?}"));
}

/// Creates or destroys Runs until there are `count`. Each new Run makes one call.
async fn resize(client: &Client, runs: &mut Vec<TestRun>, count: usize) {
    while runs.len() < count {
        let run = client.create(Default::default()).await.unwrap();
        call(&run).await;
        runs.push(run);
    }
    for run in runs.split_off(count) {
        run.destroy().await.unwrap();
    }
    tokio::time::sleep(CLEANUP_PAUSE).await;
}

async fn sample(client: &Client, live: &TestRun, costs: &mut Costs) {
    for _ in 0..ROUNDS {
        std::thread::sleep(PAUSE);
        costs.create.time(client.create(Default::default())).await.unwrap().destroy().await.unwrap();
        std::thread::sleep(PAUSE);
        costs.call.time(call(live)).await;
    }
}

/// Returns the free memory of the whole host, so that kernel memory, caches and the daemon are all counted.
fn free_mebibytes() -> f64 {
    let system = rustix::system::sysinfo();
    (system.freeram * u64::from(system.mem_unit)) as f64 / MIB as f64
}
