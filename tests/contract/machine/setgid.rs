//! Tests of setuid and setgid bits in a Run that has a writable mount, where the agent emulates the system
//! calls that set them. The Runs are jails, because a microVM has no writable mounts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command as Process;

use sandboxd_tests::*;
use tempfile::TempDir;

/// Prints the outcome of each of many system calls that ask for a setuid or setgid bit.
const SYSTEM_CALLS: &str = include_str!("setgid_calls.py");

/// Creates a Run that has `host`, which becomes a setgid folder, as the writable mount `/shared`.
async fn run_with_mount(daemon: &Daemon, host: &TempDir) -> TestRun {
    chown(host.path(), Some(4001), Some(4002)).unwrap();
    fs::set_permissions(host.path(), Permissions::from_mode(0o2775)).unwrap();
    let source = host.path().to_str().unwrap().into();
    let mounts = vec![Mount { source, target: "/shared".into(), writable: true, ..Default::default() }];
    let request = CreateRunRequest { backend: Backend::Jail.into(), mounts, ..Default::default() };
    daemon.client().create(request).await.unwrap()
}

#[track_caller]
fn assert_no_setid_file(host: &TempDir) {
    let found = Process::new("find").arg(host.path()).args(["!", "-type", "d", "-perm", "/6000"]).output();
    assert_eq!(String::from_utf8_lossy(&found.unwrap().stdout), "");
}

#[tokio::test]
async fn copying_and_chmod_work_beneath_a_setgid_folder() {
    let (host, daemon) = (scratch_dir(), Daemon::start());
    let run = run_with_mount(&daemon, &host).await;
    let script = "set -e; cd /shared; mkdir -p a/b; echo text >a/b/file; chmod 750 a/b; chmod -R g+w a
                  cp -a a copy; cat copy/b/file; stat -c %a copy copy/b copy/b/file";
    assert_eq!(run.sh(script).await, "text\n2775\n2770\n664");
    assert_eq!(host.path().join("copy/b").metadata().unwrap().permissions().mode() & 0o7777, 0o2770);
}

#[tokio::test]
async fn programs_set_the_bits_on_the_runs_disk_but_on_no_file_in_a_mount() {
    let (host, daemon) = (scratch_dir(), Daemon::start());
    let run = run_with_mount(&daemon, &host).await;
    run.sh("cd /workspace && echo text >tool && chmod 6755 tool && tar -cf tool.tar tool").await;
    for (folder, modes) in [
        ("/tmp", "2755 6755 6755 6755 2775"),
        ("/dev/shm", "2755 6755 6755 6755 2775"),
        ("/shared", "755 755 755 755 2775"),
    ] {
        let script = format!(
            "set -e; cd {folder}; install -m 2755 /workspace/tool installed; cp -a /workspace/tool copied
             tar -xpf /workspace/tool.tar; cp tool moved; chmod 6755 moved; git init -q --shared repo
             stat --printf '%a ' installed copied tool moved repo/.git/objects"
        );
        assert_eq!(run.sh(&script).await, modes, "{folder}");
    }
    let script = "install -m 4755 /bin/true /etc/tool && stat -c '%a %U' /etc/tool";
    assert_eq!(run.sh_as("root", script).await, "4755 root");
    assert_no_setid_file(&host);
}

#[tokio::test]
async fn emulated_system_calls_have_the_same_outcomes_as_the_kernels() {
    let (host, daemon) = (scratch_dir(), Daemon::start());
    let emulated = run_with_mount(&daemon, &host).await;
    let request = CreateRunRequest { backend: Backend::Jail.into(), ..Default::default() };
    let native = daemon.client().create(request).await.unwrap();
    let mut outcomes = Vec::new();
    for run in [native, emulated] {
        run.write("/tmp/calls.py", SYSTEM_CALLS).await.unwrap();
        outcomes.push(run.sh_as("root", "python3 /tmp/calls.py").await);
    }
    assert!(outcomes[0].contains("user: chmod own 6755\nuser: chmod root's EPERM\n"), "{}", outcomes[0]);
    assert_eq!(outcomes[0], outcomes[1]);
}

#[tokio::test]
async fn a_setuid_mode_does_not_get_a_program_past_its_own_landlock_rules() {
    let (host, daemon) = (scratch_dir(), Daemon::start());
    let run = run_with_mount(&daemon, &host).await;
    let program = r#"
import ctypes, os, struct
libc, MAKE_REGULAR_FILE, PR_SET_NO_NEW_PRIVS = ctypes.CDLL(None), 1 << 8, 38
ruleset = libc.syscall(444, struct.pack("Q", MAKE_REGULAR_FILE), ctypes.c_size_t(8), 0)
assert libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
assert libc.syscall(446, ruleset, 0) == 0
libc.creat(b"file", 0o4700), libc.mknod(b"file", 0o4700, ctypes.c_long(0))
os.chmod(".", 0o2755)
print(os.listdir("."))
"#;
    assert_eq!(run.python(program).await, "[]");
    // A later call is not affected, although it reuses the cgroup.
    run.python("import os; os.open('file', os.O_CREAT, 0o4700)").await;
}

#[tokio::test]
async fn a_setuid_mode_does_not_let_a_program_in_a_chroot_reopen_its_files() {
    let (host, daemon) = (scratch_dir(), Daemon::start());
    let run = run_with_mount(&daemon, &host).await;
    let script = r#"echo text >/tmp/outside; mkdir /tmp/empty; python3 -c '
import ctypes, os
libc, read_only = ctypes.CDLL(None), os.open("/tmp/outside", os.O_RDONLY)
os.chroot("/tmp/empty")
print(libc.creat(b"/proc/self/fd/%d" % read_only, 0o4700))'; cat /tmp/outside"#;
    assert_eq!(run.sh_as("root", script).await, "-1\ntext");
}

#[tokio::test]
async fn a_run_that_stops_the_agents_helper_can_still_be_paused() {
    let (host, daemon) = (scratch_dir(), Daemon::start());
    let run = run_with_mount(&daemon, &host).await;
    let program = r#"
import ctypes, os, signal, threading, time
def stop_other_processes():
    while True:
        ctypes.CDLL(None).kill(-1, signal.SIGSTOP)
        time.sleep(0.001)
threading.Thread(target=stop_other_processes, daemon=True).start()
for _ in range(1000):
    os.chmod("/workspace", 0o2755)
    print("changed", flush=True)
"#;
    let call = run.start(Command { user: "root".into(), ..argv(&["python3", "-c", program]) }).await;
    run.attach(&call, 0).await.read_until("changed").await;
    run.set_paused(true).await.unwrap();
}

#[tokio::test]
async fn a_file_that_is_written_with_a_setuid_mode_arrives_without_the_bit() {
    use write_file_request::{Part, Start};
    let (host, daemon) = (scratch_dir(), Daemon::start());
    let run = run_with_mount(&daemon, &host).await;
    let start = Start { location: run.location("/shared/tool"), mode: Some(0o6755), ..Default::default() };
    let parts =
        [Part::Start(start), Part::Finish(Finish {})].map(|part| WriteFileRequest { part: Some(part) });
    daemon.client().files().write_file(futures_util::stream::iter(parts)).await.unwrap();
    assert_eq!(host.path().join("tool").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
}
