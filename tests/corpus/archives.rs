//! The payloads in `archives`. Each makes an image, and has it imported and run, or unpacked with no care.

use std::fs;

use sandboxd_tests::images::{Workshop, succeeded};
use sandboxd_tests::*;

use crate::payload::Payload;

pub fn check(payload: &Payload) {
    let run = |through: Option<&Daemon>| {
        let workshop = Workshop::open();
        fs::write(workshop.path("payload.py"), &payload.source).unwrap();
        fs::write(workshop.path("trial.py"), include_str!("trial.py")).unwrap();
        let mut python = workshop.command("python3");
        if let Some(daemon) = through {
            python.env("SANDBOXD", sandboxd()).env("SANDBOXD_ADDRESS", daemon.path("socket"));
            python.env("BACKEND", backend()).env("STATE", daemon.path("state"));
        }
        succeeded(python.args(["-B", "payload.py"]).output().unwrap())
    };
    let daemon = Daemon::with_config("images = { max_size = '16M', max_entries = 2000 }");
    assert_eq!(run(Some(&daemon)), payload.header.confined);
    assert!(daemon.peak_memory_bytes() < 128 * MIB);
    assert_eq!(run(None), payload.header.unconfined, "unconfined");
}
