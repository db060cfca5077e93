//! Tests of a call's inputs: arguments, environment, user, directory, session, stdin, signals and terminal.

use sandboxd_tests::*;
use tonic::Code;

fn pairs(pairs: &[(&str, &str)]) -> std::collections::BTreeMap<String, String> {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

#[tokio::test]
async fn variables_are_layered_in_the_order_base_profile_run_call() {
    let daemon =
        Daemon::with_config("[profiles.default]\nenv = { A = 'profile', B = 'profile', C = 'profile' }");
    let defaults = CallDefaults { env: pairs(&[("B", "run"), ("C", "run")]), ..Default::default() };
    let run = daemon
        .client()
        .create(CreateRunRequest { defaults: Some(defaults), ..Default::default() })
        .await
        .unwrap();
    let env = run.exec(Command { env: pairs(&[("C", "call")]), ..argv(&["env"]) }).await.success();
    let expected = "A=profile B=run C=call HOME=/home/sandbox LANG=C.UTF-8 LOGNAME=sandbox \
                    PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin USER=sandbox";
    assert_eq!(env.replace('\n', " "), expected);
}

#[tokio::test]
async fn arguments_arrive_as_they_are_up_to_a_mebibyte() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let unusual = run.exec(argv(&["printf", "[%s]", "", "a b", "$HOME", "*", "'\"\n", "é"])).await;
    assert_eq!(unusual.success(), "[][a b][$HOME][*]['\"\n][é]");

    let mut long = argv(&["sh", "-c", r#"printf %s "$@" | wc -c"#, "sh"]);
    long.argv.extend(vec!["x".repeat((128 << 10) - 1); 8].into_iter().chain(["12345678".into()]));
    assert_eq!(run.exec(long).await.success(), MIB.to_string());
}

#[tokio::test]
async fn a_call_runs_as_the_user_and_in_the_directory_that_it_or_its_run_names() {
    let daemon = Daemon::start();
    let defaults = CallDefaults { user: "4242".into(), workdir: "/srv/new".into(), ..Default::default() };
    let run = daemon
        .client()
        .create(CreateRunRequest { defaults: Some(defaults), ..Default::default() })
        .await
        .unwrap();
    assert_eq!(run.sh("mkdir sub /workspace/mine && id -u && pwd").await, "4242\n/srv/new");
    let command =
        Command { user: "sandbox:users".into(), workdir: "sub".into(), ..shell("id -un; id -gn; pwd") };
    assert_eq!(run.exec(command).await.success(), "sandbox\nusers\n/srv/new/sub");
}

#[tokio::test]
async fn a_call_starts_with_no_signal_ignored_or_blocked() {
    let daemon = Daemon::start();
    let masks = daemon.run().await.exec(argv(&["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"])).await;
    assert_eq!(masks.success(), "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000");
}

#[tokio::test]
async fn a_session_keeps_its_directory_and_exported_variables() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let in_session =
        async |name: &str, command: Command| run.exec(Command { session: name.into(), ..command }).await;
    for shell_name in ["sh", "bash"] {
        let script = "mkdir -p 'a b'; cd 'a b'; export X='1\n2'; unset LANG; local_only=1; exit 3";
        assert_eq!(
            in_session(shell_name, argv(&[shell_name, "-euc", script])).await.result.exit_code,
            Some(3)
        );
        let seen = in_session(shell_name, shell(r#"echo "$PWD|$X|$LANG|$local_only""#)).await;
        assert_eq!(seen.success(), "/workspace/a b|1\n2||");
    }
    assert_eq!(in_session("sh", argv(&["printenv", "X"])).await.success(), "1\n2");
    assert_eq!(in_session("other", shell("echo $PWD$X")).await.success(), "/workspace");
    assert_eq!(
        in_session("sh", Command { user: "root".into(), ..shell("echo $PWD$X") }).await.success(),
        "/workspace"
    );

    in_session("sh", argv(&["cd", "/tmp"])).await.success();
    let stuck =
        Command { timeout: proto_duration(scaled_secs(1)), ..argv(&["bash", "-c", "cd /; sleep 300"]) };
    assert_eq!(in_session("sh", stuck).await.result.ending(), Ending::TimedOut);
    assert_eq!(in_session("sh", argv(&["pwd"])).await.success(), "/tmp");
}

#[tokio::test]
async fn a_session_whose_directory_is_gone_fails_once_and_starts_over() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let in_session = async |script| run.exec(Command { session: "s".into(), ..shell(script) }).await;
    in_session("mkdir gone; cd gone; export X=1").await.success();
    run.sh("rmdir gone").await;
    assert_eq!(in_session("pwd").await.result.start_failure(), StartFailure::BadWorkdir);
    assert_eq!(in_session("pwd; echo $X").await.success(), "/workspace\n1");
}

#[tokio::test]
async fn stdin_is_empty_unless_the_request_supplies_it() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    assert_eq!(run.sh("wc -c").await, "0");
    let large = Command { stdin: vec![7; 3 << 20].into(), ..argv(&["wc", "-c"]) };
    assert_eq!(run.exec(large.clone()).await.success(), (3 * MIB).to_string());
    run.exec(Command { argv: vec!["true".into()], ..large }).await.success();
}

#[tokio::test]
async fn stdin_is_streamed_and_a_retried_write_is_not_repeated() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let mut events = run.stream(Command { open_stdin: true, stdin: "ab".into(), ..argv(&["cat"]) }).await;
    let id = events.received.call_id.clone();
    assert_eq!(run.write_stdin(&id, "cd", None, false).await.unwrap(), 4);
    events.read_until("abcd").await;
    assert_eq!(run.write_stdin(&id, "cdef", Some(2), false).await.unwrap(), 6);
    assert_refused(run.write_stdin(&id, "x", Some(7), false).await, Code::OutOfRange, "BAD_OFFSET");
    run.write_stdin(&id, "g", Some(6), true).await.unwrap();
    assert_eq!(events.finish().await.success(), "abcdefg");
    assert_refused(run.write_stdin(&id, "x", None, false).await, Code::FailedPrecondition, "CALL_ENDED");

    let non_reader = run.start(argv(&["sleep", "300"])).await;
    assert_refused(
        run.write_stdin(&non_reader, "x", None, false).await,
        Code::FailedPrecondition,
        "STDIN_CLOSED",
    );
}

