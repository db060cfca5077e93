//! Tests of snapshots: saving a Run, and creating copies of it.

use std::collections::HashSet;
use std::fs;
use std::process::Stdio;
use std::time::Duration;

use sandboxd_tests::images::*;
use sandboxd_tests::internet::*;
use sandboxd_tests::*;
use tokio::io::AsyncReadExt;
use tonic::Code;

/// A config with a small memory cap, because saving a microVM writes out all of its RAM.
const SMALL_MEMORY: &str = "profiles.default.memory = '128M'\n";

fn copy_of(snapshot: &str) -> CreateRunRequest {
    CreateRunRequest { snapshot: snapshot.into(), ..Default::default() }
}

/// Starts a background shell that counts the lines written to the FIFO `ask`. The count is only in its
/// memory.
async fn start_counter(run: &TestRun) {
    run.sh(
        "mkfifo ask answer; (n=0; while read line <ask; do echo $((n += 1)) >answer; done) >/dev/null 2>&1 &",
    )
    .await;
}

/// Increments the counter that [`start_counter`] started, and returns its new value.
async fn increment_counter(run: &TestRun) -> String {
    run.sh("echo >ask; cat answer").await
}

/// Snapshots `source`, and asserts that eight copies have its state and are independent of each other. The
/// script `check_installed` must print "hello" in each copy.
async fn check_eight_copies(daemon: &Daemon, source: TestRun, check_installed: &str) {
    start_counter(&source).await;
    source.sh("echo before >/tmp/file").await;
    assert_eq!(increment_counter(&source).await, "1");
    source.snapshot("ready").await.unwrap();
    source.sh("echo after >/tmp/file").await;
    assert_eq!(increment_counter(&source).await, "2");
    source.destroy().await.unwrap();

    let (mut copies, mut random) = (Vec::new(), HashSet::new());
    for number in 0..8 {
        let copy = daemon.client().create(copy_of("ready")).await.unwrap();
        random.insert(copy.sh("head -c 16 /dev/urandom | od -x").await);
        copy.sh_as(
            "root",
            &format!("echo {number} >>/tmp/file; echo {number} >>/etc/mine; touch from-{number}"),
        )
        .await;
        copies.push(copy);
    }
    assert_eq!(random.len(), 8);
    for (number, copy) in copies.iter().enumerate() {
        let seen = copy
            .sh(&format!("{check_installed}; cat /tmp/file /etc/mine /etc/hostname; ls from-*; uname -n"))
            .await;
        assert_eq!(seen, format!("hello\nbefore\n{number}\n{number}\n{0}\nfrom-{number}\n{0}", copy.id));
        if on_microvm() {
            assert_eq!([increment_counter(copy).await, increment_counter(copy).await], ["2", "3"]);
        }
    }
}

#[tokio::test]
#[ignore = "needs the image; `make test-host` runs it"]
async fn eight_copies_of_a_run_on_the_base_image_have_the_package_that_it_installed() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::with_config(SMALL_MEMORY);
    let source = daemon.client().create(request_for_image("base")).await.unwrap();
    source.sh_as("root", INSTALL_A_PACKAGE).await;
    check_eight_copies(&daemon, source, "dpkg -s greet >/dev/null && greet").await;
}

#[tokio::test]
async fn copies_have_what_was_changed_in_an_imported_image_and_keep_that_image() {
    let daemon = Daemon::with_config(SMALL_MEMORY);
    ImageWorkspace::create().import(
        &daemon,
        "own",
        "layout(image(shell(), layer(file('old/a', b'hello\\n'), file('gone'))))",
    );
    let source = daemon.client().create(request_for_image("own")).await.unwrap();
    source.sh_as("0", "echo root:x:0:0::/:/bin/sh >>/etc/passwd; mv /old /new; rm /gone").await;
    check_eight_copies(&daemon, source, "test ! -e /gone -a ! -e /old && cat /new/a").await;
    for run in daemon.client().list().await {
        daemon.client().runs().destroy_run(DestroyRunRequest { run_id: run.id }).await.unwrap();
    }
    assert!(daemon.image_error(&["rm", "own"]).contains("in use by 1"));
}

