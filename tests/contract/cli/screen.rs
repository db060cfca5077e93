//! Tests that the CLI filters escape sequences from a Run's output before they reach the user's terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use sandboxd_tests::mcp::McpKit;
use sandboxd_tests::{Daemon, eventually, isolate_network};

/// A `printf` format that sets the clipboard, clears the screen, prints red text, prints a C1 control both as
/// UTF-8 and as a raw byte, and conceals the text that follows.
const HOSTILE: &str = r"\033]52;c;aGk=\007\033[2J\033[31mred\033[0m\302\233\233\033[8m plain\n";
/// The bytes that `printf` prints for [`HOSTILE`].
const HOSTILE_BYTES: &[u8] = b"\x1b]52;c;aGk=\x07\x1b[2J\x1b[31mred\x1b[0m\xc2\x9b\x9b\x1b[8m plain\n";

/// Runs a command with its stdout, its stderr or both on a new terminal, and any other stream on a pipe.
/// Returns what the terminal received and what the pipe received.
pub(super) fn on_terminal(mut command: Command, [stdout, stderr]: [bool; 2]) -> (String, Vec<u8>) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = openpt(flags).unwrap();
    unlockpt(&terminal).unwrap();
    let stdio_for = |is_terminal| match is_terminal {
        true => ioctl_tiocgptpeer(&terminal, flags).unwrap().into(),
        false => Stdio::piped(),
    };
    let child =
        command.stdout(stdio_for(stdout)).stderr(stdio_for(stderr)).env("TERM", "xterm").spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // The read fails with EIO once the child's side of the terminal is closed.
    let _ = File::from(terminal).read_to_end(&mut shown);
    let output = child.wait_with_output().unwrap();
    (String::from_utf8_lossy(&shown).replace('\r', ""), [output.stdout, output.stderr].concat())
}

/// Returns a terminal's output without the sequences for red and for a reset. Asserts that the rest has no
/// control character except newlines.
#[track_caller]
fn visible_text(shown: &str) -> String {
    let text = shown.replace("\x1b[31m", "").replace("\x1b[0m", "");
    assert!(!text.contains(|character: char| character.is_control() && character != '\n'), "{shown:?}");
    text
}

#[tokio::test]
async fn each_stream_keeps_only_colours_on_a_terminal_and_every_byte_in_a_pipe() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let script = format!("printf '{HOSTILE}'; printf '{HOSTILE}' >&2");
    let commands: [&[&str]; _] =
        [&["run", "sh", "-c", &script], &["exec", &run.id, "sh", "-c", &script], &["logs", &run.id]];
    for arguments in commands {
        for streams in [[true, false], [false, true]] {
            let (shown, piped) = on_terminal(daemon.cli(arguments), streams);
            assert!(shown.contains("\x1b[31mred"), "{shown:?}");
            assert_eq!(
                (&visible_text(&shown)[..], &piped[..]),
                ("red plain\n", HOSTILE_BYTES),
                "{arguments:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_split_or_unfinished_sequence_does_not_hide_a_message_of_sandboxd() {
    isolate_network();
    let daemon = Daemon::start();
    let script = r"getent hosts example.com; printf '\033'; sleep 0.2; printf '[8m\033[31mlast\033]0;'";
    let (shown, _) =
        on_terminal(daemon.cli(&["run", "--allow=other.test", "sh", "-c", script]), [true, true]);
    assert!(visible_text(&shown).starts_with("lastsandboxd: denied example.com"), "{shown:?}");
    assert!(shown.split("sandboxd: ").next().unwrap().ends_with("\x1b[0m"), "{shown:?}");
}

#[tokio::test]
async fn json_has_no_c1_control_on_a_terminal_and_tty_passes_everything() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let (shown, _) =
        on_terminal(daemon.cli(&["exec", "--json", &run.id, "printf", r"a\302\2332J"]), [true, true]);
    assert!(visible_text(&shown).contains("a2J"), "{shown:?}");
    let (shown, _) = on_terminal(daemon.cli(&["exec", "-t", &run.id, "printf", r"\033[2J"]), [true, true]);
    assert_eq!(shown, "\x1b[2J");
}

#[tokio::test]
async fn an_mcp_servers_control_characters_do_not_reach_a_terminal() {
    let kit = McpKit::create();
    // JSON allows an unescaped C1 control. This server puts one in every answer, and logs an escape sequence.
    let server = r#"import json, sys
for line in sys.stdin:
    print("\x1b[2J", file=sys.stderr, flush=True)
    error = {"code": -1, "message": "a\x9b2J"}
    answer = {"jsonrpc": "2.0", "id": json.loads(line)["id"], "error": error}
    sys.stdout.buffer.write(json.dumps(answer, ensure_ascii=False).encode() + b"\n")
    sys.stdout.flush()"#;
    fs::write(kit.path("kit.py"), server).unwrap();
    let daemon = kit.daemon("");
    let (stdin, mut requests) = std::io::pipe().unwrap();
    writeln!(requests, r#"{{"jsonrpc":"2.0","id":1,"method":"initialize","params":{{}}}}"#).unwrap();
    let mut command = daemon.cli(&["mcp", "run", "kit"]);
    command.stdin(stdin);
    let client = std::thread::spawn(|| on_terminal(command, [true, true]));
    // A session ends soon after its stdin closes, so stdin stays open until the server has read the request.
    let log = || String::from_utf8(daemon.cli(&["mcp", "logs", "kit"]).output().unwrap().stdout).unwrap();
    eventually("the server has logged", async || log().contains("2J")).await;
    drop(requests);
    let (shown, _) = client.join().unwrap();
    assert!(visible_text(&shown).contains("a2J"), "{shown:?}");
}
