//! Tests of `sandboxd code`, `watch` and `rename`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use sandboxd_tests::{Daemon, scaled_secs, scratch_dir, tools_image};
use serde_json::Value;

use super::screen::on_terminal;
use super::{run_cli_ok, run_to_end};

const SHOW_PNG: &str = "display({'image/png': 'iVBORw0KGgo='}, raw=True)";

#[test]
fn code_keeps_its_variables_saves_results_and_cannot_control_the_terminal() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let run = run_cli_ok(&daemon, &["create", "--image", &tools_image()]);
    let timeout = format!("--timeout={}", scaled_secs(60).as_secs());
    let code = |arguments: &[&str]| {
        let mut command = daemon.cli(&[&["code", "run", &run], arguments].concat());
        command.current_dir(&host);
        command
    };
    fs::write(host.path().join("cell.py"), "\u{feff}x = 6 * 7\r\nprint('set')\r\nx\r\n").unwrap();
    assert_eq!(run_to_end(code(&[&timeout, "cell.py"])), (0, "set\n42".into(), String::new()));
    let (status, _, stderr) = run_to_end(code(&["-c", "x / 0"]));
    assert!(status == 1 && stderr.contains("ZeroDivisionError"), "{stderr}");

    assert!(run_to_end(code(&["-c", SHOW_PNG])).2.contains("image/png, which --save"));
    fs::write(host.path().join("result-1.png"), "mine").unwrap();
    assert_eq!(run_to_end(code(&["--save=.", "-c", SHOW_PNG])).2, "sandboxd: saved ./result-2.png");
    let files = ["result-1.png", "result-2.png"].map(|name| fs::read(host.path().join(name)).unwrap());
    assert_eq!(files, [&b"mine"[..], b"\x89PNG\r\n\x1a\n"]);
    let lines = run_to_end(code(&["--json", "-c", SHOW_PNG])).1;
    let first: Value = serde_json::from_str(lines.lines().next().unwrap()).unwrap();
    assert_eq!(first["formats_base64"]["image/png"], "iVBORw0KGgo=");

    let clears = r"s = '\033[2Jshown'; print(s); display({'text/plain': s}, raw=True); raise OSError(s)";
    let (shown, _) = on_terminal(code(&["-c", clears]), [true, true]);
    assert!(shown.starts_with("shown\nshown\n") && !shown.contains("\x1b[2J"), "{shown:?}");

    assert_eq!(run_to_end(code(&["--timeout=1", "-c", "import time; time.sleep(3000)"])).0, 124);
    assert_eq!(run_to_end(code(&["--context=missing", "-c", "1"])).0, 125);
    let context = run_cli_ok(&daemon, &["code", "ls", "-q", &run]);
    run_cli_ok(&daemon, &["code", "rm", &run, &context]);
    assert_eq!(run_cli_ok(&daemon, &["code", "ls", "-q", &run]), "");
}

#[test]
fn watch_prints_one_line_for_each_change_until_the_folder_is_gone() {
    let daemon = Daemon::start();
    let run = run_cli_ok(&daemon, &["create"]);
    run_cli_ok(&daemon, &["exec", &run, "mkdir", "-p", "folder/old"]);
    let mut watch = daemon.cli(&["watch", &run, "folder"]);
    let mut watch = watch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notices = BufReader::new(watch.stderr.take().unwrap()).lines();
    assert_eq!(notices.next().unwrap().unwrap(), "sandboxd: watching folder");

    run_cli_ok(&daemon, &["rename", &run, "folder/old", "folder/two\nlines"]);
    run_cli_ok(&daemon, &["rename", &run, "folder", "moved"]);
    let output = watch.wait_with_output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8_lossy(&output.stdout), "renamed old\ncreated two\\nlines\n");
}
