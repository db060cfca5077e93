//! What Runs cost on the jail, each row beside its peer. docs/performance.md has the method.
//!
//! An argument picks the groups whose names hold it.

mod crowd;
mod peers;
mod report;
mod startup;
mod stress;
mod transfers;
mod workloads;

use sandboxd_tests::Daemon;

/// With the example policy, and as always the audit log.
fn daemon(config: &str) -> Daemon {
    let policy = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/policy.cedar");
    let policy = std::fs::canonicalize(policy).unwrap();
    Daemon::with_config(&format!("policy.file = {policy:?}\n{config}"))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    report::group("startup", startup::one_at_a_time()).await;
    report::group("sustained", startup::sustained()).await;
    report::group("workloads", workloads::measure()).await;
    report::group("transfers", transfers::measure()).await;
    report::group("deadline", stress::deadline()).await;
    report::group("neighbours", stress::neighbours()).await;
    report::group("crowd", crowd::measure()).await;
}
