//! Tests of what `sandboxd run` leaves behind when the CLI is killed, and after a dry run.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Stdio};

use sandboxd_tests::*;

use super::*;

const WAIT_FOR_GO: &str = "hostname; until [ -e go ]; do sleep 0.1; done; echo done";

/// Starts the CLI, and waits until its command has printed the hostname, which is the id of the Run.
fn start_cli(daemon: &Daemon, arguments: &[&str]) -> (Child, TestRun) {
    let mut child = daemon.cli(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, TestRun { client: daemon.client(), id: line.trim().into() })
}

fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

async fn wait_until_destroyed(run: &TestRun) {
    eventually("the Run is destroyed", async || {
        run.get().await.is_err_and(|status| status.code() == Code::NotFound)
    })
    .await;
}

#[tokio::test]
async fn a_killed_cli_loses_its_run_and_a_living_cli_keeps_its_run_through_a_restart() {
    let mut daemon = Daemon::start();
    let (mut living, _) =
        start_cli(&daemon, &["run", "-i", "--timeout", "10m", "--", "sh", "-c", "hostname; cat"]);
    let detached = TestRun {
        client: daemon.client(),
        id: cli(&daemon, &["run", "-d", "true"]).1.lines().next().unwrap().into(),
    };
    let (killed, run) = start_cli(&daemon, &["run", "--timeout", "10m", "--", "sh", "-c", WAIT_FOR_GO]);
    daemon.kill();
    kill(killed);
    daemon.restart();

    wait_until_destroyed(&run.with_client(daemon.client())).await;
    living.stdin.take().unwrap().write_all(b"still here").unwrap();
    let mut rest = String::new();
    living.stdout.take().unwrap().read_to_string(&mut rest).unwrap();
    assert_eq!((living.wait().unwrap().code(), &rest[..]), (Some(0), "still here"));
    detached.with_client(daemon.client()).get().await.unwrap();
}

#[tokio::test]
async fn a_killed_cli_with_a_key_keeps_its_run_until_its_command_has_ended() {
    let daemon = Daemon::start();
    let arguments = ["run", "--key", "k", "--timeout", "10m", "--", "sh", "-c", WAIT_FOR_GO];
    let (keyed_cli, keyed_run) = start_cli(&daemon, &arguments);
    kill(keyed_cli);
    let (plain_cli, plain_run) =
        start_cli(&daemon, &["run", "--timeout", "10m", "--", "sh", "-c", WAIT_FOR_GO]);
    kill(plain_cli);

    wait_until_destroyed(&plain_run).await;
    keyed_run.write("go", "").await.unwrap();
    // The Run outlasts its command for long enough that a CLI which has lost its connection can come back.
    let (later_cli, later_run) =
        start_cli(&daemon, &["run", "--timeout", "10m", "--", "sh", "-c", WAIT_FOR_GO]);
    kill(later_cli);
    wait_until_destroyed(&later_run).await;
    keyed_run.get().await.unwrap();
    wait_until_destroyed(&keyed_run).await;
    let (status, text) = cli(&daemon, &arguments);
    assert!(status == 0 && text.contains(&format!("{}\ndone", keyed_run.id)), "{text}");
}

#[tokio::test]
async fn a_run_with_a_key_is_kept_while_its_command_waits_for_an_approval() {
    let kit = McpKit::create();
    let rule = r#"@ask("look") forbid(principal, action == Action::"exec", resource)
                  when { context.arguments.program == "hostname" };"#;
    let daemon = Daemon::with_config(&(policy_config(&kit, &format!("{ALLOW_ALL}{rule}")) + USERS));
    let arguments = ["run", "--key", "k", "hostname"];
    assert_eq!(cli(&daemon, &arguments).0, 125);
    let (plain_cli, plain_run) =
        start_cli(&daemon, &["run", "--timeout", "10m", "--", "sh", "-c", WAIT_FOR_GO]);
    kill(plain_cli);

    wait_until_destroyed(&plain_run).await;
    let listed = daemon.client().approvals().list_approvals(ListApprovalsRequest::default()).await.unwrap();
    let approval = listed.into_inner().approvals.remove(0);
    assert_eq!(daemon.client().list().await[0].id, approval.run_id);
}

