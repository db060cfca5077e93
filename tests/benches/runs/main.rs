//! Benchmarks of the jail backend. Each figure is compared with a baseline, such as bubblewrap or runc.
//! docs/performance.md explains the method.
//!
//! With an argument, only the groups whose names contain it are run.

mod baselines;
mod idle_runs;
mod layers;
mod report;
mod startup;
mod stress;
mod transfers;
mod workloads;

use sandboxd_tests::Daemon;

/// Starts a daemon with the example policy. The audit log is on, as it always is.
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
    report::group("crowd", idle_runs::measure()).await;
    // These come last, because they move this thread into a network namespace.
    report::group("layers: forks", layers::forks()).await;
    report::group("layers: shared base", layers::shared_base()).await;
    report::group("layers: depth", layers::depth()).await;
    report::group("layers: pull", layers::pull()).await;
    report::group("layers: build", layers::build()).await;
}
