//! Tests of login names in policies and filters, and of the validation of a policy against its schema.

use std::process::Command as Process;

use super::*;

// These are the uids of two users that every Debian host has.
const DAEMON: u32 = 1;
const NOBODY: u32 = 65534;

/// Runs `config check` on a policy whose first line permits everything and whose second line starts `rule`.
fn check_policy(kit: &McpKit, rule: &str) -> (i32, String) {
    fs::write(kit.path("config.toml"), policy_config(kit, &format!("{ALLOW_ALL}{rule}"))).unwrap();
    status_and_output(
        Process::new(sandboxd()).args(["config", "check"]).arg(kit.path("config.toml")).output().unwrap(),
    )
}

/// Returns a `forbid` rule of two lines, with the condition on the second.
fn forbid(action: &str, condition: &str) -> String {
    format!("forbid(principal, action == Action::\"{action}\", resource)\nwhen {{ {condition} }};")
}

#[tokio::test]
async fn a_rule_can_name_a_local_user_by_login_name_or_by_uid() {
    let (kit, daemon) = (McpKit::create(), Daemon::start());
    let (nobody, other) = (daemon.client_as(NOBODY), daemon.client_as(DAEMON));
    let runs =
        [nobody.create(Default::default()).await.unwrap(), other.create(Default::default()).await.unwrap()];
    for rule in [
        r#"forbid(principal == User::"nobody", action, resource);"#,
        r#"forbid(principal == User::"uid:65534", action, resource);"#,
        r#"forbid(principal is User in Tenant::"nobody", action, resource);"#,
        r#"forbid(principal in Tenant::"uid:65534", action, resource);"#,
        r#"forbid(principal, action, resource) when { principal in [User::"root", User::"nobody"] };"#,
        r#"forbid(principal, action, resource) when { principal.user == "nobody" };"#,
        r#"forbid(principal, action, resource) when { "uid:65534" == principal.user };"#,
        r#"forbid(principal, action, resource) when { principal.user != "daemon" };"#,
        r#"forbid(principal, action, resource) when { ["nobody"].contains(principal.tenant) };"#,
    ] {
        daemon
            .reload(&policy_config(&kit, &format!("{ALLOW_ALL}@id(\"named\") @reason(\"not you\") {rule}")));
        let status =
            assert_refused(runs[0].read("/etc/passwd").await, Code::PermissionDenied, "POLICY_DENIED");
        assert!(status.message().contains("(named): not you"), "{rule}: {status}");
        runs[1].read("/etc/passwd").await.expect(rule);
    }
    let ask = r#"@ask forbid(principal == User::"nobody", action, resource);"#;
    daemon.reload(&policy_config(&kit, &format!("{ALLOW_ALL}{ask}")));
    assert_needs_approval(runs[0].try_exec(shell("true")).await);
    assert!(cli(&daemon, &["approvals", "ls"]).1.contains(" nobody "));

    daemon.reload("tenants.nobody.runs = 1");
    assert_refused(nobody.create(Default::default()).await, Code::ResourceExhausted, "QUOTA_EXCEEDED");
}

#[tokio::test]
async fn a_remote_user_cannot_pass_for_a_local_one() {
    let (authority, kit) = (sandboxd_tests::remote::Authority::start(), McpKit::create());
    let rules = r#"permit(principal == User::"nobody", action, resource);
                   permit(principal, action, resource) when { principal.user == "uid:65534" };"#;
    let daemon = Daemon::with_config(&(policy_config(&kit, rules) + &authority.config()));
    for (tenant, user) in [("acme", "nobody"), ("nobody", "nobody"), ("acme", "uid:65534")] {
        let outcome = authority.client_for(tenant, user, "").create(Default::default()).await;
        assert_refused(outcome, Code::PermissionDenied, "POLICY_DENIED");
    }
    daemon.client_as(NOBODY).create(Default::default()).await.unwrap();
}

