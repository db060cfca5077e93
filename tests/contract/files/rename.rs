//! Tests of renaming files, and of the names of their owners.

use sandboxd_tests::*;
use tonic::{Code, Status};

use super::stat;
use super::watch::watch;

async fn rename(run: &TestRun, path: &str, new_path: &str) -> Result<FileInfo, Status> {
    let request = RenameFileRequest { location: run.location(path), new_path: new_path.into() };
    Ok(run.client.files().rename_file(request).await?.into_inner().info.unwrap())
}

#[tokio::test]
async fn a_rename_moves_files_symlinks_and_folders_with_the_users_permissions() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("echo new >a; echo old >b; ln -s nowhere link; mkdir -p full/inner; touch /dev/shm/other").await;

    let info = rename(&run, "a", "b").await.unwrap();
    assert_eq!((&info.name[..], &info.user[..], &info.group[..]), ("b", "sandbox", "sandbox"));
    assert_eq!(rename(&run, "link", "moved").await.unwrap().symlink_target, "nowhere");
    rename(&run, "b", "full/b").await.unwrap();
    rename(&run, "full", "~/x/y").await.unwrap();
    assert_eq!(run.sh("ls; cat ~/x/y/b").await, "moved\nnew");

    for (path, new_path, code, reason) in [
        ("absent", "parent/child", Code::NotFound, "FILE_NOT_FOUND"),
        ("moved", "/etc/moved", Code::PermissionDenied, "FILE_PERMISSION_DENIED"),
        ("~/x/y/inner", "~/x", Code::FailedPrecondition, "DIRECTORY_NOT_EMPTY"),
        ("~/x", "~/x/y/z", Code::InvalidArgument, "BAD_PATH"),
        ("/dev/shm/other", "other", Code::InvalidArgument, "BAD_PATH"),
        ("moved", "", Code::InvalidArgument, "INVALID_FIELD"),
    ] {
        assert_refused(rename(&run, path, new_path).await, code, reason);
    }
    assert_eq!(run.sh("ls").await, "moved");

    run.sh_as("root", "touch /tmp/unlisted; chown 4242:0 /tmp/unlisted").await;
    let info = stat(&run, "/tmp/unlisted", false).await.unwrap();
    assert_eq!((&info.user[..], &info.group[..]), ("", "root"));
}

#[tokio::test]
async fn neither_a_rename_nor_a_watch_gets_around_a_rule_on_another_operation() {
    let folder = scratch_dir();
    let policy = folder.path().join("policy.cedar");
    let rules = r#"
        permit(principal, action, resource);
        permit(principal, action in [Action::"read_file", Action::"write_file"], resource);
        forbid(principal, action == Action::"read_file", resource)
        when { context.arguments.path like "/tmp/secret*" && context.arguments.operation != "watch" };
        forbid(principal, action == Action::"write_file", resource) when {
            (context.arguments.operation == "remove" && context.arguments.path == "/tmp/kept") ||
            (context.arguments.operation == "write" && context.arguments.path == "/tmp/fixed")
        };"#;
    std::fs::write(&policy, rules).unwrap();
    let daemon = Daemon::with_config(&format!("policy.file = {policy:?}"));
    let run = daemon.run().await;
    run.sh("cd /tmp; mkdir secret plain; touch secret/key kept free").await;

    for (path, new_path) in [
        ("/tmp/secret/key", "key"),
        ("/tmp/kept", "gone"),
        ("/tmp/free", "/tmp/fixed"),
        ("/tmp/plain", "other"),
    ] {
        assert_refused(rename(&run, path, new_path).await, Code::PermissionDenied, "POLICY_DENIED");
    }
    assert_refused(watch(&run, "/tmp/secret", false).await, Code::PermissionDenied, "POLICY_DENIED");
    rename(&run, "/tmp/free", "~/free").await.unwrap();
    let records = run.client.audit_records("write_file").await;
    let last = records.last().unwrap();
    assert_eq!([&last["target"], &last["detail"]["new_path"]], ["/tmp/free", "/home/sandbox/free"]);

    // A folder can be renamed once the rules on paths are for another profile.
    let elsewhere = rules.replace(r#"_file", resource)"#, r#"_file", resource == Profile::"other")"#);
    std::fs::write(&policy, elsewhere).unwrap();
    daemon.reload(&format!("policy.file = {policy:?}"));
    rename(&run, "/tmp/plain", "other").await.unwrap();
}

#[tokio::test]
async fn an_agent_of_an_earlier_release_is_not_asked_to_rename_or_watch() {
    let mut daemon = Daemon::start();
    let run = daemon.run().await;
    daemon.stop();
    let store = rusqlite::Connection::open(daemon.path("state/sandboxd.db")).unwrap();
    store
        .execute("UPDATE runs SET record = json_set(record, '$.enforcement.protocol_version', 4)", [])
        .unwrap();
    drop(store);
    daemon.restart();

    let run = run.with_client(daemon.client());
    assert_refused(rename(&run, "a", "b").await, Code::FailedPrecondition, "AGENT_TOO_OLD");
    assert_refused(watch(&run, ".", false).await, Code::FailedPrecondition, "AGENT_TOO_OLD");
}
