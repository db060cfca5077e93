//! Tests of warm pools. A Run that comes from a pool must be the same as a Run that is built on demand.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::{Signal, kill_process};
use sandboxd_tests::images::{ImageWorkspace, request_for_image};
use sandboxd_tests::internet::*;
use sandboxd_tests::*;
use tonic::Code;

fn profile(keys: &str) -> String {
    format!("[profiles.default]\nbackend = '{}'\n{keys}", backend())
}

/// Waits until the pool has exactly `count` sandboxes and all are ready. Returns their ids.
async fn wait_for_pool(daemon: &Daemon, count: usize) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    eventually(&format!("the pool has {count} sandboxes"), async || {
        let (log, folders) = (daemon.log(), fs::read_dir(daemon.path("state/runs")).unwrap());
        let ids = folders.map(|folder| folder.unwrap().file_name().into_string().unwrap());
        found = ids.filter(|id| !log.contains(&format!("created run={id}"))).collect();
        let is_ready = |id: &String| {
            log.contains(&format!("ready sandbox={id}"))
                && !daemon.is_dead(&TestRun { client: daemon.client(), id: id.clone() })
        };
        found.len() == count && found.iter().all(is_ready)
    })
    .await;
    found
}

#[tokio::test]
async fn each_pooled_sandbox_is_used_once_and_gets_the_settings_of_its_run() {
    let internet = Internet::start();
    let daemon = internet.daemon(&profile("warm = 1\nsecrets = ['TOKEN']"));
    let mut seen = BTreeSet::new();
    for (host, answers) in [("api.test", "200 no such name"), ("open.test:7", "no such name hello")] {
        let waiting = wait_for_pool(&daemon, 1).await;
        let defaults = CallDefaults { env: [("HOST".into(), host.into())].into(), ..Default::default() };
        let run = internet
            .run(daemon.client(), CreateRunRequest { defaults: Some(defaults), ..request_allowing(&[host]) })
            .await;
        assert!(waiting.contains(&run.id) && seen.insert(run.id.clone()) && run.calls().await.is_empty());
        let found = run.sh("echo $(hostname) $HOST $(ls -A /tmp); touch /tmp/mark").await;
        assert_eq!(found, format!("{} {host}", run.id));
        let program = "print(result_or_error(lambda: status(call_api('/welcome'))), result_or_error(tcp_exchange, 'open.test'))";
        assert_eq!(run.exec_net_program(program).await.success(), answers);

        let got = run.get().await.unwrap();
        assert_eq!(got.expire_time.unwrap().seconds - got.create_time.unwrap().seconds, 3600);
        assert!(got.enforcement.unwrap().seccomp);
        let records = run.client.audit_records("create_run").await;
        assert_eq!(records.iter().filter(|record| record["run"] == run.id).count(), 2);
        run.destroy().await.unwrap();
    }
}

