//! Tests of shell completion, through the script that `sandboxd completions bash` prints.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use sandboxd_tests::images::ImageWorkspace;
use sandboxd_tests::{Daemon, sandboxd, scratch_dir};

use super::{run_cli_ok, run_to_end};

/// Calls the completion function as Bash does for a Tab after `sandboxd TYPED`, and returns its candidates.
fn complete_at(socket: &Path, typed: &str) -> Vec<String> {
    let script = r#"PATH=$1:$PATH COMP_LINE="sandboxd $2"; COMP_POINT=${#COMP_LINE}
        compopt() { :; }
        source <(sandboxd completions bash)
        _sandboxd sandboxd "${COMP_LINE##*[ :=]}"
        printf '%s\n' "${COMPREPLY[@]}""#;
    let mut command = Command::new("bash");
    command.args(["-c", script, "bash"]).arg(sandboxd().parent().unwrap()).arg(typed);
    command.env("SANDBOXD_ADDRESS", socket);
    let (status, stdout, stderr) = run_to_end(command);
    assert_eq!((status, &stderr[..]), (0, ""));
    stdout.lines().map(String::from).collect()
}

pub(super) fn complete(daemon: &Daemon, typed: &str) -> Vec<String> {
    complete_at(&daemon.path("socket"), typed)
}

#[test]
fn completion_offers_runs_images_and_snapshots() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let run = run_cli_ok(&daemon, &["create", "--disk=32M"]);
    run_cli_ok(&daemon, &["snapshot", "create", &run, "saved"]);
    workspace.import(&daemon, "kit:13", "shell()");
    for (typed, expected) in [
        ("exec -it ", &run[..]),
        ("rm -f ", &run),
        ("stats ", &run),
        ("snapshot create ", &run),
        (&format!("cp {}", &run[..run.len() - 1]), &format!("{run}:")),
        ("run -v .:/a --snapshot ", "saved"),
        ("snapshot rm s", "saved"),
        ("run --image ki", "kit:13"),
        ("create --image=kit:", "13"),
        ("run --image h", "host"),
        ("image rm ", "kit:13"),
        ("vers", "version"),
        ("stat", "stats"),
        ("run --env-f", "--env-file"),
    ] {
        assert_eq!(complete(&daemon, typed), [expected], "{typed}");
    }
}

#[test]
fn completion_ends_quietly_if_the_daemon_is_absent_or_never_answers() {
    let dir = scratch_dir();
    let _silent = UnixListener::bind(dir.path().join("silent")).unwrap();
    for socket in ["absent", "silent"] {
        assert_eq!(complete_at(&dir.path().join(socket), "run --image "), ["host"]);
    }
}
