//! What only a microVM has, on real Firecracker. `make test-microvm` runs it, with the contract suite and the corpus.

mod copies;
mod failures;
mod mcp;
mod restores;
mod setup;
mod snapshots;
mod templates;
mod vmm;

use std::path::PathBuf;

use sandboxd_tests::*;

/// Fails where these tests would only be trying jails.
fn daemon(config: &str) -> Daemon {
    assert!(on_microvm(), "run `make test-microvm`");
    Daemon::with_config(config)
}

/// A path beneath /proc for the VMM of a Run.
fn of_vmm(daemon: &Daemon, run: &TestRun, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", daemon.server_of(run)).into()
}
