//! Kills the daemon `SANDBOXD_SOAK_KILLS` times in quick succession, while clients create Runs and make calls.

use std::sync::Arc;
use std::time::Duration;

use sandboxd_tests::*;

use super::round::{Round, create, destroy, exec};
use super::workloads::{repeat, short_run};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn across_many_kills_no_call_is_lost_or_run_twice() {
    let kills = std::env::var("SANDBOXD_SOAK_KILLS").map_or(20, |kills| kills.parse().unwrap());
    let mut daemon = Daemon::with_config("profiles.warm.warm = 4");
    let round = Arc::new(Round::new(&daemon, Duration::MAX));
    let workers = [
        repeat(&round, |round| short_run(round, "default")),
        repeat(&round, |round| short_run(round, "warm")),
        repeat(&round, numbered_calls),
    ];
    for _ in 0..kills {
        tokio::time::sleep(Duration::from_millis(rand::random_range(0..300))).await;
        daemon.kill();
        daemon.restart();
    }
    round.end();
    let [fresh, pooled, long] = workers;
    let counts = [fresh.await, pooled.await, long.await].map(Result::unwrap);
    assert!(counts.iter().all(|count| *count > 0), "{counts:?}");
    assert!(daemon.client().list().await.is_empty());
    let verified = daemon.client().audit().verify_audit(VerifyAuditRequest::default()).await.unwrap();
    println!("{kills} kills; {counts:?} Runs of each kind; {} audit records", verified.into_inner().records);
}

/// Makes 50 calls in one Run. Each prints how many have run, which shows a call that was skipped or repeated.
async fn numbered_calls(round: Arc<Round>) {
    let run = create(&round.client(), Default::default()).await;
    for number in 1..=50 {
        assert_eq!(exec(&run, shell("echo >>log; wc -l <log")).await.success(), number.to_string());
    }
    destroy(run).await;
}
