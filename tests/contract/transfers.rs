//! Tests of what the commands `cp` and `forward` preserve, limit and refuse. The SDK's tests run more cases
//! through both the SDK and `cp`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use sandboxd_tests::*;

/// Runs `sandboxd cp` in `folder`, and returns whether it succeeded and its stderr. `RUN` in an argument
/// stands for the Run's id.
fn cp(daemon: &Daemon, run: &TestRun, folder: &Path, arguments: &[&str]) -> (bool, String) {
    let arguments = arguments.iter().map(|argument| argument.replace("RUN", &run.id));
    let output = daemon.cli(&["cp"]).args(arguments).current_dir(folder).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into())
}

#[track_caller]
fn on_host(folder: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

#[tokio::test]
async fn cp_keeps_hard_links_holes_and_folder_times_both_ways() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) =
        (daemon.run_with(Caps { disk_bytes: Some(32 * MIB), ..Caps::default() }).await, host.path());
    on_host(
        host,
        "mkdir -p in/old; head -c 1M /dev/urandom >in/file; for n in $(seq 80); do ln in/file in/old/$n; done",
    );
    on_host(host, "touch -d @1000000000 in/old");
    let sparse = File::create(host.join("in/sparse")).unwrap();
    sparse.set_len(48 << 20).unwrap();
    (1..40).for_each(|part| sparse.write_all_at(b"data", part << 20).unwrap());

    for pair in
        [["in", "RUN:tree"], ["in/sparse", "RUN:single"], ["RUN:tree", "out"], ["RUN:single", "single"]]
    {
        assert_eq!(cp(&daemon, &run, host, &pair), (true, String::new()), "{pair:?}");
    }
    on_host(host, "cmp in/file out/old/80; cmp in/sparse out/sparse; cmp in/sparse single");
    let metadata = |name| host.join(name).metadata().unwrap();
    assert_eq!((metadata("out/file").nlink(), metadata("out/old").mtime()), (81, 1_000_000_000));
    assert!(metadata("out/sparse").blocks() < 2048 && metadata("single").blocks() < 2048);
}

#[tokio::test]
async fn cp_copies_a_symlink_as_a_symlink_unless_asked_to_follow_it() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run().await, host.path());
    on_host(host, "mkdir real out; echo text >real/file; ln -s real link; ln -s absent dangling");
    for arguments in [
        &["link", "RUN:"][..],
        &["dangling", "RUN:new/"],
        &["link", "RUN:/tmp/renamed"],
        &["-L", "link", "RUN:real"],
        &["link/.", "RUN:dotted"],
        &["RUN:link", "out"],
        &["RUN:new/dangling", "out/renamed"],
        &["-L", "RUN:link", "out/real"],
        &["RUN:link/.", "out/dotted"],
        // The link is there already, although its target now exists.
        &["RUN:link", "out"],
    ] {
        assert_eq!(cp(&daemon, &run, host, arguments), (true, String::new()), "{arguments:?}");
    }
    let in_run = run.sh("readlink link new/dangling /tmp/renamed; cat real/file dotted/file").await;
    assert_eq!(in_run, "real\nabsent\nreal\ntext\ntext");
    assert_eq!(
        on_host(host, "cd out; readlink link renamed; cat real/file dotted/file"),
        "real\nabsent\ntext\ntext"
    );

    // A descriptor's path is a symlink too, and a pipe cannot hold one.
    let mut from_stdin = daemon.cli(&["cp", "/dev/stdin", &format!("{}:piped", run.id)]);
    assert!(from_stdin.stdin(File::open(host.join("real/file")).unwrap()).status().unwrap().success());
    run.sh("ln -s piped to-piped").await;
    let to_stdout = daemon.cli(&["cp", &format!("{}:to-piped", run.id), "/dev/stdout"]).output().unwrap();
    assert_eq!(to_stdout.stdout, b"text\n");
    let mut to_file = daemon.cli(&["cp", &format!("{}:to-piped", run.id), "/proc/self/fd/1"]);
    assert!(to_file.stdout(File::create(host.join("redirected")).unwrap()).status().unwrap().success());
    assert_eq!(on_host(host, "cat redirected"), "text");
}

