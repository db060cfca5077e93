//! Tests of the names of Runs, and of finding a Run by its name or by a prefix of its id.

use std::collections::HashMap;
use std::fs;

use futures_util::future::join_all;
use sandboxd_tests::remote::Authority;
use sandboxd_tests::*;
use tempfile::TempDir;
use tonic::{Code, Status};

const ALICE: u32 = 1001;
const BOB: u32 = 1002;

fn named(name: &str) -> CreateRunRequest {
    CreateRunRequest { name: name.into(), ..Default::default() }
}

/// Returns a handle whose requests give `text` as their `run_id`.
fn called(client: &Client, text: &str) -> TestRun {
    TestRun { client: client.clone(), id: text.into() }
}

/// Returns the shortest valid prefix of `id`.
fn short_prefix(id: &str) -> &str {
    &id[.."local-".len() + 1]
}

async fn id_of(client: &Client, text: &str) -> String {
    called(client, text).get().await.unwrap().id
}

#[track_caller]
fn assert_not_found<T>(outcome: Result<T, Status>) -> String {
    assert_refused(outcome, Code::NotFound, "RUN_NOT_FOUND").message().into()
}

/// Asserts that a name is taken, and returns the id of the Run that has it.
#[track_caller]
fn assert_taken<T>(outcome: Result<T, Status>) -> String {
    error_detail(&assert_refused(outcome, Code::AlreadyExists, "RUN_NAME_TAKEN"), "run_id")
}

/// Starts a daemon whose policy allows everything except what `rule` forbids. Root may decide approvals.
fn with_policy(rule: &str) -> (Daemon, TempDir) {
    let dir = scratch_dir();
    let policy = dir.path().join("policy.cedar");
    fs::write(&policy, format!("permit(principal, action, resource);\n{rule}")).unwrap();
    (Daemon::with_config(&format!("policy.file = {policy:?}")), dir)
}

#[tokio::test]
async fn every_service_takes_a_name_or_a_prefix_and_the_audit_log_has_the_full_id() {
    let daemon = Daemon::start();
    let client = daemon.client_as(ALICE);
    let (id, _other) =
        (client.create(named("Web_1.a")).await.unwrap().id, client.create(named("")).await.unwrap());
    for (index, text) in ["Web_1.a", &id[..id.len() - 1], &id["local-".len()..][..8]].into_iter().enumerate()
    {
        let run = called(&client, text);
        let got = run.extend(scaled_secs(600)).await.unwrap();
        assert_eq!([&got.id, &got.name, &run.sh("hostname").await], [&id, "Web_1.a", &id]);
        run.write("file", text.to_owned()).await.unwrap();
        assert_eq!(run.read("file").await.unwrap(), text.as_bytes());
        let call = run.start(Command { open_stdin: true, ..argv(&["cat"]) }).await;
        run.write_stdin(&call, "typed", None, true).await.unwrap();
        assert_eq!(run.wait(&call).await.success(), "typed");
        assert!(run.calls().await.iter().all(|call| call.run_id == id));
        assert_refused(
            crate::ports::exchange(&run, 80, vec![]).await,
            Code::FailedPrecondition,
            "PORT_CLOSED",
        );
        assert_eq!(run.set_paused(true).await.unwrap().state(), RunState::Paused);
        run.set_paused(false).await.unwrap();
        if index == 0 {
            assert_eq!(run.snapshot("saved").await.unwrap().run_id, id);
        }
    }
    assert_not_found(called(&client, "web_1.a").get().await);
    called(&client, "Web_1.a").destroy().await.unwrap();
    let message = assert_not_found(called(&client, "Web_1.a").destroy().await);
    assert!(message.contains("no Run \"Web_1.a\"; `sandboxd ls`"), "{message}");

    assert_eq!(client.audit_records("create_run").await[0]["detail"]["name"], "Web_1.a");
    for action in ["exec", "write_file", "extend_run"] {
        let records = client.audit_records(action).await;
        assert!(!records.is_empty() && records.iter().all(|record| record["run"] == id), "{records:?}");
    }
    let copy = |name| CreateRunRequest { snapshot: "saved".into(), ..named(name) };
    for name in ["", "copy"] {
        assert_eq!(client.create(copy(name)).await.unwrap().get().await.unwrap().name, name);
    }
}

