//! Runs the payloads in `archives`. Each builds a hostile image. sandboxd imports and runs that image, and
//! the control unpacks it with no checks.

use std::fs;

use sandboxd_tests::images::{ImageWorkspace, assert_success};
use sandboxd_tests::*;

use crate::payload::Payload;

pub fn check(payload: &Payload) {
    let run = |daemon: Option<&Daemon>| {
        let workspace = ImageWorkspace::create();
        fs::write(workspace.path("payload.py"), &payload.source).unwrap();
        fs::write(workspace.path("try_image.py"), include_str!("try_image.py")).unwrap();
        let mut python = workspace.command("python3");
        if let Some(daemon) = daemon {
            python.env("SANDBOXD", sandboxd()).env("SANDBOXD_ADDRESS", daemon.path("socket"));
            python.env("BACKEND", backend()).env("STATE", daemon.path("state"));
        }
        assert_success(python.args(["-B", "payload.py"]).output().unwrap())
    };
    let daemon = Daemon::with_config("images = { max_size = '16M', max_entries = 2000 }");
    assert_eq!(run(Some(&daemon)), payload.header.confined);
    assert!(daemon.peak_memory_bytes() < 128 * MIB);
    assert_eq!(run(None), payload.header.unconfined, "unconfined");
}
