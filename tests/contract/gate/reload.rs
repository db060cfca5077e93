//! Tests of reloading the config and the policy without a restart. `check` and `show` test the other
//! `config` commands.

mod check;
mod show;

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use sandboxd_tests::internet::*;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use tonic::Code;

use super::*;

const NO_COMMANDS: &str =
    r#"permit(principal, action, resource); forbid(principal, action == Action::"exec", resource);"#;

#[tokio::test]
async fn a_bad_file_is_rejected_whole_and_a_good_one_takes_effect() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&policy_config(&kit, NO_COMMANDS));
    let (run, admin) = (daemon.run().await, format!("admins = [{ALICE}]\n"));
    for (rules, more, expected) in [
        ("permit(principal, action", "", "policy.cedar: line 1"),
        (ALLOW_ALL, "limits.rnus = 1", "did you mean `runs`"),
        (ALLOW_ALL, "node = 'other'", "needs a restart"),
    ] {
        daemon.configure(&[&admin, &policy_config(&kit, rules), more].concat());
        let (status, text) = cli(&daemon, &["config", "reload"]);
        assert!(status == 1 && text.contains(expected) && text.contains("the old one stays"), "{text}");
        assert_refused(run.try_exec(shell("true")).await, Code::PermissionDenied, "POLICY_DENIED");
        assert_refused(
            daemon.client_as(ALICE).host().reload_config(ReloadConfigRequest {}).await,
            Code::PermissionDenied,
            "ADMIN_ONLY",
        );
    }
    daemon.configure(&[admin, policy_config(&kit, ALLOW_ALL)].concat());
    kill_process(Pid::from_raw(daemon.pid() as i32).unwrap(), Signal::HUP).unwrap();
    eventually("it has reloaded", async || {
        run.with_client(daemon.client_as(ALICE)).try_exec(shell("true")).await.is_ok()
    })
    .await;
    fs::remove_file(daemon.path("config.toml")).unwrap();
    assert_eq!(cli(&daemon, &["config", "reload"]).0, 1);
    daemon.configure("");
}

#[tokio::test]
async fn access_removed_from_the_config_is_revoked_from_live_runs_and_sessions() {
    let (internet, kit) = (Internet::start(), McpKit::create());
    let daemon =
        internet.daemon(&format!("profiles.default.secrets = ['TOKEN']\n{}", payments_config(&kit, "")));
    let (run, session) = (
        internet.run(daemon.client(), request_allowing(&["api.test"])).await,
        daemon.session("payments").await,
    );
    let welcome = async || run.exec_net_program("print(status(call_api('/welcome')))").await.success();
    assert_eq!(welcome().await, "200");
    daemon.reload(&internet.config(&format!(
        "secrets.TOKEN.methods = ['POST']\n{}",
        payments_config(&kit, "tools = ['count']")
    )));
    assert_eq!([welcome().await, session.text("count", "").await], ["403", "0"]);
    assert_refused(session.call("refund", r#"{"amount":1}"#).await, Code::NotFound, "TOOL_NOT_FOUND");
    daemon.reload(&internet.config(""));
    assert_refused(session.call("count", "").await, Code::NotFound, "SESSION_NOT_FOUND");
    assert_eq!(run.client.list().await.len(), 1);
}
