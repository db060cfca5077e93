//! Tests of the commands and flags that a user of Docker expects, and of `--json` on listings.

use std::fs;
use std::process::Command;

use sandboxd_tests::images::ImageWorkspace;
use sandboxd_tests::mcp::McpKit;
use sandboxd_tests::{Daemon, eventually, on_microvm, sandboxd, scratch_dir, without_daemon};
use serde_json::{Value, json};

use super::screen::on_terminal;
use super::{run_cli_ok, run_to_end};

/// Runs a listing with `--json`, and returns the value of `key` in each line.
#[track_caller]
fn listed(daemon: &Daemon, command: &[&str], key: &str) -> Vec<Value> {
    let output = run_cli_ok(daemon, &[command, &["--json"]].concat());
    output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[key].clone()).collect()
}

#[test]
fn ps_stats_and_snapshots_are_listed_as_tables_and_as_json() {
    let daemon = Daemon::start();
    assert!(listed(&daemon, &["ps"], "id").is_empty());
    let first = run_cli_ok(&daemon, &["create", "--rm", "-m", "512m", "--disk=32M"]);
    let second = run_cli_ok(&daemon, &["create"]);
    assert_eq!(listed(&daemon, &["ps", "-a"], "id"), [json!(first), json!(second)]);
    assert_eq!(listed(&daemon, &["ls"], "caps")[0]["memory_bytes"], 512 << 20);

    let table = run_cli_ok(&daemon, &["stats", "--no-stream", &first]);
    assert!(table.lines().count() == 2 && table.contains(&first) && table.contains("iB / 512MiB"), "{table}");
    let usage = listed(&daemon, &["stats"], "usage");
    assert!(usage.len() == 2 && usage.iter().all(|used| used["memory_bytes"].is_u64()), "{usage:?}");

    run_cli_ok(&daemon, &["snapshot", "create", &first, "saved"]);
    assert_eq!(listed(&daemon, &["snapshot", "ls"], "run_id"), [json!(first)]);
    let bytes = listed(&daemon, &["snapshot", "ls"], "size_bytes")[0].as_f64().unwrap();
    let table = run_cli_ok(&daemon, &["snapshot", "ls"]);
    let size = table.lines().nth(1).unwrap().split_whitespace().nth(4).unwrap();
    let shown = parse_size(size);
    assert!((shown / bytes - 1.0).abs() <= 0.05, "{bytes}: {table}");
}

/// Parses a size in the form that every table uses, such as `1.5MiB`.
fn parse_size(text: &str) -> f64 {
    let (number, unit) = text.split_at(text.len() - 3);
    let power = ["KiB", "MiB", "GiB"].iter().position(|known| *known == unit).unwrap();
    number.parse::<f64>().unwrap() * 1024f64.powi(power as i32 + 1)
}

#[test]
fn pull_and_images_work_as_the_image_commands_do() {
    let workspace = ImageWorkspace::create();
    let (_registry, digest) = workspace.mock_registry("image(shell())");
    let daemon = Daemon::start();
    let name = "127.0.0.1:5000/team/tools:latest";
    assert_eq!(run_cli_ok(&daemon, &["pull", name]), format!("{name}@{digest}"));
    assert_eq!(run_cli_ok(&daemon, &["images", "-q"]), name);
    for command in [&["images"][..], &["image", "ls"]] {
        assert_eq!(listed(&daemon, command, "digest"), [json!(digest)]);
    }
}

#[test]
fn the_built_in_image_does_not_look_missing() {
    let daemon = Daemon::start();
    for command in [&["image", "inspect", "host"][..], &["run", "--image", "Host", "true"]] {
        let (status, _, stderr) = run_to_end(daemon.cli(command));
        assert!(status != 0 && stderr.contains("built") && !stderr.contains("host:latest"), "{stderr}");
    }
    let (shown, _) = on_terminal(daemon.cli(&["images"]), [false, true]);
    assert!(shown.contains("\"host\" is built in"), "{shown:?}");
    assert_eq!(run_to_end(daemon.cli(&["images"])).2, "");
}

#[test]
fn config_check_says_that_the_defaults_apply_without_a_file() {
    // An empty folder hides this machine's own config, in a mount namespace that ends with the command.
    let script =
        r#"if [ -d /etc/sandboxd ]; then mount -t tmpfs none /etc/sandboxd; fi; exec "$0" config check"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script]).arg(sandboxd());
    let (status, _, stderr) = run_to_end(command);
    assert!(status == 1 && stderr.contains("so the defaults apply"), "{stderr}");
}

#[test]
fn mcp_servers_are_listed_as_json() {
    let kit = McpKit::create();
    assert_eq!(listed(&kit.daemon(""), &["mcp", "ls"], "name"), ["kit"]);
}

