//! Tests of behaviour that only the microVM backend has, on real Firecracker. `make test-microvm` runs them
//! along with the contract suite and the corpus.

mod copies;
mod failures;
mod mcp;
mod networks;
mod restores;
mod setup;
mod snapshots;
mod templates;
mod vmm;

use std::path::PathBuf;

use sandboxd_tests::*;

/// Starts a daemon. It panics unless the microVM is the backend under test, or these tests would use jails.
fn daemon(config: &str) -> Daemon {
    assert!(on_microvm(), "run `make test-microvm`");
    Daemon::with_config(config)
}

/// Returns the path of `name` in the /proc folder of a Run's VMM.
fn vmm_proc_path(daemon: &Daemon, run: &TestRun, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", daemon.agent_or_vmm_pid(run)).into()
}
