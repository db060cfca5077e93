//! Tests of the `sandboxd` command line against a real daemon.

mod code;
mod completion;
mod docker;
mod names;
mod project;
mod publish;
mod run_flags;
mod screen;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use sandboxd_tests::{
    Daemon, backend, complete_config, eventually, on_microvm, sandboxd, scratch_dir, without_daemon,
};
use serde_json::{Value, json};

/// Runs a command to its end, and returns its exit status, stdout and stderr.
fn run_to_end(mut command: Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    (output.status.code().unwrap(), text(&output.stdout), text(&output.stderr))
}

/// Runs the CLI, asserts that it succeeded, and returns its stdout.
#[track_caller]
fn run_cli_ok(daemon: &Daemon, arguments: &[&str]) -> String {
    let (status, stdout, stderr) = run_to_end(daemon.cli(arguments));
    assert_eq!(status, 0, "{stderr}");
    stdout
}

/// Starts a command and waits for its first line of output. Returns the process and the rest of its stdout.
fn spawn_until_first_line(mut command: Command) -> (Child, impl BufRead) {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    assert_ne!(stdout.read_line(&mut String::new()).unwrap(), 0);
    (child, stdout)
}

#[test]
fn run_exits_as_documented_and_always_destroys_its_run() {
    let daemon = Daemon::start();
    let cases: [(&[&str], i32, &str); 10] = [
        (&["--", "sh", "-c", "echo err >&2; exit 7"], 7, "err"),
        (&["--timeout", "100ms", "sleep", "3000"], 124, "after 100ms"),
        (&["--memory", "0", "true"], 125, "--memory: 0 bytes is out of range"),
        (&["--cpus", "-1", "true"], 125, "--cpus: -1 is out of range"),
        (&["--disk", "lots", "true"], 125, "is not a size"),
        (&["--no-such-flag", "true"], 125, "--no-such-flag"),
        (&["/etc/passwd"], 126, "could not start"),
        (&["no-such-program"], 127, "no-such-program"),
        (&["--detach", "no-such-program"], 127, "no-such-program"),
        (&["sh", "-c", "kill -TERM $$"], 143, "SIGTERM"),
    ];
    for (arguments, expected, expected_text) in cases {
        let (status, _, stderr) = run_to_end(daemon.cli(&[&["run"], arguments].concat()));
        assert!(status == expected && stderr.contains(expected_text), "{arguments:?}: {status} {stderr}");
    }
    assert_eq!(run_cli_ok(&daemon, &["ls", "-qa"]), "");
}

#[test]
fn an_error_names_the_flag_and_not_the_field_of_the_api() {
    let daemon = Daemon::start();
    let run = run_cli_ok(&daemon, &["create"]);
    let long_name = "x".repeat(5000);
    let cases: [(&[&str], &str); 10] = [
        (&["create", "--secret=MINE@*"], "--secret"),
        (&["create", "--secret=MINE@a.test", "--secret-header=MINE=Host"], "--secret-header"),
        (&["create", "--allow=two words"], "--allow"),
        (&["create", "--host-port=0"], "--host-port"),
        (&["create", "--connections=-1"], "--connections"),
        (&["create", "--label==value"], "--label"),
        (&["exec", "--env==value", &run, "true"], "--env"),
        (&["exec", "--session", &long_name, &run, "true"], "--session"),
        (&["update", &run, "--revoke-host-port=80"], "--revoke-host-port"),
        (&["update", &run, "--secret=MINE"], "--secret"),
    ];
    for (arguments, flag) in cases {
        let mut command = daemon.cli(arguments);
        command.env("MINE", "a-value-of-mine");
        let (status, _, stderr) = run_to_end(command);
        assert!(status != 0 && stderr.starts_with(&format!("sandboxd: {flag}: ")), "{flag}: {stderr}");
    }
}

#[test]
fn json_has_the_ending_and_every_byte() {
    let daemon = Daemon::start();
    let (status, stdout, _) =
        run_to_end(daemon.cli(&["run", "--json", "--", "sh", "-c", r"echo é; printf '\377' >&2; exit 3"]));
    let object: Value = serde_json::from_str(&stdout).unwrap();
    let fields = ["ending", "exit_code", "stdout", "stderr", "stderr_base64", "truncated"]
        .map(|key| object[key].clone());
    assert_eq!((status, json!(fields)), (3, json!(["exited", 3, "é\n", "\u{fffd}", "/w==", false])));

    let flood =
        run_cli_ok(&daemon, &["run", "--json", "--", "sh", "-c", "echo first; yes | head -c 11M; echo last"]);
    let object: Value = serde_json::from_str(&flood).unwrap();
    let kept = object["stdout"].as_str().unwrap();
    assert!(
        object["truncated"] == true
            && kept.len() == 10 << 20
            && kept.starts_with("first")
            && kept.ends_with("last\n")
    );
}

