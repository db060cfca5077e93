//! Tests of when a build step is reused, and when it must not be.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use super::*;

/// A step whose result differs each time that it is executed.
const STAMP: &str = "RUN cat /proc/sys/kernel/random/uuid >/stamp";

/// Returns the lines of the steps that a successful build took from the cache.
fn cached_lines(built: &Built) -> Vec<i32> {
    built.success();
    built.steps.iter().filter(|step| step.cached).map(|step| step.line).collect()
}

#[tokio::test]
async fn a_step_is_reused_until_something_that_it_sees_changes() {
    let mut daemon = daemon_with_base("").await;
    let build = |label: &str, argument: &str, content: &str| {
        Build::new(format!("FROM shell\nLABEL a={label}\nWORKDIR /app\nCOPY a ./\nARG b={argument}\n{STAMP}"))
            .file("a", content)
    };
    let first = build("1", "1", "1").run(&daemon.client()).await;
    assert_eq!(cached_lines(&first), [0; 0]);
    daemon.stop();
    daemon.restart();
    let client = daemon.client();
    let again = build("1", "1", "1").file("not-copied", "").run(&client).await;
    assert_eq!((cached_lines(&again), again.success().digest), (vec![3, 4, 6], first.success().digest));

    let relabeled = build("2", "1", "1").run(&client).await;
    assert!(cached_lines(&relabeled) == [3, 4, 6] && relabeled.success().digest != first.success().digest);
    assert_eq!(cached_lines(&build("1", "2", "1").run(&client).await), [3, 4]);
    assert_eq!(cached_lines(&build("1", "1", "2").run(&client).await), [3]);
    Build::new("FROM shell\nCOPY a /").file("a", "").name("shell").run(&client).await.success();
    assert_eq!(cached_lines(&build("1", "1", "1").run(&client).await), [0; 0]);
}

#[test]
fn the_mode_of_a_copied_file_counts_and_its_time_does_not() {
    let (daemon, context) = (Daemon::start(), scratch_dir());
    fs::write(context.path().join("Dockerfile"), "FROM scratch\nCOPY a /").unwrap();
    let file = File::create(context.path().join("a")).unwrap();
    let count_layers_after_build = || {
        let mut cli = daemon.cli(&["image", "build", "-t", "built"]);
        assert_success(cli.arg(context.path()).output().unwrap());
        daemon.count_library_entries("layers")
    };
    assert_eq!(count_layers_after_build(), 1);
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(count_layers_after_build(), 1);
    file.set_permissions(Permissions::from_mode(0o755)).unwrap();
    assert_eq!(count_layers_after_build(), 2);
}

#[tokio::test]
async fn no_cache_executes_every_step_again_and_replaces_its_result() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    let build = Build::new(format!("FROM shell\n{STAMP}\nCOPY a /")).file("a", "");
    let first = build.run(&client).await;
    let second = build.clone().with(|start| start.no_cache = true).run(&client).await;
    assert!(cached_lines(&second).is_empty() && second.success().digest != first.success().digest);
    let third = build.run(&client).await;
    assert_eq!((cached_lines(&third), third.success().digest), (vec![2, 3], second.success().digest));
}

#[tokio::test]
async fn a_step_is_not_shared_across_tenants_or_egress_rules() {
    const ADMIN_IN_ACME: u32 = 1004;
    let config = "admins = [1004]\nusers.1004.tenant = 'acme'\nprofiles.default.max.allow = ['a.test']";
    let daemon = daemon_with_base(&format!("{TENANTS}{config}")).await;
    let build = Build::new(format!("FROM shell\nCOPY a /\n{STAMP}")).file("a", "");
    let with_egress = build.clone().allow(&["a.test"]);
    for (uid, build, expected) in [
        (ALICE, &with_egress, &[][..]),
        (BOB, &with_egress, &[2, 3]),
        (BOB, &build, &[2]),
        (CAROL, &with_egress, &[]),
        (ADMIN_IN_ACME, &with_egress, &[]),
    ] {
        assert_eq!(cached_lines(&build.run(&daemon.client_as(uid)).await), expected, "{uid}");
    }
}

#[tokio::test]
async fn concurrent_builds_execute_a_step_once_and_take_over_from_one_that_is_canceled() {
    let daemon = daemon_with_base("").await;
    let client = daemon.client();
    // The step cannot end before its output is read, because no buffer on the way holds that much.
    let build = Build::new(format!("FROM shell\n{STAMP}; dd if=/dev/zero bs=1M count=24"));
    let canceled = build.run_until_output(&client).await;
    let mut waiting = Vec::new();
    for name in ["second", "third"] {
        let mut responses = build.clone().name(name).send(&client).await.unwrap();
        while !matches!(responses.message().await.unwrap().unwrap().event, Some(Event::Warning(_))) {}
        waiting.push(Built::read(Ok(responses)));
    }
    assert_eq!(client.list().await.len(), 1);
    drop(canceled);

    let built = futures_util::future::join_all(waiting).await;
    assert_eq!(built[0].success().digest, built[1].success().digest);
    assert_eq!(cached_lines(&built[0]).len() + cached_lines(&built[1]).len(), 1);
}
