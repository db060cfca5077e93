//! Tests of access control for local callers: what a Run's owner, another user and an admin may each do.

mod hosts;

use std::time::Duration;

use futures_util::stream;
use sandboxd_tests::*;
use tonic::{Code, Status};

const OWNER: u32 = 1001;
const STRANGER: u32 = 1002;
const ADMIN: u32 = 1003;

/// Sends each RPC that acts on an existing Run, ending with `DestroyRun`, and returns their outcomes.
async fn try_every_rpc(run: &TestRun, call_id: &str) -> Vec<Result<(), Status>> {
    let (mut calls, mut files) = (run.client.calls(), run.client.files());
    let (id, call, workdir, command) =
        (|| run.id.clone(), || call_id.to_owned(), || run.location("."), || Some(argv(&["true"])));
    let size = Some(TerminalSize { rows: 1, columns: 1 });
    let upload = UploadArchiveRequest { part: workdir().map(upload_archive_request::Part::Start) };
    vec![
        run.get().await.map(drop),
        run.extend(Duration::from_secs(1)).await.map(drop),
        run.update_egress(Default::default()).await.map(drop),
        run.client
            .runs()
            .update_secret(UpdateSecretRequest { run_id: id(), name: "A".into(), value: "a".into() })
            .await
            .map(drop),
        run.try_exec(argv(&["true"])).await.map(drop),
        calls
            .stream_exec(StreamExecRequest { run_id: id(), command: command(), ..Default::default() })
            .await
            .map(drop),
        calls
            .start_call(StartCallRequest { run_id: id(), command: command(), ..Default::default() })
            .await
            .map(drop),
        calls
            .attach_call(AttachCallRequest { run_id: id(), call_id: call(), ..Default::default() })
            .await
            .map(drop),
        run.write_stdin(call_id, "x", None, true).await.map(drop),
        calls.signal_call(SignalCallRequest { run_id: id(), call_id: call(), signal: 9 }).await.map(drop),
        calls.resize_terminal(ResizeTerminalRequest { run_id: id(), call_id: call(), size }).await.map(drop),
        calls.cancel_call(CancelCallRequest { run_id: id(), call_id: call() }).await.map(drop),
        calls.get_call(GetCallRequest { run_id: id(), call_id: call() }).await.map(drop),
        calls
            .wait_call(WaitCallRequest { run_id: id(), call_id: call(), ..Default::default() })
            .await
            .map(drop),
        calls.list_calls(ListCallsRequest { run_id: id(), ..Default::default() }).await.map(drop),
        run.read("/etc/passwd").await.map(drop),
        run.write("new", "x").await.map(drop),
        files.stat_file(StatFileRequest { location: workdir(), follow_symlink: true }).await.map(drop),
        files
            .list_directory(ListDirectoryRequest { location: workdir(), ..Default::default() })
            .await
            .map(drop),
        files.make_directory(MakeDirectoryRequest { location: workdir(), mode: None }).await.map(drop),
        files.remove_file(RemoveFileRequest { location: workdir(), recursive: true }).await.map(drop),
        files.upload_archive(stream::iter([upload])).await.map(drop),
        files.download_archive(DownloadArchiveRequest { location: workdir() }).await.map(drop),
        crate::ports::exchange(run, 80, vec![]).await.map(drop),
        run.destroy().await,
    ]
}

#[tokio::test]
async fn another_users_run_looks_the_same_as_a_destroyed_run() {
    let daemon = Daemon::start();
    let run = daemon.client_as(OWNER).create(Default::default()).await.unwrap();
    let call_id = run.start(argv(&["sleep", "3000"])).await;
    let stranger = run.with_client(daemon.client_as(STRANGER));
    let messages = async || -> Vec<String> {
        let outcomes = try_every_rpc(&stranger, &call_id).await.into_iter();
        outcomes
            .map(|outcome| assert_refused(outcome, Code::NotFound, "RUN_NOT_FOUND").message().into())
            .collect()
    };

    let while_it_lives = messages().await;
    assert!(stranger.client.list().await.is_empty());
    let own = stranger.client.create(Default::default()).await.unwrap();
    assert_refused(own.write_stdin(&call_id, "x", None, true).await, Code::NotFound, "CALL_NOT_FOUND");
    assert_eq!(run.calls().await.iter().map(|call| call.result.is_none()).collect::<Vec<_>>(), [true]);

    run.destroy().await.unwrap();
    assert_eq!(messages().await, while_it_lives);
}

