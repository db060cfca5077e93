//! Tests of hosts that differ from the usual one: a container without loop nodes, a kernel whose version says
//! nothing about its features, and a host with udev. Each is imitated by a wrapper around the daemon.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use sandboxd_tests::images::ImageWorkspace;
use sandboxd_tests::*;

/// A script that replaces /dev with a tmpfs that has no loop nodes, and then executes its arguments.
const WITHOUT_LOOP_NODES: &str = r#"
    mkdir -p dev && mount -t tmpfs -o mode=755 none dev
    for name in null zero full random urandom tty ptmx fd kvm net userfaultfd; do
        if test -e /dev/$name; then cp -a /dev/$name dev; fi
    done
    mkdir dev/pts dev/shm && mount --bind /dev/pts dev/pts
    mount --no-mtab --move dev /dev
    exec "$@""#;

const FAKE_LANDLOCK: &str = include_str!("fake_landlock.py");

/// Returns a wrapper that runs `script` in a new mount namespace.
fn in_mount_namespace(script: &str) -> [&str; 6] {
    ["unshare", "--mount", "sh", "-ec", script, "sh"]
}

fn start_through(wrapper: &[&str]) -> Daemon {
    let mut daemon = Daemon::stopped();
    daemon.configure("");
    daemon.set_wrapper(wrapper);
    daemon.restart();
    daemon
}

/// Runs `doctor` through `wrapper`, and returns its exit status and its report.
fn doctor_through(wrapper: &[&str]) -> (i32, String) {
    let dir = scratch_dir();
    fs::write(dir.path().join("config"), complete_config("")).unwrap();
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(sandboxd()).args(["doctor", "--config=config", "--state-dir=state"]);
    let output = command.current_dir(&dir).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn runs_and_images_work_in_a_container_without_loop_nodes() {
    let daemon = start_through(&in_mount_namespace(WITHOUT_LOOP_NODES));
    let dev = format!("/proc/{}/root/dev", daemon.pid());
    assert!(!Path::new(&dev).join("loop-control").exists());

    // Importing an image needs a loop device with either backend.
    ImageWorkspace::create().import(&daemon, "small", "shell()");
    let request = CreateRunRequest { image: "small".into(), ..Default::default() };
    let runs = [daemon.client().create(request).await.unwrap(), daemon.run().await];
    for run in runs {
        assert_eq!(run.sh("echo kept >file; read line <file; echo $line").await, "kept");
    }
    let nodes = fs::read_dir(dev).unwrap().map(|entry| entry.unwrap().metadata().unwrap());
    let modes =
        Vec::from_iter(nodes.filter(|node| node.file_type().is_block_device()).map(|node| node.mode()));
    assert!(!modes.is_empty() && modes.iter().all(|mode| mode & 0o777 == 0o600), "{modes:?}");
}

#[test]
fn doctor_passes_without_loop_nodes_unless_it_cannot_make_them() {
    let (status, report) = doctor_through(&in_mount_namespace(WITHOUT_LOOP_NODES));
    assert!(status == 0 && report.contains("a jail was built"), "{report}");

    let read_only = WITHOUT_LOOP_NODES.replace("exec ", "mount -o remount,bind,ro /dev; exec ");
    let (status, report) = doctor_through(&in_mount_namespace(&read_only));
    assert!(status == 1 && report.contains("FAIL  loop devices"), "{report}");
    assert!(report.contains("missing node /dev/loop-control") && report.contains("--privileged"), "{report}");
}

#[tokio::test]
async fn a_kernel_with_an_old_version_and_every_feature_is_accepted() {
    let wrapper = ["setarch", std::env::consts::ARCH, "--uname-2.6"];
    let (status, report) = doctor_through(&wrapper);
    assert!(status == 0 && report.contains("ok    kernel           2.6."), "{report}");
    assert!(report.contains("a jail was built"), "{report}");

    let daemon = start_through(&wrapper);
    assert_eq!(daemon.run().await.sh("echo works").await, "works");
}

#[test]
fn doctor_names_the_feature_that_a_new_kernel_lacks() {
    for (kernel, advice) in [
        ("missing", "CONFIG_SECURITY_LANDLOCK"),
        ("off", "Landlock is turned off"),
        ("abi-1", "Landlock has ABI 1"),
    ] {
        let (status, report) = doctor_through(&["python3", "-c", FAKE_LANDLOCK, kernel]);
        let line = report.lines().find(|line| line.starts_with("FAIL  kernel")).unwrap_or_default();
        assert!(status == 1 && line.contains(advice), "{report}");
        assert!(report.contains("FAIL  trial Run"), "{report}");
    }
}

#[test]
fn a_landlock_that_lacks_a_scope_of_its_abi_is_used_and_reported_as_an_older_one() {
    let (status, report) = doctor_through(&["python3", "-c", FAKE_LANDLOCK, "no-signal-scope"]);
    let abi = report.lines().find_map(|line| line.strip_prefix("ok    Landlock         ABI "));
    assert!(status == 0 && abi.is_some_and(|abi| (2..=5).contains(&abi.parse().unwrap_or(0))), "{report}");
}

#[test]
fn the_daemon_does_not_start_if_it_cannot_install_its_udev_rules() {
    let with_read_only_udev_folder = r#"
        mkdir -p run && mount -t tmpfs -o mode=755 none run
        mkdir run/udev && mount -t tmpfs -o ro none run/udev
        mount --no-mtab --move run /run
        exec "$@""#;
    let (status, report) = doctor_through(&in_mount_namespace(with_read_only_udev_folder));
    assert!(status != 0 && report.contains("write /run/udev/rules.d/59-sandboxd.rules"), "{report}");
}

/// `tests/host/run-udev-test` checks the effect of these rules on a real udev.
#[tokio::test]
async fn the_daemon_installs_udev_rules_that_match_its_loop_devices() {
    // The uid leases in /run/sandboxd must stay shared with the other daemons on this machine.
    let with_empty_udev_folder = r#"
        mkdir -p run /run/sandboxd && mount -t tmpfs -o mode=755 none run
        mkdir run/udev run/sandboxd && mount --bind /run/sandboxd run/sandboxd
        mount --no-mtab --move run /run
        exec "$@""#;
    let daemon = start_through(&in_mount_namespace(with_empty_udev_folder));
    let path = format!("/proc/{}/root/run/udev/rules.d/59-sandboxd.rules", daemon.pid());
    let rules = fs::read_to_string(path).unwrap();

    // A microVM's disk is on no loop device.
    let request = CreateRunRequest { backend: Backend::Jail.into(), ..Default::default() };
    let run = daemon.client().create(request).await.unwrap();
    let is_the_runs = |device: &std::path::PathBuf| {
        fs::read_to_string(device.join("loop/backing_file")).is_ok_and(|file| file.contains(&run.id))
    };
    let device = fs::read_dir("/sys/block").unwrap().map(|entry| entry.unwrap().path()).find(is_the_runs);
    let limit = fs::read_to_string(device.unwrap().join("loop/sizelimit")).unwrap();
    assert!(rules.contains(&format!("ATTR{{loop/sizelimit}}==\"{}\"", limit.trim_end())), "{limit}{rules}");
}
