//! Tests of a call's output: its caps, streaming, backpressure, and resuming from an offset.

use futures_util::future::join_all;
use sandboxd_tests::*;

async fn exec(run: &TestRun, command: Command, inline_output_bytes: Option<i64>) -> (CallResult, Output) {
    let request = ExecRequest {
        run_id: run.id.clone(),
        command: Some(command),
        inline_output_bytes,
        ..Default::default()
    };
    let response = run.client.calls().exec(request).await.unwrap().into_inner();
    (response.call.unwrap().result.unwrap(), response.stdout.unwrap())
}

/// Returns what `seq` prints for this last number.
fn numbers(last: u32) -> Vec<u8> {
    (1..=last).flat_map(|number| format!("{number}\n").into_bytes()).collect()
}

#[tokio::test]
async fn blank_lines_every_byte_and_a_split_character_arrive_unchanged() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let program = "import os, time\nfor fd in 1, 2:\n    \
                   for part in b'\\n\\n', bytes(range(256)), b'\\xe2\\x82', b'\\xac\\r\\n\\n': os.write(fd, part); time.sleep(0.02)";
    let expected = [b"\n\n".to_vec(), (0..=255).collect(), "€\r\n\n".into()].concat();
    let command = argv(&["python3", "-c", program]);
    for outcome in [run.exec(command.clone()).await, run.stream(command).await.finish().await] {
        assert_eq!((&outcome.stdout, &outcome.stderr), (&expected, &expected));
    }
}

#[tokio::test]
async fn merged_stderr_keeps_its_order() {
    let daemon = Daemon::start();
    let script = "for i in $(seq 1 2 999); do echo $i; echo $((i + 1)) >&2; done";
    let outcome = daemon.run().await.exec(Command { merge_stderr: true, ..shell(script) }).await;
    assert_eq!((outcome.stdout, outcome.stderr), (numbers(1000), vec![]));
}

#[tokio::test]
async fn five_hundred_concurrent_calls_each_deliver_all_their_output_then_one_ending() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { pids: Some(600), ..Default::default() }).await;
    // Each call waits on its stdin, so all 500 are running at once.
    let start =
        |number| run.stream(Command { open_stdin: true, ..shell(&format!("read line; exec seq {number}")) });
    let streams = join_all((5000..5500).map(start)).await;
    if on_microvm() {
        assert_refused(run.try_exec(argv(&["true"])).await, tonic::Code::ResourceExhausted, "RUN_BUSY");
    }
    let finish = async |events: CallEvents| {
        run.write_stdin(&events.received.call_id, "\n", None, false).await.unwrap();
        events.finish().await
    };
    for (outcome, number) in join_all(streams.into_iter().map(finish)).await.into_iter().zip(5000..) {
        assert!(
            outcome.stdout == numbers(number) && outcome.result.exit_code == Some(0),
            "{:?}",
            outcome.result
        );
    }
}

#[tokio::test]
async fn one_byte_over_the_output_cap_sets_the_flag() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let print = |text: &str| Command { kept_output_bytes: Some(6), ..argv(&["printf", text]) };
    let (result, whole) = exec(&run, print("abcdef"), None).await;
    assert_eq!(
        (result.truncated, whole),
        (false, Output { data: "abcdef".into(), total_bytes: 6, ..Default::default() })
    );
    let (result, cut) = exec(&run, print("abcdefg"), None).await;
    assert_eq!(
        (result.truncated, cut),
        (true, Output { data: "abcefg".into(), total_bytes: 7, truncated: true, head_bytes: 3 })
    );

    for (bytes, truncated) in [(10 * MIB, false), (10 * MIB + 1, true)] {
        assert_eq!(run.exec(shell(&format!("head -c {bytes} /dev/zero"))).await.result.truncated, truncated);
    }
}

#[tokio::test]
async fn a_response_holds_head_and_tail_and_the_rest_can_be_attached_to() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let (result, output) = exec(&run, argv(&["seq", "1000"]), Some(9)).await;
    assert_eq!((&output.data[..], output.truncated, result.truncated), (&b"1\n2\n1000\n"[..], true, false));

    // Each stream is larger than a gRPC client's default limit on a message.
    let large = run.exec(shell("seq 1000000; seq 1000000 >&2")).await;
    let whole = run.attach(&large.call_id, 0).await.finish().await;
    assert!(whole.stdout == numbers(1_000_000) && whole.stderr == whole.stdout);
}

