//! Tests of request validation. An error must name the bad field and say how to fix it, and nothing may
//! start.

use sandboxd_tests::*;
use tonic::Code;

fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}

#[tokio::test]
async fn a_bad_request_for_a_run_names_its_field() {
    let daemon = Daemon::start();
    let blank = CreateRunRequest::default;
    let caps = |caps| CreateRunRequest { caps: Some(caps), ..blank() };
    let defaults = |defaults| CreateRunRequest { defaults: Some(defaults), ..blank() };
    let mount = |source: &str, target: &str| CreateRunRequest {
        mounts: vec![Mount { source: source.into(), target: target.into(), ..Default::default() }],
        ..blank()
    };
    let usable_image = if on_microvm() { "\"base\"" } else { "\"host\"" };
    let mut cases = vec![
        (CreateRunRequest { profile: "nope".into(), ..blank() }, "profile", "use one of: default"),
        (CreateRunRequest { profile: "\u{1b}".repeat(100_000), ..blank() }, "profile", "\\u{1b}"),
        (CreateRunRequest { image: "nope".into(), ..blank() }, "image", usable_image),
        (CreateRunRequest { image: "../images/base".into(), ..blank() }, "image", "no dot first"),
        (CreateRunRequest { labels: [("a b".into(), String::new())].into(), ..blank() }, "labels", "letters"),
        (CreateRunRequest { ttl: seconds(-1), ..blank() }, "ttl", "negative"),
        (CreateRunRequest { ttl: seconds(0), ..blank() }, "ttl", "give 1s to"),
        (CreateRunRequest { ttl: seconds(i64::MAX), ..blank() }, "ttl", "give 1s to"),
        (
            defaults(CallDefaults { user: "stranger".into(), ..Default::default() }),
            "defaults.user",
            "stranger",
        ),
        (
            defaults(CallDefaults { workdir: "relative".into(), ..Default::default() }),
            "defaults.workdir",
            "absolute",
        ),
        (
            defaults(CallDefaults { workdir: "/sys/new".into(), ..Default::default() }),
            "defaults.workdir",
            "Read-only",
        ),
        (mount("/no/such/folder", ""), "mounts", "does not exist"),
        (mount("relative", ""), "mounts[0]", "absolute"),
        (mount("/usr/share", "/proc/x"), "mounts[0]", "another target"),
        (mount("/etc/passwd", "/etc/passwd/new"), "mounts", "another target"),
        (mount("/dev/null", "/x"), "mounts", "regular file"),
        (mount("/proc", "/x"), "mounts", "kernel"),
        (mount("/", "/x"), "mounts", "state directory"),
    ];
    cases.push(match on_microvm() {
        true => (CreateRunRequest { image: "host".into(), ..blank() }, "image", "use \"base\""),
        false => (mount("/usr/share", "/usr/new"), "mounts", "another target"),
    });
    for value in [0, -1, i64::MAX] {
        cases.extend([
            (
                caps(Caps { memory_bytes: Some(value), ..Default::default() }),
                "caps.memory_bytes",
                "give 16MiB to",
            ),
            (caps(Caps { disk_bytes: Some(value), ..Default::default() }), "caps.disk_bytes", "give 8MiB to"),
            (caps(Caps { pids: Some(value), ..Default::default() }), "caps.pids", "give 1 to"),
        ]);
    }
    for cpus in [0.0, -1.0, 1e9, f64::NAN, f64::INFINITY] {
        cases.push((caps(Caps { cpus: Some(cpus), ..Default::default() }), "caps.cpus", "give 0.01 to"));
    }
    for (request, field, advice) in cases {
        let status =
            assert_refused(daemon.client().create(request).await, Code::InvalidArgument, "INVALID_FIELD");
        assert!(
            error_field(&status) == field && status.message().contains(advice),
            "{field}: {}",
            status.message()
        );
    }
    daemon.assert_no_leftovers();
}

#[tokio::test]
async fn the_smallest_caps_give_a_run_that_works() {
    let daemon = Daemon::start();
    // Emulation slows a microVM twice, because its host is emulated too. With a hundredth of a CPU on top of
    // that, every file operation would time out.
    let cpus = if on_microvm() { 0.01 * scaled_secs(1).as_secs_f64().powi(2) } else { 0.01 };
    let caps =
        Caps { cpus: Some(cpus), memory_bytes: Some(16 * MIB), disk_bytes: Some(8 * MIB), pids: Some(1) };
    let run = daemon.run_with(caps).await;
    run.write("file", "small").await.unwrap();
    assert_eq!(run.exec(argv(&["cat", "file"])).await.success(), "small");
}

