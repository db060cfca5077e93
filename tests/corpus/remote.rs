//! Runs the payloads in `remote`. Each file is a remote MCP server, and also checks what its canary has
//! received.

use std::fs;
use std::process::Command;

use sandboxd_tests::*;

use crate::payload::Payload;

pub fn check(payload: &Payload) {
    let (daemon, dir) = (Daemon::start(), scratch_dir());
    for (name, source) in [
        ("remote.py", include_str!("../src/mcp/remote.py")),
        ("try_remote.py", include_str!("try_remote.py")),
        ("payload.py", &payload.source),
    ] {
        fs::write(dir.path().join(name), source).unwrap();
    }
    let run = |is_confined: bool| {
        let mut command = Command::new("python3");
        command.args(["-B", "payload.py"]).current_dir(dir.path());
        if is_confined {
            command.env("SANDBOXD", sandboxd()).env("SANDBOXD_ADDRESS", daemon.path("socket"));
            command.env("CONFIG", daemon.path("config.toml"));
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };
    assert_eq!(run(true), payload.header.confined);
    daemon.assert_no_leftovers();
    assert_eq!(run(false), payload.header.unconfined, "unconfined");
}