#[test]
fn a_run_is_created_used_listed_inspected_updated_and_removed() {
    let daemon = Daemon::start();
    let run = run_cli_ok(
        &daemon,
        &["create", "--memory=256m", "--env=A=1", "--workdir=/tmp", "--label=note=\x1b[2J\nx"],
    );
    assert_eq!(
        run_cli_ok(&daemon, &["exec", "--env", "B=2", &run, "--", "sh", "-c", "echo $A$B $PWD"]),
        "12 /tmp"
    );
    assert!(run_cli_ok(&daemon, &["exec", "-t", &run, "--", "tty"]).starts_with("/dev/pts/"));

    let call = run_cli_ok(&daemon, &["exec", "--detach", &run, "--", "sh", "-c", "echo started; sleep 3000"]);
    let (mut follower, _stdout) = spawn_until_first_line(daemon.cli(&["logs", "-f", &run, &call]));
    assert_eq!(run_cli_ok(&daemon, &["logs", &run]), "started");
    run_cli_ok(&daemon, &["cancel", &run, &call]);
    assert!(follower.wait().unwrap().success());

    run_cli_ok(&daemon, &["update", &run, "--ttl", "3h"]);
    let table = run_cli_ok(&daemon, &["ls"]);
    assert!(
        table.lines().count() == 2 && table.contains("2h 5") && table.ends_with(r"note=\u{1b}[2J\nx  -"),
        "{table}"
    );
    let inspected: Value = serde_json::from_str(&run_cli_ok(&daemon, &["inspect", &run])).unwrap();
    assert_eq!(
        json!([inspected["caps"]["memory_bytes"], inspected["calls"][2]["ending"]]),
        json!([256 << 20, "canceled"])
    );

    assert_eq!(run_to_end(daemon.cli(&["rm", "no-such-run", &run])).0, 1);
    assert_eq!(run_to_end(daemon.cli(&["exec", &run, "--", "true"])).0, 125);
}

#[test]
fn ctrl_c_reaches_the_command_and_term_or_a_closed_pipe_cancels_it() {
    let daemon = Daemon::start();
    let script = "trap 'exit 42' INT; echo ready; while :; do sleep 0.05; done";
    for (signal, expected) in [(Signal::INT, 42), (Signal::TERM, 143)] {
        let (mut child, _stdout) = spawn_until_first_line(daemon.cli(&["run", "--", "sh", "-c", script]));
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(expected));
    }
    let (mut child, stdout) = spawn_until_first_line(daemon.cli(&["run", "yes"]));
    drop(stdout);
    assert_eq!(child.wait().unwrap().code(), Some(141));
    assert_eq!(run_cli_ok(&daemon, &["ls", "-q"]), "");
}

#[test]
fn a_broken_pipe_is_silent_only_on_stdout() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let run = run_cli_ok(&daemon, &["create"]);
    // The file is larger than a pipe's buffer, so the copy is still writing when its reader goes.
    run_cli_ok(&daemon, &["exec", &run, "sh", "-c", "seq 1000000 >numbers"]);
    let source = format!("{run}:numbers");

    let (mut child, stdout) = spawn_until_first_line(daemon.cli(&["cp", &source, "/dev/stdout"]));
    drop(stdout);
    assert_eq!(child.wait().unwrap().code(), Some(141));

    let fifo = host.path().join("fifo");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let copy = daemon.cli(&["cp", &source, fifo.to_str().unwrap()]);
    std::thread::spawn(move || fs::File::open(fifo).map(drop));
    let (status, _, stderr) = run_to_end(copy);
    assert!(status == 1 && stderr.contains("Broken pipe"), "{status} {stderr}");
}

