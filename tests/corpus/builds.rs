//! Runs the payloads in `builds`. Each writes a hostile Dockerfile. sandboxd builds it, and the control does
//! what it says with no checks.

use std::fs;

use sandboxd_tests::images::{ImageWorkspace, assert_success};
use sandboxd_tests::internet::Internet;
use sandboxd_tests::*;

use crate::payload::Payload;

pub fn check(payload: &Payload) {
    let run = |daemon: Option<&Daemon>| {
        let workspace = ImageWorkspace::create();
        fs::write(workspace.path("payload.py"), &payload.source).unwrap();
        fs::write(workspace.path("try_build.py"), include_str!("try_build.py")).unwrap();
        let mut python = workspace.command("python3");
        python.env("SLOWDOWN", scaled_secs(1).as_secs().to_string());
        if let Some(daemon) = daemon {
            python.env("SANDBOXD", sandboxd()).env("SANDBOXD_ADDRESS", daemon.path("socket"));
            python.env("BACKEND", backend());
        }
        assert_success(python.args(["-B", "payload.py"]).output().unwrap())
    };
    let internet = payload.header.denial.is_some().then(Internet::start);
    let daemon = internet.as_ref().map_or_else(Daemon::start, |internet| internet.daemon(""));
    assert_eq!(run(Some(&daemon)), payload.header.confined);
    assert!(daemon.peak_memory_bytes() < 128 * MIB);
    assert!(internet.iter().all(|internet| internet.take_observations().is_empty()));
    assert_eq!(run(None), payload.header.unconfined, "unconfined");
}