#[tokio::test]
async fn a_flood_of_output_leaves_the_daemons_memory_flat() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let size = scaled_count(512).max(100) as i64 * MIB;
    let flood = shell(&format!("head -c {size} /dev/zero"));
    run.exec(shell("head -c 16M /dev/zero")).await.success();
    let before = daemon.peak_memory_bytes();

    assert_eq!(run.exec(flood.clone()).await.result.stdout_bytes, size);
    assert_eq!(run.stream(flood).await.finish().await.stdout.len() as i64, size);
    let growth = daemon.peak_memory_bytes() - before;
    assert!(growth < 32 * MIB, "it grew by {growth} bytes");
}

#[tokio::test]
async fn the_oldest_output_goes_when_a_runs_calls_have_kept_too_much() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { memory_bytes: Some(32 * MIB), ..Default::default() }).await;
    let mut ids = Vec::new();
    // Even on a slow machine, the total is more than the 128 MiB that a Run keeps.
    for _ in 0..scaled_count(40).max(15) {
        ids.push(run.exec(shell("head -c 10M /dev/zero")).await.call_id);
    }
    let oldest = run.wait(&ids[0]).await;
    assert_eq!((oldest.stdout.len(), oldest.result.stdout_bytes), (0, 10 * MIB));
    assert_eq!(run.attach(ids.last().unwrap(), 0).await.finish().await.stdout.len() as i64, 10 * MIB);
}

#[tokio::test]
async fn a_slow_reader_holds_the_call_up_and_loses_nothing() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let command = Command { kept_output_bytes: Some(100), ..shell("seq 5000000; touch finished") };
    let events = run.with_client(daemon.client()).stream(command).await;
    // This does twice the work of the unread call, which would have finished by then if it were not blocked.
    run.sh("seq 10000000 >/dev/null; sleep 1; test ! -e finished").await;
    assert!(events.finish().await.stdout == numbers(5_000_000));
}

#[tokio::test]
async fn a_reader_that_leaves_stops_holding_the_call_up() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let command = Command {
        timeout: proto_duration(std::time::Duration::from_secs(50)),
        ..shell("head -c 50M /dev/zero")
    };
    let id = run.with_client(daemon.client()).stream(command).await.received.call_id;
    assert_eq!(run.wait(&id).await.result.exit_code, Some(0));
}

#[tokio::test]
async fn a_timeout_fires_while_nobody_reads() {
    let _lock = lock_for_short_timeouts().await;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let unread = run
        .with_client(daemon.client())
        .stream(Command { timeout: proto_duration(scaled_secs(1)), ..argv(&["yes"]) })
        .await;
    let result = run.wait(&unread.received.call_id).await.result;
    assert_eq!(result.ending(), Ending::TimedOut);
    assert_eq!(unread.finish().await.stdout.len() as i64, result.stdout_bytes);
}

#[tokio::test]
async fn a_client_that_drops_resumes_from_its_offset() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let mut events = run.stream(Command { open_stdin: true, ..shell("echo one; read line; echo two") }).await;
    events.read_until("one").await;
    let id = events.received.call_id.clone();
    drop(events);
    run.write_stdin(&id, "\n", None, false).await.unwrap();
    assert_eq!(run.attach(&id, 4).await.finish().await.success(), "two");
    assert_eq!(run.attach(&id, 1000).await.finish().await.success(), "");
}

#[tokio::test]
async fn a_small_call_keeps_its_output_while_others_use_up_the_budget() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    for _ in 0..3 {
        let script = "head -c 64M /dev/zero; echo . >>filled; while :; do echo more; done";
        run.start(Command { kept_output_bytes: Some(64 * MIB), ..shell(script) }).await;
    }
    eventually("the budget is spent", async || run.read("filled").await.is_ok_and(|marks| marks.len() == 6))
        .await;
    for _ in 0..20 {
        assert_eq!(run.sh("echo hi").await, "hi");
    }
}

