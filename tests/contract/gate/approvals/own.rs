//! Tests of approving one's own request with a login password. Each test has its own passwd and shadow files,
//! in a private mount namespace.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::chown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command as Process, Stdio};
use std::time::SystemTime;

use futures_util::future::join_all;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::Uid;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, tcgetattr};
use sandboxd_tests::mcp::McpKit;
use sandboxd_tests::remote::Authority;
use sandboxd_tests::*;
use tempfile::TempDir;
use tonic::{Code, Status};

use super::ASK_FOR_COMMANDS;
use crate::gate::*;

const PASSWORD: &str = "correct hörse battery";
/// The output of `openssl passwd -6 -salt example` for [`PASSWORD`].
const HASH: &str =
    "$6$example$ICayo4JpruRBasSKY39Ws35HxjGTdYmCDa6KTbjhVf8WckITSqsPh7jSsYNcCRr/XIj1PdrPnLE8Fw9Ow7UYy0";
const ALICE_MAY_APPROVE_OWN: &str = "users.alice.scopes = ['approve_own']\n";
const PROMPT: &str = "To approve exec \"sh\", type the password of alice: ";

/// A daemon that holds every command, on a host where Alice, Bob and root have the password [`PASSWORD`].
struct Laptop {
    daemon: Daemon,
    _policy: McpKit,
    dir: TempDir,
}

impl Laptop {
    fn start(config: &str) -> Self {
        let (dir, policy) = (scratch_dir(), McpKit::create());
        let users = [("root", 0), ("alice", ALICE), ("bob", BOB)];
        let passwd = users.map(|(name, uid)| format!("{name}:x:{uid}:{uid}::/:/bin/sh\n"));
        fs::write(dir.path().join("passwd"), passwd.concat()).unwrap();
        let shadow = users.map(|(name, _)| format!("{name}:{HASH}:1::::::\n"));
        fs::write(dir.path().join("shadow"), shadow.concat()).unwrap();
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let mount =
            "mount --make-rslave / && mount --bind passwd /etc/passwd && mount --bind shadow /etc/shadow";
        assert!(Process::new("sh").args(["-c", mount]).current_dir(&dir).status().unwrap().success());
        // The systemd unit sets this too, so the password helper must work without its setgid bit.
        rustix::thread::set_no_new_privs(true).unwrap();

        let mut daemon = Daemon::stopped();
        daemon.set_variable("SANDBOXD_LOG", "trace");
        daemon.configure(&[&policy_config(&policy, ASK_FOR_COMMANDS), config].concat());
        daemon.restart();
        Self { daemon, _policy: policy, dir }
    }

    /// Creates a Run as `uid`, and returns it with the id of the approval for `echo held`.
    async fn hold(&self, uid: u32) -> (TestRun, String) {
        let run = self.daemon.client_as(uid).create(Default::default()).await.unwrap();
        let id = assert_needs_approval(run.try_exec(shell("echo held")).await);
        (run, id)
    }

    /// Returns a copy of the CLI that Alice can run, since the build folder may be closed to her.
    fn cli_for_alice(&self) -> PathBuf {
        let path = self.dir.path().join("sandboxd");
        if !path.exists() {
            // Another process makes the copy, so that no child of this one inherits it open for writing.
            assert!(Process::new("install").arg(sandboxd()).arg(&path).status().unwrap().success());
        }
        path
    }

    /// Returns a command that runs `sandboxd approvals approve` as Alice, in a new session.
    fn approve_command(&self, setsid_flags: &[&str], socket: &Path, id: &str) -> Process {
        let mut command = Process::new("setsid");
        command.args(setsid_flags).arg(self.cli_for_alice()).args(["approvals", "approve", id]);
        command.env("SANDBOXD_ADDRESS", socket).current_dir("/").uid(ALICE).gid(SOCKET_GID);
        command
    }

