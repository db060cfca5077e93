//! Tests of installed images, which are files that the operator has put in `image_dir`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};

use sandboxd_tests::images::request_for_image;
use sandboxd_tests::*;
use tonic::Code;

#[tokio::test]
#[ignore = "needs the image; `make test-host` runs it"]
async fn the_base_image_has_its_programs_and_each_run_its_own_changes() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let (first, second) = (
        client.create(request_for_image("base")).await.unwrap(),
        client.create(request_for_image("base")).await.unwrap(),
    );
    let script =
        "set -e; git --version; curl --version; python3 -V; test -s /etc/ssl/certs/ca-certificates.crt";
    first.sh(script).await;
    first.sh_as("root", "rm /usr/bin/curl; echo changed >/usr/bin/git").await;
    assert_eq!(first.sh("test ! -e /usr/bin/curl && cat /usr/bin/git").await, "changed");
    second.sh(script).await;
    client.create(request_for_image("base")).await.unwrap().sh(script).await;
}

#[tokio::test]
async fn no_run_may_write_where_images_or_templates_are_kept() {
    let dir = scratch_dir();
    let path = |name| dir.path().join(name).to_str().unwrap().to_owned();
    fs::create_dir_all(path("a/images")).and_then(|()| fs::create_dir(path("b"))).unwrap();
    std::os::unix::fs::symlink("b", path("link")).unwrap();
    let daemon = Daemon::with_config(&format!(
        "image_dir = '{}'\nmicrovm.template_dir = '{}'",
        path("a/images"),
        path("link/not-yet-made")
    ));
    for source in ["a", "a/images", "b"] {
        let mount = |writable| CreateRunRequest {
            backend: Backend::Jail.into(),
            mounts: vec![Mount { source: path(source), target: "/x".into(), writable, ..Default::default() }],
            ..Default::default()
        };
        let status =
            assert_refused(daemon.client().create(mount(true)).await, Code::InvalidArgument, "INVALID_FIELD");
        assert!(status.message().contains("other Runs start from"), "{status}");
        daemon.client().create(mount(false)).await.unwrap();
    }
}

#[tokio::test]
async fn an_image_that_another_user_could_change_is_refused() {
    let dir = scratch_dir();
    let daemon = Daemon::with_config(&format!("image_dir = '{}'", dir.path().display()));
    let path = dir.path().join("open.ext4");
    for (owner, mode) in [(4001, 0o644), (0, 0o664), (0, 0o646)] {
        fs::write(&path, "").and_then(|()| chown(&path, Some(owner), None)).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        let status = assert_refused(
            daemon.client().create(request_for_image("open")).await,
            Code::InvalidArgument,
            "INVALID_FIELD",
        );
        assert!(status.message().contains("must belong to root"), "{status}");
    }
    let missing = assert_refused(
        daemon.client().create(request_for_image("base")).await,
        Code::InvalidArgument,
        "INVALID_FIELD",
    );
    assert!(missing.message().contains("make microvm"), "{missing}");
}