#[test]
fn version_shows_the_client_with_or_without_a_daemon() {
    let (daemon, version) = (Daemon::start(), env!("CARGO_PKG_VERSION"));
    let client = format!("Client: {version}");
    assert!(run_cli_ok(&daemon, &["version"]).starts_with(&format!("{client}\nDaemon: {version} on node ")));
    assert_eq!(listed(&daemon, &["version"], "daemon")[0]["version"], version);

    let mut alone = without_daemon(sandboxd());
    alone.arg("version");
    assert_eq!(run_to_end(alone), (0, format!("{client}\nDaemon: not running"), String::new()));
    let mut wrong = daemon.cli(&["version"]);
    wrong.env("SANDBOXD_ADDRESS", daemon.path("absent"));
    let (status, stdout, stderr) = run_to_end(wrong);
    assert!(status == 1 && stdout == client && stderr.contains("no daemon answers"), "{stderr}");
}

#[tokio::test]
async fn rm_destroys_a_detached_run_when_its_command_ends_and_force_ignores_a_missing_run() {
    let mut daemon = Daemon::start();
    assert_eq!(run_cli_ok(&daemon, &["run", "--rm", "echo", "hello"]), "hello");
    let kept = run_cli_ok(&daemon, &["run", "-d", "true"]);
    let kept = kept.lines().next().unwrap();
    let ids = run_cli_ok(&daemon, &["run", "-d", "--rm", "sleep", "3000"]);
    let (run, call) = ids.split_once('\n').unwrap();
    daemon.kill();
    daemon.restart();
    assert_eq!(run_cli_ok(&daemon, &["ps", "-q"]), format!("{kept}\n{run}"));
    // The exit status is ignored, because the Run may be destroyed before the answer is complete.
    run_to_end(daemon.cli(&["cancel", run, call]));
    eventually("the Run is destroyed", async || run_cli_ok(&daemon, &["ps", "-qa"]) == kept).await;

    assert_eq!(run_to_end(daemon.cli(&["rm", run])).0, 1);
    assert_eq!(run_to_end(daemon.cli(&["rm", "-f", run, kept])), (0, String::new(), String::new()));
    assert_eq!(run_cli_ok(&daemon, &["ps", "-qa"]), "");
}

#[test]
fn a_volume_is_read_only_unless_it_is_marked_rw() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    fs::write(host.path().join("input"), "text").unwrap();
    let run = |volume: &str| {
        let mut command = daemon.cli(&["run", "-v", volume, "cp", "-v", "/data/input", "/data/output"]);
        command.current_dir(&host);
        run_to_end(command)
    };
    for (volume, has_note) in [(".:/data", true), ("./:/data:z", true), (".:/data:ro,Z", false)] {
        let (status, _, stderr) = run(volume);
        assert!(status == 1 && stderr.contains("Read-only file system"), "{volume}: {stderr}");
        assert_eq!(stderr.contains("unlike in Docker"), has_note, "{volume}: {stderr}");
    }
    for (volume, problem) in [
        ("cache:/data:nocopy", "\"nocopy\" is not supported"),
        ("/data", "no anonymous volumes"),
        (":/data", "is missing"),
        (".:data", "absolute path"),
        (".:/data:rshared", "\"rshared\" is not supported"),
        (".:/data:ro,rw", "only one of"),
    ] {
        let (status, _, stderr) = run(volume);
        assert!(status == 125 && stderr.contains(problem) && stderr.contains(volume), "{volume}: {stderr}");
    }
    assert_eq!(run(".:/data:z,rw").0, if on_microvm() { 125 } else { 0 });
    assert_eq!(host.path().join("output").exists(), !on_microvm());
}

