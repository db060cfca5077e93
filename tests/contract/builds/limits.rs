//! Tests of the Runs of a build's steps, of its downloads, and of the limits on both.

use sandboxd_tests::internet::*;

use super::*;

#[tokio::test]
async fn a_step_gets_generous_caps_and_nothing_else_of_its_profile() {
    let dir = scratch_dir();
    let profile = format!(
        "limits.memory = '1536M'\n[profiles.default]\nuser = 'app'\nworkdir = '/tmp'\nenv.LEAK = 'yes'\n\
         mounts = ['{}:/mounted']\nmax = {{ cpus = 1, memory = '1536M', disk = '2G' }}",
        dir.path().display()
    );
    let daemon = daemon_with_base(&profile).await;
    let client = daemon.client();
    let script =
        "test ! -e /mounted && test \"$(id -u) $PWD $LEAK$(cat)\" = '0 / ' && echo ready && sleep 300";
    let build = Build::new(format!("FROM shell\nRUN {script}")).with(|start| start.caps = None);
    let responses = build.run_until_output(&client).await;

    let run = client.list().await.remove(0);
    let caps = Caps {
        cpus: Some(1.0),
        memory_bytes: Some(768 * MIB),
        disk_bytes: Some(2048 * MIB),
        pids: Some(4096),
    };
    assert_eq!(run.caps, Some(caps));
    let run = TestRun { client: client.clone(), id: run.id };
    assert_eq!(run.calls().await[0].timeout, proto_duration(std::time::Duration::from_secs(3600)));
    assert_refused(run.try_exec(argv(&["true"])).await, Code::PermissionDenied, "RUN_SEALED");
    assert_refused(commit(&run, "early").await, Code::PermissionDenied, "RUN_SEALED");
    drop(responses);
    eventually("the step's Run is gone", async || client.list().await.is_empty()).await;
}

#[tokio::test]
async fn a_step_ends_with_its_command_and_frees_its_quota_for_the_next_step() {
    let daemon = daemon_with_base("limits.runs = 1").await;
    // The writer ignores TERM, and stops by itself.
    let writer = "(trap '' TERM; for i in $(seq 3000); do echo $i >>/log; sleep 0.1; done) >/dev/null 2>&1";
    let build =
        Build::new(format!("FROM shell\nRUN {writer} & until test -s /log; do :; done\nRUN head -1 /log"));
    let built = build.on_backend_under_test().run(&daemon.client()).await;
    built.success();
    assert_eq!(built.output, "1\n");
    assert!(daemon.client().list().await.is_empty());
}

#[tokio::test]
async fn a_background_process_is_dead_before_its_step_is_committed() {
    let daemon = daemon_with_base("").await;
    // The process writes the file when it is told to end. A commit of a Run in which it lived would lack
    // that.
    let background =
        "trap 'echo ended >/log; exit' TERM; for i in $(seq 3000); do : >/ready; sleep 0.1; done";
    let step = format!("RUN ({background}) >/dev/null 2>&1 & until test -e /ready; do :; done");
    let built = Build::new(format!("FROM shell\n{step}\nRUN cat /log")).run(&daemon.client()).await;
    built.success();
    assert_eq!(built.output, "ended\n");
}

#[tokio::test]
async fn a_flood_of_output_waits_for_its_reader_and_is_not_lost() {
    let _lock = lock_for_heavy_load().await;
    let daemon = daemon_with_base("").await;
    let (mebibytes, before) = (scaled_count(100), daemon.anonymous_memory_bytes());
    let build = Build::new(format!("FROM shell\nRUN dd if=/dev/zero bs=1M count={mebibytes} 2>/dev/null"));
    let mut responses = build.send(&daemon.client()).await.unwrap();
    let (mut received, mut most) = (0, before);
    while let Some(response) = responses.message().await.unwrap() {
        if let Some(Event::Output(data)) = response.event {
            received += data.len() as u64;
            most = most.max(daemon.anonymous_memory_bytes());
        }
    }
    assert!(received == mebibytes << 20 && most - before < 32 * MIB, "{received} {before} {most}");
}

#[tokio::test]
async fn budgets_and_the_size_of_a_tenants_images_limit_its_builds() {
    let daemon =
        daemon_with_base(&format!("{TENANTS}limits = {{ image_size = '12M', per_day.calls = 1 }}")).await;
    let [alice, carol] = [ALICE, CAROL].map(|uid| daemon.client_as(uid));
    let two_steps = Build::new("FROM shell\nRUN true\nRUN true again").run(&alice).await;
    assert_eq!(
        error_detail(&assert_refused(two_steps.result, Code::ResourceExhausted, "BUDGET_SPENT"), "line"),
        "3"
    );

    let large =
        |name: &str| Build::new("FROM shell\nCOPY data /").file("data", name.repeat(7 << 20)).name(name);
    large("a").run(&alice).await.success();
    let status =
        assert_refused(large("b").run(&alice).await.result, Code::ResourceExhausted, "QUOTA_EXCEEDED");
    assert_eq!(error_detail(&status, "limit"), "image_size");
    let run = alice.create(request_for_image("shell")).await.unwrap();
    run.write("/tmp/data", vec![1; 7 << 20]).await.unwrap();
    assert_refused(commit(&run, "c").await, Code::ResourceExhausted, "QUOTA_EXCEEDED");
    large("b").run(&carol).await.success();
    alice.images().delete_image(DeleteImageRequest { name: "a".into(), ..Default::default() }).await.unwrap();
    large("b").run(&alice).await.success();
}