    fn approve_on_terminal(&self, socket: &Path, id: &str) -> OnTerminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = openpt(flags).unwrap();
        unlockpt(&terminal).unwrap();
        let side = || Stdio::from(ioctl_tiocgptpeer(&terminal, flags).unwrap());
        let mut command = self.approve_command(&["--ctty"], socket, id);
        // Stdout is discarded, because the user must see the request even if stdout is redirected.
        let child = command.stdin(side()).stdout(Stdio::null()).stderr(side()).spawn().unwrap();
        OnTerminal { child, terminal: terminal.into() }
    }

    /// Returns the `password_check` of each of the audit log's records about an approval.
    async fn password_checks(&self) -> Vec<String> {
        let records = self.daemon.client().audit_records("approval").await;
        records
            .iter()
            .filter_map(|record| Some(record["detail"]["password_check"].as_str()?.into()))
            .collect()
    }
}

/// A CLI process, and the user's side of its terminal.
struct OnTerminal {
    child: Child,
    terminal: File,
}

impl OnTerminal {
    fn read_until_prompt(&mut self) -> String {
        let (mut shown, mut byte) = (Vec::new(), [0]);
        while !shown.ends_with(PROMPT.as_bytes()) {
            assert!(self.terminal.read_exact(&mut byte).is_ok(), "{}", String::from_utf8_lossy(&shown));
            shown.extend(byte);
        }
        String::from_utf8(shown).unwrap()
    }

    /// Types `keys`, and returns the exit status and the rest of the output. Asserts that the echo is on.
    fn finish(mut self, keys: &str) -> (i32, String) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        let mut shown = Vec::new();
        // The read fails with EIO once the child's side of the terminal is closed.
        let _ = self.terminal.read_to_end(&mut shown);
        assert!(tcgetattr(&self.terminal).unwrap().local_modes.contains(LocalModes::ECHO));
        (self.child.wait().unwrap().code().unwrap(), String::from_utf8(shown).unwrap())
    }
}

async fn approve(client: &Client, id: &str, password: &str) -> Result<Approval, Status> {
    let request = DecideApprovalRequest {
        approval_id: id.into(),
        state: ApprovalState::Approved.into(),
        password: password.to_owned().into(),
        ..Default::default()
    };
    Ok(client.approvals().decide_approval(request).await?.into_inner().approval.unwrap())
}

#[track_caller]
fn assert_may_not_approve(outcome: Result<Approval, Status>) -> Status {
    assert_refused(outcome, Code::PermissionDenied, "MAY_NOT_APPROVE")
}

#[tokio::test]
async fn a_user_sees_their_own_request_and_approves_it_by_typing_their_password() {
    let laptop = Laptop::start(ALICE_MAY_APPROVE_OWN);
    let ((run, id), socket) = (laptop.hold(ALICE).await, laptop.daemon.path("socket"));
    let held = run.try_exec(shell("echo held")).await.err().unwrap();
    assert!(held.message().contains(&format!("`sandboxd approvals approve {id}` in their own")), "{held}");

    let (status, text) = status_and_output(laptop.approve_command(&[], &socket, &id).output().unwrap());
    assert!(status == 1 && text.contains("run this command in a terminal"), "{text}");
    for (keys, expected) in [
        ("\n", "nothing was approved"),
        ("half\x03", "nothing was approved"),
        ("\x04", "nothing was approved"),
        ("a guess\n", "the password is wrong"),
    ] {
        let mut approving = laptop.approve_on_terminal(&socket, &id);
        approving.read_until_prompt();
        let (status, text) = approving.finish(keys);
        assert!(status == 1 && text.contains(expected) && !text.contains("guess"), "{keys:?}: {text}");
        assert_eq!(assert_needs_approval(run.try_exec(shell("echo held")).await), id);
    }

    let mut approving = laptop.approve_on_terminal(&socket, &id);
    assert!(approving.read_until_prompt().contains("echo held"));
    assert_eq!(approving.finish(&format!("{PASSWORD}\n")), (0, "\r\n".into()));
    assert_eq!(run.sh("echo held").await, "held");
    assert_eq!(laptop.password_checks().await, ["wrong", "correct"]);

    // The next approval needs the password again, but a denial needs none.
    let next = assert_needs_approval(run.try_exec(shell("echo held")).await);
    let refused = assert_may_not_approve(approve(&run.client, &next, "").await);
    assert_eq!(error_detail(&refused, "password_check"), "missing");
    decide(&run.client, &next, ApprovalState::Denied).await.unwrap();
    assert_refused(approve(&run.client, &next, PASSWORD).await, Code::FailedPrecondition, "APPROVAL_CLOSED");

    let mut search = Process::new("grep");
    search.args(["-rlF", "-e", PASSWORD, "-e", "a guess"]);
    let written = ["log", "state/audit", "state/sandboxd.db", "state/sandboxd.db-wal"];
    search.args(written.map(|name| laptop.daemon.path(name)));
    assert_eq!(status_and_output(search.output().unwrap()), (1, String::new()));
}