#[tokio::test]
async fn a_stream_goes_on_through_snapshots_and_a_copy_can_be_saved_in_turn() {
    let (daemon, data) = (Daemon::with_config(SMALL_MEMORY), scratch_dir());
    fs::write(data.path().join("given"), "given").unwrap();
    let mounts = vec![Mount {
        source: data.path().to_str().unwrap().into(),
        target: "/data".into(),
        ..Default::default()
    }];
    let defaults = Some(CallDefaults { env: [("A".into(), "kept".into())].into(), ..Default::default() });
    let run =
        daemon.client().create(CreateRunRequest { mounts, defaults, ..Default::default() }).await.unwrap();
    let script = "n=0; until test -e stop; do echo $((n += 1)); sleep 0.05; done";
    let mut events = run.stream(Command { timeout: proto_duration(scaled_secs(600)), ..shell(script) }).await;
    events.read_until("2\n").await;
    run.snapshot("first").await.unwrap();
    run.set_paused(true).await.unwrap();
    run.snapshot("while-paused").await.unwrap();
    assert_eq!(run.get().await.unwrap().state(), RunState::Paused);
    run.set_paused(false).await.unwrap();
    run.sh("touch stop").await;
    let lines = events.finish().await.success();
    assert!(lines.lines().zip(1..).all(|(line, number)| line == number.to_string()), "{lines}");

    let copy = daemon.client().create(copy_of("while-paused")).await.unwrap();
    assert!(copy.calls().await.is_empty());
    copy.sh("touch stop; echo second >generation").await;
    assert_success(daemon.cli(&["snapshot", "rm", "first", "while-paused"]).output().unwrap());
    assert_success(daemon.cli(&["snapshot", "create", &copy.id, "second"]).output().unwrap());
    let script = "echo $(cat generation /data/given) $A";
    assert_eq!(
        assert_success(daemon.cli(&["run", "--snapshot=second", "--", "sh", "-c", script]).output().unwrap()),
        "second given kept"
    );
}

#[tokio::test]
async fn a_copy_keeps_its_placeholders_but_has_only_the_egress_and_secrets_that_it_is_granted() {
    let internet = Internet::start();
    let daemon = internet.daemon(SMALL_MEMORY);
    let with_token = |value: &str, request| CreateRunRequest {
        secrets: vec![Secret {
            name: "OWN".into(),
            value: Some(value.into()),
            hosts: vec!["api.test".into()],
            ..Default::default()
        }],
        egress: request_allowing(&["open.test", "api.test"]).egress,
        ..request
    };
    let source = internet.run(daemon.client(), with_token("the-first-token", Default::default())).await;
    let look_up = |name: &str| format!("print(socket.gethostbyname('{name}'))");
    let address = source.exec_net_program(&look_up("open.test")).await.success();
    source.sh("echo $OWN >placeholder").await;
    source.snapshot("online").await.unwrap();
    let fetch = format!(
        "peer = socket.create_connection(('{address}', 80)); peer.sendall(b'GET / HTTP/1.1\\r\\nHost: open.test\\r\\n\\r\\n'); print(peer.recv(12))"
    );

    let bare = daemon.client().create(copy_of("online")).await.unwrap();
    assert_eq!(bare.sh("echo ${OWN-unset}").await, "unset");
    assert_eq!(bare.exec_net_program(&fetch).await.result.denials[0].host, "open.test");

    let granted = daemon.client().create(with_token("the-second-token", copy_of("online"))).await.unwrap();
    assert_eq!(granted.sh("echo $OWN").await, granted.sh("cat placeholder").await);
    assert_ne!(granted.exec_net_program(&look_up("api.test")).await.success(), address);
    assert_eq!(granted.exec_net_program(&fetch).await.success(), "b'HTTP/1.1 200'");
}

