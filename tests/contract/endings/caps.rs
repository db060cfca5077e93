//! Tests that a result names the cap that its call reached, and no cap that another call reached.

use sandboxd_tests::*;

use super::hints::{assert_fails_without_hint, assert_hint};

const HOG: &str = "python3 -c 'x = b\"x\" * (256 << 20)'";
/// Starts more threads than a small cap allows. The threads end with the program.
const THREADS: &str = "python3 -c 'import threading, time
for _ in range(32): threading.Thread(target=time.sleep, args=[300], daemon=True).start()'";
/// Creates more files than a disk of 16 MiB has inodes.
const MANY_FILES: &str = "mkdir many && (cd many && seq 2100 | xargs touch)";

async fn run_with_small_disk(daemon: &Daemon) -> TestRun {
    daemon.run_with(Caps { disk_bytes: Some(16 * MIB), ..Default::default() }).await
}

/// Runs `script` while another call waits, and asserts that the other call's failure is not blamed on a cap.
async fn exec_beside_a_bystander(run: &TestRun, script: &str) -> Outcome {
    let bystander = run.start(Command { open_stdin: true, ..shell("read line; exit 1") }).await;
    let outcome = run.exec(shell(script)).await;
    run.write_stdin(&bystander, "\n", None, true).await.unwrap();
    assert_fails_without_hint(&run.wait(&bystander).await);
    outcome
}

#[tokio::test]
async fn a_pipeline_that_exits_0_says_that_the_kernel_killed_a_part() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { memory_bytes: Some(64 * MIB), ..Default::default() }).await;
    let outcome = exec_beside_a_bystander(&run, &format!("{HOG} | cat")).await;
    assert_eq!((outcome.result.ending(), outcome.result.exit_code), (Ending::Exited, Some(0)));
    assert_hint(&outcome, &["killed 1 of the command's processes", "64MiB", "--memory"]);
    for script in ["yes | head -1", "sh -c 'kill -9 $$' | cat"] {
        assert_eq!(run.exec(shell(script)).await.result.message, "The command exited with status 0.");
    }
}

#[tokio::test]
async fn the_process_cap_is_named_only_for_the_call_that_reached_it() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { pids: Some(8), ..Default::default() }).await;
    let expected = ["cap of 8 processes and threads", "--pids"];
    for (script, exit_code) in [(format!("{THREADS} 2>/dev/null"), 1), (format!("{THREADS}; true"), 0)] {
        let outcome = run.exec(shell(&script)).await;
        assert_eq!(outcome.result.exit_code, Some(exit_code));
        assert_hint(&outcome, &expected);
    }
    assert_hint(&exec_beside_a_bystander(&run, THREADS).await, &expected);
    assert_fails_without_hint(&run.exec(shell("echo Cannot fork >&2; exit 2")).await);

    for _ in 0..8 {
        run.start(argv(&["sleep", "3000"])).await;
    }
    let refused = run.exec(argv(&["true"])).await;
    assert_eq!(refused.result.start_failure(), StartFailure::NoResources);
    assert_hint(&refused, &["cap of 8 processes and threads; cancel other calls"]);
}

#[tokio::test]
async fn a_full_disk_is_named_only_for_the_calls_that_it_stopped() {
    let daemon = Daemon::start();
    let run = run_with_small_disk(&daemon).await;
    let expected = ["disk of 16MiB is full", "--disk"];
    for (script, exit_code) in [
        ("dd if=/dev/zero of=/tmp/big bs=4M count=8", 1),
        ("dd if=/dev/zero of=/tmp/big bs=32K count=1024 2>/dev/null", 1),
        ("head -c 32M /dev/zero 2>/dev/null >/tmp/big; true", 0),
        ("fallocate -l 32M /tmp/big", 1),
    ] {
        let outcome = run.exec(shell(script)).await;
        assert_eq!(outcome.result.exit_code, Some(exit_code), "{script}");
        assert_hint(&outcome, &expected);
        assert_eq!(run.exec(shell("rm /tmp/big")).await.result.hint, "");
    }
    assert_hint(&exec_beside_a_bystander(&run, "head -c 32M /dev/zero >big").await, &expected);
    assert_fails_without_hint(&run.exec(argv(&["false"])).await);
    assert_hint(&run.exec(shell("head -c 4M /dev/zero >more")).await, &expected);
}