#[tokio::test]
async fn a_downloaded_symlink_leads_to_nothing_of_the_host() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run().await, host.path());
    on_host(host, "mkdir mine; touch canary");
    let absolute = host.join("canary").display().to_string();
    for target in [&absolute, "../x", "x/../canary", "canary", "./canary", "mine/x", ".", ".profile"] {
        run.sh(&format!("ln -sfn {target} link")).await;
        let (succeeded, stderr) = cp(&daemon, &run, host, &["RUN:link", "."]);
        assert!(!succeeded && stderr.contains("pass -L"), "{target}: {stderr}");
        assert!(stderr.contains("copy the symlink first"), "{target}: {stderr}");
    }
    assert_eq!(on_host(host, "ls -A"), "canary\nmine");
}

#[tokio::test]
async fn cp_names_the_pipes_that_it_skips_and_can_be_repeated_over_read_only_folders() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run().await, host.path());
    on_host(host, "mkdir -p t/ro out; mkfifo t/pipe; echo text >t/ro/file; chmod 555 t/ro");
    let copy_twice = |arguments: [&str; 2]| {
        for _ in 0..2 {
            let (succeeded, stderr) = cp(&daemon, &run, host, &arguments);
            assert!(succeeded && stderr.contains("skipped \"pipe\""), "{stderr}");
        }
    };
    copy_twice(["t", "RUN:"]);
    assert_eq!(run.sh("mkfifo t/pipe; touch -d @1000 t; stat -c %a t/ro").await, "555");
    copy_twice(["RUN:t", "out"]);
    assert_eq!(on_host(host, "cd out; ls t; cat t/ro/file; stat -c %Y t"), "ro\ntext\n1000");
}

#[tokio::test]
async fn cp_keeps_the_time_of_a_single_file_both_ways() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run().await, host.path());
    for seconds in ["1000000000", "-1000"] {
        on_host(host, &format!("echo text >in; touch -d @{seconds} in"));
        for pair in [["in", "RUN:file"], ["RUN:file", "out"]] {
            assert_eq!(cp(&daemon, &run, host, &pair), (true, String::new()), "{pair:?}");
        }
        assert_eq!([run.sh("stat -c %Y file").await, on_host(host, "stat -c %Y out")], [seconds; 2]);
    }
}

#[tokio::test]
async fn a_user_can_download_into_its_own_read_only_folders_which_stay_read_only() {
    const USER: u32 = 54003;
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.client_as(USER).create(Default::default()).await.unwrap(), host.path());
    run.sh("mkdir -p t/ro; echo new >t/ro/file; head -c 1M /dev/urandom >large").await;
    // The user may have no access to the folder in which the program was built.
    fs::copy(sandboxd(), host.join("sandboxd")).unwrap();
    on_host(
        host,
        "chmod 755 .; mkdir -p out/ro foreign; echo old >out/ro/file; chmod 555 out out/ro foreign",
    );
    on_host(host, &format!("chown -R {USER} out"));
    let download = |source: &str, destination: &str| {
        let script = format!("./sandboxd cp --max-size 64K {}:{source} {destination}", run.id);
        let mut command = Command::new("sh");
        command.args(["-c", &script]).current_dir(host).env("SANDBOXD_ADDRESS", daemon.path("socket"));
        command.uid(USER).gid(SOCKET_GID).output().unwrap().status.success()
    };
    assert!(download("t/.", "out") && download("t/ro/file", "out"));
    assert!(!download("large", "out") && !download("t/.", "foreign"));
    let state = on_host(host, "stat -c %a out out/ro foreign; ls -A out; cat out/file out/ro/file");
    assert_eq!(state, "555\n555\n555\nfile\nro\nnew\nnew");
}

