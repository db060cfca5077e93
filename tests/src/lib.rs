//! The test harness that all the Rust suites and benchmarks share.
//!
//! A test starts its own [`Daemon`], calls it through a [`Client`], and works in a Run through a [`TestRun`].
//! The modules [`images`], [`internet`], [`mcp`], [`members`] and [`remote`] provide the registries, servers
//! and credentials that some tests need. These environment variables control the harness:
//!
//! - `SANDBOXD_TEST_BACKEND`: the backend of every Run that a test creates. The default is `jail`.
//! - `SANDBOXD_TEST_GUEST`: the folder with a microVM's kernel and images, from `tests/host/make-parts`.
//! - `SANDBOXD_TEST_SDKS`: the folder with the official MCP SDKs. The default is `target/sdks`.
//! - `SANDBOXD_TEST_SLOWDOWN`: how many times slower than usual this machine is, for example under emulation.
//! - `SANDBOXD_BIN`: the binary to test. The default is the `sandboxd` that Cargo built along with the tests.

mod client;
mod daemon;
pub mod images;
pub mod internet;
mod leftovers;
mod load_lock;
pub mod mcp;
pub mod members;
pub mod remote;
mod run;
mod settings;

use std::time::{Duration, Instant};

pub use sandboxd_proto::v1::*;
use tonic::{Code, Status};
use tonic_types::StatusExt;

pub use self::client::{Client, SOCKET_GID};
pub use self::daemon::{Daemon, sandboxd, scratch_dir, without_daemon};
pub use self::load_lock::{lock_for_heavy_load, lock_for_short_timeouts};
pub use self::run::{CallEvents, Outcome, TestRun, argv, shell};
pub use self::settings::{backend, complete_config, guest_dir, on_microvm, tools_image};

pub const MIB: i64 = 1 << 20;

/// Returns `seconds` multiplied by `SANDBOXD_TEST_SLOWDOWN`. Tests use it for timeouts, so that they also
/// pass on a slow machine.
pub fn scaled_secs(seconds: u64) -> Duration {
    let slowdown = std::env::var("SANDBOXD_TEST_SLOWDOWN").map_or(1, |factor| factor.parse().unwrap());
    Duration::from_secs(seconds * slowdown)
}

/// Returns `count` divided by `SANDBOXD_TEST_SLOWDOWN`. Tests use it for an amount of work that only has to
/// be large enough to reveal a leak.
pub fn scaled_count(count: u64) -> u64 {
    count / scaled_secs(1).as_secs()
}

/// Converts a duration to the type of an optional protobuf field.
pub fn proto_duration(duration: Duration) -> Option<prost_types::Duration> {
    Some(duration.try_into().unwrap())
}

/// Polls until `condition` holds. The generous timeout only keeps a failing test from hanging, and `what`
/// describes the condition in the failure message.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started_at = Instant::now();
    while !condition().await {
        assert!(started_at.elapsed() < scaled_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Asserts that a request failed with the given gRPC code and stable reason, and returns the error.
#[track_caller]
pub fn assert_refused<T>(outcome: Result<T, Status>, code: Code, reason: &str) -> Status {
    let Err(status) = outcome else { panic!("expected {reason}, but it succeeded") };
    let found = status.get_details_error_info().map(|info| info.reason).unwrap_or_default();
    assert_eq!((status.code(), &found[..]), (code, reason), "{}", status.message());
    status
}

/// Asserts that a request failed because a limit was reached. The error must state `bound` and suggest a
/// delay before a retry.
#[track_caller]
pub fn assert_refused_at_bound<T>(outcome: Result<T, Status>, reason: &str, bound: usize) {
    let status = assert_refused(outcome, Code::ResourceExhausted, reason);
    assert!(status.message().contains(&bound.to_string()) && retry_delay(&status).is_some(), "{status}");
}

/// Returns the request field that an error names, or an empty string.
pub fn error_field(status: &Status) -> String {
    status
        .get_details_bad_request()
        .map(|details| details.field_violations[0].field.clone())
        .unwrap_or_default()
}

/// Returns the entry `name` of the metadata in an error's details, or an empty string.
pub fn error_detail(status: &Status, name: &str) -> String {
    status.get_details_error_info().and_then(|mut info| info.metadata.remove(name)).unwrap_or_default()
}

pub fn retry_delay(status: &Status) -> Option<Duration> {
    status.get_details_retry_info()?.retry_delay
}

/// Moves this thread into a new network namespace that has only a loopback device. Every thread and process
/// that this thread starts afterwards is in that namespace too.
pub fn isolate_network() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    let bring_up_loopback = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x49))";
    assert!(
        std::process::Command::new("python3").args(["-c", bring_up_loopback]).status().unwrap().success()
    );
}
