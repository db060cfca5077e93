//! Tests of `mcp install` with the real npx. The tests with uvx are in `tests/sdks`.

use std::fs;
use std::process::Command;

use sandboxd_tests::internet::*;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

use super::cli;

/// A script that builds an npm package. The package's install script records its environment, which files it
/// can see, and whether it can reach a host other than its registry.
const MAKE_PACKAGE: &str = r#"
mkdir package && (echo '#!/usr/bin/env python3'; cat "$0") >package/server && chmod +x package/server
fields='"name": "tiny", "version": "1.0.0", "bin": {"other-name": "server"},
  "scripts": {"postinstall": "(env; ls /private; curl -sS --cacert /ca.pem https://api.test/welcome) >noted 2>&1; true"}'
echo "{$fields}" >package/package.json && tar czf tiny.tgz package
echo '{"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
  {'"$fields"', "dist": {"tarball": "https://open.test/files/tiny.tgz"}}}}' >tiny"#;

#[tokio::test]
async fn an_npx_server_names_its_denied_host_and_once_installed_starts_offline() {
    let (internet, kit) = (Internet::start(), McpKit::create());
    let mut make = Command::new("sh");
    assert!(
        make.args(["-ec", MAKE_PACKAGE])
            .arg(kit.path("kit.py"))
            .current_dir(internet.path("files"))
            .status()
            .unwrap()
            .success()
    );
    fs::copy(internet.path("ca.pem"), kit.path("ca.pem")).unwrap();
    let keys = format!(
        "command = ['npx', '-y', 'tiny', 'stateless']\nimage = '{}'\nsecrets = ['TOKEN']\nmounts = ['{}:/private']\n\
         launcher_mounts = ['{}:/ca.pem']\nenv = {{ npm_config_registry = 'https://open.test/files/', npm_config_cafile = '/ca.pem' }}",
        tools_image(),
        kit.path("").display(),
        kit.path("ca.pem").display(),
    );
    let daemon = internet.daemon(&kit.config_entry("tiny", "", &keys));

    let mut client = StdioClient::start(daemon.cli(&["mcp", "run", "tiny"]));
    let error = client.ask("initialize", json!({})).await["error"]["message"].to_string();
    assert!(error.contains("denied open.test") && error.contains("mcp install tiny"), "{error}");
    assert!(cli(&daemon, &["mcp", "ls"]).1.contains("not installed"));
    let (status, text) = cli(&daemon, &["mcp", "install", "tiny"]);
    assert_eq!(status, 0, "{text}");
    let seen = internet.take_observations();
    assert!(seen.iter().all(|observation| !observation.description.contains("api.test")), "{seen:?}");
    assert!(text.contains("denied api.test"), "{text}");
    assert!(cli(&daemon, &["mcp", "ls"]).1.contains("ready"));

    let session = daemon.session("tiny").await;
    assert_eq!(session.session.protocol_version, "2026-07-28");
    let recorded = session.sh("cat /opt/mcp/_npx/*/node_modules/tiny/noted").await;
    assert!(
        recorded.contains("No such file") && recorded.contains("PATH=") && !recorded.contains("TOKEN"),
        "{recorded}"
    );
    assert!(session.sh("touch /opt/mcp/_npx/*/node_modules/tiny/server").await.contains("Read-only"));
    assert!(internet.take_observations().is_empty());
}

#[tokio::test]
async fn only_a_launchers_command_can_be_installed() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let install =
        daemon.client().mcp().install_mcp_server(InstallMcpServerRequest { server: "kit".into() }).await;
    let status =
        assert_refused(install.unwrap().into_inner().message().await, Code::InvalidArgument, "INVALID_FIELD");
    assert!(status.message().contains("npx or uvx"));
}