#[tokio::test]
async fn a_named_reader_loses_nothing_whether_or_not_its_old_stream_has_closed() {
    const TOTAL: i64 = 12 << 20;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let (run_id, reader) = (run.id.clone(), "mine".to_owned());
    // The call keeps so little that any output written while there is no reader would be lost.
    let command = Command {
        kept_output_bytes: Some(1024),
        timeout: proto_duration(scaled_secs(50)),
        ..argv(&["head", "-c", &TOTAL.to_string(), "/dev/zero"])
    };
    let request = StreamExecRequest {
        run_id: run_id.clone(),
        command: Some(command),
        reader: reader.clone(),
        ..Default::default()
    };
    let mut first = daemon.client().calls().stream_exec(request).await.unwrap().into_inner();
    let Some(stream_exec_response::Event::Started(call)) = first.message().await.unwrap().unwrap().event
    else {
        panic!("no start")
    };
    drop(first);
    // The call would finish during this sleep if it were not blocked for its named reader.
    tokio::time::sleep(scaled_secs(1)).await;

    let (mut stdout_offset, mut stalled) = (0, Vec::new());
    for end in [TOTAL / 4, TOTAL] {
        let (run_id, call_id, reader) = (run_id.clone(), call.id.clone(), reader.clone());
        let request = AttachCallRequest { run_id, call_id, stdout_offset, reader, ..Default::default() };
        let mut stream = daemon.client().calls().attach_call(request).await.unwrap().into_inner();
        while stdout_offset < end {
            let event = stream.message().await.unwrap().unwrap().event;
            let Some(attach_call_response::Event::Output(chunk)) = event else { panic!("{event:?}") };
            assert_eq!(chunk.offset, stdout_offset);
            stdout_offset += chunk.data.len() as i64;
        }
        stalled.push(stream);
    }
    assert_eq!(run.wait(&call.id).await.result.exit_code, Some(0));
}

#[tokio::test]
async fn a_full_stdin_that_was_closed_and_reopened_does_not_stop_the_agent() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    // The program marks each step with a file, and waits for the test's files. Each file operation needs the
    // agent to respond.
    let program = "import fcntl, os, select, time
def mark(name): open(name, 'w').close()
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.05)
fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 4096)
handle = os.open('/proc/self/fd/0', os.O_PATH); os.close(0); mark('closed'); wait_for('seen')
stdin = os.open(f'/proc/self/fd/{handle}', os.O_RDONLY); mark('reopened')
select.select([stdin], [], []); mark('full'); wait_for('read')
print(len(os.fdopen(stdin).read()))";
    let call = run.start(Command { open_stdin: true, ..argv(&["python3", "-c", program]) }).await;
    let wait_for = async |name: &str| eventually(name, async || run.read(name).await.is_ok()).await;
    wait_for("closed").await;
    run.write("seen", "").await.unwrap();
    wait_for("reopened").await;

    let data = "x".repeat(100_000);
    let let_it_read = async {
        wait_for("full").await;
        run.write("read", "").await.unwrap();
    };
    let (written, ()) = tokio::join!(run.write_stdin(&call, &data, None, true), let_it_read);
    assert_eq!(written.unwrap(), 100_000);
    assert_eq!(run.wait(&call).await.success(), "100000");
}

/// A stream of up to 64 KiB comes with the call's ending, and a longer one is fetched afterwards.
#[tokio::test]
async fn output_is_whole_on_both_sides_of_the_size_that_comes_with_the_ending() {
    const SHORT: usize = 64 << 10;
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let numbers = String::from_iter((1..20_000).map(|number| format!("{number}\n")));
    for (out, err) in [(1, 0), (0, 1), (SHORT, SHORT), (SHORT + 1, 1), (1, SHORT + 1)] {
        let command = shell(&format!("seq 19999 >all; head -c {out} all; head -c {err} all >&2"));
        let key = format!("key-{out}-{err}");
        let first = run.exec_with_key(&key, command.clone()).await.unwrap().0;
        let replayed = run.exec_with_key(&key, command.clone()).await.unwrap().0;
        for outcome in [run.exec(command).await, first, replayed] {
            let expected = [out, err].map(|length| &numbers.as_bytes()[..length]);
            assert!([&outcome.stdout[..], &outcome.stderr[..]] == expected, "{out} and {err} bytes");
        }
    }
}