#[tokio::test]
async fn a_dry_run_makes_no_run_and_uses_no_rate_but_checks_the_command() {
    let kit = McpKit::create();
    let rules = r#"forbid(principal, action == Action::"exec", resource)
                   when { context.arguments.program == "rm" || context.arguments.detached };"#;
    let limits = "limits.rates = { create_run = '1/h', exec = '1/h' }";
    let daemon = Daemon::with_config(&(policy_config(&kit, &format!("{ALLOW_ALL}{rules}")) + limits));
    let dry_run = |arguments: &[&str]| cli(&daemon, &[&["run", "--dry-run"], arguments].concat());
    for _ in 0..2 {
        let (status, text) = dry_run(&["true"]);
        assert!(status == 0 && text.contains("would be started"), "{text}");
    }
    for (arguments, problem) in [
        (&["rm", "file"][..], "policy"),
        (&["-d", "true"], "policy"),
        (&["--timeout", "0s", "true"], "--timeout"),
    ] {
        let (status, text) = dry_run(arguments);
        assert!(status == 125 && text.contains(problem), "{arguments:?}: {text}");
    }
    assert!(!daemon.log().contains("created"), "{}", daemon.log());

    assert_eq!(cli(&daemon, &["run", "true"]).0, 0);
    let (status, text) = dry_run(&["true"]);
    assert!(status == 125 && text.contains("rate"), "{text}");
}

#[tokio::test]
async fn a_run_is_not_destroyed_when_another_request_has_taken_its_commands_key() {
    let daemon = Daemon::start();
    // This call takes the command's key, as a concurrent `run --key k` with another command would.
    let other_run = daemon.run().await;
    assert_eq!(cli(&daemon, &["exec", "--key", "k/1/call", &other_run.id, "true"]).0, 0);

    // With `--detach` the Run needs no hold, so only the CLI could destroy it.
    let (status, text) = cli(&daemon, &["run", "-d", "--key", "k", "true"]);
    assert!(status == 125 && text.contains("--key: it belongs to a different request"), "{text}");
    assert_eq!(daemon.client().list().await.len(), 2);
}

#[tokio::test]
async fn a_dry_run_with_a_key_says_whether_the_command_would_be_started_replayed_or_refused() {
    let kit = McpKit::create();
    let rule = r#"forbid(principal, action == Action::"exec", resource)
                  when { context.arguments.program == "rm" };"#;
    let daemon = Daemon::with_config(&policy_config(&kit, &format!("{ALLOW_ALL}{rule}")));
    let assert_dry_run = |arguments: &[&str], expected_status: i32, expected_text: &str| {
        let (status, text) = cli(&daemon, &[&["run", "--dry-run", "--key", "k"], arguments].concat());
        assert!(status == expected_status && text.contains(expected_text), "{arguments:?}: {status} {text}");
    };
    assert_dry_run(&["true"], 0, "would be started");
    assert_dry_run(&["rm", "file"], 125, "policy");
    assert!(!daemon.log().contains("created"), "{}", daemon.log());

    // The refused command leaves a first attempt whose Run is gone, and whose command never started.
    assert_eq!(cli(&daemon, &["run", "--key", "k", "rm", "file"]).0, 125);
    assert_dry_run(&["true"], 0, "would be started");

    assert_eq!(cli(&daemon, &["run", "--key", "k", "true"]).0, 0);
    assert_dry_run(&["true"], 0, "would be replayed");
    assert_dry_run(&["--json", "true"], 0, r#""replayed":true"#);
    assert_dry_run(&["false"], 125, "--key: it belongs to a different request");
    assert_dry_run(&["--label", "a=b", "true"], 125, "--key: it belongs to a different request");
    assert!(daemon.client().list().await.is_empty());
}