#[tokio::test]
async fn filters_take_login_names_and_listings_show_them() {
    let daemon = Daemon::with_config("profiles.default.disk = '32M'");
    let run = daemon.client_as(NOBODY).create(Default::default()).await.unwrap();
    run.snapshot("saved").await.unwrap();
    for listing in [&["ls"][..], &["snapshot", "ls"], &["audit"]] {
        let text = cli(&daemon, listing).1;
        assert!(text.contains(" nobody ") && !text.contains(" uid:65534 "), "{text}");
    }
    assert_eq!(run.get().await.unwrap().owner, "uid:65534");

    for flag in ["--caller", "--tenant"] {
        let (status, text) = cli(&daemon, &["audit", "--json", "--action", "create_run", flag, "nobody"]);
        assert!(status == 0 && text.contains(r#""caller":"uid:65534""#), "{text}");
        assert_eq!(cli(&daemon, &["audit", flag, "daemon"]), (0, String::new()));
    }
    let (status, text) = cli(&daemon, &["audit", "--caller", "no-such-user"]);
    assert!(status != 0 && text.contains("there is no user \"no-such-user\""), "{text}");
    assert_eq!(cli(&daemon, &["snapshot", "rm", "saved", "--owner", "nobody"]).0, 0);
    assert!(!cli(&daemon, &["snapshot", "ls"]).1.contains("saved"));
}

#[test]
fn config_check_names_the_line_and_the_cause_of_a_rule_that_cannot_work() {
    let kit = McpKit::create();
    for (action, condition, cause) in [
        ("exec", r#"context.arguments.progam == "rm""#, "did you mean `program`"),
        ("exec", "context.arguments has progam", "has `context.arguments.progam`"),
        ("exec", r#"context.arguments.user == principal.user || !(context has arguments.progam)"#, "progam"),
        ("exec", r#"context.arguments.path == "/""#, "`arguments.path`"),
        ("exec", r#"context.arguments.argv == "rm""#, "not compatible"),
        ("exec", r#"context.arguments.stdin_base64 == """#, "stdin_base64"),
        ("exec", r#"context.arguments.env.DEBUG == true"#, "not compatible"),
        ("exec", r#"context.arguments.timeout == Json::"nul""#, "nul"),
        ("exec", r#"principal.scopes like "a*""#, "expected String"),
        ("exec", r#"principal == User::"no-such-user""#, "there is no user"),
        ("exec", r#"principal.user == "no-such-user""#, "there is no user"),
        ("create_run", "context.arguments.memory > 1024", "every number is a decimal"),
        ("forward", "context.arguments.port == 22", "every number is a decimal"),
        ("call_tool", "context.arguments.amount > 100", "every number is a decimal"),
        ("call_tool", "context has arguments.amount && context.arguments.amount == 1", "is a decimal"),
        ("call_tool", r#"context.arguments has a && context.side_efect == "read_only""#, "side_efect"),
        ("call_tool", r#"context.arguments.a == principal.tenat"#, "did you mean `tenant`"),
    ] {
        let (status, text) = check_policy(&kit, &forbid(action, condition));
        let is_clear = text.contains("policy.cedar: line 3: rule 2: ") && text.contains(cause);
        assert!(status != 0 && is_clear, "{condition}: {text}");
    }
    for (rule, cause) in [
        (r#"forbid(principal, action, resource) when { context.arguments.program == "rm" };"#, "not found"),
        (r#"forbid(principal, action == Action::"exec", resource == Tool::"a/b");"#, "can never apply"),
    ] {
        let (status, text) = check_policy(&kit, rule);
        assert!(status != 0 && text.contains("line 2: rule 2: ") && text.contains(cause), "{rule}: {text}");
    }
    for rule in [
        r#"forbid(principal in Tenant::"no-such-tenant", action, resource);"#,
        r#"forbid(principal == User::"acme/alice", action, resource);"#,
        r#"forbid(principal, action, resource) when { principal == Tenant::"root" };"#,
        r#"forbid(principal, action, resource) when { principal.user like "no*" };"#,
    ] {
        let (status, text) = check_policy(&kit, rule);
        assert!(status == 0 && text.contains("warning: the policy, line 2"), "{rule}: {text}");
    }
}

#[test]
fn config_check_accepts_rules_about_free_form_arguments() {
    let kit = McpKit::create();
    let rules = [
        ("call_tool", r#"context.arguments.amount.greaterThan(decimal("100.0"))"#),
        ("call_tool", r#"context has arguments.a.b && context.arguments.a.b like "x*""#),
        ("call_tool", r#"context.arguments["odd \"key\""].contains("x") || context.arguments.force"#),
        (
            "call_tool",
            r#"context.arguments.a != Json::"null" && context.arguments.a.lessThan(decimal("1.0"))"#,
        ),
        (
            "call_tool",
            r#"context.arguments has a && (context.arguments.a == "1" || context.arguments.a == true)"#,
        ),
        ("call_tool", r#"decimal(context.arguments.price).lessThan(context.arguments.limit)"#),
        ("call_tool", r#"context.arguments.to == principal.user || context.arguments == {}"#),
        ("call_tool", r#"["a", "b"].containsAll(context.arguments.tags) && context.labels.team == "a""#),
        ("exec", r#"context.arguments.env has LD_PRELOAD || context.arguments.timeout == Json::"null""#),
        ("exec", r#"context.arguments has stdin_base64 && context.arguments.stdin_base64 like "A*""#),
        ("create_run", r#"context.arguments.mounts != [] || context.labels == {team: "a"}"#),
        ("create_run", r#"context.arguments.own_secrets.TOKEN.hosts.contains("example.com")"#),
        ("write_file", r#"context.arguments.operation == "remove" && context.arguments.recursive"#),
    ];
    let any_action = r#"forbid(principal, action, resource) when { context.arguments has program && context.arguments.program == "rm" };"#;
    let rules = rules.map(|(action, condition)| forbid(action, condition)).join("\n") + any_action;
    let (status, text) = check_policy(&kit, &rules);
    assert!(status == 0 && !text.contains("warning"), "{text}");
}

#[tokio::test]
async fn a_policy_with_a_misspelt_argument_is_refused_at_a_reload_and_at_a_start() {
    let (kit, mut daemon) = (McpKit::create(), Daemon::start());
    let rule = forbid("exec", r#"context.arguments.progam == "rm""#);
    daemon.configure(&policy_config(&kit, &format!("{ALLOW_ALL}{rule}")));
    let (status, text) = cli(&daemon, &["config", "reload"]);
    assert!(status != 0 && text.contains("line 3") && text.contains("progam"), "{text}");
    daemon.run().await.sh("true").await;

    daemon.stop();
    let mut serve = Process::new(sandboxd());
    serve.args(["serve", "--config=config.toml", "--state-dir=state", "--socket=socket"]);
    let (status, text) = status_and_output(serve.current_dir(daemon.path("")).output().unwrap());
    daemon.configure("");
    assert!(status != 0 && text.contains("progam"), "{text}");
}

/// This test fails if an argument is added to a request but not to the schema. The daemon would then refuse
/// every rule that mentions the argument.
#[tokio::test]
async fn the_schema_has_every_argument_that_an_approver_is_shown() {
    let (kit, daemon) = (McpKit::create(), Daemon::start());
    let run = daemon.run().await;
    daemon.reload(&policy_config(&kit, &format!("{ALLOW_ALL}@ask forbid(principal, action, resource);")));
    let data = scratch_dir();
    let mount =
        Mount { source: data.path().display().to_string(), target: "/data".into(), ..Default::default() };
    let egress = UpdateEgressRequest { add_rules: vec!["example.com".into()], ..Default::default() };
    let mut rules = String::new();
    for approval_id in [
        assert_needs_approval(
            run.client.create(CreateRunRequest { mounts: vec![mount], ..Default::default() }).await,
        ),
        assert_needs_approval(run.try_exec(shell("true")).await),
        assert_needs_approval(run.read("/etc/passwd").await),
        assert_needs_approval(run.extend(Duration::from_secs(600)).await),
        assert_needs_approval(run.update_egress(egress).await),
        assert_needs_approval(run.snapshot("saved").await),
    ] {
        let found = run.client.approvals().get_approval(GetApprovalRequest { approval_id }).await;
        let approval = found.unwrap().into_inner().approval.unwrap();
        let arguments: Value = serde_json::from_str(&approval.request_json).unwrap();
        for key in arguments.as_object().unwrap().keys() {
            rules += &forbid(&approval.action, &format!("context.arguments has {key}"));
        }
        // A record of strings and booleans has the same syntax in Cedar as in JSON.
        for mount in arguments["mounts"].as_array().into_iter().flatten() {
            rules += &forbid(&approval.action, &format!("context.arguments.mounts.contains({mount})"));
        }
    }
    let (status, text) = check_policy(&kit, &rules);
    assert!(status == 0 && rules.contains("mounts.contains"), "{text}");
}