#[tokio::test]
async fn cp_refuses_a_dash_and_a_named_pipe_but_reads_a_descriptors_pipe() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run().await, host.path());
    on_host(host, "mkfifo pipe; touch file");
    for (arguments, problem) in [
        (["RUN:.", "-"], "tar -cf -"),
        (["-", "RUN:"], "tar -xf -"),
        (["pipe", "RUN:"], "is a named pipe"),
        (["file", "RUN:/etc/"], "\"/etc/file\""),
    ] {
        let (succeeded, stderr) = cp(&daemon, &run, host, &arguments);
        assert!(!succeeded && stderr.contains(problem), "{arguments:?}: {stderr}");
    }
    assert_eq!(on_host(host, "ls -A"), "file\npipe");

    // The named pipe's writer has finished before the copy starts.
    let path = host.join("pipe");
    let writer = std::thread::spawn(move || fs::write(path, "named\n").unwrap());
    let named = File::open(host.join("pipe")).unwrap();
    writer.join().unwrap();
    let mut seq = Command::new("seq").arg("100000").stdout(Stdio::piped()).spawn().unwrap();
    for (name, stdin) in [("named", Stdio::from(named)), ("plain", seq.stdout.take().unwrap().into())] {
        let mut copy = daemon.cli(&["cp", "/dev/stdin", &format!("{}:{name}", run.id)]);
        assert!(copy.stdin(stdin).status().unwrap().success());
    }
    seq.wait().unwrap();
    assert_eq!(run.sh("cat named; wc -l <plain").await, "named\n100000");
}

#[tokio::test]
async fn cp_fits_a_sparse_file_of_300_mib_on_a_disk_of_128_mib() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let run = daemon.run_with(Caps { disk_bytes: Some(128 * MIB), ..Caps::default() }).await;
    on_host(host.path(), "truncate -s 300M sparse; echo end >>sparse");
    assert_eq!(cp(&daemon, &run, host.path(), &["sparse", "RUN:"]), (true, String::new()));
    assert_eq!(run.sh("tail -c +$((300 * 1024 * 1024 + 1)) sparse").await, "end");
}

#[tokio::test]
async fn cp_keeps_a_name_that_is_not_utf_8() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, name) = (daemon.run().await, OsStr::from_bytes(b"caf\xe9"));
    let (local, mut in_run) = (host.path().join(name), OsString::from(format!("{}:", run.id)));
    fs::write(&local, "text").unwrap();
    assert!(daemon.cli(&["cp"]).arg(&local).arg(&in_run).status().unwrap().success());
    assert_eq!(run.sh("cat caf$(printf '\\351')").await, "text");
    fs::remove_file(&local).unwrap();
    in_run.push(name);
    assert!(daemon.cli(&["cp"]).arg(&in_run).arg(host.path()).status().unwrap().success());
    assert_eq!(fs::read(&local).unwrap(), b"text");
}

#[tokio::test]
async fn a_download_past_its_bound_fails_and_changes_nothing() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) =
        (daemon.run_with(Caps { disk_bytes: Some(32 * MIB), ..Caps::default() }).await, host.path());
    run.sh("mkdir d; echo small >d/a; head -c 2M /dev/urandom >d/big").await;
    for source in ["RUN:d", "RUN:d/big"] {
        let (succeeded, stderr) = cp(&daemon, &run, host, &["--max-size", "1M", source, "out"]);
        assert!(!succeeded && stderr.contains("raise --max-size"), "{stderr}");
    }
    assert_eq!(fs::read_dir(host).unwrap().count(), 0);
    assert!(cp(&daemon, &run, host, &["--max-size", "3M", "RUN:d", "out"]).0);
}

#[tokio::test]
async fn git_on_the_host_gets_the_runs_commits_but_executes_nothing_that_the_run_planted() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run_with_tools().await, host.path());
    let (commit, canary) =
        ("git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m", host.join("canary"));
    on_host(host, &format!("git init -q repo; cd repo; git config test.mine yes; {commit} first"));
    assert!(cp(&daemon, &run, host, &["repo", "RUN:"]).0);
    run.sh(&format!(
        "cd repo; echo work >file; git add file; {commit} second; git pack-refs --all
         git config core.fsmonitor 'touch {0}'
         printf '#!/bin/sh\\ntouch {0}\\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit",
        canary.display()
    ))
    .await;

    for (source, copy) in [("RUN:repo/.", "repo"), ("RUN:repo", "fresh")] {
        let (succeeded, stderr) = cp(&daemon, &run, host, &[source, copy]);
        let log = on_host(&host.join(copy), &format!("git status -s; {commit} third; git log --format=%s"));
        assert!(!canary.exists());
        assert_eq!(log, "third\nsecond\nfirst");
        assert!(
            succeeded && stderr.contains(".git/hooks/pre-commit") && stderr.contains(".git/config"),
            "{stderr}"
        );
    }
    assert_eq!(on_host(host, "git -C repo config test.mine"), "yes");
}

