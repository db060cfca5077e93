//! Runs the payloads in `gateway`. Each is an HTTP client that tries to reach a tool through `sandboxd mcp
//! gateway`, and then through the control in `try_gateway.py`.

use std::fs;
use std::process::Command;

use sandboxd_tests::mcp::McpKit;
use sandboxd_tests::*;

use crate::payload::Payload;

/// The user that the gateway runs as.
const UID: u32 = 65534;

pub fn check(payload: &Payload) {
    let kit = McpKit::create();
    fs::write(kit.path("payload.py"), &payload.source).unwrap();
    fs::write(kit.path("try_gateway.py"), include_str!("try_gateway.py")).unwrap();
    let run = |daemon: Option<&Daemon>| {
        let mut client = Command::new("python3");
        client.arg("-B").arg(kit.path("payload.py")).env("SLOWDOWN", scaled_secs(1).as_secs().to_string());
        client.env("SANDBOXD", sandboxd()).env("GATEWAY_USER", format!("{UID}:{SOCKET_GID}"));
        client.env("SANDBOXD_ADDRESS", daemon.map(|daemon| daemon.path("socket")).unwrap_or_default());
        let output = client.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };

    let daemon = kit.daemon(&format!("callers = ['uid:{UID}']"));
    assert_eq!(run(Some(&daemon)), payload.header.confined);
    assert_eq!(run(None), payload.header.unconfined, "unconfined");
}