#[tokio::test]
async fn a_drain_or_a_reload_takes_effect_at_the_next_step() {
    let daemon = daemon_with_base(TENANTS).await;
    let alice = daemon.client_as(ALICE);
    let build = Build::new("FROM shell\nCOPY data /").file("data", "");
    assert_success(daemon.cli(&["drain"]).output().unwrap());
    assert_refused(build.run(&alice).await.result, Code::Unavailable, "DRAINING");
    assert_success(daemon.cli(&["drain", "--undo"]).output().unwrap());

    // The step cannot end before its output is read, because no buffer on the way holds that much.
    let build = Build::new("FROM shell\nRUN dd if=/dev/zero bs=1M count=24");
    let responses = build.run_until_output(&alice).await;
    daemon.reload(&TENANTS.replace("true", "false"));
    assert_refused(Built::read(Ok(responses)).await.result, Code::PermissionDenied, "BUILD_NOT_ALLOWED");
}

#[tokio::test]
async fn a_step_reaches_only_its_allowlist_and_a_denial_names_the_flag() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    import_base(&daemon, "shell").await;
    let client = daemon.client();
    let build =
        Build::new("FROM shell\nRUN wget -qO- http://open.test/ || true\nRUN wget -qO- http://open.test/");
    let built = build.run(&client).await;
    built.assert_failed_at(3, "--allow open.test would permit it");
    assert!(
        built.warnings.len() == 2 && built.warnings[0].contains("denied open.test"),
        "{:?}",
        built.warnings
    );
    assert!(internet.take_observations().is_empty());

    // The step that was denied has been cached, but not for a build that can reach more.
    let built = build.allow(&["open.test"]).run(&client).await;
    built.success();
    assert_eq!(built.output, "hellohello");
}

#[tokio::test]
async fn a_step_with_network_none_reaches_no_host_of_the_request_or_the_profile() {
    let internet = Internet::start();
    let daemon = internet.daemon("profiles.default.allow = ['open.test']");
    import_base(&daemon, "shell").await;
    let command =
        "for host in open.test a.wild.test; do wget -qO- http://$host/ 2>/dev/null || echo -n no; done";
    for (flag, output) in [("--network=none", "nono"), ("", "hellohello")] {
        let build = Build::new(format!("FROM shell\nRUN {flag} {command}")).allow(&["a.wild.test"]);
        let built = build.run(&daemon.client()).await;
        built.success();
        assert_eq!(built.output, output);
        assert_eq!(internet.take_observations().is_empty(), output == "nono");
        assert!(built.warnings.iter().all(|warning| !warning.contains("--allow")), "{:?}", built.warnings);
    }
}

#[tokio::test]
async fn a_download_is_not_cached_under_egress_rules_that_a_reload_has_replaced() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    import_base(&daemon, "shell").await;
    // The step cannot end before its output is read, because no buffer on the way holds that much.
    let build = Build::new("FROM shell\nRUN dd if=/dev/zero bs=1M count=24\nADD http://open.test/a /");
    let responses = build.run_until_output(&daemon.client()).await;
    daemon.reload(&internet.config("profiles.default.allow = ['open.test']"));
    Built::read(Ok(responses)).await.assert_failed_at(3, "a reload has changed");
}

#[tokio::test]
async fn add_downloads_under_the_egress_rules_even_after_a_redirect() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    import_base(&daemon, "shell").await;
    let client = daemon.client();
    fs::write(internet.path("files/large"), vec![1; 1 << 20]).unwrap();
    let add = |url: &str, rules: &[&str]| Build::new(format!("FROM shell\nADD {url} /file")).allow(rules);
    for (url, problem) in [
        ("http://open.test/a", "denied open.test:80: it is not on the build's allowlist; --allow open.test"),
        ("http://a.wild.test:7/a", "--allow a.wild.test:7 would permit it"),
        ("http://a.wild.test/redirect", "denied open.test:443"),
        ("http://private.wild.test/a", "not public"),
        ("http://loopback.wild.test/a", "not public"),
        ("http://localhost/a", "--host-port 80 would permit it"),
        ("https://impostor.test/a", "certificate"),
        ("http://a.wild.test/files/missing", "404"),
    ] {
        add(url, &["*.wild.test", "impostor.test"]).run(&client).await.assert_failed_at(2, problem);
    }
    let seen = internet.take_observations();
    assert!(seen.iter().all(|seen| seen.port == 53 || seen.address.to_string() == SERVER), "{seen:?}");
    assert!(!seen.iter().any(|seen| seen.description.contains("open.test")), "{seen:?}");

    let cap = |start: &mut Start| start.egress.as_mut().unwrap().max_transfer_bytes = Some(100_000);
    let capped = add("http://open.test/files/large", &["open.test"]).with(cap);
    capped.run(&client).await.assert_failed_at(2, "transferred");
    add("http://me:p%40ss@api.test/redirect", &["api.test", "open.test"]).run(&client).await.success();
    let echoed = sh_in(&client, "built", "cat /file").await;
    assert!(echoed.starts_with("GET /echo") && !echoed.contains("authorization"), "{echoed}");
    assert!(internet.take_observations().iter().any(|seen| seen.description.ends_with("me:p@ss")));

    let records = client.audit_records("connect").await;
    for outcome in ["denied", "allowed"] {
        let is_wanted =
            |record: &&serde_json::Value| record["target"] == "open.test:443" && record["outcome"] == outcome;
        assert!(records.iter().find(is_wanted).unwrap()["detail"]["build"].is_string());
    }
    daemon.reload(&internet.config("limits.per_run.egress = '100K'"));
    add("http://open.test/files/large", &["open.test"])
        .run(&client)
        .await
        .assert_failed_at(2, "per_run.egress");
}
