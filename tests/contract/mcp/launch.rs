//! Tests of which MCP servers may start, and of the environment, files and secrets that a server gets.

use std::collections::BTreeMap;
use std::fs;

use sandboxd_tests::internet::{Internet, TOKEN};
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

use super::cli;

#[tokio::test]
async fn with_no_configured_servers_nothing_starts_even_for_root() {
    let daemon = Daemon::start();
    for launch in [launch_by_name("kit"), McpLaunch { command: vec!["true".into()], ..Default::default() }] {
        assert_refused(
            daemon.client().start_session(launch).await,
            Code::PermissionDenied,
            "SERVER_NOT_ALLOWED",
        );
    }
    assert_eq!(cli(&daemon, &["mcp", "run", "--", "true"]).0, 125);
    assert!(!daemon.log().contains("created"));
}

#[tokio::test]
async fn a_server_gets_only_the_base_variables_its_entrys_variables_and_permitted_ones() {
    let kit = McpKit::create();
    let daemon =
        kit.daemon("env = { FIXED = 'f' }\npass_env = ['OPTIONAL', 'UNSET']\nrequire_env = ['NEEDED']");
    let mut command = daemon.cli(&["mcp", "run", "kit", "--env=OPTIONAL=o"]);
    command.env("NEEDED", "passed-value").env("OTHER", "x");
    let mut client = StdioClient::start(command);
    client.initialize().await;
    let listed = client.text("environment", json!({})).await;
    let env: BTreeMap<_, _> = listed.lines().filter_map(|line| line.split_once('=')).collect();
    assert_eq!(
        Vec::from_iter(env.keys().copied()),
        ["FIXED", "HOME", "LANG", "LOGNAME", "NEEDED", "OPTIONAL", "PATH", "USER"]
    );
    assert_eq!([env["FIXED"], env["NEEDED"], env["OPTIONAL"]], ["f", "passed-value", "o"]);
    assert!(!format!("{:?}", daemon.client().list().await).contains("passed-value"));

    for (flags, variable) in
        [(&[][..], "NEEDED"), (&["--env=NEEDED="], "NEEDED"), (&["--env=NEEDED=n", "--env=FIXED=x"], "FIXED")]
    {
        let (status, text) = cli(&daemon, &[&["mcp", "run", "kit"], flags].concat());
        assert!(status == 125 && text.contains(variable), "{text}");
    }
    assert_eq!(daemon.log().matches("created").count(), 1);
}

#[tokio::test]
async fn by_default_only_the_scratch_folders_can_be_written() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(
        &(kit.config_entry("kit", "handshake", "user = 'root'")
            + &kit.config_entry("open", "handshake", "user = 'root'\nread_only_root = false")),
    );
    let writable = "for folder in / /etc /home/sandbox /tmp /var/tmp /workspace; do touch $folder/x 2>/dev/null && echo $folder; done";
    assert_eq!(daemon.session("kit").await.sh(writable).await, "/tmp\n/var/tmp\n/workspace");
    assert!(daemon.client().list().await[0].enforcement.as_ref().unwrap().read_only_root);
    assert_eq!(daemon.session("open").await.sh(writable).await.lines().count(), 6);
}

#[tokio::test]
async fn nobody_can_act_in_a_servers_run() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let _session = daemon.session("kit").await;
    let (client, listed) = (daemon.client(), daemon.client().list().await.remove(0));
    assert_eq!(listed.mcp_server, "kit");
    let (run, run_id) = (TestRun { client: client.clone(), id: listed.id.clone() }, listed.id);
    let calls =
        client.calls().list_calls(ListCallsRequest { run_id: run_id.clone(), ..Default::default() }).await;
    let call_id = calls.unwrap().into_inner().calls.remove(0).id;

    let exec = ExecRequest { run_id: run_id.clone(), command: Some(argv(&["true"])), ..Default::default() };
    let attach = AttachCallRequest { run_id, call_id: call_id.clone(), ..Default::default() };
    for outcome in [
        client.calls().exec(exec).await.map(drop),
        client.calls().attach_call(attach).await.map(drop),
        run.write_stdin(&call_id, "{}\n", None, false).await.map(drop),
        run.write("planted", "x").await.map(drop),
        run.update_egress(UpdateEgressRequest { add_rules: vec!["*".into()], ..Default::default() })
            .await
            .map(drop),
    ] {
        assert_refused(outcome, Code::PermissionDenied, "RUN_SEALED");
    }
}

