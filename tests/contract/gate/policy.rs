//! Tests of what a policy can see and deny, and of dry runs.

mod checks;

use std::time::Duration;

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use tonic::Code;

use super::*;

#[tokio::test]
async fn every_action_can_be_denied_even_to_root_and_nothing_keeps_a_run_from_being_stopped() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&payments_config(&kit, ""));
    let (run, session) = (daemon.run().await, daemon.session("payments").await);
    let call_id = run.start(argv(&["sleep", "3000"])).await;
    daemon.reload(
        &(policy_config(&kit, &format!(r#"{ALLOW_ALL} @id("closed") forbid(principal, action, resource);"#))
            + &payments_config(&kit, "")),
    );

    let secret = UpdateSecretRequest { run_id: run.id.clone(), name: "A".into(), value: "a".into() };
    for outcome in [
        run.client.create(Default::default()).await.map(drop),
        run.extend(Duration::from_secs(600)).await.map(drop),
        run.update_egress(UpdateEgressRequest {
            add_rules: vec!["example.com".into()],
            ..Default::default()
        })
        .await
        .map(drop),
        run.client.runs().update_secret(secret).await.map(drop),
        run.try_exec(shell("true")).await.map(drop),
        run.read("/etc/passwd").await.map(drop),
        run.write("new", "").await.map(drop),
        crate::ports::exchange(&run, 80, vec![]).await.map(drop),
        run.client.start_session(launch_by_name("payments")).await.map(drop),
        session.call("count", "").await.map(drop),
    ] {
        assert_eq!(
            error_detail(&assert_refused(outcome, Code::PermissionDenied, "POLICY_DENIED"), "rule"),
            "closed"
        );
    }
    let records = run.client.audit_records("").await;
    let denied = records
        .iter()
        .filter(|record| record["detail"]["rule"] == "closed")
        .map(|record| record["action"].as_str().unwrap());
    assert_eq!(
        denied.collect::<Vec<_>>().join(" "),
        "create_run extend_run update_egress update_secret exec read_file write_file forward start_server call_tool"
    );

    run.update_egress(UpdateEgressRequest { remove_all: true, ..Default::default() }).await.unwrap();
    assert_eq!(run.cancel(&call_id).await.ending(), Ending::Canceled);
    session.stop().await.and(run.destroy().await).unwrap();
}

#[tokio::test]
async fn a_rule_sees_the_caller_the_profile_and_the_arguments_and_one_that_fails_denies() {
    let rules = r#"
        permit(principal in Tenant::"acme", action, resource);
        forbid(principal, action, resource == Profile::"large") unless { principal.scopes.contains("approve") };
        forbid(principal, action == Action::"create_run", resource) when { context.arguments.memory.greaterThan(decimal("536870912.0")) };
        forbid(principal, action == Action::"exec", resource) when { context.arguments.line like "rm *" };
        @id("unlabeled") forbid(principal, action == Action::"read_file", resource) when { context.labels.team == "x" };
        @ask forbid(principal, action == Action::"write_file", resource);"#;
    let kit = McpKit::create();
    let daemon =
        Daemon::with_config(&[USERS, &policy_config(&kit, rules), "profiles.large.pids = 300"].concat());
    let [alice, bob, carol] = [ALICE, BOB, CAROL].map(|uid| daemon.client_as(uid));
    let large = CreateRunRequest { profile: "large".into(), ..Default::default() };
    let run = bob.create(large.clone()).await.unwrap();
    run.exec(argv(&["echo", "rm"])).await.success();
    for outcome in [
        carol.create(Default::default()).await.map(drop),
        alice.create(large).await.map(drop),
        alice
            .create(CreateRunRequest {
                caps: Some(Caps { memory_bytes: Some(512 * MIB + 1), ..Default::default() }),
                ..Default::default()
            })
            .await
            .map(drop),
        run.try_exec(argv(&["rm", "x"])).await.map(drop),
        run.write("new", "").await.map(drop),
    ] {
        assert_refused(outcome, Code::PermissionDenied, "POLICY_DENIED");
    }
    assert_eq!(
        error_detail(
            &assert_refused(run.read("/etc/passwd").await, Code::PermissionDenied, "POLICY_FAILED"),
            "rule"
        ),
        "unlabeled"
    );
}

#[tokio::test]
async fn a_run_remembers_its_commands_through_a_crash() {
    let kit = McpKit::create();
    let mut daemon = Daemon::with_config(&policy_config(
        &kit,
        &format!("{ALLOW_ALL} @ask forbid(principal, action, resource) when {{ context.is_repeat }};"),
    ));
    let (run, other) = (daemon.run().await, daemon.run().await);
    run.sh("true").await;
    other.sh("true").await;
    daemon.kill();
    daemon.restart();
    let run = run.with_client(daemon.client());
    run.sh("echo").await;
    assert_ne!(assert_needs_approval(run.try_exec(shell("true")).await), "");
}

#[tokio::test]
async fn a_dry_run_goes_through_every_check_but_has_no_effect_and_uses_no_quota() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(
        &(policy_config(&kit, EXAMPLE_POLICY)
            + "limits = { runs = 1, per_run.calls = 1, rates.exec = '1/h' }"),
    );
    for (flags, expected) in [
        (&["--image", "absent"][..], "absent"),
        (&["--mount", "/nonexistent"], "/nonexistent"),
        (&[], "would be created"),
    ] {
        let (status, text) = cli(&daemon, &[&["create", "--dry-run"], flags].concat());
        assert!((status == 0) == flags.is_empty() && text.contains(expected), "{text}");
    }
    let run = daemon.run().await;
    assert!(cli(&daemon, &["create", "--dry-run"]).1.contains("may have 1 live Runs"));
    let dry = |user| cli(&daemon, &["exec", "--dry-run", "--user", user, &run.id, "touch", "made"]);
    assert_eq!([dry("sandbox").0, dry("sandbox").0, dry("root").0], [0, 0, 125]);
    assert_eq!((run.sh("ls").await, dry("sandbox").0), (String::new(), 125));
}

#[tokio::test]
async fn a_rule_matches_a_mount_by_three_keys_and_sees_separately_whether_it_allows_commits() {
    // A microVM has no writable mounts.
    if on_microvm() {
        return;
    }
    let (kit, folder) = (McpKit::create(), scratch_dir());
    let source = folder.path().to_str().unwrap();
    let forbid = |list: &str, target: &str| {
        format!(
            r#"@id("{list}") forbid(principal, action == Action::"create_run", resource)
               when {{ context.arguments has {list} &&
                       context.arguments.{list}.contains({{source: "{source}", target: "{target}", writable: true}}) }};"#
        )
    };
    let rules = [ALLOW_ALL, &forbid("mounts", "/a"), &forbid("commit_mounts", "/b")].concat();
    let daemon = Daemon::with_config(&policy_config(&kit, &rules));
    let create = async |target: &str, allow_commits| {
        let mount = Mount { source: source.into(), target: target.into(), writable: true, allow_commits };
        daemon.client().create(CreateRunRequest { mounts: vec![mount], ..Default::default() }).await
    };
    for (target, allow_commits, rule) in
        [("/a", false, "mounts"), ("/a", true, "mounts"), ("/b", true, "commit_mounts")]
    {
        let status =
            assert_refused(create(target, allow_commits).await, Code::PermissionDenied, "POLICY_DENIED");
        assert_eq!(error_detail(&status, "rule"), rule);
    }
    create("/b", false).await.unwrap();
}
