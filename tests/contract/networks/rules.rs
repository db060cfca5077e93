//! Tests of what the gate does with a request to join: its checks, the policy's view and the audit record.

use std::fs;

use tonic::Code;

use super::*;

fn jail_joining(networks: &[&str], allow: &[&str]) -> CreateRunRequest {
    let (backend, egress) = (Backend::Jail.into(), request_allowing(allow).egress);
    CreateRunRequest { backend, egress, ..request_joining(networks) }
}

#[tokio::test]
async fn bad_names_and_too_many_networks_are_refused() {
    let daemon = isolated_daemon("");
    let (long_name, long_alias) = ("n".repeat(64), format!("app {}", "a".repeat(254)));
    let nine = ["a", "b", "c", "d", "e", "f", "g", "h", "i"];
    let bad =
        ["", "a/b", "é", "a\n", &long_name, "app ", "app a/b", "app a\nb", "app *.example.com", &long_alias];
    for networks in bad.chunks(1).chain([&["twice", "twice"][..], &nine]) {
        let outcome = daemon.client().create(request_joining(networks)).await;
        assert!(outcome.is_err(), "{networks:?}");
        let status = assert_refused(outcome, Code::InvalidArgument, "INVALID_FIELD");
        assert!(error_field(&status).starts_with("networks"), "{networks:?}: {status}");
    }

    let mut request = request_joining(&[&nine[..7], &[&long_name[1..]]].concat());
    request.networks[0].address = "192.0.2.1".into();
    let run = daemon.client().create_member(request).await;
    let memberships = run.get().await.unwrap().networks;
    let addresses = std::collections::BTreeSet::from_iter(memberships.iter().map(|each| &each.address));
    assert!(addresses.len() == 8 && addresses.iter().all(|address| address.starts_with("198.19.")));
}

#[tokio::test]
async fn a_dry_run_joins_nothing_and_the_audit_log_names_the_networks() {
    let daemon = isolated_daemon("");
    let member = daemon.client().create_member(jail_joining(&["audited-network"], &[])).await;
    let request = CreateRunRequest { dry_run: true, ..jail_joining(&["audited-network ghost"], &[]) };
    let planned = daemon.client().runs().create_run(request).await.unwrap().into_inner().run.unwrap();
    assert_eq!(planned.networks, request_joining(&["audited-network ghost"]).networks);
    assert_eq!(member.evaluate(&["addresses('ghost')"]).await, [NO_NAME]);

    let records = daemon.client().audit_records("create_run").await;
    let names_network = |record: &serde_json::Value| {
        record["run"] == member.id && record["detail"]["networks"] == serde_json::json!(["audited-network"])
    };
    assert!(records.iter().any(names_network), "{records:?}");
}

#[tokio::test]
async fn the_policy_sees_the_hosts_and_secrets_of_every_run_that_a_member_could_reach() {
    let rules = r#"
        permit(principal, action, resource);
        @id("reserved") forbid(principal, action == Action::"create_run", resource)
        when { context.arguments has networks && context.arguments.networks.contains("reserved") };
        @id("leak") forbid(principal, action in [Action::"create_run", Action::"update_egress"], resource)
        when { context.arguments has secrets && context.arguments.secrets.contains("KEY") &&
               (context.arguments.allow.contains("example.com:7") ||
                !context.arguments.host_ports.isEmpty()) };"#;
    let dir = scratch_dir();
    fs::write(dir.path().join("policy"), rules).unwrap();
    let daemon = isolated_daemon(&format!("policy.file = {:?}", dir.path().join("policy")));
    let client = daemon.client();
    let assert_denied = |outcome: Result<(), tonic::Status>, rule: &str| {
        let status = assert_refused(outcome, Code::PermissionDenied, "POLICY_DENIED");
        assert_eq!(error_detail(&status, "rule"), rule);
    };
    let create = async |networks, allow| client.create(jail_joining(networks, allow)).await;
    assert_denied(create(&["reserved"], &[]).await.map(drop), "reserved");

    let (name, hosts) = ("KEY".into(), vec!["api.example.com".into()]);
    let secrets = vec![Secret { name, value: Some(TOKEN.into()), hosts, ..Default::default() }];
    let create_holder = async |network| {
        client.create(CreateRunRequest { secrets: secrets.clone(), ..jail_joining(&[network], &[]) }).await
    };
    let holder = create_holder("a").await.unwrap();
    assert_denied(create(&["a"], &["example.com:7"]).await.map(drop), "leak");
    create(&["c"], &["example.com:7"]).await.unwrap();
    let relay = create(&["a", "b"], &[]).await.unwrap();
    // None of these Runs would be on the holder's network, but `relay` connects them to it.
    assert_denied(create(&["b"], &["example.com:7"]).await.map(drop), "leak");
    assert_denied(create(&["b", "c"], &[]).await.map(drop), "leak");
    let far = create(&["b"], &[]).await.unwrap();
    let add_rule = UpdateEgressRequest { add_rules: vec!["example.com:7".into()], ..Default::default() };
    let add_port = UpdateEgressRequest { add_host_ports: vec![5432], ..Default::default() };
    for change in [&add_rule, &add_port] {
        assert_denied(far.update_egress(change.clone()).await.map(drop), "leak");
    }

    relay.destroy().await.unwrap();
    far.update_egress(add_rule).await.unwrap();
    assert_denied(create(&["a", "b"], &[]).await.map(drop), "leak");
    holder.destroy().await.unwrap();
    create(&["a", "b"], &[]).await.unwrap();

    // A volume connects its Runs too.
    let with_volume = |request| {
        let volumes = vec![Volume { name: "data".into(), target: "/data".into(), ..Default::default() }];
        CreateRunRequest { volumes, ..request }
    };
    create_holder("d").await.unwrap();
    client.create(with_volume(jail_joining(&["d"], &[]))).await.unwrap();
    assert_denied(client.create(with_volume(jail_joining(&[], &["example.com:7"]))).await.map(drop), "leak");

    // Each of two requests at once would be allowed alone, so the second must see the first.
    let (with_secret, with_host) = tokio::join!(create_holder("race"), create(&["race"], &["example.com:7"]));
    assert!(with_secret.is_ok() != with_host.is_ok());
}

