//! Tests that a Run's core dumps never reach a program on the host, where they would be outside its caps.

use std::fs;
use std::process::Command;

use sandboxd_tests::*;

/// Runs a command with a core limit that is stuck at 0. In its mount namespace, the file `pattern` stands in
/// for the host's `kernel.core_pattern`, and no daemon's socket is visible.
const WITH_STUCK_LIMIT: &str = r#"
mount --bind pattern /proc/sys/kernel/core_pattern
socket=/run/sandboxd/sandboxd.sock
if test -e $socket; then mount --bind /dev/null $socket; fi
exec prlimit --core=0:0 setpriv --bounding-set=-sys_resource "$@"
"#;

#[test]
fn a_core_limit_that_is_stuck_at_zero_is_refused_if_the_host_pipes_dumps() {
    let dir = scratch_dir();
    let config = complete_config(&format!("state_dir = '{}/state'", dir.path().display()));
    fs::write(dir.path().join("config"), config).unwrap();
    let run_with_pattern = |pattern: &str| {
        fs::write(dir.path().join("pattern"), pattern).unwrap();
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", WITH_STUCK_LIMIT, "sh"]).arg(sandboxd());
        command.args(["run", "--config=config", "--backend", &backend(), "true"]);
        command.env_remove("SANDBOXD_ADDRESS").current_dir(&dir).output().unwrap()
    };
    let to_file = run_with_pattern("core\n");
    assert!(to_file.status.success(), "{to_file:?}");
    let piped = run_with_pattern("|/usr/bin/collect-dump %p\n");
    assert_eq!(piped.status.code(), Some(125), "{piped:?}");
    assert!(String::from_utf8_lossy(&piped.stderr).contains("core dumps"), "{piped:?}");
}