#[tokio::test]
async fn a_name_that_is_malformed_or_looks_like_an_id_is_refused() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let long = "n".repeat(100_000);
    for (name, advice) in [
        ("my run", "\"my run\" cannot be a Run's name; use 1 to 63"),
        ("web\r", "\"web\\r\""),
        ("-web", "a letter or a digit first"),
        ("a:b", "letters, digits"),
        ("wéb", "letters, digits"),
        (&long, "1 to 63"),
        ("job-0123456789abcdef", "the form of a Run's id"),
        ("local", "every Run's id starts with it"),
        ("local-1", "the start of a Run's id"),
        ("local-db2", "the start of a Run's id"),
    ] {
        let status = assert_refused(client.create(named(name)).await, Code::InvalidArgument, "INVALID_FIELD");
        assert!(error_field(&status) == "name" && status.message().contains(advice), "{status}");
        assert_not_found(called(&client, name).get().await);
    }
    for name in ["local-ui", "web-1"] {
        client.create(named(name)).await.unwrap();
    }
}

#[tokio::test]
async fn one_of_many_requests_gets_a_name_and_keeps_it_through_a_restart() {
    let mut daemon =
        Daemon::with_config(&format!("profiles.default = {{ warm = 1, backend = '{}' }}", backend()));
    eventually("the pool is ready", async || daemon.log().contains("ready sandbox=")).await;
    let client = daemon.client();
    let dry_run = || CreateRunRequest { dry_run: true, ..named("web") };
    assert_eq!(client.runs().create_run(dry_run()).await.unwrap().into_inner().run.unwrap().name, "web");
    let pooled = client.create(named("pooled")).await.unwrap().id;
    assert!(daemon.log().contains(&format!("ready sandbox={pooled}")));
    assert_eq!(assert_taken(client.create(named("pooled")).await), pooled);

    let outcomes = join_all((0..8).map(|_| client.create(named("web")))).await;
    let (created, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    let id = id_of(&client, "web").await;
    assert_eq!(created.into_iter().map(|run| run.unwrap().id).collect::<Vec<_>>(), [&id[..]]);
    refused.into_iter().for_each(|outcome| assert_eq!(assert_taken(outcome), id));

    daemon.kill();
    daemon.restart();
    let client = daemon.client();
    assert_eq!([id_of(&client, "web").await, id_of(&client, "pooled").await], [&id[..], &pooled]);
    for request in [named("web"), dry_run()] {
        assert_eq!(assert_taken(client.create(request).await), id);
    }
    called(&client, "web").destroy().await.unwrap();
    let mount = Mount { source: "/nonexistent".into(), ..Default::default() };
    let failed = client.create(CreateRunRequest { mounts: vec![mount], ..named("web") }).await;
    assert_refused(failed, Code::InvalidArgument, "INVALID_FIELD");
    assert_eq!(client.create(named("web")).await.unwrap().id, id_of(&client, "web").await);
}

#[tokio::test]
async fn an_ended_run_keeps_its_name_until_a_new_run_takes_it() {
    let daemon = Daemon::start();
    let (client, web) = (daemon.client(), called(&daemon.client(), "web"));
    let old = client.create(named("web")).await.unwrap();
    old.extend(scaled_secs(1)).await.unwrap();
    eventually("it has expired", async || web.get().await.unwrap().state() == RunState::Expired).await;
    assert_refused(web.try_exec(argv(&["true"])).await, Code::FailedPrecondition, "RUN_ENDED");

    let new = client.create(named("web")).await.unwrap();
    assert_eq!([web.sh("hostname").await, old.get().await.unwrap().name], [&new.id[..], ""]);
    web.destroy().await.unwrap();
    assert_not_found(web.get().await);
}

#[tokio::test]
async fn names_and_prefixes_cover_only_the_runs_that_the_caller_may_see() {
    let daemon = Daemon::start();
    let (alice, bob, admin) = (daemon.client_as(ALICE), daemon.client_as(BOB), daemon.client());
    let before = assert_not_found(called(&bob, "web").get().await);
    let alices = alice.create(named("web")).await.unwrap().id;
    assert_eq!(assert_not_found(called(&bob, "web").get().await), before);
    let (prefix, random) = (&alices[..alices.len() - 1], &alices["local-".len()..]);
    for text in [short_prefix(&alices), prefix, random] {
        assert_not_found(called(&bob, text).destroy().await);
    }
    assert_not_found(called(&alice, &random[..3]).get().await);
    assert_eq!(id_of(&alice, &random[..4]).await, alices);

    let bobs = bob.create(named("web")).await.unwrap().id;
    assert_eq!([id_of(&bob, "web").await, id_of(&bob, short_prefix(&bobs)).await], [&bobs[..]; 2]);
    let message = assert_not_found(called(&admin, "web").destroy().await);
    assert!(message.contains(&format!("{alices} (web, owned by uid:{ALICE}), {bobs}")), "{message}");
    assert_eq!(id_of(&admin, prefix).await, alices);

    // A name comes before a prefix.
    let second = alice.create(named(prefix)).await.unwrap().id;
    assert_eq!(id_of(&alice, prefix).await, second);
    assert_eq!(admin.list().await.len(), 3);
}

#[tokio::test]
async fn the_nodes_name_is_no_prefix_and_a_short_prefix_reaches_only_ones_own_runs() {
    let daemon = Daemon::start();
    let (alice, admin) = (daemon.client_as(ALICE), daemon.client());
    let id = alice.create(named("")).await.unwrap().id;
    for text in ["l", "loc", "local", "local-"] {
        assert_not_found(called(&alice, text).destroy().await);
        assert_not_found(called(&admin, text).destroy().await);
    }
    for random_chars in 1..=3 {
        let text = &id[.."local-".len() + random_chars];
        assert_not_found(called(&admin, text).destroy().await);
        assert_eq!(id_of(&alice, text).await, id);
    }
    assert_eq!(id_of(&admin, &id[.."local-".len() + 4]).await, id);
}

#[tokio::test]
async fn a_prefix_of_several_runs_is_refused_with_their_ids() {
    let daemon = Daemon::start();
    let (client, mut by_prefix) = (daemon.client(), HashMap::new());
    // There are 32 short prefixes, so this creates at most 33 Runs, and 8 on average.
    let (old, new) = loop {
        let caps = Caps { memory_bytes: Some(64 * MIB), disk_bytes: Some(16 * MIB), ..Default::default() };
        let id = daemon.run_with(caps).await.id;
        if let Some(old) = by_prefix.insert(short_prefix(&id).to_owned(), id.clone()) {
            break (called(&client, &old), id);
        }
    };
    old.extend(scaled_secs(1)).await.unwrap();
    let has_ended_last = async || {
        let outcome = called(&client, short_prefix(&new)).destroy().await;
        let status = assert_refused(outcome, Code::InvalidArgument, "RUN_AMBIGUOUS");
        status.message().ends_with(&format!("{new}, {} (ended)", old.id))
    };
    eventually("the expired Run is listed last", has_ended_last).await;

    let output = daemon.cli(&["audit", "--run", short_prefix(&new)]).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(["matches several Runs", &old.id, &new].iter().all(|text| stderr.contains(text)), "{stderr}");
}

#[tokio::test]
async fn a_repeat_gets_its_first_result_even_if_the_name_now_means_another_run() {
    let daemon = Daemon::start();
    let (client, web) = (daemon.client(), called(&daemon.client(), "web"));
    let create = |name| client.create(CreateRunRequest { idempotency_key: "create".into(), ..named(name) });
    let old = create("web").await.unwrap();
    assert_eq!(create("web").await.unwrap().id, old.id);
    assert_refused(create("other").await, Code::InvalidArgument, "KEY_REUSED");
    let command = || shell("touch ran; hostname");
    assert_eq!(web.exec_with_key("k", command()).await.unwrap().0.success(), old.id);
    web.destroy().await.unwrap();

    let new = client.create(named("web")).await.unwrap();
    assert_eq!(create("web").await.unwrap().id, old.id);
    let (outcome, is_replayed) = web.exec_with_key("k", command()).await.unwrap();
    assert_eq!((outcome.success(), is_replayed), (old.id.clone(), true));
    assert_refused(new.exec_with_key("k", command()).await, Code::InvalidArgument, "KEY_REUSED");
    assert_refused(new.read("ran").await, Code::NotFound, "FILE_NOT_FOUND");

    let find = async |outcome: &str| {
        client.audit_records("exec").await.into_iter().find(|record| record["outcome"] == outcome)
    };
    eventually("the repeat is audited", async || find("replayed").await.is_some()).await;
    let (started, replayed) = (find("started").await.unwrap(), find("replayed").await.unwrap());
    assert!(replayed["run"] == old.id && replayed["arguments"] == started["arguments"], "{replayed}");
}

#[tokio::test]
async fn an_approval_is_bound_to_the_run_and_not_to_its_name() {
    let (daemon, _dir) = with_policy(r#"@ask forbid(principal, action == Action::"exec", resource);"#);
    let client = daemon.client_as(ALICE);
    let held = async |run: &TestRun| {
        let outcome = run.try_exec(argv(&["true"])).await;
        error_detail(&assert_refused(outcome, Code::FailedPrecondition, "APPROVAL_REQUIRED"), "approval_id")
    };
    let approve = async |approval_id| {
        let state = ApprovalState::Approved.into();
        let request = DecideApprovalRequest { approval_id, state, ..Default::default() };
        daemon.client().approvals().decide_approval(request).await.unwrap().into_inner().approval.unwrap()
    };
    let (old, web) = (client.create(named("web")).await.unwrap(), called(&client, "web"));
    let first = held(&web).await;
    assert_eq!(held(&old).await, first);
    assert_eq!(approve(first).await.run_id, old.id);
    old.exec(argv(&["true"])).await.success();

    let unused = approve(held(&web).await).await.id;
    old.destroy().await.unwrap();
    client.create(named("web")).await.unwrap();
    assert_ne!(held(&web).await, unused);
}

#[tokio::test]
async fn the_policy_sees_a_repeat_however_the_run_is_written() {
    let (daemon, _dir) =
        with_policy(r#"forbid(principal, action == Action::"exec", resource) when { context.is_repeat };"#);
    let client = daemon.client_as(ALICE);
    let run = client.create(named("web")).await.unwrap();
    run.exec(argv(&["true"])).await.success();
    for text in ["web", short_prefix(&run.id)] {
        let outcome = called(&client, text).try_exec(argv(&["true"])).await;
        assert_refused(outcome, Code::PermissionDenied, "POLICY_DENIED");
    }
}

#[tokio::test]
async fn a_node_of_a_fleet_takes_only_full_ids_from_remote_callers() {
    let authority = Authority::start();
    let mut daemon = Daemon::with_config(&authority.config());
    let id = authority.client_for("acme", "alice", "").create(named("web")).await.unwrap().id;
    daemon.stop();
    fs::write(daemon.path("state/fleet-id"), "an-id\n").unwrap();
    daemon.restart();

    let remote = authority.client_for("acme", "alice", "");
    for (outcome, problem) in [
        (remote.create(named("db")).await.map(drop), "use a label"),
        (called(&remote, "web").destroy().await, "not a full id"),
        (called(&remote, short_prefix(&id)).destroy().await, "not a full id"),
    ] {
        let status = assert_refused(outcome, Code::InvalidArgument, "INVALID_FIELD");
        assert!(status.message().contains(problem), "{status}");
    }
    assert_eq!([id_of(&remote, &id).await, id_of(&daemon.client(), &id[..id.len() - 1]).await], [&id[..]; 2]);
}
