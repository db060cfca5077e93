//! Tests of what a restarted daemon reports about a Run that the previous daemon was destroying, or that an
//! older release built, and of what the CLI does when the daemon hangs.

use std::net::TcpListener;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sandboxd_tests::*;
use tonic::Code;

#[tokio::test]
async fn a_run_that_was_being_removed_is_gone_and_not_lost() {
    isolate_network();
    let (server, mut daemon) = (TcpListener::bind("127.0.0.1:5432").unwrap(), Daemon::start());
    let egress = Some(Egress { host_ports: vec![5432], ..Default::default() });
    let run = daemon.client().create(CreateRunRequest { egress, ..Default::default() }).await.unwrap();
    // After it kills a Run, the daemon waits a second for open connections before it records the end. This
    // connection stays open, which gives the test time to kill the daemon between those two steps.
    run.start(argv(&["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/5432; sleep 300"])).await;
    let _open = server.accept().unwrap();

    let remove = daemon.cli(&["rm", &run.id]).stderr(Stdio::piped()).spawn().unwrap();
    eventually("it is dead", async || daemon.is_dead(&run)).await;
    daemon.kill();
    daemon.restart();
    assert_refused(run.with_client(daemon.client()).get().await, Code::NotFound, "RUN_NOT_FOUND");
    let endings = daemon.client().audit_records("end_run").await;
    assert!(
        !endings.is_empty() && endings.iter().all(|record| record["outcome"] == "destroyed"),
        "{endings:?}"
    );
    let removed = remove.wait_with_output().unwrap();
    assert!(removed.status.success() && removed.stderr.is_empty(), "{removed:?}");
}

#[tokio::test]
async fn a_run_that_an_older_release_built_says_that_its_guards_are_older() {
    let mut daemon = Daemon::start();
    let (old, new) = (daemon.run().await, daemon.run().await);
    daemon.stop();
    let as_stored_by_0_1_0 =
        "UPDATE runs SET record = json_remove(record, '$.enforcement.guards_version') WHERE id = ?";
    let store = rusqlite::Connection::open(daemon.path("state/sandboxd.db")).unwrap();
    store.execute(as_stored_by_0_1_0, [&old.id]).unwrap();
    drop(store);
    daemon.restart();

    for (run, is_older) in [(old, true), (new, false)] {
        let run = run.with_client(daemon.client());
        let caveats = run.get().await.unwrap().enforcement.unwrap().caveats;
        assert_eq!(caveats.iter().any(|caveat| caveat.contains("older sandboxd")), is_older, "{caveats:?}");
        assert_eq!(run.sh("echo here").await, "here");
    }
}

#[test]
fn the_cli_gives_up_on_a_daemon_that_hangs() {
    let daemon = Daemon::start();
    let pid = Pid::from_raw(daemon.pid() as i32);
    kill(pid, Signal::SIGSTOP).unwrap();
    let output = daemon.cli(&["ls"]).output().unwrap();
    kill(pid, Signal::SIGCONT).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && stderr.contains("has stopped answering"), "{stderr}");
}
