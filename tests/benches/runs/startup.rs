//! A fresh Run and a call. All are timed in turn in every round, so that the machine's moods hit them alike.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sandboxd_tests::*;

use crate::peers::{self, Bundle, succeed};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Times, judge, show};

const WARM_UP_ROUNDS: usize = 5;
const ROUNDS: usize = 200;
/// Lets a teardown and a refill finish before the next subject is timed.
const PAUSE: Duration = Duration::from_millis(40);

const AT_ONCE: usize = 4;
const SPELLS: usize = 5;
const SPELL: Duration = Duration::from_secs(2);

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
    let (daemon, bundle) = (crate::daemon("profiles.warm.warm = 4"), Bundle::of(&["/bin/true"], None));
    let (client, live) = (daemon.client(), daemon.run().await);
    let mut times: [Times; 6] = Default::default();
    for round in 0..WARM_UP_ROUNDS + ROUNDS {
        if round == WARM_UP_ROUNDS {
            times = Default::default();
        }
        let [warm, bubblewrap, cold, runc, calls, bare] = &mut times;
        for (times, profile) in [(warm, "warm"), (cold, "default")] {
            std::thread::sleep(PAUSE);
            times.time(first_result(&client, profile)).await.destroy().await.unwrap();
        }
        std::thread::sleep(PAUSE);
        calls.time(call(&live)).await;
        for (times, command) in
            [(bubblewrap, peers::bubblewrap()), (runc, bundle.runc()), (bare, peers::bare(&["/bin/true"]))]
        {
            std::thread::sleep(PAUSE);
            times.time(async { succeed(command) }).await;
        }
    }

    let [warm, bubblewrap, cold, runc, calls, bare] = &times;
    for (subject, own, name, peer, target) in [
        ("create, /bin/true, result; warm pool", warm, "bwrap --unshare-all", bubblewrap, 0.6),
        ("the same with no pool", cold, "runc run", runc, 0.33),
        ("/bin/true in a live Run", calls, "bare spawn", bare, 3.0),
    ] {
        show(subject, own);
        show(name, peer);
        judge("ratio", own.median() / peer.median(), AtMost(target));
    }
}

/// The clock runs until every Run has been removed.
pub async fn sustained() {
    let daemon = crate::daemon("");
    let client = daemon.client();
    let (mut runs, mut wraps) = (Vec::new(), Vec::new());
    let (mut runs_time, mut wraps_time) = (Duration::ZERO, Duration::ZERO);
    for _ in 0..SPELLS {
        let began = Instant::now();
        let keep_running = async |_| {
            let mut times = Vec::new();
            while began.elapsed() < SPELL {
                let began = Instant::now();
                first_result(&client, "default").await.destroy().await.unwrap();
                times.push(began.elapsed());
            }
            times
        };
        runs.extend(join_all((0..AT_ONCE).map(keep_running)).await.concat());
        while daemon.path("state/runs").read_dir().unwrap().next().is_some() {
            std::thread::sleep(Duration::from_millis(1));
        }
        runs_time += began.elapsed();
        daemon.assert_no_leftovers();
        std::thread::sleep(SPELL / 4);

        let began = Instant::now();
        let keep_wrapping = move || {
            let mut times = Vec::new();
            while began.elapsed() < SPELL {
                let began = Instant::now();
                succeed(peers::bubblewrap());
                times.push(began.elapsed());
            }
            times
        };
        let threads = [(); AT_ONCE].map(|()| std::thread::spawn(keep_wrapping));
        wraps.extend(threads.into_iter().flat_map(|thread| thread.join().unwrap()));
        wraps_time += began.elapsed();
        std::thread::sleep(SPELL / 4);
    }

    let [own, peer] =
        [("create, /bin/true, destroy", runs, runs_time), ("bwrap --unshare-all", wraps, wraps_time)].map(
            |(subject, samples, time)| {
                let (rate, mut times) = (samples.len() as f64 / time.as_secs_f64(), Times::default());
                samples.into_iter().for_each(|sample| times.push(sample));
                show(&format!("{subject}, {AT_ONCE} at a time"), format!("{times}; {rate:.0} a second"));
                rate
            },
        );
    judge("ratio of rates", own / peer, AtLeast(0.6));
}
