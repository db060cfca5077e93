//! Tests of the settings that programs written for Docker expect: a Run's hostname, extra hosts, tmpfs folders
//! and ulimits, a call's pid and labels, and an image's health check.

use std::time::Duration;

use sandboxd_tests::images::ImageWorkspace;
use sandboxd_tests::*;
use tonic::Code;

fn tmpfs(target: &str, size_bytes: Option<i64>, mode: Option<i32>) -> Tmpfs {
    Tmpfs { target: target.into(), size_bytes, mode }
}

fn ulimit(name: &str, soft: i64, hard: i64) -> Ulimit {
    Ulimit { name: name.into(), soft, hard }
}

#[tokio::test]
async fn a_run_has_its_hostname_hosts_tmpfs_and_ulimits_also_after_a_restart_and_in_a_copy() {
    isolate_network();
    let mut daemon = Daemon::start();
    let hosts = [("db.example.com", "192.0.2.7"), ("six", "2001:db8::7")];
    let request = CreateRunRequest {
        hostname: "web-1".into(),
        extra_hosts: hosts.map(|(name, address)| (name.into(), address.into())).into(),
        tmpfs: vec![tmpfs("/scratch/small", Some(MIB), None), tmpfs("/var/lib", None, Some(0o750))],
        ulimits: vec![ulimit("nofile", 100, 200), ulimit("stack", 16 * MIB, -1)],
        ..Default::default()
    };
    let run = daemon.client().create(request.clone()).await.unwrap();
    let filled = run.sh("cd /scratch/small; echo kept >file; ! head -c 2M /dev/zero 2>&1 >large").await;
    assert!(filled.contains("No space left"), "{filled}");
    daemon.kill();
    daemon.restart();
    let run = run.with_client(daemon.client());

    let got = run.get().await.unwrap();
    assert_eq!((got.hostname, got.extra_hosts), (request.hostname, request.extra_hosts));
    assert_eq!((got.ulimits, got.tmpfs.len()), (request.ulimits, 2));
    assert_eq!(run.sh("hostname; cat /etc/hostname").await, "web-1\nweb-1");
    let lookups = "import socket
socket.create_server((socket.gethostname(), 0))
print(*(socket.getaddrinfo(name, 80)[0][4][0] for name in ['db.example.com', 'six']))
print(socket.socket().connect_ex(('db.example.com', 80)) != 0)";
    assert_eq!(run.python(lookups).await, "192.0.2.7 2001:db8::7\nTrue");
    let folders = "stat -fc %T /scratch/small /var/lib; stat -c %a /scratch/small /var/lib; ls -A /var/lib";
    assert_eq!(run.sh_as("root", folders).await, "tmpfs\ntmpfs\n1777\n750");
    assert_eq!(run.read("/scratch/small/file").await.unwrap(), b"kept\n");
    for user in ["sandbox", "root"] {
        let limits = run.sh_as(user, "echo $(ulimit -Sn) $(ulimit -Hn) $(ulimit -Ss) $(ulimit -Hs)").await;
        assert_eq!(limits, "100 200 16384 unlimited");
    }

    run.snapshot("saved").await.unwrap();
    let request = CreateRunRequest { snapshot: "saved".into(), ..Default::default() };
    let copy = run.client.create(request).await.unwrap();
    let script =
        "echo $(hostname) $(ulimit -Sn) $(stat -fc %T /scratch/small) $(getent hosts db.example.com)";
    assert_eq!(copy.sh(script).await, "web-1 100 tmpfs 192.0.2.7 db.example.com");
}

#[tokio::test]
async fn a_tmpfs_counts_against_the_memory_cap() {
    let daemon = Daemon::start();
    let request = CreateRunRequest {
        backend: Backend::Jail.into(),
        caps: Some(Caps { memory_bytes: Some(64 * MIB), ..Default::default() }),
        tmpfs: ["/a", "/dev/shm"].map(|target| tmpfs(target, Some(48 * MIB), None)).into(),
        ..Default::default()
    };
    let run = daemon.client().create(request).await.unwrap();
    run.sh("head -c 40M /dev/zero >/dev/shm/file").await;
    assert_eq!(run.exec(shell("head -c 40M /dev/zero >/a/file")).await.result.ending(), Ending::OutOfMemory);
}

