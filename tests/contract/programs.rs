//! Tests that ordinary programs, such as compilers, runtimes and a browser, work in a Run with no special
//! set-up.

use sandboxd_tests::*;

#[tokio::test]
async fn a_program_is_uploaded_committed_compiled_and_tested() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    let source = "#include <stdio.h>\n#include <stdlib.h>\nint main(int n, char **v) { printf(\"%d\", atoi(v[1]) * 7); }";
    let test = "import subprocess, unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n        \
                self.assertEqual(subprocess.check_output(['./times7', '6']), b'42')\n";
    run.write("project/times7.c", source).await.unwrap();
    run.write("project/test_times7.py", test).await.unwrap();
    let script = "set -e; cd project; git init -q; git add .
        git -c user.name=Test -c user.email=test@example.com commit -qm first; git log --format=%s
        gcc -O2 -o times7 times7.c; python3 -m venv venv; venv/bin/pip --version >/dev/null
        venv/bin/python -m unittest 2>&1 | tail -1";
    assert_eq!(run.sh(script).await, "first\nOK");
    run.destroy().await.unwrap();
}

#[tokio::test]
async fn a_python_process_pool_works_under_every_start_method() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let program = "import multiprocessing, sys\nif __name__ == '__main__':\n    \
                   with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool: print(pool.map(abs, [-1, -2]))";
    run.write("pool.py", program).await.unwrap();
    for method in ["fork", "spawn", "forkserver"] {
        assert_eq!(run.sh(&format!("python3 pool.py {method}")).await, "[1, 2]", "{method}");
    }
}

#[tokio::test]
#[ignore = "needs Chromium outside a snap; `make test` runs it where there is one"]
async fn headless_chromium_prints_a_pages_title() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    run.write("page.html", "<title>x</title><script>document.title = 'answer ' + 6 * 7</script>")
        .await
        .unwrap();
    // Chromium's own sandbox needs user namespaces, which a Run forbids.
    let flags = format!("--headless --no-sandbox --ipc-connection-timeout={}", scaled_secs(60).as_secs());
    // The test host has only the headless shell, because an emulator could not draw the full user interface.
    let browser = "$(command -v chromium || command -v chromium-headless-shell)";
    let dom = run.sh(&format!("{browser} {flags} --dump-dom file:///workspace/page.html")).await;
    assert!(dom.contains("<title>answer 42</title>"), "{dom}");
}

#[tokio::test]
async fn node_finds_the_loopback_and_none_of_the_hosts_interfaces() {
    let daemon = Daemon::start();
    assert_eq!(
        daemon.run_with_tools().await.sh("node -p 'Object.keys(os.networkInterfaces()).join()'").await,
        if on_microvm() { "lo,eth0" } else { "lo" }
    );
}

#[tokio::test]
async fn java_starts_under_the_default_memory_cap() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    assert_eq!(run.get().await.unwrap().caps.unwrap().memory_bytes, Some(512 * MIB));
    assert_eq!(run.sh("ulimit -v; java -version").await, "unlimited");
}

#[tokio::test]
async fn rename_works_between_folders_and_on_a_folder_of_the_image() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let rename = "mkdir a b; echo x >a/f; python3 -c 'import os; os.rename(\"a/f\", \"b/f\")'; cat b/f";
    for folder in ["/workspace", "/tmp", "$HOME"] {
        assert_eq!(run.sh(&format!("set -e; cd {folder}; {rename}")).await, "x", "{folder}");
    }
    run.sh_as("root", "python3 -c 'import os; os.rename(\"/var/log\", \"/opt/log\")'").await;
}

#[tokio::test]
async fn the_user_has_a_name_and_a_writable_home() {
    let daemon = Daemon::start();
    let script = "whoami; mkdir -p ~/.cache/tool && echo $HOME; getent hosts $(hostname) >/dev/null";
    assert_eq!(daemon.run().await.sh(script).await, "sandbox\n/home/sandbox");
}

