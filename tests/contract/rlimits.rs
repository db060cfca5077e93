//! Tests what a Run gets when its daemon was started with unusual resource limits.

use std::fs;
use std::process::Output;

use sandboxd_tests::*;

/// Puts the file `pattern` in place of `kernel.core_pattern`, and starts a process that cannot raise its hard
/// limits.
const SET_UP: &str = r#"
mount --bind pattern /proc/sys/kernel/core_pattern
exec setpriv --bounding-set=-sys_resource prlimit "$@"
"#;

/// Runs `script` in a Run whose private daemon has `limits`, which are flags of `prlimit`.
fn run_under(limits: &[&str], core_pattern: &str, script: &str) -> Output {
    let dir = scratch_dir();
    let config = complete_config(&format!("state_dir = '{}/state'", dir.path().display()));
    fs::write(dir.path().join("config"), config).unwrap();
    fs::write(dir.path().join("pattern"), core_pattern).unwrap();
    let mut command = without_daemon("sh");
    command.args(["-ec", SET_UP, "sh"]).args(limits).arg(sandboxd());
    command.args(["run", "--config=config", "--backend", &backend(), "sh", "-c", script]);
    command.current_dir(&dir).output().unwrap()
}

#[test]
fn a_run_does_not_inherit_the_daemons_soft_limits_on_time_memory_and_file_size() {
    let limits = ["--cpu=9000:", "--as=900000000000:", "--data=900000000000:", "--fsize=900000000000:"];
    let output = run_under(&limits, "core", "ulimit -t; ulimit -v; ulimit -d; ulimit -f");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "unlimited\n".repeat(4), "{output:?}");
}

#[test]
fn a_core_limit_that_is_stuck_at_zero_is_refused_if_the_host_pipes_dumps() {
    let to_file = run_under(&["--core=0:0"], "core", "true");
    assert!(to_file.status.success(), "{to_file:?}");
    let piped = run_under(&["--core=0:0"], "|/usr/bin/collect-dump %p", "true");
    assert_eq!(piped.status.code(), Some(125), "{piped:?}");
    assert!(String::from_utf8_lossy(&piped.stderr).contains("core dumps"), "{piped:?}");
}