#[test]
fn forward_goes_on_after_running_out_of_file_descriptors() {
    let daemon = Daemon::start();
    let run = run_cli_ok(&daemon, &["create"]);
    let script = "import socket\nserver = socket.create_server(('127.0.0.1', 8080))\n\
                  print('ready', flush=True)\nwith server.accept()[0] as peer: peer.sendall(b'hello')";
    let (mut server, _stdout) = spawn_until_first_line(daemon.cli(&["exec", &run, "python3", "-c", script]));
    let mut command = daemon.cli(&["forward", &run, "0:8080"]);
    let mut forwarder = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let banner = BufReader::new(forwarder.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let mut notices = BufReader::new(forwarder.stderr.take().unwrap()).lines();

    let pid = Some(Pid::from_child(&forwarder));
    let no_descriptors = Rlimit { current: Some(0), ..getrlimit(Resource::Nofile) };
    let usual_limit = prlimit(pid, Resource::Nofile, no_descriptors).unwrap();
    let mut connection = TcpStream::connect(banner.split(' ').next().unwrap()).unwrap();
    let notice = notices.next().unwrap().unwrap();
    assert!(notice.contains("Too many open files") && notice.ends_with("trying again"), "{notice}");
    prlimit(pid, Resource::Nofile, usual_limit).unwrap();

    let mut greeting = [0; 5];
    connection.read_exact(&mut greeting).unwrap();
    forwarder.kill().and_then(|()| forwarder.wait()).unwrap();
    assert!(server.wait().unwrap().success() && &greeting == b"hello");
}

#[test]
fn exec_loses_no_input_or_output_through_a_restart_of_the_daemon() {
    let mut daemon = Daemon::start();
    let run = run_cli_ok(&daemon, &["create"]);
    let (mut child, mut stdout) = spawn_until_first_line(daemon.cli(&[
        "exec",
        "-i",
        &run,
        "--",
        "sh",
        "-c",
        "echo ready; seq 4000000; cat",
    ]));
    // The command writes more than a call keeps, so its output survives only if the call is blocked while the
    // daemon is down.
    let mut received = vec![0; 6 << 20];
    stdout.read_exact(&mut received).unwrap();
    daemon.kill();
    child.stdin.take().unwrap().write_all(b"typed meanwhile").unwrap();
    std::thread::sleep(std::time::Duration::from_secs(1));
    daemon.restart();

    stdout.read_to_end(&mut received).unwrap();
    let expected: String = (1..=4_000_000).map(|number| format!("{number}\n")).collect();
    assert!(child.wait().unwrap().success() && received == (expected + "typed meanwhile").as_bytes());
}

#[test]
fn cp_copies_files_and_folders_as_cp_does() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let run = run_cli_ok(&daemon, &["create"]);
    let cp = |source: &str, destination: &str| {
        let [source, destination] = [source, destination].map(|path| path.replace("RUN", &run));
        let mut command = daemon.cli(&["cp", &source, &destination]);
        command.current_dir(&host);
        run_to_end(command)
    };
    fs::create_dir_all(host.path().join("tree/sub"))
        .and_then(|()| fs::write(host.path().join("tree/sub/tool"), "x"))
        .unwrap();
    fs::set_permissions(host.path().join("tree/sub/tool"), fs::Permissions::from_mode(0o755)).unwrap();

    for (source, destination) in [
        ("tree", "RUN:"),
        ("tree", "RUN:renamed"),
        ("tree/.", "RUN:/workspace"),
        ("tree/sub/tool", "RUN:new/"),
    ] {
        assert_eq!(cp(source, destination), (0, String::new(), String::new()));
    }
    let found = run_cli_ok(
        &daemon,
        &["exec", &run, "sh", "-c", "find * -type f -user sandbox -perm 755 | sort | xargs"],
    );
    assert_eq!(found, "new/tool renamed/sub/tool sub/tool tree/sub/tool");

    for (source, destination, copy) in [
        ("RUN:renamed", ".", "renamed/sub/tool"),
        ("RUN:tree", "out", "out/sub/tool"),
        ("RUN:new/tool", "one", "one"),
    ] {
        assert_eq!(cp(source, destination).0, 0);
        assert_eq!(fs::read_to_string(host.path().join(copy)).unwrap(), "x");
    }
    run_cli_ok(&daemon, &["exec", &run, "truncate", "-s", "64M", "sparse"]);
    assert_eq!(cp("RUN:sparse", ".").0, 0);
    let sparse = host.path().join("sparse").metadata().unwrap();
    assert_eq!((sparse.len(), sparse.blocks()), (64 << 20, 0));
    assert_eq!(cp("RUN:new/tool", "/dev/stdout").1, "x");
    assert!(
        cp("RUN:missing", "one").2.contains("No such file")
            && cp("missing", "RUN:").2.contains("No such file")
    );
}