#[tokio::test]
async fn only_its_owner_can_use_a_snapshot_and_a_copy_must_match_its_size_image_and_profile() {
    let data = scratch_dir();
    let daemon = Daemon::with_config(&format!(
        "{SMALL_MEMORY}profiles.default.callers = ['*']\nprofiles.default.max.mounts = [{:?}]\n[profiles.plain]",
        data.path()
    ));
    let (owner, other) = (daemon.client_as(4001), daemon.client_as(4002));
    let mounts = vec![Mount {
        source: data.path().to_str().unwrap().into(),
        target: "/data".into(),
        ..Default::default()
    }];
    let run = owner.create(CreateRunRequest { mounts, ..Default::default() }).await.unwrap();
    run.snapshot("mine").await.unwrap();
    assert_refused(run.snapshot("mine").await, Code::AlreadyExists, "SNAPSHOT_EXISTS");
    assert_refused(run.snapshot("../mine").await, Code::InvalidArgument, "INVALID_FIELD");
    for stranger in [&other, &daemon.client()] {
        assert_refused(stranger.create(copy_of("mine")).await, Code::NotFound, "SNAPSHOT_NOT_FOUND");
    }

    let with_caps = |caps| CreateRunRequest { caps: Some(caps), ..copy_of("mine") };
    let other_backend = if on_microvm() { Backend::Jail } else { Backend::Microvm };
    for (request, field) in [
        (with_caps(Caps { disk_bytes: Some(64 * MIB), ..Default::default() }), "caps.disk_bytes"),
        (CreateRunRequest { image: "base".into(), ..copy_of("mine") }, "image"),
        (CreateRunRequest { profile: "plain".into(), ..copy_of("mine") }, "profile"),
    ] {
        assert_eq!(error_field(&owner.create(request).await.err().unwrap()), field);
    }
    assert!(
        owner.create(CreateRunRequest { backend: other_backend.into(), ..copy_of("mine") }).await.is_err()
    );
    let larger = owner.create(with_caps(Caps { memory_bytes: Some(256 * MIB), ..Default::default() })).await;
    assert_eq!(
        larger.err().map(|status| error_field(&status)),
        on_microvm().then(|| "caps.memory_bytes".into())
    );
    let fewer = owner.create(with_caps(Caps { pids: Some(20), ..Default::default() })).await.unwrap();
    let script = "import os, time\ntry:\n    for n in range(40):\n        if not os.fork(): time.sleep(2); os._exit(0)\nexcept OSError: print(n)";
    assert_eq!(fewer.python(script).await, "19");
    daemon.reload(SMALL_MEMORY);
    assert_refused(owner.create(copy_of("mine")).await, Code::PermissionDenied, "ABOVE_PROFILE_MAX");
}

