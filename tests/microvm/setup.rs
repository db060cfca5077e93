//! Tests that a host that cannot run microVMs says why, and does not fall back to a jail.

use std::fs;
use std::process::Command;

use sandboxd_tests::{complete_config, guest_dir, sandboxd, scratch_dir};
use tempfile::TempDir;

/// Runs `true` in a microVM of a private daemon, and returns the exit status and stderr. The shell script
/// `prepare` runs first, in that daemon's own mount namespace, with the path of the `sandboxd` binary as
/// `$1`.
pub fn run_in_private_daemon(dir: &TempDir, config: &str, prepare: &str) -> (i32, String) {
    let config = format!("state_dir = '{}/state'\n{config}", dir.path().display());
    fs::write(dir.path().join("config"), complete_config(&config)).unwrap();
    let hide_other_daemon =
        "s=/run/sandboxd/sandboxd.sock; if test -e $s; then mount --bind /dev/null $s; fi";
    let script =
        format!("{hide_other_daemon}\n{prepare}\nexec \"$1\" run --config=config --backend=microvm true");
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", &script, "sh"]).arg(sandboxd());
    let output = command.env_remove("SANDBOXD_ADDRESS").current_dir(dir).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn each_thing_that_is_missing_or_unusable_is_named() {
    let dir = scratch_dir();
    let here = dir.path().display();
    let old_firecracker = "mkdir old; printf '#!/bin/sh\\necho Firecracker v1.9.0' >old/firecracker
                           chmod +x old/firecracker; touch old/jailer";
    let kernel = guest_dir().join("vmlinux");
    let cases = [
        ("", "mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3".to_owned(), "this host has no KVM"),
        ("", "mount --bind /dev/null /dev/kvm".into(), "not the KVM device"),
        (&format!("firecracker = '{here}/old/firecracker'"), old_firecracker.into(), "1.16 or later"),
        (&format!("kernel = '{here}/none'"), String::new(), "none cannot be opened"),
        (&format!("kernel = '{here}/text'"), "echo text >text".into(), "Firecracker refused"),
        (
            &format!("kernel = '{here}/open'"),
            format!("install -m 666 {} open", kernel.display()),
            "must belong to root",
        ),
        // A kernel that waits for its root device simulates a KVM that can be opened but runs nothing.
        (
            "boot_timeout = 2\nkernel_args = 'rdinit=/none rootdelay=600'",
            String::new(),
            "did not answer within",
        ),
        // An empty initramfs lacks the kernel modules for the guest's drives and vsock.
        (&format!("initramfs = '{here}/empty'"), "touch empty".into(), "Kernel panic"),
    ];
    for (config, prepare, expected) in cases {
        let config = format!("[microvm]\ntemplate_dir = '{here}/templates'\n{config}");
        let (status, stderr) = run_in_private_daemon(&dir, &config, &prepare);
        assert!(
            status == 125 && stderr.contains("--backend") && stderr.contains(expected),
            "{expected}: {stderr}"
        );
        for left in ["state/private", "templates"] {
            assert_eq!(
                fs::read_dir(dir.path().join(left)).into_iter().flatten().count(),
                0,
                "{expected}: {left}"
            );
        }
    }
}