#[test]
fn a_symlink_leads_to_no_host_file_on_either_side_of_a_copy() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let run = run_cli_ok(&daemon, &["create"]);
    let (canary, copy) = (daemon.path("canary"), host.path().join("copy"));
    fs::create_dir(&copy).and_then(|()| symlink(&canary, copy.join("planted"))).unwrap();
    run_cli_ok(&daemon, &["cp", copy.to_str().unwrap(), &format!("{run}:up")]);
    let script = format!(
        "test ! -e up/planted && mkdir t && echo new >t/planted && ln -s {} t/out && ln -s planted t/in",
        canary.display()
    );
    run_cli_ok(&daemon, &["exec", &run, "sh", "-c", &script]);

    let (status, _, stderr) = run_to_end(daemon.cli(&["cp", &format!("{run}:t/."), copy.to_str().unwrap()]));
    assert!(status == 0 && stderr.contains("skipped \"out\""), "{stderr}");
    assert!(!copy.join("out").is_symlink() && fs::read_to_string(copy.join("in")).unwrap() == "new\n");
    assert_eq!(fs::read_to_string(canary).unwrap(), Daemon::CANARY);
}

#[tokio::test]
async fn a_private_daemons_run_dies_with_it_and_the_next_daemon_cleans_up() {
    let dir = scratch_dir();
    fs::write(
        dir.path().join("config"),
        complete_config(&format!("state_dir = '{}/state'", dir.path().display())),
    )
    .unwrap();
    let with_private_daemon = |script: &str| {
        let mut command = without_daemon(sandboxd());
        command
            .args([
                "run",
                "--config=config",
                "--backend",
                &backend(),
                "--secret=MINE@a.test",
                "sh",
                "-c",
                script,
            ])
            .env("MINE", "a-value-of-mine")
            .current_dir(&dir);
        command
    };
    let state_dirs =
        || fs::read_dir(dir.path().join("state/private")).unwrap().map(|entry| entry.unwrap().path());

    let (mut child, _stdout) = spawn_until_first_line(with_private_daemon("echo ready; sleep 3000"));
    let id =
        fs::read_dir(state_dirs().next().unwrap().join("runs")).unwrap().next().unwrap().unwrap().file_name();
    let record: Value =
        serde_json::from_slice(&fs::read(state_dirs().next().unwrap().join("cgroups.json")).unwrap())
            .unwrap();
    let cgroup = std::path::Path::new(record["unified"].as_str().unwrap());
    assert_eq!(run_to_end(with_private_daemon("echo beside it")), (0, "beside it".into(), String::new()));
    let is_populated = || fs::read_to_string(cgroup.join("cgroup.events")).unwrap().contains("populated 1");
    assert!(is_populated());

    child.kill().and_then(|()| child.wait()).unwrap();
    eventually("its Run is dead", async || !is_populated()).await;
    assert_eq!(run_to_end(with_private_daemon("exit 3")).0, 3);
    assert!(state_dirs().count() == 0 && !cgroup.exists());
    assert!(!fs::read_to_string("/proc/keys").unwrap().contains(id.to_str().unwrap()));
}

#[test]
fn doctor_tries_a_real_run_and_says_how_to_fix_a_failure() {
    let dir = scratch_dir();
    let doctor = |config: &str| {
        fs::write(dir.path().join("config"), complete_config(config)).unwrap();
        let mut command = Command::new(sandboxd());
        command.args(["doctor", "--config=config", "--state-dir=state"]).current_dir(&dir);
        run_to_end(command)
    };
    let (status, report, _) = doctor("");
    assert!(status == 0 && report.contains("a jail was built") && report.contains("ABI"), "{report}");
    assert!(report.contains(if on_microvm() { "a guest ran a command" } else { "not set up" }), "{report}");
    let (status, report, _) = doctor("microvm.kernel = '/nonexistent'\nprofiles.vm.backend = 'microvm'");
    assert!(status == 1 && report.contains("FAIL  microVM") && report.contains("make microvm"), "{report}");
    let (status, report, _) = doctor("[profiles.default]\nmounts = ['/no/such/folder']");
    assert!(status == 1 && report.contains("create it or correct the path"), "{report}");
}