#[tokio::test]
async fn snapshots_count_against_quotas_survive_a_restart_and_expire() {
    let mut daemon = Daemon::with_config(&format!("{SMALL_MEMORY}limits.snapshot_size = '4K'"));
    let run = daemon.run().await;
    run.sh("echo kept >file").await;
    let exceeded_limit =
        |outcome| error_detail(&assert_refused(outcome, Code::ResourceExhausted, "QUOTA_EXCEEDED"), "limit");
    assert_eq!(exceeded_limit(run.snapshot("large").await), "snapshot_size");
    daemon.reload(&format!("{SMALL_MEMORY}limits.snapshots = 2"));
    run.snapshot("lasting").await.unwrap();
    let brief = CreateSnapshotRequest {
        run_id: run.id.clone(),
        name: "brief".into(),
        ttl: proto_duration(Duration::from_secs(1)),
    };
    daemon.client().snapshots().create_snapshot(brief).await.unwrap();
    let list = |daemon: &Daemon| assert_success(daemon.cli(&["snapshot", "ls", "-q"]).output().unwrap());
    eventually("one has expired", async || list(&daemon) == "lasting").await;
    assert_refused(daemon.client().create(copy_of("brief")).await, Code::NotFound, "SNAPSHOT_NOT_FOUND");
    run.snapshot("brief").await.unwrap();
    assert_eq!(exceeded_limit(run.snapshot("third").await), "snapshots");
    run.destroy().await.unwrap();

    daemon.kill();
    for entry in fs::read_dir(daemon.path("state/snapshots")).unwrap() {
        let path = entry.unwrap().path().join("label");
        let label = fs::read_to_string(&path).unwrap();
        let format = if on_microvm() { 1 } else { 2 };
        let [known, newer] = [format, 3].map(|format| format!(r#""format":{format},"name":"brief""#));
        fs::write(path, label.replace(&known, &newer)).unwrap();
    }
    daemon.restart();
    assert_eq!(list(&daemon), "brief\nlasting");
    assert_eq!(daemon.client().create(copy_of("lasting")).await.unwrap().sh("cat file").await, "kept");
    let status = assert_refused(
        daemon.client().create(copy_of("brief")).await,
        Code::FailedPrecondition,
        "SNAPSHOT_UNUSABLE",
    );
    assert!(status.message().contains("it has format 3"), "{status}");
}

/// A Python program that takes a lease on a file, and blocks the next process that opens the file for six
/// seconds. That is longer than the daemon waits after a Run's deadline.
const STALL_OPEN: &str = "
import fcntl, signal, sys, time
file = open(sys.argv[1])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print(flush=True)
assert signal.sigtimedwait([signal.SIGIO], 300)
time.sleep(6)
";

#[tokio::test]
async fn a_slow_build_takes_nothing_from_the_ttl_and_loses_no_output_at_the_deadline() {
    let _lock = lock_for_short_timeouts().await;
    let daemon = Daemon::with_config(SMALL_MEMORY);
    let source = daemon.run().await;
    source.snapshot("ready").await.unwrap();
    source.destroy().await.unwrap();
    let saved = fs::read_dir(daemon.path("state/snapshots")).unwrap().next().unwrap().unwrap().path();
    let mut python = tokio::process::Command::new("python3");
    python.args(["-c", STALL_OPEN]).arg(saved.join("disk")).stdout(Stdio::piped()).kill_on_drop(true);
    let mut stall = python.spawn().unwrap();
    stall.stdout.as_mut().unwrap().read_u8().await.unwrap();

    let request = CreateRunRequest { ttl: proto_duration(scaled_secs(3)), ..copy_of("ready") };
    let copy = daemon.client().create(request).await.unwrap();
    assert!(stall.wait().await.unwrap().success());
    let outcome = copy.exec(shell("trap '' TERM; echo so-far; sleep 3000")).await;
    assert_eq!((outcome.result.ending(), &outcome.text()[..]), (Ending::TimedOut, "so-far"));
}

#[tokio::test]
async fn a_run_goes_on_and_nothing_is_half_made_if_the_daemon_dies_while_it_saves() {
    let mut daemon = Daemon::with_config(SMALL_MEMORY);
    let mut run = daemon.run().await;
    start_counter(&run).await;
    run.sh(&format!("yes | head -c {}M >large", scaled_count(200))).await;
    let unfinished = |daemon: &Daemon| {
        let folders = fs::read_dir(daemon.path("state/snapshots")).into_iter().flatten().flatten();
        folders.map(|folder| folder.path()).find(|path| path.extension().is_some())
    };
    // The daemon is killed first at the very start of a snapshot, and then while it copies the disk.
    for (round, awaited_path) in [(1, "."), (2, "disk")] {
        let mut saving =
            daemon.cli(&["snapshot", "create", &run.id, &format!("cut-{round}")]).spawn().unwrap();
        while !unfinished(&daemon).is_some_and(|dir| dir.join(awaited_path).exists())
            && saving.try_wait().unwrap().is_none()
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        daemon.kill();
        saving.wait().unwrap();
        daemon.restart();
        run = run.with_client(daemon.client());
        assert_eq!((increment_counter(&run).await, unfinished(&daemon)), (round.to_string(), None));
    }
    run.snapshot("whole").await.unwrap();
    daemon.client().create(copy_of("whole")).await.unwrap().sh("test -s large").await;
}