#[tokio::test]
async fn of_two_additions_at_once_the_policy_sees_the_second_together_with_the_first() {
    let rules = r#"
        permit(principal, action, resource);
        forbid(principal, action == Action::"update_egress", resource)
        when { context.arguments.allow.containsAll(["a.example.com", "b.example.com"]) };"#;
    let dir = scratch_dir();
    fs::write(dir.path().join("policy"), rules).unwrap();
    let daemon = isolated_daemon(&format!("policy.file = {:?}", dir.path().join("policy")));
    let run = daemon.client().create(jail_joining(&["a"], &[])).await.unwrap();
    let add = |host: &str| UpdateEgressRequest { add_rules: vec![host.into()], ..Default::default() };
    let (first, second) =
        tokio::join!(run.update_egress(add("a.example.com")), run.update_egress(add("b.example.com")));
    assert!(first.is_ok() != second.is_ok());
}

#[tokio::test]
async fn a_rule_about_one_run_holds_whichever_run_joins_first_and_whatever_settings_it_has() {
    let rules = r#"
        permit(principal, action, resource);
        permit(principal, action in [Action::"create_run", Action::"pause_run"], resource);
        @id("offline") forbid(principal, action in [Action::"create_run", Action::"update_egress"], resource)
        when { context.labels has offline && context.arguments has allow && !context.arguments.allow.isEmpty() };
        @id("disk") forbid(principal, action == Action::"create_run", resource)
        when { context.arguments.disk.greaterThan(decimal("1500000000.0")) };
        @id("programs") forbid(principal, action == Action::"write_file", resource)
        when { context.arguments.path like "/usr/*" };
        @id("extend") forbid(principal, action == Action::"extend_run", resource);"#;
    let dir = scratch_dir();
    fs::write(dir.path().join("policy"), rules).unwrap();
    let daemon = isolated_daemon(&format!("policy.file = {:?}", dir.path().join("policy")));
    let client = daemon.client();
    let denying_rule = |outcome: Result<(), tonic::Status>| {
        error_detail(&assert_refused(outcome, Code::PermissionDenied, "POLICY_DENIED"), "rule")
    };
    let denied = async |request| denying_rule(client.create(request).await.map(drop));
    let plain = || jail_joining(&[], &[]);

    let labels = [("offline".into(), "yes".into())].into();
    client.create(CreateRunRequest { labels, ..jail_joining(&["a"], &[]) }).await.unwrap();
    assert_eq!(denied(jail_joining(&["a"], &["example.com"])).await, "offline");
    let peer = client.create(jail_joining(&["a"], &[])).await.unwrap();
    let add_rule = UpdateEgressRequest { add_rules: vec!["example.com".into()], ..Default::default() };
    assert_eq!(denying_rule(peer.update_egress(add_rule).await.map(drop)), "offline");

    let volume = |target: &str| Volume { name: "data".into(), target: target.into(), ..Default::default() };
    let tmpfs = |target: &str| vec![Tmpfs { target: target.into(), ..Default::default() }];
    assert_eq!(denied(CreateRunRequest { volumes: vec![volume("/data")], ..plain() }).await, "disk");
    assert_eq!(denied(CreateRunRequest { tmpfs: tmpfs("/usr/bin"), ..plain() }).await, "programs");
    assert_eq!(denied(CreateRunRequest { pause_at_deadline: true, ..plain() }).await, "extend");
    let pause = PauseRunRequest { run_id: peer.id.clone(), stop_deadline: true };
    assert_eq!(denying_rule(client.runs().pause_run(pause).await.map(drop)), "extend");

    // These would let a caller choose the Run's users, and another Run redirect a mount.
    for (tmpfs, volumes) in [(tmpfs("/etc"), vec![]), (tmpfs("/data/inner"), vec![volume("/data")])] {
        let outcome = client.create(CreateRunRequest { tmpfs, volumes, ..plain() }).await;
        assert_refused(outcome, Code::InvalidArgument, "INVALID_FIELD");
    }
}

#[tokio::test]
async fn a_full_network_refuses_a_run_until_a_member_has_ended() {
    // The limit does not depend on the backend, and the suite has checked it on jails.
    if on_microvm() {
        return;
    }
    let _lock = lock_for_heavy_load().await;
    let daemon = isolated_daemon("profiles.default = { disk = '16M', memory = '32M' }");
    let (client, mut members) = (daemon.client(), Vec::new());
    for _ in 0..125 {
        members.push(client.create(jail_joining(&["full"], &[])).await.unwrap());
    }
    assert_refused_at_bound(client.create(jail_joining(&["full"], &[])).await, "NETWORK_FULL", 125);
    let address = members[1].address_on("full").await;
    members[1].destroy().await.unwrap();
    let successor = client.create_member(jail_joining(&["full"], &[])).await;
    assert_eq!(successor.address_on("full").await, address);
    let requests = [0, 124].map(|index| format!("tcp('{}')", members[index].id));
    assert_eq!(successor.evaluate(&[&requests[0], &requests[1]]).await, [REFUSED; 2]);
}
