//! Tests of the flags for private networks, volumes and a Run's settings, and of the commands that show them.

use sandboxd_tests::{Daemon, on_microvm};
use serde_json::{Value, json};

use super::{run_cli_ok, run_to_end};

/// Runs a command line whose arguments have no spaces, and returns its stdout.
#[track_caller]
fn cli(daemon: &Daemon, line: &str) -> String {
    run_cli_ok(daemon, &line.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn cli_json(daemon: &Daemon, line: &str) -> Value {
    serde_json::from_str(&cli(daemon, line)).unwrap()
}

#[test]
fn an_alias_applies_to_each_network_and_the_members_are_listed() {
    let daemon = Daemon::start();
    let run = cli(&daemon, "create --name db --network front --net back --network-alias store");
    let networks = &cli_json(&daemon, "inspect db")["networks"];
    assert_eq!(cli(&daemon, "network ls -q"), "back\nfront");
    let table = cli(&daemon, "network ls");
    for membership in networks.as_array().unwrap() {
        let [name, address] = ["name", "address"].map(|key| membership[key].as_str().unwrap());
        let found = cli(&daemon, &format!("run --network {name} getent ahostsv4 store"));
        assert_eq!(found.split(' ').next(), Some(address));
        let row = table.lines().find(|row| row.starts_with(name)).unwrap();
        assert_eq!(row.split_whitespace().skip(2).collect::<Vec<_>>(), [&run, "db", address, "store"]);
    }
}

#[test]
fn network_none_also_removes_what_the_profile_allows() {
    let daemon = Daemon::with_config("profiles.default.allow = ['example.com']");
    for (flags, allowed) in [("--name a", json!(["example.com"])), ("--network none", json!([]))] {
        let run = cli(&daemon, &format!("create {flags}"));
        let run = cli_json(&daemon, &format!("inspect {run}"));
        assert_eq!((&run["egress"]["allow"], &run["networks"]), (&allowed, &json!([])));
    }
}

#[test]
fn dockers_flags_for_a_runs_settings_apply() {
    let daemon = Daemon::start();
    let flags = "--hostname box --add-host db:192.0.2.7 --add-host six=[2001:db8::1] --pause-at-deadline \
                 --tmpfs /small:rw,size=1m,mode=755 --tmpfs /dev/shm:size=2m --ulimit nofile=100:200";
    let run = cli(&daemon, &format!("create {flags}"));
    let script = "uname -n; getent hosts db; stat -c %a /small; df -k --output=size /small /dev/shm; ulimit -Sn; ulimit -Hn";
    let output = run_cli_ok(&daemon, &["exec", &run, "sh", "-c", script]);
    let words: Vec<_> = output.split_whitespace().collect();
    assert_eq!(words.join(" "), "box 192.0.2.7 db 755 1K-blocks 1024 2048 100 200");

    let call = cli_json(&daemon, &format!("exec -d --json --label role=server {run} sleep 3000"));
    assert_eq!(cli(&daemon, &format!("exec {run} cat /proc/{}/comm", call["pid"])), "sleep");
    let listed = cli_json(&daemon, &format!("calls --running --json {run}"));
    assert_eq!((&listed["pid"], &listed["labels"]), (&call["pid"], &json!({"role": "server"})));

    cli(&daemon, &format!("pause --stop-deadline {run}"));
    let info = cli_json(&daemon, &format!("inspect {run}"));
    assert!(info["remaining_ttl_seconds"].is_f64() && info["pause_at_deadline"] == true, "{info}");
    assert_eq!(info["extra_hosts"]["six"], "2001:db8::1");
}

#[test]
fn a_named_volume_is_writable_and_shared() {
    if on_microvm() {
        return;
    }
    let daemon = Daemon::start();
    let (_, run, note) = run_to_end(daemon.cli(&["create", "-v", "data:/out:size=64M"]));
    assert!(note.contains("deleted when the last Run"), "{note}");
    cli(&daemon, &format!("exec {run} touch /out/file"));
    let (status, _, stderr) =
        run_to_end(daemon.cli(&["run", "-v", "data:/in:ro,size=64M", "rm", "/in/file"]));
    assert!(status == 1 && stderr.contains("Read-only file system"), "{stderr}");
    assert_eq!(cli(&daemon, "run -v data:/in:size=64M ls /in/file"), "/in/file");
}

#[test]
fn what_cannot_be_honoured_is_explained() {
    let daemon = Daemon::start();
    for (line, expected) in [
        ("create --network host", "--host-port PORT"),
        ("create --network bridge", "no default network"),
        ("create --network none --network a", "cannot be combined"),
        ("create --network none --allow example.com", "cannot be combined"),
        ("create --network a/b", "sandboxd: --network: "),
        ("create --network a --alias b/c", "sandboxd: --alias: "),
        ("create --alias db", "--network"),
        ("create --add-host db:host-gateway", "--host-port PORT"),
        ("create --add-host db:192.0.2.1 --add-host db:192.0.2.2", "two addresses"),
        ("create --tmpfs /a:noexec", "\"noexec\" is not supported"),
        ("create --tmpfs a", "sandboxd: --tmpfs: "),
        ("create --ulimit files=1", "sandboxd: --ulimit: "),
        ("network create a", "for as long as it has a member"),
    ] {
        let (status, _, stderr) = run_to_end(daemon.cli(&line.split(' ').collect::<Vec<_>>()));
        assert!(status != 0 && stderr.contains(expected), "{line}: {stderr}");
    }
    assert_eq!(cli(&daemon, "ls -q"), "");
}
