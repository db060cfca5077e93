//! The soak test, which runs a mix of workloads on one daemon for `SANDBOXD_SOAK_SECONDS`.
//!
//! In the first rounds the daemon is killed repeatedly. In the later rounds it keeps running, so that a leak
//! has time to show. `workloads.rs`, `programs.rs` and `misbehaving.rs` have the workloads, and `round.rs` has
//! what they share. `kills.rs` is a second test, with fewer workloads and many more kills.

mod kills;
mod misbehaving;
#[expect(dead_code, reason = "the flood payloads use only a few of the header's keys")]
#[path = "../../corpus/payload.rs"]
mod payload;
mod programs;
mod round;
mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_tests::internet::{FORBIDDEN, Internet};
use sandboxd_tests::mcp::McpKit;
use sandboxd_tests::*;
use tokio::time::sleep;

use self::round::Round;

const ROUNDS: u32 = 8;
const ROUNDS_WITH_KILLS: u32 = 3;
/// How much the daemon's memory may grow. The allocator keeps some of the memory that a burst needed.
const MEMORY_SLACK: i64 = 32 * MIB;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_mixed_load_no_result_is_wrong_or_lost_and_nothing_piles_up() {
    let seconds = std::env::var("SANDBOXD_SOAK_SECONDS").map_or(32, |seconds| seconds.parse().unwrap());
    let (internet, kit) = (Internet::start(), McpKit::create());
    let config = |warm| format!("profiles.warm.warm = {warm}\n{}", kit.config_entry("kit", "handshake", ""));
    let mut daemon = internet.daemon(&config(0));
    let e2b_endpoint = programs::start_e2b_endpoint(&daemon).await;
    let (mut totals, mut levels) = (BTreeMap::new(), Vec::new());
    for number in 0..ROUNDS {
        daemon.reload(&internet.config(&config(4)));
        let round = Arc::new(Round::new(&daemon, Duration::from_secs(seconds) / ROUNDS));
        let workers = workloads::start_all(&round, e2b_endpoint.id().unwrap());
        while number < ROUNDS_WITH_KILLS && !round.is_over() {
            sleep(Duration::from_millis(rand::random_range(200..4000))).await;
            round.while_down(|| {
                daemon.kill();
                daemon.restart();
            });
            *totals.entry("daemon kills").or_default() += 1;
        }
        for (name, worker) in workers {
            let done =
                tokio::time::timeout(Duration::from_secs(seconds) / ROUNDS + scaled_secs(120), worker).await;
            *totals.entry(name).or_default() += done.unwrap_or_else(|_| panic!("{name} are stuck")).unwrap();
        }
        drop(round);

        assert!(
            internet
                .take_observations()
                .iter()
                .all(|observation| observation.address.to_string() != FORBIDDEN)
        );
        daemon.reload(&internet.config(&config(0)));
        eventually("no Run is left", async || daemon.client().list().await.is_empty()).await;
        daemon.assert_no_leftovers();
        let (memory, descriptors) = (daemon.anonymous_memory_bytes(), fewest_descriptors(&daemon).await);
        println!(
            "round {number}: {:.1} MiB, {descriptors} descriptors, so far {totals:?}",
            memory as f64 / MIB as f64
        );
        levels.push((memory, descriptors));
    }

    let ((memory, descriptors), last) = (levels[ROUNDS_WITH_KILLS as usize], levels[ROUNDS as usize - 1]);
    assert!(last.0 <= memory + MEMORY_SLACK, "its memory has grown: {levels:?}");
    let level =
        format!("only {descriptors} of these descriptors are left: {:?}", daemon.descriptor_targets());
    eventually(&level, async || daemon.open_descriptors() <= descriptors).await;
    assert!(totals.values().all(|count: &u64| *count > 0), "{totals:?}");
    assert!(
        !daemon.log().contains(" ERROR "),
        "{}",
        daemon.log().lines().filter(|line| line.contains(" ERROR ")).collect::<Vec<_>>().join("\n")
    );
    let verified = daemon.client().audit().verify_audit(VerifyAuditRequest::default()).await.unwrap();
    println!("the audit chain of {} records holds", verified.into_inner().records);
}

/// Returns the lowest of several counts of the daemon's descriptors, because the last connections take a
/// moment to close.
async fn fewest_descriptors(daemon: &Daemon) -> usize {
    let mut fewest = usize::MAX;
    for _ in 0..10 {
        sleep(Duration::from_millis(20)).await;
        fewest = fewest.min(daemon.open_descriptors());
    }
    fewest
}
