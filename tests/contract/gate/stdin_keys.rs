//! Tests that an idempotency key covers all of a command's stdin, including what is written after the start.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use sandboxd_tests::*;

use super::*;

/// Runs the CLI with this stdin, and returns its exit status, stdout and stderr.
fn cli_with_stdin(daemon: &Daemon, arguments: &[&str], stdin: &[u8]) -> (i32, String, String) {
    fs::write(daemon.path("stdin"), stdin).unwrap();
    let output = daemon.cli(arguments).stdin(fs::File::open(daemon.path("stdin")).unwrap()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

/// Asserts that the CLI failed because its key had been used with different stdin.
#[track_caller]
fn assert_key_reused((status, stdout, stderr): (i32, String, String)) {
    assert!(
        status == 125 && stdout.is_empty() && stderr.contains("other stdin"),
        "{status} {stdout} {stderr}"
    );
}

async fn start_cat(run: &TestRun) -> String {
    let command = Some(Command { stdin: "0".into(), open_stdin: true, ..argv(&["cat"]) });
    let request = StartCallRequest {
        run_id: run.id.clone(),
        command,
        idempotency_key: "k".into(),
        ..Default::default()
    };
    run.client.calls().start_call(request).await.unwrap().into_inner().call.unwrap().id
}

#[tokio::test]
async fn the_cli_replays_a_key_only_for_the_same_stdin() {
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    let large = vec![b'x'; 5 << 20];
    let script = "cksum; cat /proc/sys/kernel/random/uuid";
    for (size, stdin) in [("empty", &b""[..]), ("small", b"one\n"), ("large", &large)] {
        let exec = ["exec", "-i", "--key", size, &run.id, "--", "sh", "-c", script];
        let own_run = ["run", "-i", "--key", size, "--", "sh", "-c", script];
        let first_results =
            [&exec[..], &own_run].map(|arguments| (arguments, cli_with_stdin(&daemon, arguments, stdin)));
        daemon.kill();
        daemon.restart();

        let shorter = &stdin[..stdin.len().saturating_sub(1)];
        for (arguments, first) in first_results {
            for other in [shorter, &[shorter, b"!"].concat(), &[stdin, b"!"].concat(), b""] {
                if other != stdin {
                    assert_key_reused(cli_with_stdin(&daemon, arguments, other));
                }
            }
            let again = cli_with_stdin(&daemon, arguments, stdin);
            assert_eq!((first.0, again.0, again.1), (0, 0, first.1), "{}", again.2);
        }
    }
}

#[tokio::test]
async fn a_repeat_finishes_the_stdin_of_a_killed_caller_only_if_it_begins_the_same() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let arguments = ["exec", "-i", "--key", "k", "--timeout", "10m", &run.id, "cat"];
    let mut first = daemon.cli(&arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdin = first.stdin.take().unwrap();
    stdin.write_all(b"one\n").unwrap();
    BufReader::new(first.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    first.kill().and_then(|()| first.wait()).unwrap();

    assert_key_reused(cli_with_stdin(&daemon, &arguments, b"two\nmore\n"));
    assert_eq!(cli_with_stdin(&daemon, &arguments, b"one\nrest\n"), (0, "one\nrest\n".into(), String::new()));
}

#[tokio::test]
async fn a_command_that_stops_reading_is_replayed_for_endless_stdin() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let arguments = ["exec", "-i", "--key", "k", &run.id, "head", "-c", "1"];
    for _ in 0..2 {
        let output = daemon.cli(&arguments).stdin(fs::File::open("/dev/zero").unwrap()).output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"\0"[..]), "{output:?}");
    }
    assert_key_reused(cli_with_stdin(&daemon, &arguments, b"y"));
}

#[tokio::test]
async fn write_stdin_after_a_repeated_start_is_compared_even_once_the_run_is_gone() {
    let daemon = Daemon::with_config(USERS);
    let run = daemon.client_as(ALICE).create(Default::default()).await.unwrap();
    let call = start_cat(&run).await;
    run.write_stdin(&call, "one", None, false).await.unwrap();

    start_cat(&run).await;
    assert_refused(run.write_stdin(&call, "two", None, true).await, Code::InvalidArgument, "KEY_REUSED");
    for (part, close, offset) in [("o", false, 2), ("ne!", true, 5)] {
        assert_eq!(run.write_stdin(&call, part, None, close).await.unwrap(), offset);
    }
    assert_eq!(run.wait(&call).await.success(), "0one!");

    run.destroy().await.unwrap();
    for offset in [None, Some(1)] {
        for other in ["two!", "one", "one!!"] {
            start_cat(&run).await;
            assert_refused(
                run.write_stdin(&call, other, offset, true).await,
                Code::InvalidArgument,
                "KEY_REUSED",
            );
        }
        assert_eq!(run.write_stdin(&call, "one!", offset, true).await.unwrap(), 5);
    }
    let stranger = run.with_client(daemon.client_as(BOB));
    assert_refused(stranger.write_stdin(&call, "one!", Some(1), true).await, Code::NotFound, "RUN_NOT_FOUND");
}