#[tokio::test]
async fn the_agent_enforces_the_runs_deadline_and_a_dead_daemons_pooled_sandboxes_are_removed() {
    let _lock = lock_for_short_timeouts().await;
    let mut daemon = Daemon::with_config(&profile("warm = 2"));
    let waiting = wait_for_pool(&daemon, 2).await;
    let run = daemon
        .client()
        .create(CreateRunRequest { ttl: proto_duration(scaled_secs(1)), ..Default::default() })
        .await
        .unwrap();
    daemon.kill();
    assert!(waiting.contains(&run.id));
    eventually("it has expired", async || daemon.is_dead(&run)).await;
    daemon.restart();
    assert!(wait_for_pool(&daemon, 2).await.is_disjoint(&waiting));

    daemon.stop();
    assert_eq!(fs::read_dir(daemon.path("state/runs")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_request_that_differs_or_is_refused_takes_nothing_from_the_pool() {
    let daemon = Daemon::with_config(&format!("limits.rates.create_run = '2/h'\n{}", profile("warm = 1")));
    let (waiting, client) = (wait_for_pool(&daemon, 1).await, daemon.client_as(1001));
    let caps = Caps { pids: Some(7), ..Default::default() };
    let run = client.create(CreateRunRequest { caps: Some(caps), ..Default::default() }).await.unwrap();
    assert_eq!(run.get().await.unwrap().caps.unwrap().pids, Some(7));
    let defaults = CallDefaults { user: "root".into(), ..Default::default() };
    let run =
        client.create(CreateRunRequest { defaults: Some(defaults), ..Default::default() }).await.unwrap();
    assert_eq!(run.sh("stat -c %U .").await, "root");
    assert_refused(client.create(Default::default()).await, Code::ResourceExhausted, "RATE_LIMITED");
    assert_eq!(wait_for_pool(&daemon, 1).await, waiting);
}

#[tokio::test]
async fn a_pool_uses_only_the_capacity_that_runs_leave_free() {
    let daemon = Daemon::with_config(&format!("capacity.max_runs = 2\n{}", profile("warm = 5")));
    wait_for_pool(&daemon, 2).await;
    let unusual = Caps { pids: Some(7), ..Default::default() };
    let (first, _second) = (daemon.run_with(unusual).await, daemon.run_with(unusual).await);
    wait_for_pool(&daemon, 0).await;
    assert_refused(daemon.client().create(Default::default()).await, Code::ResourceExhausted, "HOST_FULL");
    first.destroy().await.unwrap();
    wait_for_pool(&daemon, 1).await;
}

#[tokio::test]
async fn a_caller_who_has_used_its_share_of_the_host_takes_nothing_from_the_pool() {
    let daemon = Daemon::with_config(&format!("capacity.max_runs = 4\n{}", profile("warm = 1")));
    let client = daemon.client_as(1001);
    let caps = Some(Caps { pids: Some(7), ..Default::default() });
    while client.create(CreateRunRequest { caps, ..Default::default() }).await.is_ok() {}
    let waiting = wait_for_pool(&daemon, 1).await;
    assert_refused(client.create(Default::default()).await, Code::ResourceExhausted, "HOST_FULL");
    assert!(waiting.contains(&daemon.run().await.id));
}

#[tokio::test]
async fn a_pool_follows_a_reload_and_a_drain_and_a_dead_sandbox_is_passed_over() {
    let daemon = Daemon::with_config(&profile("warm = 1"));
    wait_for_pool(&daemon, 1).await;
    daemon.reload(&profile("warm = 1\nallow_root = false"));
    let as_root = daemon.run().await.exec(Command { user: "root".into(), ..argv(&["true"]) }).await;
    assert_eq!(as_root.result.start_failure(), StartFailure::RootForbidden);

    assert!(daemon.cli(&["drain"]).output().unwrap().status.success());
    wait_for_pool(&daemon, 0).await;
    assert!(daemon.cli(&["drain", "--undo"]).output().unwrap().status.success());
    let pooled =
        TestRun { client: daemon.client(), id: wait_for_pool(&daemon, 1).await.pop_first().unwrap() };
    assert_refused(pooled.try_exec(argv(&["true"])).await, Code::NotFound, "RUN_NOT_FOUND");
    kill_process(daemon.agent_or_vmm_pid(&pooled), Signal::KILL).unwrap();
    eventually("it is dead", async || daemon.is_dead(&pooled)).await;
    assert_eq!(daemon.run().await.sh("echo here").await, "here");
}

#[tokio::test]
async fn no_run_gets_an_image_that_has_been_replaced() {
    let (daemon, workspace) =
        (Daemon::with_config(&profile("warm = 1\nimage = 'own:1'")), ImageWorkspace::create());
    eventually("the missing image is logged", async || daemon.log().contains("has not been pulled yet"))
        .await;
    let version = |text| format!("layout(image(shell(), layer(file('version', b'{text}'))))");
    workspace.import(&daemon, "own:1", &version(1));
    wait_for_pool(&daemon, 1).await;
    workspace.import(&daemon, "own:1", &version(2));
    assert_eq!(
        daemon.client().create(request_for_image("own:1")).await.unwrap().sh("cat /version").await,
        "2"
    );
}

#[tokio::test]
async fn a_mount_is_checked_again_when_its_sandbox_is_taken() {
    let dir = scratch_dir();
    let source = dir.path().join("source");
    fs::create_dir(&source).unwrap();
    let daemon = Daemon::with_config(&format!(
        "profiles.default = {{ warm = 1, mounts = ['{}:/data:rw'] }}",
        source.display()
    ));
    let (client, jail) =
        (daemon.client(), CreateRunRequest { backend: Backend::Jail.into(), ..Default::default() });
    let waiting = wait_for_pool(&daemon, 1).await;
    assert!(waiting.contains(&client.create(jail.clone()).await.unwrap().id));

    wait_for_pool(&daemon, 1).await;
    fs::rename(&source, dir.path().join("old")).and_then(|()| fs::create_dir(&source)).unwrap();
    let run = client.create(jail.clone()).await.unwrap();
    run.sh("echo new >/data/file").await;
    assert_eq!(fs::read_to_string(source.join("file")).unwrap(), "new\n");

    wait_for_pool(&daemon, 1).await;
    fs::set_permissions(source.join("file"), std::os::unix::fs::PermissionsExt::from_mode(0o4644)).unwrap();
    let status = assert_refused(client.create(jail).await, Code::InvalidArgument, "INVALID_FIELD");
    assert!(status.message().contains("setuid"), "{status}");
}

#[tokio::test]
async fn a_sandbox_that_dies_in_its_pool_is_replaced_before_anyone_asks() {
    let daemon = Daemon::with_config(&profile("warm = 1"));
    let dead = TestRun { client: daemon.client(), id: wait_for_pool(&daemon, 1).await.pop_first().unwrap() };
    kill_process(daemon.agent_or_vmm_pid(&dead), Signal::KILL).unwrap();
    eventually("it is dead", async || daemon.is_dead(&dead)).await;
    let waiting = wait_for_pool(&daemon, 1).await;
    assert!(waiting.contains(&daemon.run().await.id));
}