#[test]
fn an_env_file_follows_dockers_rules_and_its_errors_show_no_value() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let [first, second] = ["first", "second"].map(|name| host.path().join(name).display().to_string());
    let lines =
        "\u{feff}A=1\r\n# A=2\r\n\r\n  B=x=y #z \r\nC=\"q\"\r\nD=\r\nMINE\r\nUNSET\r\nE=early\r\nF=early";
    fs::write(&first, lines).and_then(|()| fs::write(&second, "E=late\nF=late\n")).unwrap();
    let script = r#"echo "$A|$B|$C|${D-none}|$MINE|${UNSET-none}|$E|$F""#;
    let flags = ["-e", "F=flag", "--env-file", &first, "--env-file", &second];
    let with_flags = |before: &[&str], after: &[&str]| {
        let mut command = daemon.cli(&[before, &flags, after].concat());
        command.env("MINE", "mine").env_remove("UNSET");
        run_to_end(command)
    };
    let expected = "1|x=y #z |\"q\"||mine|none|late|flag";
    let (_, stdout, stderr) = with_flags(&["run"], &["sh", "-c", script]);
    assert!(stdout == expected && stderr.contains("line 5: as in Docker, quotes"), "{stdout} {stderr}");
    let (_, run, notes) = with_flags(&["create"], &[]);
    for stderr in [stderr, notes] {
        let note = format!("sandboxd: note: {first} copies these from your environment: MINE");
        assert_eq!(stderr.lines().filter(|line| *line == note).count(), 1, "{stderr}");
    }
    assert_eq!(run_cli_ok(&daemon, &["exec", &run, "sh", "-c", script]), expected);

    let cases: [(&[u8], &str); 8] = [
        (b"A=1\nB = hunter2", "line 2 has a space"),
        (b"KEY=\"first\nhunter2 more\"", "line 2 has a space"),
        (b"export A=hunter2", "line 1 starts with `export`"),
        (b"=hunter2", "line 1 has no name"),
        (b"A=hunter2\0", "line 1 has a NUL"),
        (b"# note\rA=hunter2\r", "line 1 has a carriage return"),
        (b"A=hunter2\xe9", "not UTF-8"),
        (&[b'#'; (2 << 20) + 1], "larger than 2MiB"),
    ];
    for (content, problem) in cases {
        fs::write(&first, content).unwrap();
        let (status, _, stderr) = run_to_end(daemon.cli(&["exec", "--env-file", &first, &run, "true"]));
        assert!(status == 125 && stderr.contains(problem) && stderr.contains(&first), "{problem}: {stderr}");
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[test]
fn an_env_file_cannot_copy_a_credential_from_the_callers_environment() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let file = host.path().join("env").display().to_string();
    for (name, value) in [("DEPLOY_TOKEN", "hunter2"), ("DATABASE", "postgres://me:hunter2@example.com")] {
        fs::write(&file, format!("A=1\n{name}\n")).unwrap();
        let run = |flag: &str, argument: &str| {
            let mut command = daemon.cli(&["run", flag, argument, "printenv", name]);
            command.env(name, value);
            command
        };
        let (status, stdout, stderr) = run_to_end(run("--env-file", &file));
        assert!(status == 125 && stdout.is_empty() && !stderr.contains("hunter2"), "{stderr}");
        for part in [format!("line 2 would copy {name}"), format!("--secret {name}"), format!("--env {name}")]
        {
            assert!(stderr.contains(&part), "{stderr}");
        }
        assert_eq!(run_to_end(run("--env", name)).1, value);

        // If the name is not set, its line is ignored, and `printenv` exits with 1.
        let mut unset = run("--env-file", &file);
        unset.env_remove(name);
        assert_eq!(run_to_end(unset).0, 1);
    }
}

#[test]
fn an_image_in_place_of_the_command_gets_a_hint() {
    let daemon = Daemon::start();
    let (status, _, stderr) = run_to_end(daemon.cli(&["run", "--rm", "ubuntu:24.04", "bash"]));
    assert!(status == 127 && stderr.contains("sandboxd run --image ubuntu:24.04 -- COMMAND"), "{stderr}");
    for command in [&["run", "./missing"][..], &["run", "--", "pythn"], &["run", "sh", "-c", "exit 127"]] {
        let (status, _, stderr) = run_to_end(daemon.cli(command));
        assert!(status == 127 && !stderr.contains("--image"), "{stderr}");
    }
}

#[test]
fn flags_for_privileges_and_for_cp_get_advice() {
    let stderr = |arguments: &str| {
        let mut command = without_daemon(sandboxd());
        command.args(arguments.split(' '));
        run_to_end(command).2
    };
    for (arguments, advice) in [
        ("run --privileged true", "`--user root`"),
        ("create --cap-add=SYS_ADMIN", "`--user root`"),
        ("cp -a a web:", "does not keep owners"),
        ("cp -r a web:", "always copies a folder"),
        ("ls -r", "unexpected argument"),
    ] {
        let stderr = stderr(arguments);
        assert!(stderr.contains(advice), "{arguments}: {stderr}");
    }
}

#[test]
fn cp_shows_progress_on_a_terminal_in_both_directions() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let run = run_cli_ok(&daemon, &["create"]);
    let (file, in_run) = (host.path().join("file").display().to_string(), format!("{run}:file"));
    fs::write(&file, vec![b'x'; 2 << 20]).unwrap();
    for [source, destination] in [[&file, &in_run], [&in_run, &file]] {
        let (shown, piped) = on_terminal(daemon.cli(&["cp", source, destination]), [false, true]);
        assert!(shown.contains("of 2.00 MiB") && piped.is_empty(), "{shown:?}");
    }
    assert_eq!(fs::read(&file).unwrap().len(), 2 << 20);
}