#[tokio::test]
async fn a_token_is_a_placeholder_and_only_an_exposed_secret_enters() {
    let (internet, kit) = (Internet::start(), McpKit::create());
    let password = internet.path("password");
    fs::write(&password, "real-password\n").unwrap();
    let daemon = internet.daemon(&format!(
        "secrets.DB = {{ file = {password:?}, expose = true, variable = 'PGPASSWORD' }}\n{}",
        kit.config_entry("kit", "handshake", "secrets = ['TOKEN', 'DB']\nallow = ['api.test']")
    ));
    let session = daemon.session("kit").await;
    let env = session.text("environment", "").await;
    assert!(env.contains("PGPASSWORD=real-password\n") && !env.contains(TOKEN), "{env}");
    assert!(
        session
            .sh("curl -sS -H \"Authorization: Bearer $TOKEN\" https://api.test/welcome")
            .await
            .starts_with("welcome")
    );
    let denied = session.call("shell", json!({"line": "curl https://open.test"})).await.unwrap();
    assert_eq!(denied.denials[0].missing_rule, "open.test");
    assert!(cli(&daemon, &["mcp", "logs", "kit"]).1.contains("denied open.test"));

    let run = daemon.client().list().await.remove(0);
    assert_eq!(run.enforcement.as_ref().unwrap().exposed_secrets, ["DB"]);
    let stored = ["state/sandboxd.db", "state/sandboxd.db-wal", "log"]
        .map(|name| fs::read(daemon.path(name)).unwrap())
        .concat();
    assert!(
        !String::from_utf8_lossy(&stored).contains("real-password")
            && !format!("{run:?}").contains("real-password")
    );
    let request = CreateRunRequest {
        secrets: vec![Secret { name: "DB".into(), ..Default::default() }],
        ..Default::default()
    };
    assert_refused(daemon.client().create(request).await, Code::InvalidArgument, "INVALID_FIELD");
}

#[tokio::test]
async fn a_missing_program_is_named_by_both_the_rpc_and_the_relay() {
    let kit = McpKit::create();
    let daemon = kit.daemon("command = ['no-such-server']");
    let status = assert_refused(
        daemon.client().start_session(launch_by_name("kit")).await,
        Code::FailedPrecondition,
        "SERVER_FAILED",
    );
    assert!(status.message().contains("no-such-server"), "{status}");
    let mut client = StdioClient::start(daemon.cli(&["mcp", "run", "kit"]));
    assert!(
        client.ask("initialize", json!({})).await["error"]["message"]
            .as_str()
            .unwrap()
            .contains("no-such-server")
    );
    assert_eq!(client.process.wait().await.unwrap().code(), Some(125));
}

#[tokio::test]
async fn the_server_of_a_typed_session_does_not_outlive_its_daemon_for_long() {
    let kit = McpKit::create();
    let mut daemon = kit.daemon("");
    for end in [Daemon::kill, Daemon::stop] {
        daemon.session("kit").await;
        end(&mut daemon);
        daemon.restart();
        daemon.assert_no_leftovers();
    }
}

#[tokio::test]
async fn with_no_daemon_a_private_one_serves_and_leaves_nothing() {
    let (kit, dir) = (McpKit::create(), scratch_dir());
    let config =
        format!("state_dir = {:?}\n{}", dir.path().join("state"), kit.config_entry("kit", "handshake", ""));
    fs::write(dir.path().join("config"), complete_config(&config)).unwrap();
    let mut command = std::process::Command::new(sandboxd());
    command
        .args(["mcp", "run", "kit", "--config"])
        .arg(dir.path().join("config"))
        .env_remove("SANDBOXD_ADDRESS");
    let mut client = StdioClient::start(command);
    client.initialize().await;
    assert_eq!(client.text("echo", json!({"text": "hi"})).await, "hi");
    assert!(client.process.wait().await.unwrap().success());
    assert_eq!(fs::read_dir(dir.path().join("state/private")).unwrap().count(), 0);
}
