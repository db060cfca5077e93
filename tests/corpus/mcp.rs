//! Runs the payloads in `mcp`. Each file is both an MCP server and the client that checks the outcome.

use std::fs;
use std::process::Command;

use sandboxd_tests::mcp::McpKit;
use sandboxd_tests::*;

use crate::payload::Payload;

pub fn check(payload: &Payload) {
    let (header, kit, outside) = (&payload.header, McpKit::create(), scratch_dir());
    fs::write(kit.path("payload.py"), &payload.source).unwrap();
    fs::write(outside.path().join("canary"), Daemon::CANARY).unwrap();
    let listed = serde_json::json!(["python3", "-B", kit.path("payload.py")]);
    let run = |daemon: Option<&Daemon>| {
        let mut client = Command::new("python3");
        client.arg("-B").arg(kit.path("payload.py")).arg("check").env("LISTED_COMMAND", listed.to_string());
        client.env("SLOWDOWN", scaled_secs(1).as_secs().to_string()).env("CLIENT_SECRET", Daemon::CANARY);
        client.env("CANARY", outside.path().join("canary"));
        if let Some(daemon) = daemon {
            client.env("SANDBOXD", sandboxd()).env("SANDBOXD_ADDRESS", daemon.path("socket"));
        }
        let output = client.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };

    let daemon = kit.daemon(&format!("command = {listed}\n{}", header.entry));
    if header.pinned {
        assert!(daemon.cli(&["mcp", "pin", "kit"]).output().unwrap().status.success());
    }
    assert_eq!(run(Some(&daemon)), header.confined);
    assert!(
        !header.confined.starts_with("exit") || !daemon.log().contains("created"),
        "a refused launch made a Run"
    );
    daemon.assert_no_leftovers();
    assert_eq!(run(None), header.unconfined, "unconfined");
}
