//! Tests of `-p`, and of `forward` with several ports. Each test has its own network namespace.

use std::fs::File;
use std::io::{BufRead, Read};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use rustix::fs::{FlockOperation, flock};
use rustix::process::{Pid, Signal, kill_process};
use sandboxd_tests::{Daemon, eventually, isolate_network, scratch_dir};

use super::{run_cli_ok, run_to_end, spawn_until_first_line};

/// A server that answers on ports 8001 and 8002 with the port's number.
const SERVER: &str = "import select, socket
servers = [socket.create_server(('127.0.0.1', port)) for port in (8001, 8002)]
print('ready', flush=True)
while True:
    for server in select.select(servers, [], [])[0]:
        with server.accept()[0] as peer: peer.sendall(b'%d' % server.getsockname()[1])";

/// Returns what the server behind `address` sends, or nothing if the connection fails.
fn fetch(address: &str) -> String {
    let mut answer = String::new();
    let _ = TcpStream::connect(address).and_then(|mut connection| connection.read_to_string(&mut answer));
    answer
}

#[test]
fn forward_takes_several_ports() {
    isolate_network();
    let daemon = Daemon::start();
    let run = run_cli_ok(&daemon, &["create"]);
    let (mut server, _stdout) = spawn_until_first_line(daemon.cli(&["exec", &run, "python3", "-c", SERVER]));
    let (mut forwarder, rest) = spawn_until_first_line(daemon.cli(&["forward", &run, "8001", "9000:8002"]));
    assert_eq!(rest.lines().next().unwrap().unwrap(), format!("127.0.0.1:9000 leads to port 8002 of {run}"));
    let answers = ["127.0.0.1:8001", "127.0.0.1:9000"].map(fetch);
    for child in [&mut forwarder, &mut server] {
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    assert_eq!(answers, ["8001", "8002"]);
}

#[test]
fn run_publishes_ports_on_the_loopback_address_while_its_command_runs() {
    isolate_network();
    let daemon = Daemon::start();
    let arguments = ["run", "-p", "8080:8001", "-p", "127.0.0.1:8081:8002/tcp", "python3", "-c", SERVER];
    let (mut child, _stdout) = spawn_until_first_line(daemon.cli(&arguments));
    let answers = ["127.0.0.1:8080", "127.0.0.1:8081", "127.0.0.2:8080"].map(fetch);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    child.wait().unwrap();
    assert_eq!(answers, ["8001", "8002", ""]);
    assert!(TcpListener::bind("127.0.0.1:8080").is_ok());
}

#[tokio::test]
async fn a_port_of_a_detached_run_stays_open_through_a_restart_until_the_run_ends() {
    isolate_network();
    let mut daemon = Daemon::start();
    let detached = run_cli_ok(&daemon, &["run", "-d", "-p", "8080:8001", "python3", "-c", SERVER]);
    let (_, created, notices) = run_to_end(daemon.cli(&["create", "-p", "8002"]));
    let picked = notices.lines().find(|line| line.contains("leads to port 8002")).unwrap();
    let picked = picked.split(' ').nth(1).unwrap();
    run_cli_ok(&daemon, &["exec", "-d", &created, "python3", "-c", SERVER]);

    let both_answer = async || ["127.0.0.1:8080", picked].map(fetch) == ["8001", "8002"];
    eventually("both servers answer", both_answer).await;
    daemon.kill();
    daemon.restart();
    eventually("both servers answer again", both_answer).await;

    run_cli_ok(&daemon, &["rm", detached.lines().next().unwrap(), &created]);
    for address in ["127.0.0.1:8080", picked] {
        eventually("the port is free", async || TcpListener::bind(address).is_ok()).await;
    }
}

#[tokio::test]
async fn the_process_that_serves_a_port_does_not_keep_its_callers_lock() {
    isolate_network();
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (lock, create) = (host.path().join("lock"), daemon.cli(&["create", "-p", "8080:8001"]));
    // `flock` passes the locked descriptor on to its command.
    let mut locked = Command::new("flock");
    locked.arg(&lock).arg(create.get_program()).args(create.get_args());
    locked.env("SANDBOXD_ADDRESS", daemon.path("socket"));
    let (status, run, stderr) = run_to_end(locked);
    assert_eq!(status, 0, "{stderr}");

    let lock = File::open(lock).unwrap();
    let can_lock = async || flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok();
    eventually("the lock is free", can_lock).await;
    run_cli_ok(&daemon, &["exec", "-d", &run, "python3", "-c", SERVER]);
    eventually("the server answers", async || fetch("127.0.0.1:8080") == "8001").await;
    run_cli_ok(&daemon, &["rm", &run]);
    eventually("the port is free", async || TcpListener::bind("127.0.0.1:8080").is_ok()).await;
}

#[test]
fn a_port_that_cannot_be_published_is_refused_before_a_run_is_created() {
    isolate_network();
    let daemon = Daemon::start();
    let _taken = TcpListener::bind("127.0.0.1:8080").unwrap();
    for (port, problem) in [
        ("8080:80", "listen on port 8080"),
        ("0.0.0.0:8081:80", "only on 127.0.0.1, and not on \"0.0.0.0\""),
        ("[::1]:8081:80", "not on \"[::1]\""),
        ("53:53/udp", "not \"udp\""),
        ("8000-8002:8000-8002", "\"8000-8002\" is not one port"),
        ("70000:80", "\"70000\" is not one port"),
        ("8081:0", "cannot be 0"),
    ] {
        for command in [&["create", "-p", port][..], &["run", "-d", "-p", port, "true"]] {
            let (status, _, stderr) = run_to_end(daemon.cli(command));
            assert!(status != 0 && stderr.contains(problem), "{command:?}: {stderr}");
        }
    }
    let (status, _, stderr) = run_to_end(daemon.cli(&["create", "-p", "8081:80", "-p", "8081:81"]));
    assert!(status == 1 && stderr.contains("the local port 8081 is given twice"), "{stderr}");
    assert_eq!(run_cli_ok(&daemon, &["ls", "-qa"]), "");
}