#[tokio::test]
async fn a_password_is_of_no_use_without_the_scope_or_to_root_or_to_a_remote_caller() {
    let authority = Authority::start();
    let laptop = Laptop::start(&format!(
        "admins = ['bob']\nusers.root.scopes = ['approve_own']\nusers.bob.scopes = ['approve']\n{}",
        authority.config()
    ));
    for (client, expected) in [
        (laptop.daemon.client_as(ALICE), "[users.1001]"),
        (laptop.daemon.client_as(BOB), "without the scope `approve_own`"),
        (laptop.daemon.client(), "as root"),
        (authority.client_for("acme", "alice", "approve_own"), "remotely"),
    ] {
        let run = client.create(Default::default()).await.unwrap();
        let id = assert_needs_approval(run.try_exec(shell("true")).await);
        let refused = assert_may_not_approve(approve(&client, &id, PASSWORD).await);
        assert!(refused.message().contains(expected), "{refused}");
        assert_may_not_approve(decide(&client, &id, ApprovalState::Denied).await);
        let found = client.approvals().get_approval(GetApprovalRequest { approval_id: id }).await.unwrap();
        assert!(!found.get_ref().needs_password);
    }
    assert!(laptop.password_checks().await.is_empty());
}

#[tokio::test]
async fn an_expired_request_is_reported_as_expired_with_or_without_a_password() {
    let laptop = Laptop::start(&format!("{ALICE_MAY_APPROVE_OWN}policy.approval_ttl = 1"));
    let (run, id) = laptop.hold(ALICE).await;
    eventually("it has expired", async || {
        let request = GetApprovalRequest { approval_id: id.clone() };
        !run.client.approvals().get_approval(request).await.unwrap().get_ref().needs_password
    })
    .await;
    for password in ["", PASSWORD] {
        let outcome = approve(&run.client, &id, password).await;
        let status = assert_refused(outcome, Code::FailedPrecondition, "APPROVAL_CLOSED");
        assert!(status.message().contains("expired already"), "{status}");
    }
    assert!(laptop.password_checks().await.is_empty());
}

#[tokio::test]
async fn the_scope_gives_no_right_over_another_users_request() {
    let laptop = Laptop::start(
        "users.alice = { tenant = 'acme', scopes = ['approve_own'] }\nusers.bob.tenant = 'acme'",
    );
    let (_run, id) = laptop.hold(BOB).await;
    let [alice, root] = [ALICE, 0].map(|uid| laptop.daemon.client_as(uid));
    assert_refused(approve(&alice, &id, PASSWORD).await, Code::NotFound, "APPROVAL_NOT_FOUND");
    assert_refused(approve(&root, &id, PASSWORD).await, Code::InvalidArgument, "INVALID_FIELD");
    assert_eq!(approve(&root, &id, "").await.unwrap().decider, "uid:0");
}

#[tokio::test]
async fn an_empty_locked_expired_or_missing_password_approves_nothing() {
    let mut laptop = Laptop::start(ALICE_MAY_APPROVE_OWN);
    let (_run, id) = laptop.hold(ALICE).await;
    let shadow = laptop.dir.path().join("shadow");
    for (entry, expected) in [
        ("alice::1::::::".into(), "wrong"),
        (format!("alice:!{HASH}:1::::::"), "wrong"),
        ("alice:*:1::::::".into(), "wrong"),
        // In turn: the password must be changed, it is too old, it is inactive, and the account has expired.
        (format!("alice:{HASH}:0::::::"), "expired"),
        (format!("alice:{HASH}:1::1::::"), "expired"),
        (format!("alice:{HASH}:1::1::1::"), "expired"),
        (format!("alice:{HASH}:1:::::1:"), "expired"),
        (format!("bob:{HASH}:1::::::"), "unavailable"),
    ] {
        fs::write(&shadow, format!("{entry}\n")).unwrap();
        let refused = assert_may_not_approve(approve(&laptop.daemon.client_as(ALICE), &id, PASSWORD).await);
        assert_eq!(error_detail(&refused, "password_check"), expected, "{entry}: {refused}");
        // A restart resets the count of failures.
        laptop.daemon.stop();
        laptop.daemon.restart();
    }

    // This password is too new to be changed, and will expire soon. Neither makes it invalid.
    let today = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86_400;
    fs::write(&shadow, format!("alice:{HASH}:{today}:5:6:7:::\n")).unwrap();
    let alice = laptop.daemon.client_as(ALICE);
    for malformed in [format!("{PASSWORD}\0more"), "a".repeat(513)] {
        assert_refused(approve(&alice, &id, &malformed).await, Code::InvalidArgument, "INVALID_FIELD");
    }
    assert_eq!(approve(&alice, &id, PASSWORD).await.unwrap().decider, format!("uid:{ALICE}"));
}