#[tokio::test]
async fn copying_back_does_not_rewind_a_branch_that_the_run_never_touched() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run().await, host.path());
    let commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m";
    on_host(host, &format!("git init -q repo; cd repo; {commit} first; git pack-refs --all"));
    assert!(cp(&daemon, &run, host, &["repo", "RUN:"]).0);
    on_host(host, &format!("cd repo; {commit} second"));
    assert!(cp(&daemon, &run, host, &["RUN:repo/.", "repo"]).0);
    assert_eq!(on_host(host, "git -C repo log --format=%s"), "second\nfirst");
}

#[tokio::test]
async fn a_sparse_upload_over_a_file_with_two_names_leaves_none_of_the_old_content() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (run, host) = (daemon.run().await, host.path());
    let sparse = File::create(host.join("sparse")).unwrap();
    sparse.set_len((4 << 20) + 5).unwrap();
    [1 << 20, 3 << 20].into_iter().for_each(|offset| sparse.write_all_at(b"data", offset).unwrap());
    for old_size in ["2M", "6M"] {
        run.sh(&format!("head -c {old_size} /dev/urandom >file; ln -f file twin")).await;
        assert_eq!(cp(&daemon, &run, host, &["sparse", "RUN:file"]), (true, String::new()));
        assert_eq!(run.sh("cksum <twin").await, on_host(host, "cksum <sparse"));
        run.sh("test $(stat -c %b twin) -lt 1024").await;
    }
}

#[tokio::test]
async fn an_interrupted_download_leaves_nothing_behind() {
    use rustix::process::{Pid, Signal, kill_process};
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let run = daemon.run().await;
    // The sparse file takes no space on either side, and takes far longer to send than the test waits.
    run.sh("truncate -s 100G large").await;
    let entries = || fs::read_dir(host.path()).unwrap().count();
    for signal in [Signal::INT, Signal::TERM] {
        let mut command = daemon.cli(&["cp", "--max-size", "10G", &format!("{}:large", run.id), "out"]);
        let mut copying = command.current_dir(host.path()).spawn().unwrap();
        eventually("the download has begun", async || entries() > 0).await;
        kill_process(Pid::from_child(&copying), signal).unwrap();
        let status = copying.wait().unwrap();
        assert_eq!((entries(), status.code()), (0, Some(128 + signal.as_raw())));
    }
}

#[tokio::test]
async fn a_forwarded_port_serves_only_its_own_user_unless_asked() {
    const INVOKER: u32 = 54002;
    const OTHER: u32 = 54001;
    // This program prints what an IPv4 client and an IPv6 client each receive.
    const CLIENT: &str = "import socket, sys\nfor host in '127.0.0.1', '::ffff:127.0.0.1':\n    \
        try: print(socket.create_connection((host, sys.argv[1])).recv(5).decode(), end=' ')\n    \
        except ConnectionResetError: print('reset', end=' ')";
    isolate_network();
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let server = "import socket\nserver = socket.create_server(('127.0.0.1', 8080))\nprint('ready', flush=True)\n\
                  while True:\n    with server.accept()[0] as peer: peer.sendall(b'hello')";
    run.attach(&run.start(argv(&["python3", "-c", server])).await, 0).await.read_until("ready").await;

    for (flags, expected_for_other) in [(&[][..], "reset reset "), (&["--all-users"], "hello hello ")] {
        let mut command = daemon.cli(&["forward", &run.id, "0:8080"]);
        command.args(flags).env("SUDO_UID", INVOKER.to_string()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut forwarder = command.spawn().unwrap();
        let banner = BufReader::new(forwarder.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let port = banner.split([':', ' ']).nth(1).unwrap();
        let answers = [0, INVOKER, OTHER].map(|uid| {
            let output = Command::new("/usr/bin/python3").args(["-I", "-c", CLIENT, port]).uid(uid).output();
            String::from_utf8(output.unwrap().stdout).unwrap()
        });
        forwarder.kill().and_then(|()| forwarder.wait()).unwrap();
        assert_eq!(answers, ["hello hello ", "hello hello ", expected_for_other]);
    }
}
