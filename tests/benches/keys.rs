//! Measures audited calls with idempotency keys. It compares a store that holds a week of keys with an empty
//! store, sustains a fixed rate of calls, and repeats the comparison while keys expire.

use std::fs::File;
use std::time::{Duration, Instant};

use rusqlite::Connection;
use sandboxd_tests::*;

const STORED_KEYS: i64 = 7_000_000;
const EXPIRING_KEYS: i64 = 1_000_000;
const ROUNDS: usize = 5000;
/// Calls per second in the sustained part.
const RATE: u32 = 300;
const SECONDS: u32 = 60;
const RUNS: usize = 4;
const TARGET: f64 = 1.5;

/// Samples in ascending order.
struct Times(Vec<Duration>);

impl Times {
    fn new(mut times: Vec<Duration>) -> Self {
        times.sort();
        Self(times)
    }

    fn millis(&self, share: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * share) as usize].as_secs_f64() * 1e3
    }
}

impl std::fmt::Display for Times {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "median {:.2} ms, p99 {:.2} ms, slowest {:.1} ms",
            self.millis(0.5),
            self.millis(0.99),
            self.millis(1.0)
        )
    }
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

async fn call(run: &TestRun) {
    let (outcome, is_repeat) =
        run.exec_with_key(&rand::random::<u128>().to_string(), argv(&["/bin/echo", "done"])).await.unwrap();
    assert!(outcome.success() == "done" && !is_repeat);
}

/// Stops the daemon, runs `work` on its database, evicts the database from the page cache, and restarts the
/// daemon. Returns the result of `work` and the size of the database file.
fn edit_store<T>(daemon: &mut Daemon, work: impl FnOnce(&Connection) -> T) -> (T, u64) {
    daemon.stop();
    let path = daemon.path("state/sandboxd.db");
    let store = Connection::open(&path).unwrap();
    store.execute_batch("PRAGMA journal_mode = OFF; PRAGMA cache_size = -1000000").unwrap();
    let outcome = work(&store);
    drop(store);
    let file = File::open(path).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    daemon.restart();
    (outcome, file.metadata().unwrap().len())
}

/// Times calls on both daemons alternately. The first daemon has the empty store, and the second the full
/// one.
async fn compare(what: &str, daemons: [&Daemon; 2]) {
    let (runs, mut times) = ([daemons[0].run().await, daemons[1].run().await], [Vec::new(), Vec::new()]);
    for _ in 0..ROUNDS {
        for (run, times) in runs.iter().zip(&mut times) {
            let started_at = Instant::now();
            call(run).await;
            times.push(started_at.elapsed());
        }
    }
    let [empty, full] = times.map(Times::new);
    let ratio = full.millis(0.5) / empty.millis(0.5);
    println!("{what}: {full}\n  beside a store that began empty: {empty}");
    println!("  ratio {ratio:.2}   target at most {TARGET}: {}", verdict(ratio <= TARGET));
}

/// Sends calls at a fixed rate, whether or not earlier calls have ended. Each is timed from when it was due.
async fn sustain(daemon: &Daemon) {
    let runs = futures_util::future::join_all((0..RUNS).map(|_| daemon.run())).await;
    let (started_at, mut calls) = (Instant::now(), Vec::new());
    for number in 0..RATE * SECONDS {
        let (due, run) =
            (started_at + Duration::from_secs(1) * number / RATE, runs[number as usize % RUNS].clone());
        tokio::time::sleep_until(due.into()).await;
        calls.push(tokio::spawn(async move {
            call(&run).await;
            due.elapsed()
        }));
    }
    let times = Times::new(futures_util::future::try_join_all(calls).await.unwrap());
    let seconds = started_at.elapsed().as_secs_f64();
    println!("{} calls at {RATE} a second took {seconds:.2} s: {times}", times.0.len());
    println!(
        "  target no backlog, with every call done within a second: {}",
        verdict(times.millis(1.0) < 1e3)
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (empty, mut full) = (Daemon::start(), Daemon::start());
    call(&full.run().await).await;
    let copy_real_key = "WITH RECURSIVE counter (number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM counter WHERE number < ?)
                         INSERT INTO keys (id, fingerprint, tenant, expire_time, record, stdout)
                         SELECT randomblob(32), randomblob(32), tenant, expire_time - 86400 + number / 100, record, stdout
                         FROM (SELECT * FROM keys LIMIT 1), counter";
    let (_, bytes) = edit_store(&mut full, |store| store.execute(copy_real_key, [STORED_KEYS]).unwrap());
    compare(
        &format!("{STORED_KEYS} stored keys, in {:.1} GiB", bytes as f64 / f64::from(1 << 30)),
        [&empty, &full],
    )
    .await;
    sustain(&full).await;

    edit_store(&mut full, |store| {
        store.execute("UPDATE keys SET expire_time = 1 WHERE seq <= ?", [EXPIRING_KEYS]).unwrap()
    });
    let started_at = Instant::now();
    compare(&format!("the same, while {EXPIRING_KEYS} of them are being deleted"), [&empty, &full]).await;
    let (seconds, count) =
        (started_at.elapsed().as_secs_f64(), "SELECT count(*) FROM keys WHERE expire_time = 1");
    let (left, _) =
        edit_store(&mut full, |store| store.query_row(count, [], |row| row.get::<_, i64>(0)).unwrap());
    assert!((1..EXPIRING_KEYS).contains(&left), "expiry was not under way throughout");
    println!("  {:.0} keys were deleted a second", (EXPIRING_KEYS - left) as f64 / seconds);

    let verified =
        full.client().audit().verify_audit(VerifyAuditRequest::default()).await.unwrap().into_inner();
    assert!(verified.records > 2 * i64::from(RATE * SECONDS));
    println!("the audit chain of {} records holds", verified.records);
}