#[tokio::test]
async fn the_standard_streams_can_be_opened_by_path() {
    let daemon = Daemon::start();
    let command =
        Command { stdin: "in".into(), ..shell("cat /dev/stdin >/dev/stdout; echo err >/dev/stderr") };
    let outcome = daemon.run().await.exec(command).await;
    assert_eq!((&outcome.success()[..], &outcome.stderr[..]), ("in", &b"err\n"[..]));
}

#[tokio::test]
async fn a_program_opens_its_own_terminal_and_tmux_runs() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    assert_eq!(run.python("import os; print(os.ttyname(os.openpty()[1]))").await, "/dev/pts/0");
    run.sh("tmux new-session -d 'echo in-tmux; sleep 300'").await;
    eventually("tmux shows the output", async || run.sh("tmux capture-pane -p").await == "in-tmux").await;
}

#[tokio::test]
async fn nproc_is_the_cpu_cap_rounded_up() {
    let daemon = Daemon::start();
    let host_cpus = rustix::thread::sched_getaffinity(None).unwrap().count();
    for (cpus, expected) in
        [(0.5, 1), (1.0, 1), (1.5, 2)].into_iter().filter(|(_, expected)| *expected <= host_cpus)
    {
        let run = daemon.run_with(Caps { cpus: Some(cpus), ..Default::default() }).await;
        assert_eq!(run.sh("nproc").await, expected.to_string(), "{cpus}");
    }
}

#[tokio::test]
async fn a_server_that_one_call_starts_answers_the_next() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    // The server logs each request to the stderr of a call that has ended. Its port usually needs root.
    run.sh("echo served >index.html; python3 -m http.server 80 &").await;
    let fetch = "import urllib.request; print(urllib.request.urlopen('http://localhost').read().decode())";
    eventually("it answers", async || run.exec(argv(&["python3", "-c", fetch])).await.text() == "served")
        .await;
    assert_eq!(run.python(fetch).await, "served");
}

#[tokio::test]
async fn a_file_in_tmp_may_outgrow_memory_and_stops_at_the_disk_cap() {
    let daemon = Daemon::start();
    let run = daemon
        .run_with(Caps { memory_bytes: Some(64 * MIB), disk_bytes: Some(256 * MIB), ..Default::default() })
        .await;
    let outcome = run.exec(shell("dd if=/dev/zero of=/tmp/big bs=1M count=300; stat -c %s /tmp/big")).await;
    assert!(String::from_utf8_lossy(&outcome.stderr).contains("No space left"), "{outcome:?}");
    assert!((230 * MIB..256 * MIB).contains(&outcome.success().parse().unwrap()), "{outcome:?}");
    assert_eq!(run.sh("rm /tmp/big; echo a >a; cat a").await, "a");
}

#[tokio::test]
async fn root_adds_a_user_whom_the_next_call_can_name() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh_as("root", "useradd -m -G users extra").await;
    assert_eq!(run.sh_as("extra", "touch ~/mine; echo $HOME; id -Gn").await, "/home/extra\nextra users");
    // `chfn` and `runuser` go through PAM.
    let renamed = run.sh_as("root", "chfn -f Renamed extra && runuser -u extra -- getent passwd extra").await;
    assert!(renamed.contains(":Renamed"), "{renamed}");
}

#[tokio::test]
async fn ca_certificates_are_there() {
    let daemon = Daemon::start();
    let count = "import ssl; print(ssl.create_default_context().cert_store_stats()['x509_ca'] > 0)";
    assert_eq!(daemon.run().await.python(count).await, "True");
}

#[tokio::test]
async fn sendfile_and_other_in_kernel_copies_work_or_fall_back() {
    let daemon = Daemon::start();
    let program =
        "import os, shutil; shutil.copy('/etc/hostname', 'a'); os.sendfile(1, os.open('a', 0), 0, 99)";
    let run = daemon.run().await;
    assert_eq!(run.python(program).await, run.id);
    assert_eq!(run.sh("cp a /tmp/b; cat /tmp/b | cat").await, run.id);
}