#[tokio::test]
async fn an_admin_reaches_everyones_runs() {
    let daemon = Daemon::with_config(&format!("admins = [{ADMIN}]"));
    let run = daemon.client_as(OWNER).create(Default::default()).await.unwrap();
    for (uid, is_admin) in [(0, true), (ADMIN, true), (OWNER, false)] {
        let client = daemon.client_as(uid);
        let host = client.host().get_host(GetHostRequest {}).await.unwrap().into_inner();
        assert_eq!((host.caller, host.caller_is_admin), (format!("uid:{uid}"), is_admin));
        assert_eq!(client.list().await[0].owner, format!("uid:{OWNER}"));
        run.with_client(client).sh("true").await;
    }
}

#[tokio::test]
async fn only_an_admin_may_go_past_a_profiles_max() {
    let max = "max = { cpus = 0.5, memory = '256M', disk = '64M', pids = 50, ttl = '1h', timeout = '1h', output = '1M' }";
    let daemon = Daemon::with_config(&format!("admins = [{ADMIN}]\n[profiles.default]\n{max}"));
    let (user, admin) = (daemon.client_as(OWNER), daemon.client_as(ADMIN));
    let hour = Duration::from_secs(3600);
    let just_over = hour + Duration::from_millis(1);
    let at_max =
        Caps { cpus: Some(0.5), memory_bytes: Some(256 * MIB), disk_bytes: Some(64 * MIB), pids: Some(50) };
    let request =
        |caps, ttl| CreateRunRequest { caps: Some(caps), ttl: proto_duration(ttl), ..Default::default() };
    let above_max = |outcome: Result<(), Status>| {
        error_field(&assert_refused(outcome, Code::PermissionDenied, "ABOVE_PROFILE_MAX"))
    };

    let run = user.create(request(at_max, hour)).await.unwrap();
    for (field, request) in [
        ("caps.cpus", request(Caps { cpus: Some(0.51), ..at_max }, hour)),
        ("caps.memory_bytes", request(Caps { memory_bytes: Some(256 * MIB + 1), ..at_max }, hour)),
        ("caps.disk_bytes", request(Caps { disk_bytes: Some(64 * MIB + 1), ..at_max }, hour)),
        ("caps.pids", request(Caps { pids: Some(51), ..at_max }, hour)),
        ("ttl", request(at_max, just_over)),
    ] {
        assert_eq!(above_max(user.create(request.clone()).await.map(drop)), field);
        admin.create(request).await.unwrap().sh("true").await;
    }
    for (field, command) in [
        ("command.timeout", Command { timeout: proto_duration(just_over), ..argv(&["true"]) }),
        ("command.kept_output_bytes", Command { kept_output_bytes: Some(MIB + 1), ..argv(&["true"]) }),
    ] {
        assert_eq!(above_max(run.try_exec(command.clone()).await.map(drop)), field);
        run.with_client(admin.clone()).exec(command).await.success();
    }
    assert_eq!(above_max(run.extend(just_over).await.map(drop)), "ttl");
    run.with_client(admin).extend(just_over).await.unwrap();
}

#[tokio::test]
async fn a_uid_that_belongs_to_a_run_is_refused_as_a_caller() {
    let daemon = Daemon::start();
    let base = daemon.run().await.get().await.unwrap().enforcement.unwrap().host_uid_base as u32;
    assert_refused(
        daemon.client_as(base + 1000).create(Default::default()).await,
        Code::Unauthenticated,
        "UNKNOWN_CALLER",
    );
}

#[tokio::test]
async fn the_socket_and_the_state_are_closed_to_others() {
    use std::os::unix::fs::MetadataExt;
    let daemon = Daemon::start();
    for name in ["socket", "state", "state/sandboxd.db", "state/runs"] {
        assert_eq!(daemon.path(name).metadata().unwrap().mode() & 0o007, 0, "{name}");
    }
}