#[tokio::test]
async fn only_five_of_many_concurrent_wrong_passwords_are_checked_and_each_is_audited() {
    let laptop = Laptop::start(&format!("{ALICE_MAY_APPROVE_OWN}users.bob.scopes = ['approve_own']"));
    let (run, id) = laptop.hold(ALICE).await;
    // A correct password uses up no attempt.
    for number in 0..6 {
        let other = assert_needs_approval(run.try_exec(shell(&format!("echo {number}"))).await);
        approve(&run.client, &other, PASSWORD).await.unwrap();
    }
    let refusals = join_all((0..20).map(|_| approve(&run.client, &id, "wrong"))).await;
    let count = |code| refusals.iter().filter(|refusal| refusal.as_ref().unwrap_err().code() == code).count();
    assert_eq!([count(Code::PermissionDenied), count(Code::ResourceExhausted)], [5, 15]);
    assert_refused_at_bound(approve(&run.client, &id, PASSWORD).await, "RATE_LIMITED", 5);
    assert_eq!(laptop.password_checks().await, [&["correct"; 6][..], &["wrong"; 5]].concat());

    // Other users keep their attempts, and an admin can still decide.
    let (bobs_run, bobs_id) = laptop.hold(BOB).await;
    approve(&bobs_run.client, &bobs_id, PASSWORD).await.unwrap();
    approve(&laptop.daemon.client(), &id, "").await.unwrap();
}

#[tokio::test]
async fn the_cli_asks_for_no_password_if_the_socket_is_not_served_by_root() {
    let laptop = Laptop::start(ALICE_MAY_APPROVE_OWN);
    let (_run, id) = laptop.hold(ALICE).await;
    let (folder, real_socket) = (scratch_dir(), laptop.daemon.path("socket"));
    chown(&folder, Some(ALICE), None).unwrap();
    let socket = folder.path().join("socket");

    // Alice's own proxy passes everything on to the daemon, so only its uid gives it away.
    let (path, (listening, is_listening)) = (socket.clone(), std::sync::mpsc::channel());
    let proxy = std::thread::spawn(move || {
        let (uid, gid) = (Uid::from_raw(ALICE), rustix::fs::Gid::from_raw(SOCKET_GID));
        rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
        rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
        let listener = UnixListener::bind(&path).unwrap();
        listening.send(()).unwrap();
        // The loop ends with the first connection after the socket has been renamed.
        for client in listener.incoming().map(Result::unwrap).take_while(|_| path.exists()) {
            let daemon = UnixStream::connect(&real_socket).unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), daemon.try_clone().unwrap()), (daemon, client)]
            {
                std::thread::spawn(move || {
                    let _ = std::io::copy(&mut from, &mut to);
                    let _ = to.shutdown(std::net::Shutdown::Both);
                });
            }
        }
    });
    is_listening.recv().unwrap();
    let (status, text) = laptop.approve_on_terminal(&socket, &id).finish("");
    assert!(status == 1 && text.contains("served by uid 1001 and not by root"), "{text}");
    assert!(!text.contains(PROMPT), "{text}");

    let renamed = folder.path().join("renamed");
    fs::rename(&socket, &renamed).unwrap();
    // The connection is refused if the loop has already ended.
    let _ = UnixStream::connect(renamed);
    proxy.join().unwrap();
}
