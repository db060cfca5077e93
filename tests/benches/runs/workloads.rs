//! Measures ordinary work in /workspace, compared with the same work under a [`Peer`] and under gVisor. Each
//! script times itself, so the start of the sandbox is not counted.

use std::fs;
use std::process::Command;
use std::time::Duration;

use sandboxd_tests::*;

use crate::baselines::{Bundle, bare};
use crate::report::Target::AtMost;
use crate::report::{Times, show, show_target};

const ROUNDS: usize = 9;

#[derive(Clone, Copy)]
enum Peer {
    Unconfined,
    /// This is the peer for work on files, because a Run's files are on an overlay too.
    RuncOnOverlay,
}

pub async fn measure() {
    let daemon = crate::daemon("");
    let compile = "for file in *.c; do gcc -O2 -c $file; done";
    let compile = format!("tar xof input; {}", timed(compile));
    compare(&daemon, "compile 20 C files", sources(), &compile, Peer::Unconfined).await;
    compare(
        &daemon,
        "unpack 10,000 files of 1 KiB",
        small_files(),
        &timed("tar xof input"),
        Peer::RuncOnOverlay,
    )
    .await;
}

async fn compare(daemon: &Daemon, work: &str, input: Vec<u8>, script: &str, peer: Peer) {
    let [mut inside, mut outside, mut gvisor] = Default::default();
    // The folders are kept until the end, because ext4 is slow to create files just after others were
    // deleted.
    let (mut folders, mut bundles) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let run = daemon.run().await;
        run.write("input", input.clone()).await.unwrap();
        push_nanos(&mut inside, &run.sh(script).await);
        run.destroy().await.unwrap();
        daemon.assert_no_leftovers();

        let [plain, sandboxed] = [(); 2].map(|()| scratch_dir());
        for folder in [&plain, &sandboxed] {
            fs::write(folder.path().join("input"), &input).unwrap();
        }
        let command = match peer {
            Peer::Unconfined => {
                let mut command = bare(&["sh", "-c", script]);
                command.current_dir(&plain).env_clear().env("PATH", "/usr/bin").env("LANG", "C.UTF-8");
                command
            }
            Peer::RuncOnOverlay => {
                let bundle = Bundle::new(&["sh", "-c", script], Some(plain.path())).with_overlay();
                let command = bundle.runc();
                bundles.push(bundle);
                command
            }
        };
        push_nanos(&mut outside, &stdout_of(command));
        push_nanos(
            &mut gvisor,
            &stdout_of(Bundle::new(&["sh", "-c", script], Some(sandboxed.path())).gvisor()),
        );
        folders.extend([plain, sandboxed]);
        // Without this sync, the next round would be timed while these files are being written back.
        rustix::fs::sync();
    }
    show(work, &inside);
    show(if matches!(peer, Peer::Unconfined) { "outside" } else { "under runc, on an overlay" }, &outside);
    show_target("ratio", inside.median() / outside.median(), AtMost(1.1));
    show("under gVisor", &gvisor);
    show_target("ratio", inside.median() / gvisor.median(), AtMost(1.0));
}

/// Wraps shell code so that it prints its duration in nanoseconds.
fn timed(work: &str) -> String {
    format!("set -e; began=$(date +%s%N); {work}; echo $(($(date +%s%N) - began))")
}

fn push_nanos(times: &mut Times, nanoseconds: &str) {
    times.push(Duration::from_nanos(nanoseconds.trim().parse().unwrap()));
}

fn stdout_of(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn sources() -> Vec<u8> {
    let headers = ["math", "stdio", "stdlib", "string"].map(|name| format!("#include <{name}.h>\n")).concat();
    let function = |number| {
        format!(
            "double f{number}(const char *text) {{ double sum = 0; \
             for (size_t i = 0; i < strlen(text); i++) {{ sum += sqrt(text[i] + {number}); if (sum > atof(text)) printf(\"%f\", sum); }} \
             return sum; }}\n"
        )
    };
    let source = headers + &String::from_iter((0..10).map(function));
    archive((0..20).map(|number| format!("{number}.c")), source.as_bytes())
}

fn small_files() -> Vec<u8> {
    archive((0..10_000).map(|number| format!("{}/{number}", number / 100)), &[b'x'; 1024])
}

fn archive(names: impl Iterator<Item = String>, content: &[u8]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for name in names {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(1_700_000_000);
        builder.append_data(&mut header, name, content).unwrap();
    }
    builder.into_inner().unwrap()
}