#[tokio::test]
async fn a_full_disk_is_named_after_the_program_has_deleted_its_partial_file() {
    let daemon = Daemon::start();
    let run = run_with_small_disk(&daemon).await;
    let program = "import tempfile\nwith tempfile.TemporaryFile() as file: file.write(bytes(32 << 20))";
    for command in
        [argv(&["python3", "-c", program]), shell("head -c 32M /dev/zero >part || { rm part; exit 1; }")]
    {
        assert_hint(&run.exec(command).await, &["disk of 16MiB", "full until files were deleted"]);
    }
}

#[tokio::test]
async fn a_disk_that_is_full_for_a_moment_is_reported_although_the_output_is_redirected() {
    let daemon = Daemon::start();
    // The pause makes the agent's samples rare.
    let script =
        "sleep 1; dd if=/dev/zero of=big bs=256K count=128 2>/dev/null; status=$?; rm big; exit $status";
    let check = async || {
        let run = run_with_small_disk(&daemon).await;
        assert_hint(&run.exec(shell(script)).await, &["disk of 16MiB", "full until files were deleted"]);
        assert!(run.get().await.unwrap().usage.unwrap().disk_was_full);
    };
    tokio::join!(check(), check(), check());
}

#[tokio::test]
async fn the_disk_is_not_blamed_for_another_failure() {
    let daemon = Daemon::start();
    let caps = Caps { disk_bytes: Some(16 * MIB), memory_bytes: Some(64 * MIB), ..Default::default() };
    let run = daemon.run_with(caps).await;
    for script in [
        "head -c 1 /dev/zero >/dev/full",
        "head -c 40M /dev/zero >/dev/shm/big; rm /dev/shm/big; exit 1",
        "for i in 1 2 3 4 5 6; do head -c 4M /dev/zero >part; rm part; done; exit 1",
        "head -c 13M /dev/zero >fits; exit 1",
    ] {
        assert_fails_without_hint(&run.exec(shell(script)).await);
    }
}

#[tokio::test]
async fn a_disk_is_not_reported_as_full_because_much_was_written_and_deleted() {
    let daemon = Daemon::start();
    let run = run_with_small_disk(&daemon).await;
    let write_quarters = |count, status| {
        shell(&format!(
            "quarter=$(($(stat -f -c '%a * %S' .) / 4))
            for i in $(seq {count}); do head -c $quarter /dev/zero >part; rm part; done; exit {status}"
        ))
    };
    // The first of these writes as much as is free.
    for (count, status) in [(4, 0), (3, 1), (5, 1), (20, 1)] {
        let result = run.exec(write_quarters(count, status)).await.result;
        assert_eq!((result.exit_code, &result.hint[..]), (Some(status), ""), "{count}");
    }
    assert!(!run.get().await.unwrap().usage.unwrap().disk_was_full);
}

#[tokio::test]
async fn running_out_of_inodes_is_told_apart_from_running_out_of_space() {
    let daemon = Daemon::start();
    let run = run_with_small_disk(&daemon).await;
    let expected = ["disk of 16MiB has used all of its 2048 inodes", "--disk"];
    assert_hint(&run.exec(shell(&format!("{MANY_FILES} 2>/dev/null"))).await, &expected);
    assert_fails_without_hint(&run.exec(argv(&["false"])).await);
    assert_hint(&run.exec(argv(&["mkdir", "one-more"])).await, &expected);
    run.sh("rm -r many").await;

    // The pause is longer than the longest time between the agent's samples of the disk.
    let cleans_up = run.exec(shell(&format!("{MANY_FILES} || {{ sleep 3; rm -r many; exit 1; }}"))).await;
    assert_hint(&cleans_up, &["all of its 2048 inodes until files were deleted"]);
}

#[test]
fn the_cli_prints_the_cap_on_stderr_and_keeps_the_exit_status() {
    let daemon = Daemon::start();
    for (cap, script, status, text) in [
        ("--memory=64M", &format!("{HOG} | cat")[..], 0, "cap is 64MiB"),
        ("--pids=8", THREADS, 1, "cap of 8 processes"),
        ("--disk=16M", "head -c 32M /dev/zero >big", 1, "disk of 16MiB is full"),
        ("--disk=16M", "head -c 32M /dev/zero >big; kill $$", 143, "disk of 16MiB is full"),
    ] {
        let output = daemon.cli(&["run", cap, "--", "sh", "-c", script]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), stderr.matches(text).count()), (Some(status), 1), "{stderr}");
        assert!(output.stdout.is_empty());
    }
}
