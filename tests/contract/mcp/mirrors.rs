//! Tests of `mcp install` with a mirror on the host's loopback.

use std::net::TcpStream;
use std::process::{Command, Stdio};

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;

use super::cli;

/// A script that builds an npm package, whose archive is served from another port than its index.
const MAKE_PACKAGE: &str = r#"
mkdir package && (echo '#!/usr/bin/env python3'; cat "$0") >package/server && chmod +x package/server
fields='"name": "tiny", "version": "1.0.0", "bin": {"tiny": "server"}'
echo "{$fields}" >package/package.json && tar czf tiny.tgz package
echo '{"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
  {'"$fields"', "dist": {"tarball": "http://127.0.0.1:8002/tiny.tgz"}}}}' >tiny"#;

#[tokio::test]
async fn a_mirror_on_the_hosts_loopback_implies_its_port_and_other_ports_must_be_listed() {
    isolate_network();
    let (kit, mirror) = (McpKit::create(), scratch_dir());
    let mut make = Command::new("sh");
    assert!(
        make.args(["-ec", MAKE_PACKAGE])
            .arg(kit.path("kit.py"))
            .current_dir(&mirror)
            .status()
            .unwrap()
            .success()
    );
    let _servers = ["8001", "8002"].map(|port| {
        let mut server = tokio::process::Command::new("python3");
        server.args(["-m", "http.server", "-b", "127.0.0.1", port]).current_dir(&mirror);
        server.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap()
    });
    for port in [8001, 8002] {
        eventually("the mirror listens", async || TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
    }
    let keys = format!("command = ['npx', '-y', 'tiny']\nimage = '{}'", tools_image());
    let config = |ports| {
        let env = "npm_config_registry = 'http://localhost:8001/', npm_config_fetch_retries = '0'";
        format!(
            "mcp_install = {{ host_ports = {ports}, env = {{ {env} }} }}\n{}",
            kit.config_entry("tiny", "", &keys)
        )
    };
    let daemon = Daemon::with_config(&config("[]"));
    let (status, text) = cli(&daemon, &["mcp", "install", "tiny"]);
    assert!(status != 0 && text.contains("127.0.0.1:8002"), "{text}");
    daemon.reload(&config("[8002]"));
    let (status, text) = cli(&daemon, &["mcp", "install", "tiny"]);
    assert_eq!(status, 0, "{text}");
    let connect = "python3 -c \"import socket; socket.create_connection(('127.0.0.1', 8001))\"";
    assert!(daemon.session("tiny").await.sh(connect).await.contains("refused"));
}
