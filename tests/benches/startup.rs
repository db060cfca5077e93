//! What a fresh Run and a call cost, each beside its peers. All are timed in turn in every round, so that
//! the machine's moods hit them alike. Only the ratios mean anything on another machine.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{self, Stdio};
use std::time::{Duration, Instant};

use sandboxd_tests::*;
use serde_json::json;

const WARM_UP_ROUNDS: usize = 10;
const ROUNDS: usize = 200;
/// Lets what one subject left to the kernel finish before the next is timed.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    FreshRun,
    Runc,
    Bubblewrap,
    Call,
    BareSpawn,
}

const SUBJECTS: [(Subject, &str); 5] = [
    (Subject::FreshRun, "sandboxd: create, /bin/true, destroy"),
    (Subject::Runc, "runc run"),
    (Subject::Bubblewrap, "bwrap --unshare-all"),
    (Subject::Call, "sandboxd: /bin/true in a live Run"),
    (Subject::BareSpawn, "bare spawn"),
];

/// (what is compared, subject, peer, the target for their ratio)
const RATIOS: [(&str, Subject, Subject, Option<f64>); 3] = [
    ("fresh Run / runc", Subject::FreshRun, Subject::Runc, Some(0.5)),
    ("fresh Run / bubblewrap", Subject::FreshRun, Subject::Bubblewrap, None),
    ("call / bare spawn", Subject::Call, Subject::BareSpawn, Some(4.0)),
];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (daemon, bundle) = (Daemon::start(), scratch_dir());
    write_runc_bundle(bundle.path());
    let (client, live) = (daemon.client(), daemon.run().await);

    let mut samples = SUBJECTS.map(|_| Vec::new());
    for round in 0..WARM_UP_ROUNDS + ROUNDS {
        for ((subject, _), samples) in SUBJECTS.iter().zip(&mut samples) {
            std::thread::sleep(PAUSE);
            let began = Instant::now();
            match subject {
                Subject::FreshRun => {
                    let run = client.create(Default::default()).await.unwrap();
                    run.exec(argv(&["/bin/true"])).await.success();
                    run.destroy().await.unwrap();
                }
                Subject::Runc => spawn(
                    bundle.path(),
                    &["runc", "--root=state", "run", &format!("bench-{}", process::id())],
                ),
                Subject::Bubblewrap => {
                    let flags = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev /bin/true";
                    spawn(bundle.path(), &flags.split(' ').collect::<Vec<_>>());
                }
                Subject::Call => drop(live.exec(argv(&["/bin/true"])).await.success()),
                Subject::BareSpawn => spawn(bundle.path(), &["/bin/true"]),
            }
            samples.extend((round >= WARM_UP_ROUNDS).then(|| began.elapsed()));
        }
    }

    samples.iter_mut().for_each(|samples| samples.sort());
    let millis = |subject: Subject, percentile: usize| {
        samples[subject as usize][ROUNDS * percentile / 100].as_secs_f64() * 1e3
    };
    println!("{ROUNDS} interleaved rounds{:>25} {:>9}", "median", "p90");
    for (subject, name) in SUBJECTS {
        println!("{name:38}{:6.2} ms {:6.2} ms", millis(subject, 50), millis(subject, 90));
    }
    println!();
    for (name, subject, peer, target) in RATIOS {
        let ratio = millis(subject, 50) / millis(peer, 50);
        let verdict = target
            .map(|target| format!("target {target}: {}", if ratio <= target { "met" } else { "MISSED" }));
        println!("{name:38}{ratio:6.2}    {}", verdict.unwrap_or_default());
    }
}

fn spawn(dir: &Path, argv: &[&str]) {
    // Cargo's library path would slow the loader of every peer, but not that of a call.
    let mut command = process::Command::new(argv[0]);
    let status =
        command.args(&argv[1..]).env_remove("LD_LIBRARY_PATH").current_dir(dir).stdin(Stdio::null()).status();
    assert!(status.is_ok_and(|status| status.success()), "{} failed", argv[0]);
}

/// runc's own default configuration, with the host's /usr as in the `host` image.
fn write_runc_bundle(dir: &Path) {
    fs::create_dir_all(dir.join("rootfs/usr")).unwrap();
    for name in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), dir.join("rootfs").join(name)).unwrap();
    }
    spawn(dir, &["runc", "spec"]);
    let mut config: serde_json::Value =
        serde_json::from_slice(&fs::read(dir.join("config.json")).unwrap()).unwrap();
    config["process"]["terminal"] = json!(false);
    config["process"]["args"] = json!(["/bin/true"]);
    let usr = json!({"destination": "/usr", "type": "bind", "source": "/usr", "options": ["rbind", "ro"]});
    config["mounts"].as_array_mut().unwrap().push(usr);
    fs::write(dir.join("config.json"), config.to_string()).unwrap();
}