#[tokio::test]
async fn a_bad_command_names_its_field_and_is_not_started() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let good = || argv(&["true"]);
    let env = |name: &str, value: &str| Command { env: [(name.into(), value.into())].into(), ..good() };
    let cases = [
        (argv(&[]), "command.argv"),
        (argv(&[""]), "command.argv"),
        (argv(&["echo", "a\0b"]), "command.argv[1]"),
        (argv(&["echo", &"x".repeat(128 << 10)]), "command.argv[1]"),
        (argv(&[&"x".repeat(100 << 10)[..]; 25]), "command.argv"),
        (env("A=B", ""), "command.env"),
        (env("A", "\0"), "command.env[A]"),
        (Command { workdir: "\0".into(), ..good() }, "command.workdir"),
        (Command { user: "\0".into(), ..good() }, "command.user"),
        (Command { timeout: seconds(0), ..good() }, "command.timeout"),
        (Command { timeout: seconds(-5), ..good() }, "command.timeout"),
        (Command { kill_grace: seconds(61), ..good() }, "command.kill_grace"),
        (Command { kept_output_bytes: Some(0), ..good() }, "command.kept_output_bytes"),
        (
            Command { terminal: Some(TerminalSize { rows: 0, columns: 80 }), ..good() },
            "command.terminal.rows",
        ),
        (Command { open_stdin: true, ..good() }, "command.open_stdin"),
    ];
    for (command, field) in cases {
        assert_eq!(
            error_field(&assert_refused(run.try_exec(command).await, Code::InvalidArgument, "INVALID_FIELD")),
            field
        );
    }
    assert!(run.calls().await.is_empty());
}

#[tokio::test]
async fn an_oversized_message_names_the_limit_and_leaves_the_connection_usable() {
    use write_file_request::{Part, Start};
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let large = || bytes::Bytes::from(vec![0; 4 << 20]);
    let status = assert_refused(
        run.try_exec(Command { stdin: large(), ..argv(&["true"]) }).await,
        Code::InvalidArgument,
        "MESSAGE_TOO_LARGE",
    );
    assert!(status.message().contains("4MiB"), "{status}");

    let parts = [
        Part::Start(Start { location: run.location("file"), ..Default::default() }),
        Part::Data(large()),
        Part::Finish(Finish {}),
    ];
    let upload = run
        .client
        .files()
        .write_file(futures_util::stream::iter(parts.map(|part| WriteFileRequest { part: Some(part) })))
        .await;
    assert_refused(upload, Code::InvalidArgument, "MESSAGE_TOO_LARGE");
    run.sh("test ! -e file").await;
}

#[tokio::test]
async fn bad_paging_and_paths_name_their_field() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    for (page_size, token, field) in
        [(-1, "", "page_size"), (0, "zz", "page_token"), (0, "ab", "page_token"), (0, "é", "page_token")]
    {
        let listed = run
            .client
            .runs()
            .list_runs(ListRunsRequest { page_size, page_token: token.into(), ..Default::default() })
            .await;
        assert_eq!(error_field(&assert_refused(listed, Code::InvalidArgument, "INVALID_FIELD")), field);
    }
    for path in ["", "a\0b", &"x/".repeat(3000)] {
        assert_eq!(
            error_field(&assert_refused(run.read(path).await, Code::InvalidArgument, "INVALID_FIELD")),
            "location.path"
        );
    }
}

#[tokio::test]
async fn a_backend_that_is_missing_is_refused_and_never_replaced() {
    let daemon = Daemon::with_config("microvm.firecracker = '/no/such/firecracker'");
    let request = CreateRunRequest { backend: Backend::Microvm.into(), ..Default::default() };
    let status = assert_refused(
        daemon.client().create(request).await,
        Code::FailedPrecondition,
        "BACKEND_UNAVAILABLE",
    );
    assert!(
        ["/no/such/firecracker", "/dev/kvm"].iter().any(|cause| status.message().contains(cause)),
        "{status}"
    );
    daemon.assert_no_leftovers();
}
