//! Tests of idempotency keys on Runs and commands.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use sandboxd_tests::*;
use tonic::Code;

use super::*;

#[tokio::test]
async fn a_hundred_requests_at_once_with_one_key_give_one_execution() {
    let daemon = Daemon::start();
    let request = CreateRunRequest { idempotency_key: "run".into(), ..Default::default() };
    let clients: Vec<_> = (0..100).map(|_| daemon.client()).collect();
    let runs: Vec<_> = join_all(clients.iter().map(|client| client.create(request.clone())))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        (HashSet::<_>::from_iter(runs.iter().map(|run| &run.id)).len(), daemon.client().list().await.len()),
        (1, 1)
    );

    let command = shell("echo once >>log; sleep 1; cat /proc/sys/kernel/random/uuid");
    let results: Vec<_> = join_all(runs.iter().map(|run| run.exec_with_key("call", command.clone())))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert_eq!(results.iter().filter(|(_, is_repeat)| !is_repeat).count(), 1);
    assert_eq!(
        HashSet::<_>::from_iter(results.iter().map(|(outcome, _)| (&outcome.call_id, outcome.success())))
            .len(),
        1
    );
    assert_eq!(runs[0].sh("cat log").await, "once");
}

#[tokio::test]
async fn a_repeat_by_any_rpc_gets_the_result_after_the_run_is_gone() {
    let mut daemon = Daemon::start();
    let creation = CreateRunRequest {
        idempotency_key: "run".into(),
        backend: Backend::Jail.into(),
        ..Default::default()
    };
    let gone = daemon.client().create(creation.clone()).await.unwrap();
    gone.destroy().await.unwrap();
    let (run, command) = (
        daemon.run().await,
        Command { timeout: proto_duration(scaled_secs(120)), ..shell("echo out; echo err >&2; exit 3") },
    );
    let (first, _) = run.exec_with_key("call", command.clone()).await.unwrap();
    run.destroy().await.unwrap();
    daemon.kill();
    daemon.restart();

    let run = run.with_client(daemon.client());
    let (again, is_repeat) = run.exec_with_key("call", command.clone()).await.unwrap();
    assert_eq!(
        (is_repeat, &again.result, &again.stdout[..], &again.stderr[..]),
        (true, &first.result, &b"out\n"[..], &b"err\n"[..])
    );
    let (run_id, command, idempotency_key) = (run.id.clone(), Some(command), "call".to_owned());
    let start = StartCallRequest {
        run_id: run_id.clone(),
        command: command.clone(),
        idempotency_key: idempotency_key.clone(),
        ..Default::default()
    };
    assert_eq!(
        run.client.calls().start_call(start).await.unwrap().into_inner().call.unwrap().id,
        first.call_id
    );
    let stream = run
        .client
        .calls()
        .stream_exec(StreamExecRequest { run_id, command, idempotency_key, ..Default::default() })
        .await;
    let events: Vec<_> = stream.unwrap().into_inner().try_collect().await.unwrap();
    assert!(
        events[0].replayed && events.len() == 4 && format!("{events:?}").contains(r#"b"err\n""#),
        "{events:?}"
    );

    let created = run.client.runs().create_run(creation).await.unwrap().into_inner();
    assert_eq!(
        (created.replayed, created.run.map(|run| (run.state(), run.id))),
        (true, Some((RunState::Gone, gone.id)))
    );
}

#[tokio::test]
async fn a_key_belongs_to_one_caller_and_one_request_and_a_refusal_does_not_consume_it() {
    let daemon = Daemon::with_config(USERS);
    let mut runs = Vec::new();
    for uid in [ALICE, ALICE, BOB] {
        runs.push(daemon.client_as(uid).create(Default::default()).await.unwrap());
    }
    let key = "k".repeat(256);
    assert_refused(
        runs[0].exec_with_key(&format!("{key}k"), shell("true")).await,
        Code::InvalidArgument,
        "INVALID_FIELD",
    );
    assert_refused(runs[0].exec_with_key(&key, argv(&[])).await, Code::InvalidArgument, "INVALID_FIELD");
    assert!(!runs[0].exec_with_key(&key, shell("true")).await.unwrap().1);
    for outcome in [
        runs[0].exec_with_key(&key, shell("false")).await.map(drop),
        runs[0].exec_with_key(&key, Command { stdin: "x".into(), ..shell("true") }).await.map(drop),
        runs[1].exec_with_key(&key, shell("true")).await.map(drop),
        runs[0]
            .client
            .create(CreateRunRequest { idempotency_key: key.clone(), ..Default::default() })
            .await
            .map(drop),
    ] {
        assert_eq!(
            error_field(&assert_refused(outcome, Code::InvalidArgument, "KEY_REUSED")),
            "idempotency_key"
        );
    }
    assert!(!runs[2].exec_with_key(&key, shell("false")).await.unwrap().1);
}

#[tokio::test]
async fn a_keyed_command_goes_on_when_its_caller_leaves() {
    let daemon = Daemon::start();
    let (run, command) =
        (daemon.run().await, shell("echo began >>log; until [ -e go ]; do sleep 0.1; done; cat log"));
    tokio::select! {
        _ = run.exec_with_key("k", command.clone()) => panic!("it did not wait"),
        () = eventually("it has begun", async || run.read("log").await.is_ok()) => {}
    }
    run.write("go", "").await.unwrap();
    assert_eq!(
        run.exec_with_key("k", command)
            .await
            .map(|(outcome, is_repeat)| (outcome.success(), is_repeat))
            .unwrap(),
        ("began".into(), true)
    );
}

#[tokio::test]
async fn output_is_kept_within_the_caps_of_a_key_and_of_a_tenant() {
    let daemon = Daemon::with_config("keys = { output = '64K', output_per_tenant = '130K' }");
    let run = daemon.run().await;
    let print = |bytes: usize| shell(&format!("printf A; head -c {} /dev/zero; printf Z", bytes - 2));
    let calls = [
        ("at", 65_536, 65_536),
        ("over", 65_537, 65_536),
        ("beyond the tenant's", 65_536, 4096),
        ("small", 4096, 4096),
    ];
    for (key, bytes, _) in calls {
        assert_eq!(run.exec_with_key(key, print(bytes)).await.unwrap().0.stdout.len(), bytes);
    }
    assert_eq!(
        run.exec_with_key("over", print(65_537)).await.unwrap().0.stdout.len(),
        65_537,
        "its Run still has all"
    );
    run.destroy().await.unwrap();
    for (key, bytes, kept) in calls {
        let command = Some(Command { timeout: proto_duration(scaled_secs(120)), ..print(bytes) });
        let request = ExecRequest {
            run_id: run.id.clone(),
            command,
            idempotency_key: key.into(),
            ..Default::default()
        };
        let Output { data, truncated, total_bytes, .. } =
            run.client.calls().exec(request).await.unwrap().into_inner().stdout.unwrap();
        assert_eq!(
            (data.len(), data[0], data[kept - 1], truncated, total_bytes),
            (kept, b'A', b'Z', kept < bytes, bytes as i64),
            "{key}"
        );
    }
}

#[tokio::test]
async fn a_key_is_free_again_after_its_retention() {
    let daemon = Daemon::with_config("keys.retention = 1");
    let run = daemon.run().await;
    run.exec_with_key("k", shell("true")).await.unwrap();
    eventually("it has expired", async || run.exec_with_key("k", shell("false")).await.is_ok()).await;
}

#[tokio::test]
async fn a_key_ttl_shortens_the_retention_and_never_lengthens_it() {
    for (config, seconds) in [("", 1), ("keys.retention = 1", 3600)] {
        let daemon = Daemon::with_config(config);
        let (run, key_ttl) = (daemon.run().await, proto_duration(Duration::from_secs(seconds)));
        let (run_id, command) = (run.id.clone(), Some(shell("true")));
        let request =
            ExecRequest { run_id, command, idempotency_key: "k".into(), key_ttl, ..Default::default() };
        let zero = ExecRequest { key_ttl: proto_duration(Duration::ZERO), ..request.clone() };
        assert!(run.client.calls().exec(zero).await.unwrap_err().message().starts_with("key_ttl: "));
        run.client.calls().exec(request).await.unwrap();
        eventually("it has expired", async || run.exec_with_key("k", shell("false")).await.is_ok()).await;
    }
}

#[tokio::test]
async fn a_repeat_with_stdin_and_much_output_is_still_a_repeat() {
    let daemon = Daemon::start();
    let arguments = ["run", "-i", "--key", "k", "--", "sh", "-c", "hostname; seq 150000"];
    let first = cli(&daemon, &arguments);
    assert!(first.0 == 0 && first.1.ends_with("\n150000\n") && cli(&daemon, &arguments) == first);
}

#[tokio::test]
async fn the_cli_runs_a_keyed_command_once_and_leaves_no_run() {
    let daemon = Daemon::start();
    let arguments = ["run", "--key", "k", "--", "sh", "-c", "hostname; exit 3"];
    let first = cli(&daemon, &arguments);
    assert_eq!((first.0, cli(&daemon, &arguments)), (3, first));
    let (status, text) = cli(&daemon, &["run", "--key", "k", "--", "true"]);
    assert!(status == 125 && text.contains("--key: it belongs to a different request"), "{text}");
    assert!(daemon.client().list().await.is_empty());
    assert_eq!(cli(&daemon, &["create", "--key", "c"]), cli(&daemon, &["create", "--key", "c"]));
}

#[tokio::test]
async fn a_run_needs_no_hold_after_a_repeat_that_does_not_ask_for_one() {
    let mut daemon = Daemon::start();
    let request = |key: &str, needs_hold| CreateRunRequest {
        idempotency_key: key.into(),
        needs_hold,
        ..Default::default()
    };
    let mut kept = Vec::new();
    // The first Run shows that the change is stored, and the second that it takes effect without a restart.
    for (key, restarts) in [("stored", true), ("live", false)] {
        let first = daemon.client().create(request(key, true)).await.unwrap();
        assert_eq!(daemon.client().create(request(key, false)).await.unwrap().id, first.id);
        kept.push(first);
        if restarts {
            daemon.kill();
            daemon.restart();
        }
    }

    // This Run is the youngest, so the others would be destroyed no later than it is.
    let control = daemon.client().create(request("control", true)).await.unwrap();
    eventually("the control is destroyed", async || control.get().await.is_err()).await;
    for run in kept {
        assert_eq!(run.with_client(daemon.client()).sh("echo alive").await, "alive");
    }
}