#[tokio::test]
async fn bad_settings_are_refused_with_their_field() {
    let daemon = Daemon::start();
    let empty = CreateRunRequest::default;
    let hostnames = ["a b", "a\nb", "a/b", &"a".repeat(65)]
        .map(|name| ("hostname", CreateRunRequest { hostname: name.into(), ..empty() }));
    let hosts = [("", "192.0.2.1"), ("a\nb", "192.0.2.1"), ("a", "example.com"), ("a", "192.0.2.1 b")].map(
        |(name, to)| {
            ("extra_hosts", CreateRunRequest { extra_hosts: [(name.into(), to.into())].into(), ..empty() })
        },
    );
    let folders = [
        tmpfs("relative", None, None),
        tmpfs("/", None, None),
        tmpfs("/proc", None, None),
        tmpfs("/a", Some(-1), None),
        tmpfs("/a", None, Some(0o10000)),
    ]
    .map(|folder| ("tmpfs", CreateRunRequest { tmpfs: vec![folder], ..empty() }));
    let limits = [
        ulimit("files", 1, 1),
        ulimit("core", 1, 1),
        ulimit("nofile", 1, 65537),
        ulimit("nofile", 200, 100),
        ulimit("stack", -1, MIB),
        ulimit("stack", -2, -2),
    ]
    .map(|limit| ("ulimits", CreateRunRequest { ulimits: vec![limit], ..empty() }));
    for (field, request) in [&hostnames[..], &hosts, &folders, &limits].concat() {
        let outcome = daemon.client().create(request.clone()).await;
        assert!(outcome.is_err(), "{request:?}");
        let status = assert_refused(outcome, Code::InvalidArgument, "INVALID_FIELD");
        assert!(error_field(&status).starts_with(field), "{status}");
    }
}

#[tokio::test]
async fn a_call_reports_its_pid_and_labels_and_can_be_listed_while_it_runs() {
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("true").await;
    let command =
        Command { labels: [("role".into(), "server".into())].into(), ..shell("echo $$.; sleep 3000") };
    let request =
        StartCallRequest { run_id: run.id.clone(), command: Some(command.clone()), ..Default::default() };
    let call = run.client.calls().start_call(request).await.unwrap().into_inner().call.unwrap();
    assert!(call.pid > 1 && call.labels == command.labels, "{call:?}");
    run.attach(&call.id, 0).await.read_until(&format!("{}.", call.pid)).await;

    for (command, has_pid) in [(shell("echo $$ >pid"), true), (argv(&["/nonexistent"]), false)] {
        let (run_id, command) = (run.id.clone(), Some(command));
        let request = StreamExecRequest { run_id, command, wait_for_start: true, ..Default::default() };
        let mut events = run.client.calls().stream_exec(request).await.unwrap().into_inner();
        let first = events.message().await.unwrap().unwrap().event;
        let Some(stream_exec_response::Event::Started(started)) = first else { panic!("{first:?}") };
        while events.message().await.unwrap().is_some() {}
        assert_eq!(started.pid.to_string(), if has_pid { run.sh("cat pid").await } else { "0".into() });
    }
    let unnamed = Command { labels: [(String::new(), "a".into())].into(), ..shell("true") };
    assert_refused(run.try_exec(unnamed).await, Code::InvalidArgument, "INVALID_FIELD");

    daemon.kill();
    daemon.restart();
    let run = run.with_client(daemon.client());
    let running = async || {
        // The page is smaller than the number of ended calls, so the filter must come before the paging.
        let request = ListCallsRequest {
            run_id: run.id.clone(),
            running_only: true,
            page_size: 1,
            ..Default::default()
        };
        let calls = run.client.calls().list_calls(request).await.unwrap().into_inner().calls;
        Vec::from_iter(calls.into_iter().map(|call| (call.id, call.pid, call.labels)))
    };
    assert_eq!(running().await, [(call.id.clone(), call.pid, command.labels)]);
    run.cancel(&call.id).await;
    assert_eq!(running().await, []);
}

#[tokio::test]
async fn an_image_reports_its_health_check() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let check =
        "{'Test': ['CMD-SHELL', 'true'], 'Interval': 1_500_000_000, 'StartPeriod': 10**10, 'Retries': 4}";
    workspace.import(&daemon, "checked", &format!("layout(image(layer(file('a')), Healthcheck={check}))"));
    workspace.import(&daemon, "unchecked", "layout(image(layer(file('a'))))");
    let check_of = async |name: &str| {
        let request = GetImageRequest { name: name.into(), ..Default::default() };
        daemon.client().images().get_image(request).await.unwrap().into_inner().image.unwrap().healthcheck
    };
    let check = check_of("checked").await.unwrap();
    assert_eq!((check.test.join(" "), check.retries), ("CMD-SHELL true".into(), 4));
    assert_eq!(check.interval, proto_duration(Duration::from_millis(1500)));
    assert_eq!(check.start_period, proto_duration(Duration::from_secs(10)));
    assert_eq!(check_of("unchecked").await, None);
}
