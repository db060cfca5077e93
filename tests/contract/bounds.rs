//! Tests each size limit and count limit in docs/limits.md, exactly at the limit and just over it.
//!
//! The limits on egress, kept output and `capacity` are tested with those features. The largest limits are
//! tested in `tests/load`.

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use sandboxd_tests::*;
use tonic::Code;

#[tokio::test]
async fn a_message_may_have_4_mib() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let send = async |size: usize| {
        let request = |stdin: usize| ExecRequest {
            run_id: run.id.clone(),
            command: Some(Command { stdin: Bytes::from(vec![0; stdin]), ..argv(&["true"]) }),
            ..Default::default()
        };
        // The size of stdin is reduced by the encoding overhead, so that the whole message has `size` bytes.
        let request = request(size - (request(size).encoded_len() - size));
        assert_eq!(request.encoded_len(), size);
        run.client.calls().exec(request).await
    };
    send(4 << 20).await.unwrap();
    assert_refused(send((4 << 20) + 1).await, Code::InvalidArgument, "MESSAGE_TOO_LARGE");
}

#[tokio::test]
async fn the_lists_and_names_in_a_request_for_a_run_have_their_bounds() {
    let daemon = Daemon::start();
    let blank = || CreateRunRequest { dry_run: true, ..Default::default() };
    let egress = |egress| CreateRunRequest { egress: Some(egress), ..blank() };
    let label = |key, value| CreateRunRequest { labels: [(key, value)].into(), ..blank() };
    let mount = |n| Mount { source: "/usr/bin".into(), target: format!("/{n}"), ..Default::default() };
    let secret = |n, size| Secret {
        name: format!("S{n}"),
        value: Some("token-1".chars().cycle().take(size).collect()),
        hosts: vec!["example.com".into()],
        ..Default::default()
    };
    type WithCount<'a> = &'a dyn Fn(usize) -> CreateRunRequest;
    let bounds: [(&str, usize, WithCount); _] = [
        ("mounts", 32, &|n| CreateRunRequest { mounts: (0..n).map(mount).collect(), ..blank() }),
        ("labels", 64, &|n| CreateRunRequest {
            labels: (0..n).map(|n| (n.to_string(), "".into())).collect(),
            ..blank()
        }),
        ("labels", 128, &|n| label("k".repeat(n), "".into())),
        ("labels[k]", 256, &|n| label("k".into(), "v".repeat(n))),
        ("name", 63, &|n| CreateRunRequest { name: "n".repeat(n), ..blank() }),
        ("idempotency_key", 256, &|n| CreateRunRequest { idempotency_key: "k".repeat(n), ..blank() }),
        ("egress.allow", 1024, &|n| {
            egress(Egress {
                allow: (0..n).map(|n| format!("h{n}.example.com")).collect(),
                ..Default::default()
            })
        }),
        ("egress.host_ports", 64, &|n| {
            egress(Egress { host_ports: (1..=n as i32).collect(), ..Default::default() })
        }),
        ("egress.max_connections", 16384, &|n| {
            egress(Egress { max_connections: Some(n as i64), ..Default::default() })
        }),
        ("secrets", 16, &|n| CreateRunRequest {
            secrets: (0..n).map(|n| secret(n, 20)).collect(),
            ..blank()
        }),
        ("secrets[0].value", 8192, &|n| CreateRunRequest { secrets: vec![secret(0, n)], ..blank() }),
        ("caps.pids", 65536, &|n| CreateRunRequest {
            caps: Some(Caps { pids: Some(n as i64), ..Default::default() }),
            ..blank()
        }),
        ("ttl", 365 * 24 * 3600, &|n| CreateRunRequest {
            ttl: proto_duration(std::time::Duration::from_secs(n as u64)),
            ..blank()
        }),
    ];
    for (field, bound, request) in bounds {
        daemon.client().create(request(bound)).await.unwrap_or_else(|status| panic!("{field}: {status}"));
        let status = assert_refused(
            daemon.client().create(request(bound + 1)).await,
            Code::InvalidArgument,
            "INVALID_FIELD",
        );
        assert_eq!(error_field(&status), field, "{status}");
    }
}

#[tokio::test]
async fn arguments_pass_up_to_their_bounds() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let one_argument = |size| argv(&["true", &"x".repeat(size)]);
    // Each argument counts 9 bytes more than its length, for its terminating NUL and its pointer.
    let all_arguments = |size: usize| {
        let mut command = argv(&["true"]);
        command.argv.extend(std::iter::repeat_n("x".repeat(100_000 - 9), 19));
        command.argv.push("x".repeat(size - ("true".len() + 9) - 1_900_000 - 9));
        command
    };
    for (command, bound) in
        [(&one_argument as &dyn Fn(usize) -> Command, 131_071), (&all_arguments, 1856 << 10)]
    {
        run.exec(command(bound)).await.success();
        assert_refused(run.try_exec(command(bound + 1)).await, Code::InvalidArgument, "INVALID_FIELD");
    }
}

#[tokio::test]
async fn a_run_limits_its_concurrent_calls_and_accepts_another_when_one_ends() {
    let _lock = lock_for_heavy_load().await;
    let (daemon, bound) = (Daemon::start(), if on_microvm() { 500 } else { 1024 });
    let run = daemon.run_with(Caps { pids: Some(2048), ..Default::default() }).await;
    let calls = join_all((0..bound).map(|_| run.start(argv(&["sleep", "3000"])))).await;
    assert_refused_at_bound(run.try_exec(argv(&["true"])).await, "RUN_BUSY", bound);
    run.cancel(&calls[0]).await;
    eventually("there is room", async || run.try_exec(argv(&["true"])).await.is_ok()).await;
}

#[tokio::test]
async fn a_run_may_have_256_sessions() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let in_session =
        async |number: usize| run.exec(Command { session: number.to_string(), ..argv(&["true"]) }).await;
    for number in 0..256 {
        in_session(number).await.success();
    }
    let one_more = in_session(256).await.result;
    assert!(
        one_more.ending() == Ending::FailedToStart && one_more.message.contains("256 sessions"),
        "{one_more:?}"
    );
    in_session(0).await.success();
}

#[tokio::test]
async fn a_caller_may_have_16_streams_of_the_audit_log() {
    let daemon = Daemon::start();
    let follow = async |client: &Client| {
        client.audit().read_audit(ReadAuditRequest { follow: true, ..Default::default() }).await
    };
    let client = daemon.client();
    let mut streams =
        Vec::from_iter(join_all((0..16).map(|_| follow(&client))).await.into_iter().map(Result::unwrap));
    assert_refused_at_bound(follow(&client).await, "QUOTA_EXCEEDED", 16);
    follow(&daemon.client_as(1001)).await.unwrap();
    streams.pop();
    eventually("there is room", async || follow(&client).await.is_ok()).await;
}

#[tokio::test]
async fn a_caller_may_have_256_open_approvals() {
    let dir = scratch_dir();
    let policy = dir.path().join("policy.cedar");
    std::fs::write(&policy, "permit(principal, action, resource); @ask forbid(principal, action, resource);")
        .unwrap();
    let daemon = Daemon::with_config(&format!("policy.file = {policy:?}"));
    let client = daemon.client_as(1001);
    let request_approval = |number: usize| {
        client.create(CreateRunRequest {
            labels: [("n".into(), number.to_string())].into(),
            ..Default::default()
        })
    };
    for number in 0..256 {
        assert_refused(request_approval(number).await, Code::FailedPrecondition, "APPROVAL_REQUIRED");
    }
    assert_refused_at_bound(request_approval(256).await, "QUOTA_EXCEEDED", 256);
}
