//! Tests of a file's path, symlink target and extended attributes, and of acting with root's permissions.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandboxd_tests::write_file_request::{Part, Start};
use sandboxd_tests::*;
use tonic::{Code, Status};

use super::stat;

async fn write(run: &TestRun, start: Start) -> Result<FileInfo, Status> {
    let parts = [Part::Start(start), Part::Data("new".into()), Part::Finish(Finish {})];
    let requests = stream::iter(parts).map(|part| WriteFileRequest { part: Some(part) });
    Ok(run.client.files().write_file(requests).await?.into_inner().info.unwrap())
}

#[tokio::test]
async fn a_file_is_described_with_its_path_its_final_target_and_its_attributes() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("mkdir d; echo abc >d/file; ln -s d folder; ln -s folder/file link; ln -s absent dangling").await;
    let link = stat(&run, ".//link", false).await.unwrap();
    let target = link.target.unwrap();
    assert_eq!(
        (&link.path[..], &target.path[..], target.size_bytes),
        ("/workspace/link", "/workspace/d/file", 4)
    );
    assert_eq!(stat(&run, "dangling", false).await.unwrap().target, None);

    let one = |name: &str, value: &[u8]| BTreeMap::from([(name.to_owned(), Bytes::copy_from_slice(value))]);
    let start = |path, attributes| Start { location: run.location(path), attributes, ..Default::default() };
    let read_only = Start { mode: Some(0o444), ..start("new", one("user.a", b"\0\xff")) };
    assert_eq!(write(&run, read_only).await.unwrap().attributes, one("user.a", b"\0\xff"));
    // A file with a second link is overwritten in place.
    run.sh("chmod 644 new; ln new second").await;
    write(&run, start("new", one("user.b", b""))).await.unwrap();
    assert_eq!(stat(&run, "second", false).await.unwrap().attributes, one("user.b", b""));
    for bad in [one("security.capability", b""), one("user.", b""), one("user.a", &[0; 4096])] {
        assert_eq!(error_field(&write(&run, start("new", bad)).await.unwrap_err()), "start.attributes");
    }
}

#[tokio::test]
async fn root_permissions_create_files_for_the_user_unless_the_profile_or_the_policy_forbids_root() {
    let daemon = Daemon::with_config("profiles.strict.allow_root = false");
    let write_with_root = async |run: &TestRun, path| {
        let location = run.location(path).map(|location| Location { root_permissions: true, ..location });
        write(run, Start { location, ..Default::default() }).await
    };
    let run = daemon.run().await;
    run.sh_as("root", "touch /etc/old").await;
    for path in ["/made/for/user", "/etc/old", "~/own"] {
        write_with_root(&run, path).await.unwrap();
    }
    assert_eq!(
        run.sh("stat -c %U:%G /made /made/for/user ~/own /etc/old | uniq").await,
        "sandbox:sandbox\nroot:root"
    );

    let strict = run.client.create(CreateRunRequest { profile: "strict".into(), ..Default::default() }).await;
    assert_refused(write_with_root(&strict.unwrap(), "file").await, Code::PermissionDenied, "ROOT_FORBIDDEN");

    let rules = r#"permit(principal, action, resource);
        forbid(principal, action == Action::"write_file", resource)
        when { context.arguments.user == "root" };"#;
    std::fs::write(daemon.path("policy.cedar"), rules).unwrap();
    daemon.reload(&format!("policy.file = {:?}", daemon.path("policy.cedar")));
    assert_refused(write_with_root(&run, "file").await, Code::PermissionDenied, "POLICY_DENIED");
}