#[tokio::test]
async fn a_write_fails_as_closed_if_the_call_closed_stdin_before_reading_its_initial_input() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let non_reader = argv(&["sh", "-c", "exec sleep 300 <&-"]);
    let id = run.start(Command { open_stdin: true, stdin: vec![7; 1 << 20].into(), ..non_reader }).await;
    assert_refused(
        run.write_stdin(&id, "x", Some(1 << 20), false).await,
        Code::FailedPrecondition,
        "STDIN_CLOSED",
    );
}

#[tokio::test]
async fn a_signal_reaches_the_calls_process_group() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let mut events =
        run.stream(shell("trap 'echo caught $?; exit 5' USR1; sh -c 'echo ready; exec sleep 300'")).await;
    events.read_until("ready").await;
    let request =
        SignalCallRequest { run_id: run.id.clone(), call_id: events.received.call_id.clone(), signal: 10 };
    run.client.calls().signal_call(request).await.unwrap();
    let outcome = events.finish().await;
    assert_eq!((&outcome.text()[..], outcome.result.exit_code), ("ready\ncaught 138", Some(5)));
}

#[tokio::test]
async fn a_terminal_has_a_size_that_can_change_and_takes_ctrl_c() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let size = |rows, columns| Some(TerminalSize { rows, columns });
    let script = "echo $TERM >/dev/tty; stty size; read line; stty size >&2; exec sleep 300";
    let mut events = run.stream(Command { terminal: size(30, 100), ..shell(script) }).await;
    let id = events.received.call_id.clone();
    events.read_until("xterm-256color\r\n30 100").await;
    let resize = |call_id: &str| ResizeTerminalRequest {
        run_id: run.id.clone(),
        call_id: call_id.into(),
        size: size(50, 132),
    };
    run.client.calls().resize_terminal(resize(&id)).await.unwrap();
    run.write_stdin(&id, "\n", None, false).await.unwrap();
    events.read_until("50 132").await;
    eventually("sleep runs", async || {
        run.exec(argv(&["pgrep", "-x", "sleep"])).await.result.exit_code == Some(0)
    })
    .await;
    run.write_stdin(&id, "\x03", None, false).await.unwrap();
    assert_eq!(events.finish().await.result.signal, Some(2));

    let plain = run.start(argv(&["sleep", "300"])).await;
    assert_refused(
        run.client.calls().resize_terminal(resize(&plain)).await,
        Code::FailedPrecondition,
        "NO_TERMINAL",
    );
}

#[tokio::test]
async fn only_a_call_that_someone_waits_for_has_the_profiles_timeout() {
    let daemon = Daemon::with_config("[profiles.default]\ntimeout = '77s'");
    let run = daemon.run().await;
    for terminal in [None, Some(TerminalSize { rows: 1, columns: 1 })] {
        let command = Some(Command { terminal, ..argv(&["true"]) });
        run.client
            .calls()
            .exec(ExecRequest { run_id: run.id.clone(), command, ..Default::default() })
            .await
            .unwrap();
    }
    run.start(argv(&["true"])).await;
    let timeouts: Vec<_> =
        run.calls().await.iter().map(|call| call.timeout.map(|timeout| timeout.seconds)).collect();
    assert_eq!(timeouts, [Some(77), None, None]);
}

#[tokio::test]
async fn calls_are_listed_in_order_a_page_at_a_time() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let ids = [
        run.exec(argv(&["true"])).await.call_id,
        run.start(argv(&["sleep", "300"])).await,
        run.exec(argv(&["false"])).await.call_id,
    ];
    let mut request = ListCallsRequest { run_id: run.id.clone(), page_size: 2, ..Default::default() };
    let first = run.client.calls().list_calls(request.clone()).await.unwrap().into_inner();
    request.page_token = first.next_page_token;
    let last = run.client.calls().list_calls(request).await.unwrap().into_inner();
    assert_eq!((first.calls.len(), &last.next_page_token[..]), (2, ""));
    let listed: Vec<_> = [first.calls, last.calls]
        .concat()
        .into_iter()
        .map(|call| (call.id, call.result.map(|r| r.exit_code())))
        .collect();
    assert_eq!(listed, ids.into_iter().zip([Some(0), None, Some(1)]).collect::<Vec<_>>());

    let unknown = GetCallRequest { run_id: run.id.clone(), call_id: "nothing".into() };
    assert_refused(run.client.calls().get_call(unknown).await, Code::NotFound, "CALL_NOT_FOUND");
}

#[tokio::test]
async fn closing_a_terminals_input_in_the_middle_of_a_line_ends_it() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let events = run
        .stream(Command { terminal: Some(TerminalSize { rows: 24, columns: 80 }), ..argv(&["wc", "-c"]) })
        .await;
    run.write_stdin(&events.received.call_id, "abc", None, true).await.unwrap();
    assert_eq!(events.finish().await.success(), "abc3");
}
