//! Tests that the CLI takes a Run's name, or the start of its id, wherever it takes a Run.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::Stdio;

use sandboxd_tests::{Daemon, isolate_network, scratch_dir};
use serde_json::Value;

use super::completion::complete;
use super::{run_cli_ok, run_to_end, spawn_until_first_line};

#[test]
fn every_command_takes_a_name_or_the_start_of_an_id() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let id = run_cli_ok(&daemon, &["create", "--name", "web", "--disk=32M"]);
    let local = host.path().join("a:b").display().to_string();
    fs::write(&local, "text").unwrap();
    for run in ["web", &id[..id.len() - 8]] {
        run_cli_ok(&daemon, &["cp", &local, &format!("{run}:copy")]);
        assert_eq!(run_cli_ok(&daemon, &["cp", &format!("{run}:copy"), "/dev/stdout"]), "text");
        assert_eq!(run_cli_ok(&daemon, &["exec", run, "cat", "copy"]), "text");
        assert_eq!(run_cli_ok(&daemon, &["logs", run]), "text");
        let call = run_cli_ok(&daemon, &["exec", "-d", run, "sleep", "3000"]);
        for command in [
            &["cancel", run, &call][..],
            &["update", run, "--ttl=1h"],
            &["pause", run],
            &["resume", run],
            &["snapshot", "create", run, "saved"],
            &["snapshot", "rm", "saved"],
        ] {
            run_cli_ok(&daemon, command);
        }
    }
    for command in [&["inspect", "web"][..], &["ps", "--json"], &["stats", "--json", "web"]] {
        let object: Value = serde_json::from_str(&run_cli_ok(&daemon, command)).unwrap();
        assert!(object["id"] == id[..] && object["name"] == "web", "{object}");
    }
    let table = run_cli_ok(&daemon, &["ps"]);
    assert!(table.contains(&format!("{id}  running ")) && table.ends_with("  web"), "{table}");
    assert_eq!([complete(&daemon, "exec "), complete(&daemon, "cp we")], [["web"], ["web:"]]);

    for name in ["web", "two words"] {
        let (status, _, stderr) = run_to_end(daemon.cli(&["run", "--name", name, "true"]));
        assert!(
            status == 125 && stderr.starts_with("sandboxd: --name: ") && stderr.contains(name),
            "{stderr}"
        );
    }
    run_cli_ok(&daemon, &["rm", "web"]);
    assert_eq!(run_cli_ok(&daemon, &["run", "--name", "web", "echo", "again"]), "again");
}

#[test]
fn a_repeat_of_exec_with_a_key_gets_the_first_result_after_the_name_is_gone_or_reused() {
    let daemon = Daemon::start();
    let first = run_cli_ok(&daemon, &["create", "--name=web"]);
    let exec_with_key = || {
        let arguments = ["exec", "--json", "--key=once", "web", "sh", "-c", "touch ran; exit 7"];
        let (status, stdout, stderr) = run_to_end(daemon.cli(&arguments));
        assert_eq!(status, 7, "{stderr}");
        let call: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!(call["run_id"], first);
        call["replayed"].as_bool().unwrap()
    };
    assert!(!exec_with_key());
    run_cli_ok(&daemon, &["rm", "web"]);
    assert!(exec_with_key());
    run_cli_ok(&daemon, &["create", "--name=web"]);
    assert!(exec_with_key());
    run_cli_ok(&daemon, &["exec", "web", "test", "!", "-e", "ran"]);
}

#[test]
fn forward_stays_with_its_run_when_another_takes_the_name() {
    isolate_network();
    let daemon = Daemon::start();
    let first = run_cli_ok(&daemon, &["create", "--name=web"]);
    let mut command = daemon.cli(&["forward", "web", "8080"]);
    command.stderr(Stdio::piped());
    let (mut forwarder, _stdout) = spawn_until_first_line(command);
    run_cli_ok(&daemon, &["rm", "web"]);
    run_cli_ok(&daemon, &["create", "--name=web"]);

    let _connection = TcpStream::connect("127.0.0.1:8080").unwrap();
    let notice = BufReader::new(forwarder.stderr.take().unwrap()).lines().next();
    forwarder.kill().and_then(|()| forwarder.wait()).unwrap();
    assert!(notice.unwrap().unwrap().contains(&format!("there is no Run \"{first}\"")));
}

#[test]
fn cp_says_which_arguments_it_took_for_a_run() {
    let daemon = Daemon::start();
    for (source, destination, problem) in [
        ("web:a", "db:b", "both \"web:a\" and \"db:b\""),
        ("./web:a", "some/db:b", "neither \"./web:a\" nor \"some/db:b\""),
        ("absent:a", "b", "there is no Run \"absent\""),
        ("abc:a", "b", "needs at least 4 characters"),
    ] {
        let (status, _, stderr) = run_to_end(daemon.cli(&["cp", source, destination]));
        assert!(status == 1 && stderr.contains(problem), "{stderr}");
    }
}
